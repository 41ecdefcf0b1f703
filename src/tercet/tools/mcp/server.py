"""An MCP server as a source of tools. The connection comes and goes; this is what stays."""

import hashlib
import importlib
import importlib.util
import logging
import os
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, NoReturn
from urllib.parse import urlsplit

import trio
from attrs import define, evolve, field

from tercet.models.model import ToolSpec
from tercet.models.schemas import plain_object
from tercet.schema.errors import InvalidParams, TercetError, Unavailable
from tercet.schema.json import JsonObject, check_json
from tercet.tools.output import Output
from tercet.tools.tool import Scope, Tool, ToolContext, ToolError, ToolSource

if TYPE_CHECKING:
    from tercet.tools.mcp.client import Connection

FIRST_LIST_WAIT_SECONDS = 15
RELIST_WAIT_SECONDS = 2
RESTART_WAIT_SECONDS = 10
MAX_NAME_CHARACTERS = 64
MAX_DESCRIPTION_CHARACTERS = 8000

logger = logging.getLogger("tercet.location.mcp")


@define
class _Link:
    """What is known of a server during one `trio.run`."""

    first_list_deadline: float
    connection: "Connection | None" = None
    why_down: str = "it has not connected yet"
    tried: trio.Event = field(factory=trio.Event)
    up: trio.Event = field(factory=trio.Event)
    running: trio.Lock = field(factory=trio.Lock)
    listed: tuple[ToolSpec, ...] = ()
    instructions: str = ""
    tools: tuple[Tool, ...] = ()


@define(eq=False)
class McpServer(ToolSource):
    """The tools of an MCP server. Put it in `Agent(tools=[...])`, and give either `command` or `url`.

    The runtime connects to it, and connects again if it goes away. Its tools ask for approval unless a rule allows
    them.

    Attributes:
        name: A letter and up to 31 letters, digits, `_` or `-`. The model sees each tool as `NAME_TOOL`.
        command: A program and its arguments, to start and speak to on its standard streams.
        url: The address of a Streamable HTTP endpoint.
        env: With `command`, environment variables for the program. It inherits only a few basic ones, such as `PATH`.
        headers: With `url`, headers for each request, such as `Authorization`.
        cwd: With `command`, the directory that the program runs in.
        timeout: The most seconds to wait for one call.

    Raises:
        InvalidParams: A value is wrong, or Tercet was installed without its `mcp` extra.
    """

    _is_server = True
    name: str
    command: Sequence[str] | None = field(default=None, kw_only=True, repr=False)
    url: str | None = field(default=None, kw_only=True, repr=False)
    env: Mapping[str, str] = field(factory=dict, kw_only=True, repr=False)
    headers: Mapping[str, str] = field(factory=dict, kw_only=True, repr=False)
    cwd: str | os.PathLike[str] | None = field(default=None, kw_only=True, repr=False)
    timeout: float = field(default=120, kw_only=True, repr=False)
    _links: trio.lowlevel.RunVar[_Link] = field(init=False, repr=False, factory=lambda: trio.lowlevel.RunVar("mcp"))

    def __attrs_post_init__(self) -> None:
        if not isinstance(self.name, str) or not re.fullmatch(r"[A-Za-z][A-Za-z0-9_-]{0,31}", self.name):
            raise InvalidParams(
                f"an MCP server's name must be a letter and up to 31 of A-Z a-z 0-9 _ -, not {self.name!r:.60}"
            )
        if mistake := _mistake(self):
            raise InvalidParams(f"the MCP server {self.name!r} {mistake}")
        if importlib.util.find_spec("mcp") is None:
            raise InvalidParams(f"the MCP server {self.name!r} needs a package: install Tercet with its `mcp` extra")

    async def run(self, ready: Callable[[], None]) -> NoReturn:
        """Hold one connection to the server. The runtime calls this. Cancelling it ends the server's process.

        Args:
            ready: Called once `tools` may be used.

        Raises:
            Unavailable: The connection failed or has ended.
        """
        link = self._link()
        ready()

        def connected(connection: "Connection") -> None:
            link.connection, link.why_down = connection, "it has stopped"
            self._adopt(link, connection)
            link.up.set()
            link.tried.set()

        # Runtimes that share this server share one connection, and the next takes over when its holder stops.
        async with link.running:
            try:
                await trio.to_thread.run_sync(
                    importlib.import_module, "tercet.tools.mcp.client", abandon_on_cancel=True
                )
                from tercet.tools.mcp.client import Connection

                link.why_down = await Connection(self).run(connected)
            except ImportError as error:
                link.why_down = f"the mcp package is not usable ({error}): install Tercet with its `mcp` extra"
            finally:
                link.connection = None
            link.tried.set()
        raise Unavailable(f"the MCP server {self.name!r} is unavailable: {link.why_down}")

    async def tools(self) -> Sequence[Tool]:
        """List the server's tools. It waits a little for the first connection, or for a list that is being renewed.

        Returns:
            The tools that were last listed, or none if the server has not answered yet.
        """
        link = self._link()
        with trio.move_on_at(link.first_list_deadline):
            await link.tried.wait()
        if connection := link.connection:
            with trio.move_on_after(RELIST_WAIT_SECONDS):
                await connection.settled()
            self._adopt(link, connection)
        return link.tools

    def _link(self) -> _Link:
        try:
            return self._links.get()
        except LookupError:
            self._links.set(_Link(trio.current_time() + FIRST_LIST_WAIT_SECONDS))
            return self._links.get()

    def _adopt(self, link: _Link, connection: "Connection") -> None:
        listed, instructions = connection.tools, connection.instructions.strip()[:MAX_DESCRIPTION_CHARACTERS]
        if (listed, instructions) == (link.listed, link.instructions):
            link.listed = listed
            return
        names = _names(self.name, [spec.name for spec in listed])
        tools = [self._tool(names[spec.name], spec) for spec in listed if self._is_sendable(spec)]
        # They are the server's words, so they go with its tools, and not into the agent's own instructions.
        if tools and instructions:
            about = f"{tools[0].spec.description}\n\nAbout all of the tools named {self.name}_*:\n{instructions}"
            tools[0] = evolve(tools[0], spec=evolve(tools[0].spec, description=about.lstrip()))
        link.listed, link.instructions, link.tools = listed, instructions, tuple(tools)

    def _is_sendable(self, spec: ToolSpec) -> bool:
        """One schema that cannot be encoded would fail every request of every session."""
        try:
            check_json(spec.parameters, "its schema")
        except TercetError as error:
            logger.warning("The tool %.80r of the MCP server %r is left out: %s", spec.name, self.name, error)
            return False
        return True

    def _tool(self, name: str, listed: ToolSpec) -> Tool:
        async def call(arguments: JsonObject, context: ToolContext, scope: Scope) -> Output:
            return await (await self._connection()).call(listed.name, arguments)

        spec = ToolSpec(name, listed.description[:MAX_DESCRIPTION_CHARACTERS], plain_object(listed.parameters))
        # The server's hints that a tool is read-only or idempotent are only its word, so they loosen nothing.
        return Tool(spec=spec, run=call, permission="ask", timeout=self.timeout + RESTART_WAIT_SECONDS + 1)

    async def _connection(self) -> "Connection":
        link = self._link()
        with trio.move_on_after(RESTART_WAIT_SECONDS):
            while True:
                if connection := link.connection:
                    with trio.move_on_after(RELIST_WAIT_SECONDS):
                        await connection.settled()
                    if connection.why_lost is None:
                        return connection
                    if connection is not link.connection:
                        continue
                if link.up.is_set():
                    link.up = trio.Event()
                await link.up.wait()
        raise ToolError(f"The MCP server {self.name!r} is unavailable, so the call did not run: {link.why_down}")


