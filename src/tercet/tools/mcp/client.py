"""One connection to an MCP server, through the official client. Importing this module takes about a second."""

import json
import logging
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from typing import TYPE_CHECKING, NoReturn

import anyio
import httpx2
import mcp.types
import trio
from mcp import Client
from mcp.client.subscriptions import ListenNotSupportedError, SubscriptionLost
from mcp.shared.exceptions import ConnectionClosedError, MCPError, SessionNotFoundError
from mcp.shared.message import SessionMessage

from tercet.models.model import ToolSpec
from tercet.models.schemas import plain_object
from tercet.schema.attachments import attachment
from tercet.schema.errors import ToolInterrupted, Unavailable, sole_error
from tercet.schema.json import JsonObject
from tercet.schema.messages import Attachment, ImagePart
from tercet.tools.mcp.transports import Refusal, one_line, over_http, over_stdio
from tercet.tools.output import Output
from tercet.tools.tool import ToolError

if TYPE_CHECKING:
    from mcp.client._transport import TransportStreams

    from tercet.tools.mcp.server import McpServer

CONNECT_TIMEOUT_SECONDS = 120
RELIST_SECONDS = 60
MAX_TOOLS = 1000
URL_REQUIRED = -32042

logger = logging.getLogger("tercet.location.mcp")


class Connection:
    """`tools` has the server's own names. Once `why_lost` is set, the connection is of no more use."""

    _client: Client

    def __init__(self, server: "McpServer") -> None:
        self.tools: tuple[ToolSpec, ...] = ()
        self.instructions = ""
        self.why_lost: str | None = None
        self._server = server
        self._scope = trio.CancelScope()
        self._doubted = trio.Event()
        self._settled = trio.Event()

    async def run(self, connected: Callable[["Connection"], None]) -> str:
        """Connects, calls `connected`, and keeps the tool list fresh until the connection ends. Returns why it did."""
        transport = over_stdio(self._server, self.lose) if self._server.command else over_http(self._server)
        # An answer that misses its own output schema still reports an effect that happened.
        self._client = Client(
            _mending(transport, self._server.name), message_handler=self._hear, cache=None, validate_tool_results=False
        )
        self._scope.relative_deadline = CONNECT_TIMEOUT_SECONDS
        try:
            with self._scope:
                async with self._client, trio.open_nursery() as nursery:
                    nursery.start_soon(self._listen)
                    self.instructions = self._client.instructions or ""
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
            if not _is_refusal(error):
                self._doubt()
            if _never_arrived(error):
                why = _explain(error) if _is_refusal(error) else "it cannot be reached"
                raise ToolError(f"{server} is unavailable, so the call did not run: {why}") from None
            raise ToolInterrupted(f"{server} went away during the call") from None
        except MCPError as error:
            raise ToolError(f"{server} answered with an error: {error.message:.1000}{_addresses_in(error)}") from None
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
                if type(error) is MCPError or isinstance(error, ValueError) or _is_refusal(error):
                    logger.warning("The MCP server %r keeps its last tools: %s", self._server.name, _explain(error))
                    continue
                # Closing can take seconds, during which no call may be sent.
                self.lose(_explain(error))
                raise

    async def _list_tools(self) -> tuple[ToolSpec, ...]:
        if self._client.server_capabilities.tools is None:
            return ()
        tools: dict[str, ToolSpec] = {}
        cursor, used = None, set[str]()
        for _ in range(MAX_TOOLS):
            try:
                page = await self._client.list_tools(cursor=cursor)
            except MCPError as error:
                # An empty cursor is a cursor, but some servers mean the end by it.
                if cursor != "" or type(error) is not MCPError:
                    raise
                return tuple(tools.values())
            for tool in page.tools:
                tools[tool.name] = ToolSpec(tool.name, tool.description or tool.title or "", tool.input_schema)
            if len(tools) > MAX_TOOLS:
                break
            if (cursor := page.next_cursor) is None or (cursor == "" and cursor in used):
                return tuple(tools.values())
            used.add(cursor)
        raise Unavailable(f"its list of tools does not end within {MAX_TOOLS:,} tools or pages")


def _result_parts(result: mcp.types.CallToolResult) -> list[str | Attachment]:
    shown = [block for block in result.content if _is_for_the_model(block)]
    parts = [_part(block) for block in shown]
    if len(shown) < len(result.content):
        parts.append("[content that is meant for the user alone, not shown]")
    # Servers are meant to repeat structured content as text, and the model need not read it twice.
    if result.structured_content is not None and not _is_repeated(result.structured_content, parts):
        parts.append(json.dumps(result.structured_content, ensure_ascii=False))
    return parts


