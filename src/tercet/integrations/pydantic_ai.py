"""A Pydantic AI model as a Tercet `Model`. That brings Gemini, Bedrock, Azure and Mistral, and needs asyncio."""

import base64
import hashlib
from collections.abc import Iterator
from typing import Any
from urllib.parse import urlsplit

import trio
from attrs import evolve

from tercet.models import prices
from tercet.models.model import (
    MAX_REQUEST_BYTES,
    Answer,
    Call,
    Model,
    ModelError,
    ModelErrorType,
    ModelRequest,
    too_large_to_send,
)
from tercet.models.providers.connections import is_local
from tercet.models.providers.dialect import Dialect, concede_limit
from tercet.models.providers.endpoint import provider_at
from tercet.models.providers.failures import one_safe_line, reported
from tercet.models.providers.history import (
    BEGIN,
    CONTINUE,
    as_prose,
    marked,
    reminder_of,
    result_text,
    size_of,
    wire_name,
    with_reminder,
)
from tercet.models.providers.usage import cost_in
from tercet.schema.attachments import PDF
from tercet.schema.errors import InvalidParams
from tercet.schema.json import JsonObject
from tercet.schema.messages import (
    PAUSED,
    Attachment,
    FilePart,
    Message,
    ReasoningPart,
    TextPart,
    ToolPart,
    Usage,
    attachments_of,
    kind_of_finish,
)
from tercet.schema.money import Price

try:
    from pydantic_ai import direct, exceptions, messages, models, tools
except ImportError:
    raise ImportError("tercet.integrations.pydantic_ai needs Tercet's `pydantic-ai` extra: install that") from None

__all__ = ["model"]

_KEPT = ("id", "signature", "provider_name", "provider_details")
_LEFT_OUT = "(A file or an image was left out here, because the model cannot take it.)"
_KINDS: dict[type[Exception], ModelErrorType] = {
    exceptions.ModelContextWindowExceededError: "context_overflow",
    exceptions.ModelQuotaExceededError: "quota",
    exceptions.ModelRateLimitError: "rate_limit",
    exceptions.ModelAuthenticationError: "authentication",
    exceptions.ModelConnectionError: "connection",
    exceptions.ModelTimeoutError: "connection",
    exceptions.ModelRequestRejectedError: "invalid_request",
    exceptions.ContentFilterError: "invalid_request",
    exceptions.UserError: "invalid_request",
    NotImplementedError: "invalid_request",
}


def model(wrapped: Any, *, context_window: int | None = None, price: Price | None = None) -> Model:
    """Use a Pydantic AI model in Tercet. The runtime must be opened on asyncio.

    Its SDK's own retries are turned off, so that each request is in the session's log.

    Args:
        wrapped: A Pydantic AI model, or its name, such as `"mistral:NAME"`.
        context_window: How many tokens the model can take. With the `prices` extra, a well-known model's is the
            default.
        price: What its tokens cost, with a default from the same source.

    Returns:
        A model for an agent, a runtime or a `Fallback`.

    Raises:
        InvalidParams: It is not a Pydantic AI model, or Pydantic AI cannot use it.
    """
    if not isinstance(wrapped, str | models.Model):
        raise InvalidParams(f"model takes a Pydantic AI model or its name, not {wrapped!r:.80}")
    try:
        return _Adapter(models.infer_model(wrapped), context_window, price)
    except (exceptions.UserError, ValueError) as error:
        raise InvalidParams(f"Pydantic AI cannot use that model: {error}") from None


