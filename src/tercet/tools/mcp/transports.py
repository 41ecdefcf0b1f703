"""The two ways to reach an MCP server: Streamable HTTP, and a program's standard streams."""

import json
import logging
import os
import signal
import subprocess
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING

import anyio
import httpx2
import mcp.types
import trio
from anyio.streams.memory import MemoryObjectReceiveStream, MemoryObjectSendStream
from mcp.client.stdio import get_default_environment
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.message import SessionMessage

from tercet.models.providers.connections import is_local
from tercet.schema.errors import Unavailable
from tercet.schema.json import valid_text

if TYPE_CHECKING:
    from mcp.client._transport import TransportStreams

    from tercet.tools.mcp.server import McpServer

EXIT_GRACE_SECONDS = 1.0
MAX_MESSAGE_BYTES = 16 * 2**20
_SHORTEST_SECRET = 8

# It leads the server's process group, and reads a pipe that ends when Tercet does, however that happens.
_GUARD = "trap '' TERM HUP INT; read _; kill -TERM 0; sleep 1; kill -KILL 0"

logger = logging.getLogger("tercet.location.mcp")


def one_line(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text[:300]).strip()


class Refusal(httpx2.RequestError):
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
async def over_http(server: "McpServer") -> AsyncIterator["TransportStreams"]:
    async def check(response: httpx2.Response) -> None:
        # The client reports all of these alike, and takes any refusal of its first probe to mean an older server.
        probe = response.request.headers.get("mcp-method") == "server/discover"
        if response.status_code in (401, 403, 429, 502, 503, 504) and not probe:
            raise Refusal(response.status_code)
        if response.status_code in (400, 410) and "mcp-session-id" in response.request.headers:
            # The specification says 404 for a session that is gone, and many servers say 400.
            assert isinstance(response.stream, httpx2.AsyncByteStream)
            response.stream = _BoundedBody(response.stream)
            said = (await response.aread()).lower()
            if b"session" in said or b"initializ" in said or b"jsonrpc" not in said:
                response.status_code = 404
            return
        streamed = response.headers.get("content-type", "").lower().startswith("text/event-stream")
        if not streamed and isinstance(response.stream, httpx2.AsyncByteStream):
            response.stream = _BoundedBody(response.stream)

    url = httpx2.URL(str(server.url))
    async with (
        httpx2.AsyncClient(
            headers={"Accept-Encoding": "identity", **server.headers},
            timeout=httpx2.Timeout(None, connect=30),
            # A call that fails on a reused connection may or may not have arrived, which would make it ambiguous.
            limits=httpx2.Limits(max_connections=1000, max_keepalive_connections=0),
            event_hooks={"response": [check]},
            mounts={f"all://{url.netloc.decode()}": None} if is_local(url.host) else {},
        ) as http,
        streamable_http_client(
            str(server.url), http_client=http, max_sse_event_size=MAX_MESSAGE_BYTES, keep_open_on_network_error=True
        ) as streams,
    ):
        yield streams


@asynccontextmanager
async def over_stdio(server: "McpServer", lose: Callable[[str], None]) -> AsyncIterator["TransportStreams"]:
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
            for line in filter(None, map(one_line, text.splitlines())):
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
