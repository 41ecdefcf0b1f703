"""OpenTelemetry spans for model requests and tool calls, named by the GenAI semantic conventions.

No span holds a prompt, an argument, a result or an error's message, since a message often quotes one of the others.
Only a runtime that was given a tracer provider imports this module.
"""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import trio
from opentelemetry.context import Context
from opentelemetry.trace import Span, SpanKind, StatusCode, TracerProvider

from tercet.models.model import Answer, BuiltInModel, Model, ModelError, ModelRequest, ask
from tercet.schema.calls import ToolResult
from tercet.schema.errors import sole_error
from tercet.schema.events import TOOL_INTERRUPTED
from tercet.tools.tool import ToolContext

T = TypeVar("T")


class Tracing:
    def __init__(self, provider: TracerProvider) -> None:
        self._tracer = provider.get_tracer("tercet")

    def model(self, model: Model, agent: str) -> Model:
        return _TracedModel(self, model, agent)

    async def run_tool(self, run: Callable[[], Awaitable[T]], agent: str, name: str, context: ToolContext) -> T:
        attributes = {"gen_ai.tool.name": name, "gen_ai.tool.call.id": context.call_id, "gen_ai.tool.type": "function"}
        with self._span("execute_tool", name, SpanKind.INTERNAL, context.session_id, agent, attributes) as span:
            result = await run()
            if isinstance(result, ToolResult) and result.failed:
                _fail(span, "interrupted" if result.text == TOOL_INTERRUPTED else "tool_error")
            return result

    @contextmanager
    def _span(
        self, operation: str, subject: str, kind: SpanKind, session_id: str, agent: str, attributes: dict[str, str]
    ) -> Iterator[Span]:
        shared = {"gen_ai.operation.name": operation, "gen_ai.conversation.id": session_id, "gen_ai.agent.name": agent}
        # Each span is a root. The task's current span is the one that opened the runtime, which may be days old.
        with self._tracer.start_as_current_span(
            f"{operation} {subject}",
            Context(),
            kind,
            shared | attributes,
            record_exception=False,
            set_status_on_exception=False,
        ) as span:
            try:
                yield span
            except BaseException as error:
                _fail(span, _error_type(sole_error(error)))
                raise


class _TracedModel(BuiltInModel):
    def __init__(self, tracing: Tracing, model: Model, agent: str) -> None:
        self.name = model.name
        self.context_window = getattr(model, "context_window", None)
        self._tracing, self._model, self._agent = tracing, model, agent

    async def stream(self, request: ModelRequest) -> Answer:
        provider, slash, name = self.name.partition("/")
        provider, name = (provider.removesuffix("-responses"), name) if slash else ("tercet", provider)
        attributes = {"gen_ai.provider.name": provider, "gen_ai.request.model": name}
        with self._tracing._span("chat", name, SpanKind.CLIENT, request.session_id, self._agent, attributes) as span:
            answer = await ask(self._model, request)
            span.set_attribute("gen_ai.response.finish_reasons", [answer.finish])
            if usage := answer.usage:
                span.set_attribute("gen_ai.usage.input_tokens", usage.input_tokens)
                span.set_attribute("gen_ai.usage.output_tokens", usage.output_tokens)
                span.set_attribute("gen_ai.usage.cache_read.input_tokens", usage.cache_read_tokens)
                span.set_attribute("gen_ai.usage.cache_creation.input_tokens", usage.cache_write_tokens)
            return answer


def _error_type(error: BaseException) -> str:
    if isinstance(error, ModelError):
        return error.type
    return "cancelled" if isinstance(error, trio.Cancelled) else type(error).__name__


def _fail(span: Span, error_type: str) -> None:
    span.set_attribute("error.type", error_type)
    span.set_status(StatusCode.ERROR)