class _Adapter:
    def __init__(self, wrapped: Any, context_window: int | None, price: Price | None) -> None:
        url, given = wrapped.base_url or "", wrapped.settings or {}
        host = urlsplit(url).hostname or ""
        terms = {term: value for name, value in given.items() for term in prices.TERMS if name.endswith(term)}
        known_price, known_window = prices.look_up(
            wrapped.system, wrapped.model_name, url, terms, is_local=is_local(host)
        )
        self._origin = (provider_at(host) or wrapped.system, wrapped.model_name)
        self.name, self._wrapped = f"{wrapped.system}/{wrapped.model_name}", wrapped
        self.context_window, self.price = context_window or known_window, price or known_price
        self.max_output_tokens = given.get("max_tokens") or wrapped.profile.get("anthropic_max_output_tokens")
        self._settings = {"max_retries": 0}
        # Bedrock's client has no such setting.
        if events := getattr(getattr(getattr(wrapped, "client", None), "meta", None), "events", None):
            events.unregister("needs-retry.bedrock-runtime", unique_id="retry-config-bedrock-runtime")
            self._settings = {}

    async def stream(self, request: ModelRequest) -> Answer:
        if trio.lowlevel.in_trio_task():
            raise ModelError(
                "invalid_request", f"{self.name} needs asyncio: open the runtime there, or pass --loop asyncio"
            )
        if sum(map(size_of, request.messages)) > MAX_REQUEST_BYTES:
            raise ModelError("context_overflow", f"{self.name} {too_large_to_send()}")
        key = f"pydantic-ai/{self.name}"
        dialect: Any = request._memo.get(key, Dialect())
        try:
            return await self._ask(request, dialect)
        except (exceptions.AgentRunError, exceptions.UserError, NotImplementedError) as error:
            text, wait = f"{self.name}: {one_safe_line(str(error), ())}", getattr(error, "retry_after", None)
            failure = ModelError(_kind_of(error), text, retry_after_seconds=wait)
        conceded = _concede(dialect, failure, request)
        if conceded != dialect:
            request._memo[key] = conceded
            raise ModelError("server", f"{failure} (the next request avoids this)")
        if failure.type == "invalid_request":
            request._memo.pop(key, None)  # Nothing that was given up has helped.
        raise failure

    async def _ask(self, request: ModelRequest, dialect: Dialect) -> Answer:
        settings: Any = dict(self._settings)
        if limit := _limit(request, dialect):
            settings["max_tokens"] = limit
        if request.tools and request.tool_choice == "none":
            settings["tool_choice"] = "none"
        elif request.forced_tool and dialect.forces_tools:
            settings["tool_choice"] = [request.forced_tool]
        parameters = models.ModelRequestParameters(
            function_tools=[
                tools.ToolDefinition(
                    name=each.name, description=each.description, parameters_json_schema=each.parameters
                )
                for each in request.tools
            ]
        )
        history = self._history(request, dialect.files_refused_through)
        async with direct.model_request_stream(
            self._wrapped, history, model_settings=settings, model_request_parameters=parameters, instrument=False
        ) as stream:
            # Pydantic AI has no event for the start of this protocol's reasoning.
            if "Responses" in type(stream).__name__:
                request.report_thinking(True)
            try:
                async for event in stream:
                    _show(event, request)
                    self._report(stream, request)
            finally:
                self._report(stream, request)
        answer = self._answer(stream)
        return with_reminder(answer, request.reminder, {}) if request.reminder else answer

    def _report(self, stream: Any, request: ModelRequest) -> None:
        if (usage := _usage(stream.usage)) is None or usage == request._meter.usage:
            return
        details = stream.provider_details or {}
        cost = cost_in({**details, "cost_details": details})
        if cost is None and isinstance(self.price, prices.ListPrice):
            hourly = getattr(stream.usage, "cache_write_1h_tokens", 0)
            cost = self.price.cost(usage, prices.terms_in(details), hourly)
        request.report_usage(usage, cost)

    def _answer(self, stream: Any) -> Answer:
        response = stream.get()
        given = (response.provider_details or {}).get("finish_reason")
        finish = PAUSED if response.state == "suspended" else response.finish_reason
        if isinstance(given, str) and kind_of_finish(given) == "length":
            finish = "length"
        if self._is_cut(stream, response):
            raise ModelError("connection", f"{self.name} ended its stream before the answer was complete")
        if given == "model_context_window_exceeded":
            raise ModelError("context_overflow", f"{self.name} ended its answer with {given!r}")
        return Answer(tuple(_parts(response)), finish or str(given or "stop"), _usage(response.usage))

    def _is_cut(self, stream: Any, response: Any) -> bool:
        """Only some of Pydantic AI's models mark a stream that ended early."""
        if response.state != "complete":
            return bool(response.state != "suspended")
        if not getattr(stream, "_has_finish_reason", True):
            # Chat Completions then makes one up. Some servers never give any, and end with their usage.
            return bool(response.tool_calls) or _usage(response.usage) is None
        has_reason = response.finish_reason or (response.provider_details or {}).get("finish_reason")
        is_for_tests = not self._wrapped.base_url
        return not (has_reason or is_for_tests)

    def _history(self, request: ModelRequest, files_refused_through: int) -> list[Any]:
        """Requests and responses in strict turns, with a request first and last."""
        turns, said = list[Any](), list[Any]()
        for message in request.messages:
            shows_files = message.seq > files_refused_through
            if message.role != "assistant":
                text = marked(message.text) if message.role == "system" else message.text
                said.append(messages.UserPromptPart([text, *_contents(attachments_of(message), shows_files)]))
            elif parts := list(self._reply(message)):
                reminder = reminder_of(message) if message.model == self.name else None
                said += [messages.UserPromptPart(reminder)] if reminder else []
                turns += [_request(said, CONTINUE if turns else BEGIN), _response(parts)]
                said = list(self._results(message, shows_files))
        if request.reminder:
            said.append(messages.UserPromptPart(marked(request.reminder)))
        return [*turns, _request(said, CONTINUE, request.system or None)]

    def _reply(self, message: Message) -> Iterator[Any]:
        """Reasoning and signatures go back only to the model that made them."""
        for part in message.parts:
            stored = getattr(part, "opaque", None) if message.model == self.name else None
            kept = {name: value for name, value in (stored or {}).items() if name in _KEPT}
            if isinstance(part, TextPart) and part.text.strip():
                yield messages.TextPart(part.text, **kept)
            elif isinstance(part, ReasoningPart) and kept:
                yield messages.ThinkingPart(part.text, **kept)
            elif isinstance(part, ToolPart):
                yield messages.ToolCallPart(wire_name(part), part.arguments, _wire_id(part), **kept)

    def _results(self, message: Message, shows_files: bool) -> Iterator[Any]:
        calls = [part for part in message.parts if isinstance(part, ToolPart)]
        for call in calls:
            outcome: Any = "success" if call.status == "succeeded" else "failed"
            yield messages.ToolReturnPart(wire_name(call), result_text(call), _wire_id(call), outcome=outcome)
        for call in calls:
            if call.files:
                contents = _contents(list(call.files), shows_files)
                yield messages.UserPromptPart([f"The files of the call {_wire_id(call)}:", *contents])


