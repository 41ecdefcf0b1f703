"""A model behind one of the HTTP protocols."""

import logging
import math
from collections.abc import Iterator
from functools import cached_property
from typing import Any, Protocol

import httpx2
import trio
from attrs import evolve

from tercet.models.model import Answer, BuiltInModel, Call, ModelError, ModelRequest, ToolSpec
from tercet.models.prices import ListPrice
from tercet.models.providers import ollama
from tercet.models.providers.anthropic import AnthropicMessages, fit_thinking
from tercet.models.providers.chat import ChatCompletions
from tercet.models.providers.connections import Connections, Route
from tercet.models.providers.dialect import Dialect, concede, concede_limit, usual_dialect
from tercet.models.providers.draft import Draft
from tercet.models.providers.endpoint import Endpoint
from tercet.models.providers.failures import one_safe_line, reported
from tercet.models.providers.history import EncodedHistory, TurnFormat, with_reminder
from tercet.models.providers.merging import MERGERS
from tercet.models.providers.reception import Reception
from tercet.models.providers.responses import Responses
from tercet.models.providers.sse import EventParser
from tercet.models.providers.wire import as_object, dumps, loads
from tercet.models.schemas import Mended
from tercet.schema.errors import InvalidParams
from tercet.schema.json import JsonObject
from tercet.schema.money import Price

_MAX_ERROR_BYTES = 64 * 2**10
_ERROR_BODY_SECONDS = 5.0
_USAGE_SECONDS = 5.0
_OUTPUT_LIMITS = ("max_tokens", "max_completion_tokens", "max_output_tokens")
_CHOICES = dict.fromkeys(("n", "best_of"))
"""Each choice is billed, and only the first is read, so these are never sent."""
_HEADERS = {
    "accept": "text/event-stream",
    "accept-encoding": "identity",
    "content-type": "application/json",
    "user-agent": "tercet",
}
logger = logging.getLogger("tercet.models")


class Reader(Protocol):
    """Fills a draft from a stream's events."""

    def read(self, event: JsonObject) -> None: ...

    def read_whole(self, answer: JsonObject, /) -> None:
        """For a server that answers in one piece, though it was asked for a stream."""

    def close(self) -> None: ...


class WireProtocol(TurnFormat, Protocol):
    history_field: str
    headers: dict[str, str]
    max_output_tokens: int | None

    def body(self, request: ModelRequest, history: EncodedHistory) -> JsonObject:
        """The request's fields. The history is added to the end of `history_field`."""

    def reader(self, draft: Draft) -> Reader: ...


