"""The hook that makes OpenTelemetry spans for model requests and tool calls, by the GenAI semantic conventions.

No span holds a prompt, an argument, a result or an error's message, since a message often quotes one of the others.
Only a runtime that was given a tracer provider imports this module.
"""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import trio
from opentelemetry.context import Context
from opentelemetry.trace import Span, SpanKind, StatusCode, TracerProvider

from tercet.agents.hooks import BuiltInHook, StepContext
from tercet.models.model import Answer, Call, ModelError, ModelRequest
from tercet.schema.errors import ToolInterrupted, sole_error
from tercet.tools.durable import Suspended
from tercet.tools.tool import ToolContext
from tercet.user_code import holds

T = TypeVar("T")
_PROVIDER_NAMES = {
    "": "tercet",
    "azure": "azure.ai.openai",
    "bedrock": "aws.bedrock",
    "google": "gcp.gemini",
    "google-cloud": "gcp.vertex_ai",
    "google-gla": "gcp.gemini",
    "google-vertex": "gcp.vertex_ai",
    "grok": "x_ai",
    "mistral": "mistral_ai",
    "moonshotai": "moonshot_ai",
    "openai-chat": "openai",
    "openai-responses": "openai",
    "xai": "x_ai",
}
"""The convention's names, where they differ from those of model strings and of Pydantic AI."""


class Tracing(BuiltInHook):
    def __init__(self, provider: TracerProvider) -> None:
        self._tracer = provider.get_tracer("tercet")

    async def around_step(
        self, request: ModelRequest, context: StepContext, proceed: Callable[[], Awaitable[Answer]]
    ) -> Answer:
        provider, name = context._origin
        attributes = {"gen_ai.provider.name": _PROVIDER_NAMES.get(provider, provider), "gen_ai.request.model": name}
        with self._span("chat", name, SpanKind.CLIENT, context, attributes) as span:
            if isinstance(answer := await proceed(), Answer):
                span.set_attribute("gen_ai.response.finish_reasons", [answer.finish])
                if usage := answer.usage:
                    span.set_attribute("gen_ai.usage.input_tokens", usage.input_tokens)
                    span.set_attribute("gen_ai.usage.output_tokens", usage.output_tokens)
                    span.set_attribute("gen_ai.usage.cache_read.input_tokens", usage.cache_read_tokens)
                    for name in ("cache_write", "cache_creation"):  # The convention's present and earlier names.
                        span.set_attribute(f"gen_ai.usage.{name}.input_tokens", usage.cache_write_tokens)
            return answer

    async def around_call(self, call: Call, context: ToolContext, proceed: Callable[[], Awaitable[T]]) -> T:
        attributes = {
            "gen_ai.tool.name": call.name,
            "gen_ai.tool.call.id": context.call_id,
            "gen_ai.tool.type": "function",
        }
        with self._span("execute_tool", call.name, SpanKind.INTERNAL, context, attributes):
            return await proceed()

    @contextmanager
    def _span(
        self,
        operation: str,
        subject: str,
        kind: SpanKind,
        context: StepContext | ToolContext,
        attributes: dict[str, str],
    ) -> Iterator[Span]:
        shared = {
            "gen_ai.operation.name": operation,
            "gen_ai.conversation.id": context.session_id,
            "gen_ai.agent.name": context.agent,
        }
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
                if not holds(error, Suspended):
                    span.set_attribute("error.type", _error_type(sole_error(error), isinstance(context, ToolContext)))
                    span.set_status(StatusCode.ERROR)
                raise


def _error_type(error: BaseException, of_call: bool) -> str:
    if isinstance(error, trio.Cancelled):
        return "cancelled"
    if of_call:
        return "interrupted" if isinstance(error, ToolInterrupted) else "tool_error"
    return error.type if isinstance(error, ModelError) else type(error).__name__
