"""One connection to an MCP server, through the official client. Importing this module takes about a second."""

import json
import logging
import os
import signal
import subprocess
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING, NoReturn

import anyio
import httpx2
import mcp.types
import trio
from anyio.streams.memory import MemoryObjectReceiveStream, MemoryObjectSendStream
from mcp import Client
from mcp.client.stdio import get_default_environment
from mcp.client.streamable_http import streamable_http_client
from mcp.client.subscriptions import ListenNotSupportedError, SubscriptionLost
from mcp.shared.exceptions import ConnectionClosedError, MCPError, SessionNotFoundError
from mcp.shared.message import SessionMessage

from tercet.models.model import ToolSpec
from tercet.schema.attachments import attachment
from tercet.schema.errors import ToolInterrupted, Unavailable, sole_error
from tercet.schema.json import JsonObject, valid_text
from tercet.schema.messages import Attachment, ImagePart
from tercet.tools.output import Output
from tercet.tools.tool import ToolError

if TYPE_CHECKING:
    from mcp.client._transport import TransportStreams

    from tercet.tools.mcp.server import McpServer

CONNECT_TIMEOUT_SECONDS = 120
RELIST_SECONDS = 60
EXIT_GRACE_SECONDS = 1.0
MAX_MESSAGE_BYTES = 16 * 2**20
MAX_TOOLS = 1000
_SHORTEST_SECRET = 8

# It leads the server's process group, and reads a pipe that ends when Tercet does, however that happens.
_GUARD = "trap '' TERM HUP INT; read _; kill -TERM 0; sleep 1; kill -KILL 0"

logger = logging.getLogger("tercet.location.mcp")


