"""A model behind one of the HTTP protocols."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Protocol

import httpx2
import trio

from tercet.models.model import Answer, BuiltInModel, ModelError, ModelRequest
from tercet.models.prices import KnownPrice
from tercet.models.providers.anthropic import AnthropicMessages, fit_thinking
from tercet.models.providers.chat import ChatCompletions
from tercet.models.providers.connections import Connections, Reception
from tercet.models.providers.dialect import concede, usual_dialect
from tercet.models.providers.draft import Draft
from tercet.models.providers.endpoint import Endpoint
from tercet.models.providers.failures import one_safe_line, reported
from tercet.models.providers.history import EncodedHistory, TurnFormat
from tercet.models.providers.responses import Responses
from tercet.models.providers.sse import EventParser
from tercet.models.providers.wire import dumps, loads
from tercet.schema.errors import InvalidParams
from tercet.schema.json import JsonObject
from tercet.schema.money import Price

_MAX_ERROR_BYTES = 64 * 2**10
_ERROR_BODY_SECONDS = 5.0
_USAGE_SECONDS = 5.0
_OUTPUT_LIMITS = ("max_tokens", "max_completion_tokens", "max_output_tokens")
_CHOICES = ("n", "best_of")
"""Each choice is billed, and only the first is read."""
_HEADERS = {
    "accept": "text/event-stream",
    "accept-encoding": "identity",
    "content-type": "application/json",
    "user-agent": "tercet",
}


class Reader(Protocol):
    """Fills a draft from a stream's events."""

    def read(self, event: JsonObject) -> None: ...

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
        self, endpoint: Endpoint, connections: Connections, context_window: int | None, price: Price | KnownPrice | None
    ) -> None:
        self.name, self.context_window, self.price = endpoint.name, context_window, price
        self._endpoint = endpoint
        self._connections = connections
        self._protocol = _protocol(endpoint, context_window)
        limits = [limit for name in _OUTPUT_LIMITS if isinstance(limit := endpoint.options.get(name), int)]
        self.max_output_tokens = min(limits, default=self._protocol.max_output_tokens)
        self._headers = _HEADERS | self._protocol.headers
        self._dialect = usual_dialect(endpoint)
        try:
            self._url = httpx2.URL(endpoint.url)
        except httpx2.InvalidURL:
            raise InvalidParams(f"the base URL of model {self.name!r} has no valid host: correct it") from None

    async def stream(self, request: ModelRequest) -> Answer:
        """Makes one request. Cancelling it closes the connection, which stops the provider's work."""
        history = self._history(request)
        try:
            async with self._connections.post(self._url, self._headers, self._body(request, history)) as reception:
                if reception.status != 200:
                    raise await _refusal(reception)
                return await self._read(reception, Draft(request.live))
        except ModelError as error:
            failure = self._explained(error, request, history)
        # Raised out here, so that the error whose text may hold the key is not its context.
        raise failure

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
        options = self._endpoint.options
        if limit := request.max_output_tokens:
            # No option may lift a budget's limit. One that names the limit says which name the server takes.
            named = [name for name in _OUTPUT_LIMITS if options.get(name)] or fields.keys() & _OUTPUT_LIMITS
            limit = min(limit, self.max_output_tokens or limit)
            options = fit_thinking(options, limit) | dict.fromkeys(_OUTPUT_LIMITS + _CHOICES)
            options |= dict.fromkeys(named, limit)
        fields = {name: value for name, value in (fields | options).items() if value is not None}
        opening = dumps(fields | {self._protocol.history_field: first}).removesuffix(b"]}")
        return [opening + b"," if first else opening, *items, b"]}"]

    async def _read(self, reception: Reception, draft: Draft) -> Answer:
        parser, reader = EventParser(), self._protocol.reader(draft)
        with trio.CancelScope() as after_finish:
            try:
                async for chunk in reception.chunks:
                    size = draft.size
                    _dispatch(parser.feed(chunk), reader, draft)
                    if draft.ended:
                        break
                    # Usage comes after the finish reason, but a whole answer need not wait long for it.
                    if draft.finish:
                        deadline = trio.current_time() + _USAGE_SECONDS
                        after_finish.deadline = deadline if draft.size > size else min(deadline, after_finish.deadline)
                else:
                    _dispatch(parser.flush(), reader, draft, last=True)
            except httpx2.TransportError:
                if not draft.finish:
                    raise
        reader.close()
        if draft.finish:
            return draft.answer(self._endpoint.mark)
        stray = loads(bytes(parser.stray))
        if isinstance(stray, dict) and _is_error(stray):
            raise reported(stray, headers=reception.headers)
        if parser.stray and not draft.blocks:
            start = parser.stray[:2000].decode(errors="replace")
            raise ModelError("server", f"sent no event stream, so check the base URL. It sent: {start}")
        raise ModelError("connection", "ended its stream before the answer was complete")

    def _explained(self, error: ModelError, request: ModelRequest, history: EncodedHistory) -> ModelError:
        endpoint, kind = self._endpoint, error.type
        secrets = [secret for secret in (endpoint.key, *self._url.params.values()) if secret]
        message = f"{self.name} at {endpoint.host} {one_safe_line(str(error), secrets)}"
        if kind == "authentication":
            message += f" (to change the key, {endpoint.key_remedy})"
        # llama.cpp reports the complaints of a chat template as HTTP 500.
        elif kind in ("invalid_request", "server"):
            dialect = concede(history.dialect, str(error), request, self.name, passing=kind == "server")
            if dialect != history.dialect:
                request._memo["http"] = (self, EncodedHistory(self._endpoint, self._protocol, dialect))
                self._dialect = dialect.for_other_sessions()
                kind, message = "server", f"{message} (the next request avoids this)"
            elif dialect.is_guess and kind == "invalid_request":
                request._memo.pop("http", None)  # The files were not the cause, so they go back in.
        explained = ModelError(kind, message, retry_after_seconds=error.retry_after_seconds)
        explained._was_never_sent = error._was_never_sent
        return explained


def _protocol(endpoint: Endpoint, context_window: int | None) -> WireProtocol:
    if endpoint.protocol == "anthropic":
        return AnthropicMessages(endpoint, context_window)
    return Responses(endpoint) if endpoint.protocol == "responses" else ChatCompletions(endpoint)


def _dispatch(events: Iterator[tuple[bytes, bytes]], reader: Reader, draft: Draft, *, last: bool = False) -> None:
    for name, data in events:
        event = None if data == b"[DONE]" else loads(data)
        if name == b"error" or (isinstance(event, dict) and _is_error(event)):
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


async def _refusal(reception: Reception) -> ModelError:
    if 300 <= reception.status < 400:
        return ModelError("invalid_request", f"redirects (HTTP {reception.status}): use the final address as base URL")
    body = bytearray()
    with trio.move_on_after(_ERROR_BODY_SECONDS), suppress(httpx2.HTTPError):
        async for chunk in reception.chunks:
            body += chunk
            if len(body) >= _MAX_ERROR_BYTES:
                break
    text = body[:_MAX_ERROR_BYTES].decode(errors="replace")
    return reported(loads(text.removeprefix("data:")) or text, reception.status, reception.headers)