def _limit(request: ModelRequest, dialect: Dialect) -> int | None:
    limits = (request.max_output_tokens, dialect.most_output_tokens, dialect.crowded_output_tokens)
    return request.max_output_tokens and min(filter(None, limits))


def _concede(dialect: Dialect, failure: ModelError, request: ModelRequest) -> Dialect:
    """Gives up, in turn, a limit that the server does not take, a forced tool, and the files."""
    if limit := _limit(request, dialect):
        lowered = evolve(concede_limit(dialect, failure, limit), limit_field=dialect.limit_field)
        if lowered != dialect:
            return lowered
    if failure.type != "invalid_request":
        return dialect
    if request.forced_tool and dialect.forces_tools:
        return evolve(dialect, forces_tools=False)
    files = [each.seq for each in request.messages if attachments_of(each)]
    return evolve(dialect, files_refused_through=max([dialect.files_refused_through, *files]))


def _request(parts: list[Any], filler: str, instructions: str | None = None) -> Any:
    return messages.ModelRequest(parts or [messages.UserPromptPart(filler)], instructions=instructions)


def _response(parts: list[Any]) -> Any:
    return messages.ModelResponse(parts, provider_name=next(filter(None, (each.provider_name for each in parts)), None))


def _contents(files: list[Attachment], is_shown: bool) -> Iterator[Any]:
    for each in files:
        if isinstance(each, FilePart) and each.media_type != PDF:
            yield as_prose(each)
        else:
            yield (
                messages.BinaryContent(base64.b64decode(each.data), media_type=each.media_type)
                if is_shown
                else _LEFT_OUT
            )


def _wire_id(call: ToolPart) -> str:
    """Nine alphanumerics, which every provider takes."""
    return base64.b32encode(hashlib.blake2s(call.id.encode()).digest())[:9].decode()


def _show(event: Any, request: ModelRequest) -> None:
    item = event.part if isinstance(event, messages.PartStartEvent) else getattr(event, "delta", None)
    text = getattr(item, "content", None) or getattr(item, "content_delta", None)
    request._meter.characters += len(str(text or getattr(item, "args_delta", None) or ""))
    if isinstance(event, messages.PartStartEvent):
        request.report_thinking(isinstance(item, messages.ThinkingPart))
    if text and isinstance(item, messages.TextPart | messages.TextPartDelta):
        request.live.text(text)
    elif text and isinstance(item, messages.ThinkingPart | messages.ThinkingPartDelta):
        request.live.reasoning(text)
    else:
        request.live.progress()


def _parts(response: Any) -> Iterator[TextPart | ReasoningPart | Call]:
    for part in response.parts:
        opaque: JsonObject | None = {name: value for name in _KEPT if (value := getattr(part, name, None))} or None
        if isinstance(part, messages.TextPart):
            yield TextPart(part.content, opaque=opaque)
        elif isinstance(part, messages.ThinkingPart):
            yield ReasoningPart(part.content, opaque)
        elif isinstance(part, messages.ToolCallPart):
            yield Call(part.tool_name, part.args or {}, opaque)


def _usage(used: Any) -> Usage | None:
    usage = Usage(used.input_tokens, used.output_tokens, used.cache_read_tokens, used.cache_write_tokens)
    return usage if used.input_tokens else None


def _kind_of(error: Exception) -> ModelErrorType:
    body = f"{getattr(error, 'body', '')} {error} {error.__cause__}"
    if reported(body).type == "policy":
        return "policy"
    known = next((kind for base, kind in _KINDS.items() if isinstance(error, base)), None)
    if isinstance(error, exceptions.ModelHTTPError) and known in (None, "invalid_request"):
        return reported(str(error.body), error.status_code).type
    return known or "server"
