"""`tercet acp`: the Agent Client Protocol's JSON-RPC, on standard input and output."""

import itertools
import logging
import os
import sys
from contextlib import suppress
from typing import Any, BinaryIO

import msgspec
import orjson
import trio
from attrs import evolve

from tercet.cli import process
from tercet.cli.access import Embedded, Place, open_place
from tercet.cli.conversation import Wanted, open_session, take_up
from tercet.cli.options import Options
from tercet.cli.projects import EditorError, FileAbilities, Opened, Project, ServerSettings
from tercet.cli.terminal import Writer
from tercet.gateway.front_ends.acp import Content, Editor
from tercet.gateway.front_ends.chats import parse
from tercet.gateway.server.openrpc import version
from tercet.schema.errors import InvalidParams, NotFound, TercetError, sole_error
from tercet.schema.json import JsonObject

MAX_LINE_BYTES = 32 * 2**20
MAX_REQUESTS = 256
_CODES = {"invalid_params": -32602, "limit_exceeded": -32602, "not_found": -32002}
_CAPABILITIES = {
    "loadSession": True,
    "promptCapabilities": {"image": True, "embeddedContext": True},
    "mcpCapabilities": {"http": True},
}
logger = logging.getLogger("tercet.tools")


class _Abilities(msgspec.Struct):
    fs: FileAbilities = FileAbilities()


class _Greeting(msgspec.Struct, rename="camel"):
    client_capabilities: _Abilities | None = None


class _Opening(msgspec.Struct, rename="camel"):
    cwd: str
    mcp_servers: list[ServerSettings] = []
    session_id: str | None = None


class _Prompt(msgspec.Struct, rename="camel"):
    session_id: str
    prompt: list[Content] = []


def acp(options: Options) -> int:
    # Whatever a tool prints must not get among the messages.
    sys.stdout.flush()
    with os.fdopen(os.dup(1), "wb") as output:
        os.dup2(2, 1)
        return process.run(_Agent(options, os.fdopen(os.dup(0), "rb", buffering=0), output).run, options.loop)