class HttpModel(BuiltInModel):
    def __init__(
        self, endpoint: Endpoint, connections: Connections, context_window: int | None, price: Price | ListPrice | None
    ) -> None:
        self.name, self.context_window, self.price = endpoint.name, context_window, price
        self._endpoint, self._origin = endpoint, (endpoint.provider, endpoint.model)
        self._connections = connections
        self.custom_host = endpoint.host if endpoint.is_custom else None
        """Its host, unless that is its provider's usual one."""
        self._protocol = _protocol(endpoint, context_window)
        limits = [limit for name in _OUTPUT_LIMITS if isinstance(limit := endpoint.options.get(name), int)]
        self.max_output_tokens = min(limits, default=self._protocol.max_output_tokens)
        self._headers = _HEADERS | self._protocol.headers | endpoint.headers
        self._dialect, self._must_learn_window = usual_dialect(endpoint), endpoint.is_ollama
        try:
            self._url = httpx2.URL(endpoint.url)
        except httpx2.InvalidURL:
            raise InvalidParams(f"the base URL of model {self.name!r} has no valid host: correct it") from None

    @cached_property
    def _route(self) -> Route:
        return self._connections.route("POST", self._url, self._headers)

    async def stream(self, request: ModelRequest) -> Answer:
        """Makes one request. Cancelling it closes the connection, which stops the provider's work."""
        history, (tools, renaming) = self._history(request), self._tools(request)
        try:
            body = self._body(evolve(request, tools=tools) if tools else request, history)
            async with self._connections.send(self._route, body) as reception:
                if reception.status != 200:
                    raise await _refusal(reception, self._url.path)
                draft = Draft(request.live)
                try:
                    answer = await self._read(reception, draft, request)
                finally:
                    self._report(request, draft)
            if self._must_learn_window:
                await self._learn_window(sum(map(len, body)))
            if request.reminder:
                answer = with_reminder(answer, request.reminder, self._endpoint.mark)
            return _restored(answer, renaming) if renaming else answer
        except ModelError as error:
            failure = self._explained(error, request, history)
        # Raised out here, so that the error whose text may hold the key is not its context.
        raise failure

    async def _learn_window(self, sent_bytes: int) -> None:
        window = await ollama.window_of_loaded(self._connections, self._url, self._headers, self._endpoint.model)
        self._must_learn_window, was_within = False, self.context_window
        if window is None and not was_within:
            logger.warning(ollama.UNKNOWN_WINDOW, self.name)
        elif window is not None and window < (was_within or math.inf):
            self.context_window = window
            if sent_bytes // 4 > window:
                raise ModelError("context_overflow", f"has a window of {window:,} tokens, and dropped what did not fit")

    def _tools(self, request: ModelRequest) -> tuple[tuple[ToolSpec, ...], dict[str, Mended]]:
        """As they are sent, and those whose arguments have other names there."""
        known: Any = request._memo.get("tools")
        if known is None or known[0] is not request.tools or known[1] is not self:
            mended = [(tool, Mended(tool.parameters, inlines=self._endpoint.is_ollama)) for tool in request.tools]
            tools = tuple([evolve(tool, parameters=each.schema) for tool, each in mended])
            renaming = {tool.name: each for tool, each in mended if each.renames}
            known = request._memo["tools"] = (request.tools, self, tools, renaming)
        return known[2], known[3]

    def _history(self, request: ModelRequest) -> EncodedHistory:
        """The memo has room for one model, so a session that changes models does not keep a copy for each."""
        match request._memo.get("http"):
            case (HttpModel() as model, EncodedHistory() as history) if model is self:
                return history
        history = EncodedHistory(self._endpoint, self._protocol, self._dialect)
        request._memo["http"] = (self, history)
        return history

    def _body(self, request: ModelRequest, history: EncodedHistory) -> list[bytes]:
        items = history.encode(request.messages, request.reminder)
        fields = {"model": self._endpoint.model, "stream": True} | self._protocol.body(request, history)
        first = fields.pop(self._protocol.history_field, [])
        options = self._endpoint.options | _CHOICES
        if limit := self._own_limit(request, history.dialect):
            # No option may lift a budget's limit. One that names the limit says which name the server takes.
            named = [name for name in _OUTPUT_LIMITS if options.get(name)] or fields.keys() & _OUTPUT_LIMITS
            options = fit_thinking(options, limit) | dict.fromkeys(_OUTPUT_LIMITS) | dict.fromkeys(named, limit)
        fields = {name: value for name, value in (fields | options).items() if value is not None}
        opening = dumps(fields | {self._protocol.history_field: first}).removesuffix(b"]}")
        return [opening + b"," if first else opening, *items, b"]}"]

    def _own_limit(self, request: ModelRequest, dialect: Dialect) -> int | None:
        """The limit of output, if Tercet chooses it and not the user."""
        is_users = self._endpoint.max_output_tokens or not self._endpoint.options.keys().isdisjoint(_OUTPUT_LIMITS)
        if request.max_output_tokens is None and (is_users or self.max_output_tokens is None):
            return None
        limits = (request.max_output_tokens, self.max_output_tokens, dialect.most_output_tokens)
        return min(filter(None, (*limits, dialect.crowded_output_tokens)))

    def _report(self, request: ModelRequest, draft: Draft) -> None:
        request._meter.characters = draft.size
        if draft.usage is None or draft.usage is request._meter.usage:
            return
        cost = draft.cost
        if cost is None and isinstance(self.price, ListPrice):
            cost = self.price.cost(draft.usage, draft.terms, draft.hour_cache_tokens)
        request.report_usage(draft.usage, cost)

    async def _read(self, reception: Reception, draft: Draft, request: ModelRequest) -> Answer:
        parser, reader, merge = EventParser(), self._protocol.reader(draft), MERGERS[self._endpoint.protocol]

        def take(chunk: bytes) -> bool:
            """Returns whether the answer has grown, and goes on."""
            size, text = draft.size, parser.whole(chunk)
            if size and (merged := merge(text)):
                reader.read(merged)
            else:
                _dispatch(parser.events(text), reader, draft)
            self._report(request, draft)
            return draft.size > size and not (draft.finish or draft.ended)

        try:
            while not (draft.finish or draft.ended) and (chunk := await reception.read()):
                if take(chunk):
                    await reception.follow_tick(take)
            if not draft.ended:
                # Usage comes after the finish reason, but a whole answer need not wait long for it.
                with trio.move_on_after(_USAGE_SECONDS) as patience:
                    while not draft.ended and (chunk := await reception.read()):
                        size = draft.size
                        take(chunk)
                        if draft.size > size:
                            patience.relative_deadline = _USAGE_SECONDS
                    if not draft.ended:
                        _dispatch(parser.flush(), reader, draft, last=True)
        except OSError:
            if not draft.finish:
                raise
        stray = None if draft.finish else loads(bytes(parser.stray))
        if isinstance(stray, dict) and _is_error(stray):
            raise reported(stray, headers=reception.headers)
        if isinstance(stray, dict) and not draft.blocks:
            reader.read_whole(stray)
        reader.close()
        if draft.finish:
            return draft.answer(self._endpoint.mark)
        if parser.stray and not draft.blocks:
            start = parser.stray[:2000].decode(errors="replace")
            raise ModelError("server", f"sent no event stream, so check the base URL. It sent: {start}")
        raise ModelError("connection", "ended its stream before the answer was complete")

    def _explained(self, error: ModelError, request: ModelRequest, history: EncodedHistory) -> ModelError:
        endpoint, kind, dialect = self._endpoint, error.type, history.dialect
        secrets = [secret for secret in (endpoint.key, *self._url.params.values(), *endpoint.secret_headers) if secret]
        message = f"{self.name} at {endpoint.host} {one_safe_line(str(error), secrets)}"
        if kind == "authentication":
            lead = "to change the key" if endpoint.key else "no key was sent to this address: to send one"
            message += f" ({lead}, {endpoint.key_remedy})"
        elif limit := self._own_limit(request, dialect):
            dialect = concede_limit(dialect, error, limit)
        # llama.cpp reports the complaints of a chat template as HTTP 500.
        if dialect == history.dialect and kind in ("invalid_request", "server"):
            dialect = concede(dialect, str(error), request, self.name, passing=kind == "server")
        if dialect != history.dialect:
            request._memo["http"] = (self, EncodedHistory(self._endpoint, self._protocol, dialect))
            self._dialect = dialect.for_other_sessions()
            kind, message = "server", f"{message} (the next request avoids this)"
        explained = ModelError(kind, message, retry_after_seconds=error.retry_after_seconds)
        explained._was_never_sent = error._was_never_sent
        explained._is_lasting = error._is_lasting and dialect == history.dialect
        return explained


