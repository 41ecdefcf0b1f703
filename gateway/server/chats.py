"""The routes of the web front ends: `/ai-sdk/AGENT` and `/ag-ui/AGENT`, which answer with server-sent events."""

from collections.abc import Awaitable
from contextlib import aclosing, suppress
from types import ModuleType
from urllib.parse import unquote

import orjson
import trio

from tercet.gateway.front_ends import ag_ui, ai_sdk
from tercet.gateway.front_ends.chats import Chat, parse
from tercet.gateway.front_ends.pauses import Blocked, blocking_waits
from tercet.gateway.front_ends.turns import is_stopping
from tercet.gateway.protocol import rpc
from tercet.gateway.server.access import Caller
from tercet.gateway.server.http import Refusal, RequestHead, Response
from tercet.gateway.server.listener import Accepted
from tercet.schema.api import Handles
from tercet.schema.errors import InvalidParams, LimitExceeded, RateExceeded, TercetError, sole_error
from tercet.schema.json import Json, JsonObject, check_json

KEEPALIVE_SECONDS = 15
ENVELOPE_DEPTH = 8
"""The levels of a body above a value of a tool's."""
CUT_OFF = "The stream was cut off, and the work goes on: resume it"
_STATUSES = {"not_found": 404, "forbidden": 403, "conflict": 409, "limit_exceeded": 413, "unavailable": 503}


class _Sessions(Handles):
    def __init__(self, caller: Caller) -> None:
        self._transport = caller.backend


async def answer_chat(accepted: Accepted, caller: Caller, head: RequestHead, route: str) -> Response | None:
    _, name, agent, *rest = map(unquote, route.rstrip("/").split("/") + [""] * (route.rstrip("/").count("/") < 2))
    locations, protocol = caller.backend.locations, ai_sdk if name == "ai-sdk" else ag_ui
    if agent not in (agents := caller.backend.agents):
        others = " (users reach the first agent, and those with for_users=True)" * (caller.identity.user is not None)
        raise Refusal(
            404, f"there is no agent {agent!r:.80}: use /{name}/AGENT with one of {', '.join(agents)}{others}"
        )

    def chat(id: str) -> Chat:
        sessions = _Sessions(caller)  # type: ignore[abstract]  # `verb` gives its methods their bodies.
        return Chat(sessions, caller.identity.user, agent, id, locations.redactor)

    can_reset = ai_sdk.can_reset_steps(head.headers)
    stream: ai_sdk.Stream | ag_ui.Stream
    try:
        # The AI SDK puts a chat's id into the path as it is, slashes and all.
        match head.method, rest:
            case "POST", []:
                body = await _read_body(accepted, caller, head)
                if protocol is ai_sdk:
                    asked = parse(body, ai_sdk.Body)
                    await (stream := ai_sdk.Stream(chat(asked.id), can_reset=can_reset)).submit(asked)
                else:
                    run = parse(body, ag_ui.Body)
                    await (stream := ag_ui.Stream(chat(run.thread_id))).submit(run)
            case "POST", [*id, "stop"] if id:
                return Response(200, orjson.dumps(await _stop(chat("/".join(id)))), "application/json")
            case "GET", [*id, "stream"] if id and protocol is ai_sdk:
                if not await (stream := ai_sdk.Stream(chat("/".join(id)), can_reset=can_reset)).resume():
                    return Response(204)
            case "GET", [*id, "messages"] if id and protocol is ai_sdk:
                await _send_messages(accepted, chat("/".join(id)))
                return None
            case _:
                others = ", GET …/ID/stream, GET …/ID/messages" * (protocol is ai_sdk)
                raise Refusal(
                    404 if rest else 405, f"this takes POST /{name}/AGENT{others} and POST …/ID/stop", {"Allow": "POST"}
                )
    except RateExceeded as error:
        raise Refusal(429, str(error), {"Retry-After": str(error.seconds)}) from None
    except TercetError as error:
        raise Refusal(_STATUSES.get(error.type, 400), caller.message_of(error)) from None
    await _send_events(accepted, caller, protocol, stream)
    return None


async def _read_body(accepted: Accepted, caller: Caller, head: RequestHead) -> Json:
    """Under the limits of `/rpc`."""
    data, max_depth = await accepted.exchange.read_body(head), caller.backend.settings.max_json_depth + ENVELOPE_DEPTH
    if caller.identity.user:
        await caller.users.admit(caller.identity, caller.backend, len(data))
    caller.identity.check_not_ended()
    try:
        body = await rpc.read_json(data.decode(), max_depth)
    except LimitExceeded as error:
        raise LimitExceeded(str(error).replace("params", "the body")) from None
    except (ValueError, RecursionError) as error:
        raise InvalidParams(f"the body is not JSON: {error}") from None
    check_json(body, "the body", max_depth)
    return body


async def _stop(chat: Chat) -> JsonObject:
    if not (await chat.exists() and await chat.session.interrupt()):
        return {"interrupted": False}
    if (await chat.session.get()).status not in ("running", "waiting") or not await is_stopping(chat.session):
        return {"interrupted": True}
    waits = await blocking_waits(chat.sessions, chat.session.id)
    return {"interrupted": True, "waiting": Blocked.in_stop(waits).message}


async def _send_messages(accepted: Accepted, chat: Chat) -> None:
    """It holds one page of messages at a time."""
    await chat.exists()  # While an error can still be the status.
    async with accepted.exchange.streaming({"Content-Type": "application/json"}) as body:
        with accepted.reading, suppress(TercetError):
            async with aclosing(ai_sdk.messages_json(chat)) as pieces:
                async for piece in pieces:
                    await body.write(piece)
            return
        raise trio.BrokenResourceError


async def _send_events(
    accepted: Accepted, caller: Caller, protocol: ModuleType, stream: ai_sdk.Stream | ag_ui.Stream
) -> None:
    """A client that leaves stops nothing. One that is left is told, or it would take the end for a success."""

    def send(event: JsonObject) -> Awaitable[None]:
        return body.write(b"data: %b\n\n" % orjson.dumps(event))

    def offer(event: JsonObject) -> bool:
        return body.offer(b"data: %b\n\n" % orjson.dumps(event))

    async def watch() -> None:
        while True:
            with trio.move_on_after(KEEPALIVE_SECONDS):
                await accepted.exchange.wait_hung_up()
                raise trio.BrokenResourceError
            await body.write(b": waiting\n\n")

    headers = {"Content-Type": "text/event-stream", "X-Accel-Buffering": "no", **protocol.HEADERS}
    failure: JsonObject | None = stream.failure("unavailable", CUT_OFF)
    async with accepted.exchange.streaming(headers) as body, trio.open_nursery() as nursery:
        nursery.start_soon(watch)
        with accepted.reading:
            try:
                await stream.run(send, offer)
                failure = None
            except* TercetError as errors:
                error = sole_error(errors)
                assert isinstance(error, TercetError)
                failure = stream.failure(error.type, caller.message_of(error))
        if failure:
            await send(failure)
        await body.write(protocol.LAST_LINE)
        nursery.cancel_scope.cancel()
