"""What an editor brings to the sessions of one directory: its MCP servers and its buffers."""

import logging
import os
import re
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeAlias

import msgspec
import trio
from attrs import evolve, frozen

from tercet.agents.secrets import given_to_servers
from tercet.cli.buffers import EditorWorkspace
from tercet.runtime.core import Core
from tercet.schema.errors import InvalidParams, Unavailable
from tercet.schema.json import JsonObject
from tercet.tools.mcp.server import McpServer
from tercet.workspace.local import LocalWorkspace
from tercet.workspace.workspace import WorkspaceError

Ask: TypeAlias = Callable[[str, JsonObject], Awaitable[Any]]

READ_TIMEOUT_SECONDS = 20
FIRST_RESTART_SECONDS, LAST_RESTART_SECONDS = 0.2, 30
logger = logging.getLogger("tercet.tools")


class EditorError(Exception):
    """The editor has answered a request with an error."""


class Variable(msgspec.Struct, frozen=True):
    name: str
    value: str


class ServerSettings(msgspec.Struct, frozen=True):
    name: str
    command: str | None = None
    args: tuple[str, ...] = ()
    env: tuple[Variable, ...] = ()
    url: str | None = None
    headers: tuple[Variable, ...] = ()


class FileAbilities(msgspec.Struct, rename="camel", frozen=True):
    read_text_file: bool = False
    write_text_file: bool = False


@frozen
class Opened:
    """A session as the editor opened it. `cwd` is as the editor spells it, which may be through a link."""

    session_id: str
    cwd: str
    servers: Sequence[ServerSettings]


class Project:
    """It has the servers of the session that was last opened or prompted in it."""

    def __init__(self, core: Core, directory: str, abilities: FileAbilities, ask: Ask, nursery: trio.Nursery) -> None:
        self._core, self._directory, self._abilities, self._ask, self._nursery = (
            core,
            directory,
            abilities,
            ask,
            nursery,
        )
        self._location = core.locations.get(directory, None)
        self._servers: dict[ServerSettings, McpServer | None] = {}
        self._opened: Opened | None = None

    def serve(self, opened: Opened) -> None:
        before, self._opened = self._opened, opened
        if before is not None and before.servers == opened.servers:
            return
        servers = {server.name: server for each in opened.servers if (server := self._server(each))}
        agents, files = dict(self._core.locations.agents), self._location.files
        for name in self._core.locations.offered:
            own = agents[name].tools
            more = [server for server in servers.values() if all(tool.name != server.name for tool in own)]
            agents[name] = evolve(agents[name], tools=(*own, *more)) if more else agents[name]
        self._core.secrets |= given_to_servers(agents.values())
        if self._abilities.read_text_file and type(files) is LocalWorkspace:
            files = EditorWorkspace(files, self)
        self._location.adapt(agents, files)

    async def read(self, real: str) -> str | None:
        with trio.move_on_after(READ_TIMEOUT_SECONDS):
            try:
                answer = await self._ask("fs/read_text_file", self._about(real))
            except EditorError:
                return None
            text = answer.get("content") if isinstance(answer, dict) else None
            return text if isinstance(text, str) else None
        raise WorkspaceError(f"The editor did not say whether {real} has unsaved changes.")

    async def write(self, real: str, text: str) -> None:
        if not self._abilities.write_text_file:
            raise WorkspaceError(f"{real} is unchanged: it has unsaved changes in the editor. Ask the user to save it.")
        try:
            await self._ask("fs/write_text_file", self._about(real) | {"content": text})
        except EditorError as error:
            raise WorkspaceError(f"The editor did not change {real}: {error}") from None

    def _about(self, real: str) -> JsonObject:
        assert self._opened is not None
        root = os.path.join(os.path.realpath(self._opened.cwd), "")
        path = os.path.join(self._opened.cwd, real.removeprefix(root))
        return {"sessionId": self._opened.session_id, "path": path}

    def _server(self, given: ServerSettings) -> McpServer | None:
        if given not in self._servers:
            self._servers[given] = server = _mcp_server(given, self._directory)
            if server is not None:
                self._nursery.start_soon(_keep_running, server)
        return self._servers[given]


async def _keep_running(server: McpServer) -> None:
    delay = FIRST_RESTART_SECONDS
    while True:
        began = trio.current_time()
        try:
            await server.run(lambda: None)
        except Unavailable as error:
            logger.warning("%s", error)
        has_lasted = trio.current_time() - began > LAST_RESTART_SECONDS
        await trio.sleep(delay := FIRST_RESTART_SECONDS if has_lasted else min(2 * delay, LAST_RESTART_SECONDS))


def _mcp_server(given: ServerSettings, directory: str) -> McpServer | None:
    name = re.sub(r"^(?=[^A-Za-z]|$)", "mcp", re.sub(r"[^A-Za-z0-9_-]", "_", given.name))[:32]
    env, headers = ({each.name: each.value for each in pairs} for pairs in (given.env, given.headers))
    try:
        if given.command is None:
            return McpServer(name, url=given.url, headers=headers)
        return McpServer(name, command=[given.command, *given.args], env=env, cwd=directory)
    except InvalidParams as error:
        logger.warning("One of the editor's MCP servers is left out: %s", error)
        return None