class Connection:
    """`tools` has the server's own names. Once `why_lost` is set, the connection is of no more use."""

    _client: Client

    def __init__(self, server: "McpServer") -> None:
        self.tools: tuple[ToolSpec, ...] = ()
        self.why_lost: str | None = None
        self._server = server
        self._scope = trio.CancelScope()
        self._doubted = trio.Event()
        self._settled = trio.Event()

    async def run(self, connected: Callable[["Connection"], None]) -> str:
        """Connects, calls `connected`, and keeps the tool list fresh until the connection ends. Returns why it did."""
        transport = _stdio(self._server, self.lose) if self._server.command else _http(self._server)
        # An answer that misses its own output schema still reports an effect that happened.
        self._client = Client(transport, message_handler=self._hear, cache=None, validate_tool_results=False)
        self._scope.relative_deadline = CONNECT_TIMEOUT_SECONDS
        try:
            with self._scope:
                async with self._client, trio.open_nursery() as nursery:
                    nursery.start_soon(self._listen)
                    self.tools = await self._list_tools()
                    self._scope.deadline = float("inf")
                    connected(self)
                    await self._keep_fresh()
            self.lose(f"it did not answer within {CONNECT_TIMEOUT_SECONDS} s")
        except Exception as error:
            self.lose(_explain(error))
        finally:
            self.lose("it was stopped")
        return str(self.why_lost)

    def lose(self, why: str) -> None:
        self.why_lost = self.why_lost or why
        self._scope.cancel()
        self._settled.set()

    async def settled(self) -> None:
        """Waits while there is doubt whether the tool list is right, or the server still there."""
        await self._settled.wait()

    async def call(self, tool: str, arguments: JsonObject) -> Output:
        """Sends one call, once. Cancelling it asks the server to stop, which the server may not do."""
        server = f"The MCP server {self._server.name!r}"
        try:
            with trio.fail_after(self._server.timeout):
                result = await self._client.call_tool(tool, arguments)
        except trio.TooSlowError:
            raise ToolError(f"{server} gave no answer in {self._server.timeout:g} s. The call may have run.") from None
        except SessionNotFoundError:
            self.lose("it has forgotten the session")
            raise ToolError(f"{server} had ended its session, so the call did not run. Try again.") from None
        except ConnectionClosedError as error:
            self._doubt()
            if _never_arrived(error):
                raise ToolError(f"{server} is unavailable, so the call did not run: {_explain(error)}") from None
            raise ToolInterrupted(f"{server} went away during the call") from None
        except MCPError as error:
            raise ToolError(f"{server} answered with an error: {error.message}") from None
        except ValueError:
            raise ToolError(f"{server} gave an answer that is not valid MCP. The call may have run.") from None
        parts = _result_parts(result)
        text = "\n".join(part for part in parts if isinstance(part, str))
        if result.is_error:
            raise ToolError(text or f"{server} reported an error, and no reason.")
        return text if all(isinstance(part, str) for part in parts) else parts

    def _doubt(self) -> None:
        self._doubted.set()
        if self._settled.is_set() and self.why_lost is None:
            self._settled = trio.Event()

    async def _hear(self, message: object) -> None:
        if isinstance(message, mcp.types.ToolListChangedNotification):
            self._doubt()

    async def _listen(self) -> None:
        """From protocol 2026-07-28 on, a server announces changes only to those who ask, and replays none."""
        tools = self._client.server_capabilities.tools
        with suppress(ListenNotSupportedError, MCPError):
            while tools and tools.list_changed:
                with suppress(SubscriptionLost, ConnectionClosedError):
                    async with self._client.listen(tools_list_changed=True) as changes:
                        self._doubt()
                        async for _ in changes:
                            self._doubt()
                self._doubt()
                await trio.sleep(RELIST_SECONDS)

    async def _keep_fresh(self) -> NoReturn:
        """Listing again is also how a server that hangs, or that went away between requests, is found out."""
        while True:
            if not self._doubted.is_set():
                self._settled.set()
            with trio.move_on_after(RELIST_SECONDS):
                await self._doubted.wait()
            self._doubted = trio.Event()
            # A server that does one thing at a time answers only after the call that it is busy with.
            try:
                with trio.fail_after(self._server.timeout + RELIST_SECONDS):
                    self.tools = await self._list_tools()
            except Exception as error:
                # Closing can take seconds, during which no call may be sent.
                self.lose(_explain(error))
                raise

    async def _list_tools(self) -> tuple[ToolSpec, ...]:
        if self._client.server_capabilities.tools is None:
            return ()
        tools: dict[str, ToolSpec] = {}
        cursor = None
        for _ in range(MAX_TOOLS):
            page = await self._client.list_tools(cursor=cursor)
            for tool in page.tools:
                tools[tool.name] = ToolSpec(tool.name, tool.description or tool.title or "", tool.input_schema)
            if len(tools) > MAX_TOOLS:
                break
            if not (cursor := page.next_cursor):
                return tuple(tools.values())
        raise Unavailable(f"its list of tools does not end within {MAX_TOOLS:,} tools or pages")


def _result_parts(result: mcp.types.CallToolResult) -> list[str | Attachment]:
    parts = [_part(block) for block in result.content]
    # Servers are meant to repeat structured content as text, and the model need not read it twice.
    if result.structured_content is not None and not any(block.type == "text" for block in result.content):
        parts.append(json.dumps(result.structured_content, ensure_ascii=False))
    return parts


def _part(block: mcp.types.ContentBlock) -> str | Attachment:
    match block:
        case mcp.types.TextContent():
            return block.text
        case mcp.types.ResourceLink():
            return f"[link to {block.name}: {block.uri}]"
        case mcp.types.EmbeddedResource(resource=mcp.types.TextResourceContents() as resource):
            return f"[resource {resource.uri}]\n{resource.text}"
        case mcp.types.ImageContent():
            return ImagePart(block.mime_type, block.data)
        case mcp.types.EmbeddedResource(resource=mcp.types.BlobResourceContents(mime_type=str(kind)) as resource):
            return attachment(kind, resource.blob, str(resource.uri).rpartition("/")[2][:200])
        case mcp.types.EmbeddedResource():
            return f"[binary resource {block.resource.uri}, not shown]"
        case _:
            return f"[{block.type} of type {block.mime_type}, not shown]"