class _Agent:
    """The store is opened for the first session, so that the editor is told of any failure."""

    def __init__(self, options: Options, input: BinaryIO, output: BinaryIO) -> None:
        self._options, self._input, self._output = options, input, trio.wrap_file(output)
        self._place: Place | None = None
        self._abilities = FileAbilities()
        self._projects: dict[str, Project] = {}
        self._opened: dict[str, tuple[Project, Opened]] = {}
        self._editors: dict[str, Editor] = {}
        self._unasked: dict[str, trio.CancelScope] = {}
        """For each loaded session, the telling of the work that it had under way."""
        self._answers: dict[object, trio.MemorySendChannel[Any]] = {}
        self._ids, self._writing, self._opening = itertools.count(1), trio.StrictFIFOLock(), trio.Lock()
        self._room, self._ended = trio.Semaphore(MAX_REQUESTS), trio.Event()

    async def run(self) -> int:
        async with trio.open_nursery() as self._holding:
            async with trio.open_nursery() as self._nursery:
                process.on_signals(lambda number: self._nursery.cancel_scope.cancel())
                await self._read()
                self._nursery.cancel_scope.relative_deadline = 0.5
            self._ended.set()
        return 0

    async def _read(self) -> None:
        pending = bytearray()
        while chunk := await trio.to_thread.run_sync(self._input.read, 2**20, abandon_on_cancel=True):
            pending += chunk
            if b"\n" in chunk:
                *lines, pending = pending.split(b"\n")
                for line in filter(bytearray.strip, lines):
                    await self._room.acquire()
                    await self._nursery.start(self._take, bytes(line))
            elif len(pending) > MAX_LINE_BYTES:
                raise InvalidParams(f"the editor sent a message of more than {MAX_LINE_BYTES:,} bytes")

    async def _take(self, line: bytes, task_status: trio.TaskStatus[None]) -> None:
        """It runs up to its first wait before the next line is taken, so a cancel cannot overtake its prompt."""
        task_status.started()
        message: Any = None
        with suppress(ValueError):
            message = orjson.loads(line)
        if not isinstance(message, dict):
            await self._send({"id": None, "error": {"code": -32700, "message": "a line must be one JSON object"}})
        elif "method" not in message:
            if (waiting := self._answers.pop(str(message.get("id")), None)) is not None:
                waiting.send_nowait(message)
        elif (reply := await self._reply(message["method"], message.get("params", {}))) and "id" in message:
            await self._send({"id": message["id"], **reply})
        self._room.release()

    async def _reply(self, method: object, params: object) -> JsonObject:
        try:
            match method:
                case "initialize":
                    self._abilities = (parse(params, _Greeting, "params").client_capabilities or _Abilities()).fs
                    about = {"name": "tercet", "version": version()}
                    return {"result": {"protocolVersion": 1, "agentCapabilities": _CAPABILITIES, "agentInfo": about}}
                case "session/new" | "session/load":
                    return {"result": await self._open(parse(params, _Opening, "params"), method == "session/load")}
                case "session/prompt":
                    asked = parse(params, _Prompt, "params")
                    self._unasked.pop(asked.session_id, trio.CancelScope()).cancel()
                    if found := self._opened.get(asked.session_id):
                        found[0].serve(found[1])
                    return {"result": {"stopReason": await self._editor(asked.session_id).prompt(asked.prompt)}}
                case "session/cancel":
                    await self._editor(parse(params, _Prompt, "params").session_id).cancel()
                    return {"result": {}}
            return {"error": {"code": -32601, "message": f"there is no method {method!r:.60}"}}
        except Exception as raised:
            if not isinstance(error := sole_error(raised), TercetError):
                raise
            return {"error": {"code": _CODES.get(error.type, -32603), "message": str(error)}}

    async def _open(self, given: _Opening, is_load: bool) -> JsonObject:
        if is_load and given.session_id is None:
            raise InvalidParams("`params.sessionId` is missing")
        async with self._opening:
            if self._place is None:
                self._place = await self._holding.start(self._hold)
        options = evolve(self._options, directory=self._options.directory or given.cwd)
        wanted = Wanted(given.session_id, must_exist=True) if is_load else Wanted(None)
        handle, session = await open_session(
            self._place, options, wanted, Writer(sys.stderr), directory=options.directory
        )
        editor = self._editors[handle.id] = Editor(
            self._place.sessions, handle.id, session.directory, self._notify, self._ask_user
        )
        if isinstance(self._place, Embedded):
            if session.directory not in self._projects:
                project = Project(self._place.core, session.directory, self._abilities, self._ask, self._servers)
                self._projects[session.directory] = project
            project, opened = self._projects[session.directory], Opened(handle.id, given.cwd, given.mcp_servers)
            self._opened[handle.id] = project, opened
            project.serve(opened)
        elif given.mcp_servers:
            logger.warning("The editor's MCP servers are not used: the server that owns the store has its own")
        await take_up(self._place, handle.id)
        if not is_load:
            return {"sessionId": handle.id}
        if turn := await editor.replay():
            self._unasked.pop(handle.id, trio.CancelScope()).cancel()
            scope = self._unasked[handle.id] = trio.CancelScope()

            async def go_on() -> None:
                with scope, suppress(TercetError):
                    await editor.follow(turn)

            self._nursery.start_soon(go_on)
        return {}

    async def _hold(self, task_status: trio.TaskStatus[Place]) -> None:
        """The editor's servers outlast the runtime, whose last calls may need them."""
        async with trio.open_nursery() as self._servers:
            try:
                async with open_place(self._options, executes=True, creates=True) as place:
                    task_status.started(place)
                    await self._ended.wait()
            finally:
                self._servers.cancel_scope.cancel()

    def _editor(self, id: str) -> Editor:
        if id not in self._editors:
            raise NotFound(f"the session {id!r:.130} is not open: load it first")
        return self._editors[id]

    async def _notify(self, method: str, params: JsonObject) -> None:
        await self._send({"method": method, "params": params})

    async def _ask(self, method: str, params: JsonObject) -> Any:
        id = next(self._ids)
        self._answers[str(id)], answer = trio.open_memory_channel[Any](1)
        try:
            await self._send({"id": id, "method": method, "params": params})
            reply = await answer.receive()
        finally:
            self._answers.pop(str(id), None)
        if (error := reply.get("error")) is not None:
            raise EditorError(str(error.get("message") if isinstance(error, dict) else error)[:500])
        return reply.get("result")

    async def _ask_user(self, method: str, params: JsonObject) -> Any:
        """An error is no consent."""
        with suppress(EditorError):
            return await self._ask(method, params)

    async def _send(self, message: JsonObject) -> None:
        async with self._writing:
            with suppress(BrokenPipeError), trio.CancelScope(shield=True):
                await self._output.write(orjson.dumps({"jsonrpc": "2.0", **message}) + b"\n")
                await self._output.flush()
