"""The routes of the web front ends: `/ai-sdk/AGENT` and `/ag-ui/AGENT`, which answer with server-sent events."""

from types import ModuleType
from urllib.parse import unquote

import orjson
import trio

from tercet.gateway.front_ends import ag_ui, ai_sdk
from tercet.gateway.front_ends.chats import Chat, parse
from tercet.gateway.server.access import Caller
from tercet.gateway.server.http import Refusal, RequestHead, Response
from tercet.gateway.server.listener import Accepted
from tercet.schema.api import Handles
from tercet.schema.errors import TercetError, sole_error
from tercet.schema.json import JsonObject

KEEPALIVE_SECONDS = 15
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
        return Chat(sessions, caller.identity.user, agent, id, locations.redactor.result)

    try:
        match head.method, rest:
            case "POST", []:
                data = await accepted.exchange.read_body(head)
                caller.identity.check_not_ended()
                body = parse(data, protocol.Body)
                stream = protocol.Stream(chat(body.id if protocol is ai_sdk else body.thread_id))
                await stream.submit(body)
            case "POST", [id, "stop"]:
                stopped = chat(id)
                is_stopped = await stopped.exists() and await stopped.session.interrupt()
                return Response(200, orjson.dumps({"interrupted": is_stopped}), "application/json")
            case "GET", [id, "stream"] if protocol is ai_sdk:
                if not await (stream := ai_sdk.Stream(chat(id))).resume():
                    return Response(204)
            case "GET", [id, "messages"] if protocol is ai_sdk:
                return Response(200, orjson.dumps(await ai_sdk.messages_of(chat(id))), "application/json")
            case _:
                others = ", GET …/ID/stream, GET …/ID/messages" * (protocol is ai_sdk)
                raise Refusal(
                    404 if rest else 405, f"this takes POST /{name}/AGENT{others} and POST …/ID/stop", {"Allow": "POST"}
                )
    except TercetError as error:
        raise Refusal(_STATUSES.get(error.type, 400), caller.message_of(error)) from None
    await _send_events(accepted, caller, protocol, stream)
    return None


async def _send_events(
    accepted: Accepted, caller: Caller, protocol: ModuleType, stream: ai_sdk.Stream | ag_ui.Stream
) -> None:
    """A client that leaves stops nothing. One that is left is told, or it would take the end for a success."""
    exchange, writing, last = accepted.exchange, trio.StrictFIFOLock(), stream.failure("unavailable", CUT_OFF)
    is_whole = False

    async def write(data: bytes) -> None:
        async with writing:
            await exchange.write(data)

    async def send(event: JsonObject) -> None:
        await write(b"data: %b\n\n" % orjson.dumps(event))

    async def keep_alive() -> None:
        while True:
            await trio.sleep(KEEPALIVE_SECONDS)
            await write(b": waiting\n\n")

    async def watch() -> None:
        await exchange.wait_hung_up()
        raise trio.BrokenResourceError

    await exchange.begin({"Content-Type": "text/event-stream", "X-Accel-Buffering": "no", **protocol.HEADERS})
    with accepted.reading:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(keep_alive)
            nursery.start_soon(watch)
            try:
                await stream.run(send)
                is_whole = True
            except* TercetError as errors:
                error = sole_error(errors)
                assert isinstance(error, TercetError)
                last = stream.failure(error.type, caller.message_of(error))
            nursery.cancel_scope.cancel()
    if not is_whole:
        await send(last)
    await exchange.write(protocol.LAST_LINE, is_last=True)