def _explain(group: BaseException) -> str:
    """One line without the URL or a header, either of which may hold a secret."""
    error = sole_error(group)
    if isinstance(error, ConnectionClosedError) and error.__cause__:
        error = error.__cause__
    match error:
        case Unavailable() | MCPError() | _Refusal():
            return _one_line(str(error))
        case httpx2.ConnectError():
            return f"cannot connect ({_one_line(str(error))}): check its url, and that it is running"
        case trio.TooSlowError():
            return "it has stopped answering"
        case _:
            return f"the connection failed with {type(error).__name__}"


def _one_line(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text[:300]).strip()


def _never_arrived(error: ConnectionClosedError) -> bool:
    """The same causes also end the attempts to resume an answer, and then the message differs."""
    cause = error.__cause__
    refused = isinstance(cause, _Refusal) and cause.status < 500
    unreached = isinstance(cause, httpx2.ConnectError | httpx2.ConnectTimeout)
    return (refused or unreached) and error.message.startswith("HTTP request failed")


class _Refusal(httpx2.RequestError):
    def __init__(self, status: int) -> None:
        super().__init__(f"it answered HTTP {status}{': check its headers' if status in (401, 403) else ''}")
        self.status = status


class _BoundedBody(httpx2.AsyncByteStream):
    def __init__(self, body: httpx2.AsyncByteStream) -> None:
        self._body = body

    async def __aiter__(self) -> AsyncIterator[bytes]:
        size = 0
        async for chunk in self._body:
            if (size := size + len(chunk)) > MAX_MESSAGE_BYTES:
                raise httpx2.ReadError("the answer is too large")
            yield chunk

    async def aclose(self) -> None:
        await self._body.aclose()


@asynccontextmanager
async def _http(server: "McpServer") -> AsyncIterator["TransportStreams"]:
    async def check(response: httpx2.Response) -> None:
        # The client reports all of these alike, and takes any refusal of its first probe to mean an older server.
        probe = response.request.headers.get("mcp-method") == "server/discover"
        if response.status_code in (401, 403, 429, 502, 503, 504) and not probe:
            raise _Refusal(response.status_code)
        streamed = response.headers.get("content-type", "").lower().startswith("text/event-stream")
        if not streamed and isinstance(response.stream, httpx2.AsyncByteStream):
            response.stream = _BoundedBody(response.stream)

    async with (
        httpx2.AsyncClient(
            headers={"Accept-Encoding": "identity", **server.headers},
            timeout=httpx2.Timeout(None, connect=30),
            # A call that fails on a reused connection may or may not have arrived, which would make it ambiguous.
            limits=httpx2.Limits(max_connections=1000, max_keepalive_connections=0),
            event_hooks={"response": [check]},
        ) as http,
        streamable_http_client(
            str(server.url), http_client=http, max_sse_event_size=MAX_MESSAGE_BYTES, keep_open_on_network_error=True
        ) as streams,
    ):
        yield streams