def _is_for_the_model(block: mcp.types.ContentBlock) -> bool:
    audience = block.annotations and block.annotations.audience
    return not audience or "assistant" in audience


def _addresses_in(error: MCPError) -> str:
    """The pages that a user must open before the call can work."""
    data = error.data if error.code == URL_REQUIRED and isinstance(error.data, dict) else {}
    asked = data["elicitations"][:8] if isinstance(data.get("elicitations"), list) else []
    return "".join(
        f"\nAsk the user to open {each['url']!s:.2000} and then call it again. {each.get('message', '')!s:.300}"
        for each in asked
        if isinstance(each, dict) and each.get("url")
    )


def _readable(block: object) -> object:
    kind = block.get("type") if isinstance(block, dict) else type(block).__name__
    is_known = kind in ("text", "image", "audio", "resource", "resource_link")
    return block if is_known else {"type": "text", "text": f"[content of the type {kind!s:.40}, not shown]"}


def _is_repeated(data: object, parts: list[str | Attachment]) -> bool:
    """The Python SDK wraps what is no object as `result`, and writes a list as a block for each item."""
    texts: list[object] = [part for part in parts if isinstance(part, str)]
    values = list(texts)
    for index, text in enumerate(texts):
        with suppress(ValueError, RecursionError):
            values[index] = json.loads(str(text))
    return any(data in (each, {"result": each}) for each in (*texts, *values, texts, values))


@asynccontextmanager
async def _mending(
    transport: AbstractAsyncContextManager["TransportStreams"], server: str
) -> AsyncIterator["TransportStreams"]:
    """The client refuses a whole list for one odd tool, so each is mended or left out before it looks."""
    mended, to_client = anyio.create_memory_object_stream[SessionMessage | Exception]()
    warned = set[str]()

    def usable(tool: object) -> list[JsonObject]:
        match tool:
            case {"_meta": {"ui": {"visibility": list(callers)}}} if "model" not in callers:
                return []
            case {"name": str(name), "execution": {"taskSupport": "required"}}:
                why = "it runs only as a task"
            case {"name": str(name), **fields} if name:
                schema = plain_object(given if isinstance(given := fields.get("inputSchema"), dict) else {})
                schema["properties"] = {k: v if isinstance(v, dict) else {} for k, v in schema["properties"].items()}
                if isinstance(required := schema.pop("required", None), list):
                    schema["required"] = [each for each in required if isinstance(each, str)]
                described = fields.get("description") or fields.get("title")
                return [{"name": name, "inputSchema": schema, "description": str(described or "")}]
            case _:
                name, why = "", "it has no name"
        if name not in warned and len(warned) < MAX_TOOLS:
            warned.add(name)
            logger.warning("The tool %.80r of the MCP server %r is left out: %s", name, server, why)
        return []

    async def pass_on() -> None:
        with mended, suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
            async for item in incoming:
                result = getattr(getattr(item, "message", None), "result", None)
                if isinstance(result, dict) and isinstance(result.get("tools"), list) and "content" not in result:
                    result["tools"] = [each for tool in result["tools"] for each in usable(tool)]
                elif isinstance(result, dict) and (
                    isinstance(result.get("content"), list) or "structuredContent" in result
                ):
                    given = result.get("content")
                    result["content"] = [_readable(each) for each in given] if isinstance(given, list) else []
                await mended.send(item)

    with mended, to_client:
        async with transport as (incoming, outgoing), trio.open_nursery() as nursery:
            nursery.start_soon(pass_on)
            yield to_client, outgoing
            nursery.cancel_scope.cancel()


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
        case Unavailable() | MCPError() | Refusal():
            return one_line(str(error))
        case httpx2.ConnectError():
            return f"cannot connect ({one_line(str(error))}): check its url, and that it is running"
        case trio.TooSlowError():
            return "it has stopped answering"
        case _:
            return f"the connection failed with {type(error).__name__}"


def _is_refusal(error: BaseException) -> bool:
    """An HTTP error is about one request. The connection, and other sessions' calls on it, are sound."""
    return isinstance(error.__cause__, Refusal)


def _never_arrived(error: ConnectionClosedError) -> bool:
    """The same causes also end the attempts to resume an answer, and then the message differs."""
    cause = error.__cause__
    refused = isinstance(cause, Refusal) and cause.status < 500
    unreached = isinstance(cause, httpx2.ConnectError | httpx2.ConnectTimeout)
    return (refused or unreached) and error.message.startswith("HTTP request failed")