def _protocol(endpoint: Endpoint, context_window: int | None) -> WireProtocol:
    if endpoint.protocol == "anthropic":
        return AnthropicMessages(endpoint, context_window)
    return Responses(endpoint) if endpoint.protocol == "responses" else ChatCompletions(endpoint)


def _dispatch(events: Iterator[tuple[bytes, bytes]], reader: Reader, draft: Draft, *, last: bool = False) -> None:
    for name, data in events:
        event = None if data == b"[DONE]" else loads(data)
        if name == b"error" or (isinstance(event, dict) and _is_error(event)):
            # OpenRouter gives the usage beside the error.
            reader.read({"usage": as_object(event).get("usage")})
            raise reported(event or data.decode(errors="replace"))
        if isinstance(event, dict):
            if name and "type" not in event:
                event["type"] = name.decode(errors="replace")
            reader.read(event)
        elif data == b"[DONE]":
            draft.ended = True
        elif data.startswith(b"{") and not last:
            raise ModelError("server", "sent an event that is not JSON")
        if draft.ended:
            return


def _is_error(event: JsonObject) -> bool:
    return bool(event.get("error")) or "error" in (event.get("type"), event.get("object"))


def _restored(answer: Answer, renaming: dict[str, Mended]) -> Answer:
    parts = list(answer.parts)
    for index, part in enumerate(parts):
        if isinstance(part, Call) and part.name in renaming and isinstance(given := loads(str(part.arguments)), dict):
            parts[index] = evolve(part, arguments=renaming[part.name].restore(given))
    return evolve(answer, parts=tuple(parts))


async def _refusal(reception: Reception, path: str) -> ModelError:
    if 300 <= reception.status < 400:
        return ModelError("invalid_request", f"redirects (HTTP {reception.status}): use the final address as base URL")
    text = (await reception.read_rest(_MAX_ERROR_BYTES, _ERROR_BODY_SECONDS)).decode(errors="replace")
    failure = reported(loads(text.removeprefix("data:")) or text, reception.status, reception.headers)
    if reception.status in (404, 405):
        failure.args = (f"{failure!s:.300} (the path was {path:.200}: check the base URL and the model's name)",)
    return failure