@asynccontextmanager
async def _stdio(server: "McpServer", lose: Callable[[str], None]) -> AsyncIterator["TransportStreams"]:
    """The client's own stdio transport cannot say how a server ended, and leaves it running if Tercet is killed."""
    to_client, incoming = anyio.create_memory_object_stream[SessionMessage | Exception]()
    outgoing, from_client = anyio.create_memory_object_stream[SessionMessage]()
    last_words = ""

    async def log(stderr: trio.abc.ReceiveStream) -> None:
        nonlocal last_words
        async for chunk in stderr:
            text = chunk.decode(errors="replace")
            for name, value in server.env.items():
                text = text.replace(value, f"${name}") if len(value) >= _SHORTEST_SECRET else text
            for line in filter(None, map(_one_line, text.splitlines())):
                logger.debug("MCP server %s: %s", server.name, line)
                last_words = f": {line}"

    async def watch(process: trio.Process) -> None:
        assert process.stdout and process.stderr

        async def read(stdout: trio.abc.ReceiveStream) -> None:
            await _read_lines(stdout, to_client)
            readers.cancel_scope.deadline = trio.current_time() + EXIT_GRACE_SECONDS

        # A server may close its output and live on, or exit and leave a child that holds its output open.
        async with trio.open_nursery() as readers:
            readers.start_soon(read, process.stdout)
            readers.start_soon(log, process.stderr)
            await process.wait()
            readers.cancel_scope.deadline = trio.current_time() + EXIT_GRACE_SECONDS
        how = "closed its output" if process.returncode is None else f"exited with status {process.returncode}"
        lose(f"it {how}{last_words}")

    with to_client, incoming, outgoing, from_client:
        async with _guarded_process(server) as process, trio.open_nursery() as nursery:
            assert process.stdin
            nursery.start_soon(watch, process)
            nursery.start_soon(_write_lines, from_client, process.stdin)
            yield incoming, outgoing
            nursery.cancel_scope.cancel()


@asynccontextmanager
async def _guarded_process(server: "McpServer") -> AsyncIterator[trio.Process]:
    """The server's process, in a group that is ended on the way out: end of input, then SIGTERM, then SIGKILL."""
    environment = get_default_environment()
    start = partial(trio.lowlevel.open_process, stdin=subprocess.PIPE)
    guard = await start(["/bin/sh", "-c", _GUARD], stdout=subprocess.DEVNULL, process_group=0, env=environment)
    process = None
    try:
        try:
            process = await start(
                list(server.command or ()),
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                process_group=guard.pid,
                env={**environment, **server.env},
                cwd=server.cwd,
            )
        except OSError as error:
            raise Unavailable(f"it cannot be started ({error}): check its command and cwd") from None
        yield process
    finally:
        with trio.CancelScope(shield=True):
            for ending in (signal.SIGTERM, signal.SIGKILL):
                if process and process.stdin:
                    await process.stdin.aclose()
                    with trio.move_on_after(EXIT_GRACE_SECONDS):
                        await process.wait()
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(guard.pid, ending)
            for child in filter(None, (process, guard)):
                for pipe in filter(None, (child.stdin, child.stdout, child.stderr)):
                    await pipe.aclose()
                with trio.move_on_after(EXIT_GRACE_SECONDS):
                    await child.wait()


async def _write_lines(messages: MemoryObjectReceiveStream[SessionMessage], stdin: trio.abc.SendStream) -> None:
    async for sent in messages:
        with suppress(trio.BrokenResourceError):
            await stdin.send_all(sent.message.model_dump_json(by_alias=True, exclude_unset=True).encode() + b"\n")


async def _read_lines(stdout: trio.abc.ReceiveStream, messages: MemoryObjectSendStream[SessionMessage]) -> None:
    pending = bytearray()
    async for chunk in stdout:
        pending += chunk
        if len(pending) > MAX_MESSAGE_BYTES:
            raise Unavailable(f"it sent a message of more than {MAX_MESSAGE_BYTES:,} bytes")
        if b"\n" not in chunk:
            continue
        *lines, pending = pending.split(b"\n")
        for line in lines:
            # Many servers print banners and logs among their messages.
            with suppress(ValueError, RecursionError, anyio.BrokenResourceError):
                await messages.send(SessionMessage(_parse_message(line)))


def _parse_message(line: bytearray) -> mcp.types.JSONRPCMessage:
    """A server that cuts its text may leave half a surrogate pair, which the client's own parser refuses."""
    text = line.decode(errors="replace")
    try:
        return mcp.types.jsonrpc_message_adapter.validate_json(text, by_name=False)
    except ValueError:
        mended = valid_text(json.dumps(json.loads(text), ensure_ascii=False))
        return mcp.types.jsonrpc_message_adapter.validate_json(mended, by_name=False)