def _names(server: str, tools: Sequence[str]) -> dict[str, str]:
    """Names that every provider accepts. None depends on the order of the list, since permissions go by name."""
    plain = {tool: f"{server}_{re.sub(r'[^A-Za-z0-9_-]', '_', tool)}" for tool in tools}
    uses = Counter(plain.values())
    names = {}
    for tool, name in plain.items():
        if len(name) > MAX_NAME_CHARACTERS or (uses[name] > 1 and name != f"{server}_{tool}"):
            digest = hashlib.sha256(tool.encode()).hexdigest()[:8]
            name = f"{name[: MAX_NAME_CHARACTERS - 9]}_{digest}"
        names[tool] = name
    return names


def _mistake(server: McpServer) -> str | None:
    """No message shows a value, since any may hold a secret."""
    if (server.command is None) == (server.url is None):
        return "needs either a command or a url"
    if type(server.timeout) not in (int, float) or not 0 < server.timeout < float("inf"):
        return "needs a timeout that is a positive number of seconds"
    if server.url is not None:
        if server.env or server.cwd is not None:
            return "has a url, so env and cwd would do nothing: remove them"
        if not _is_address(server.url):
            return "needs a url like https://example.com/mcp, with any credentials in headers"
        if not _pairs_match(server.headers, r"[A-Za-z0-9!#$%&'*+.^_`|~-]+", r"([!-~]([ -~]*[!-~])?)?"):
            return "needs headers whose names and values are ASCII text, with no line break or outer space"
        return None
    command = server.command
    if server.headers:
        return "has a command, so headers would do nothing: remove them"
    if not isinstance(command, list | tuple) or not all(isinstance(part, str) and "\0" not in part for part in command):
        return 'needs a command that is a list of strings, like ["program", "argument"]'
    if not command or not command[0]:
        return "has an empty command: name a program"
    if not _pairs_match(server.env, r"[^=\0]+", r"[^\0]*"):
        return "needs an env whose names and values are strings"
    if server.cwd is not None and not isinstance(server.cwd, str | os.PathLike):
        return "needs a cwd that is a path"
    return None


def _is_address(url: object) -> bool:
    if not isinstance(url, str) or not url.isprintable() or " " in url:
        return False
    try:
        parts = urlsplit(url)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0 and not parts.username
    except ValueError:
        return False


def _pairs_match(pairs: object, name: str, value: str) -> bool:
    return isinstance(pairs, Mapping) and all(
        isinstance(text, str) and re.fullmatch(pattern, text)
        for pair in pairs.items()
        for pattern, text in zip((name, value), pair, strict=True)
    )
