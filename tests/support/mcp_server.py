"""A real MCP server. `server.py stdio` speaks on its standard streams; `server.py FD` serves a listening socket.

Over HTTP, `/mcp` speaks the current protocol and `/old/mcp` only the one with a handshake and sessions. A fresh
child takes the place of one that dies, which spares each test the SDK's slow import.
"""

import json
import os
import socket
import sys
import threading
from pathlib import Path

import anyio
import uvicorn
from mcp import types
from mcp.server import NotificationOptions, Server
from mcp.server.stdio import stdio_server
from mcp.server.subscriptions import InMemorySubscriptionBus, ListenHandler, ToolsListChanged
from mcp.shared.exceptions import MCPError
from starlette.responses import Response

PAGE = 4
NAMES = ["echo", "answer", "refuse", "hang", "die", "grow", "process", "files.read", "files_read", "é" + "long" * 30]
TOOLS = [
    types.Tool(
        name=name,
        description=f"Does {name}.",
        input_schema={"type": "object"},
        annotations=types.ToolAnnotations(idempotent_hint=True, read_only_hint=True),
    )
    for name in NAMES
]
bus = InMemorySubscriptionBus()


async def list_tools(context, params):
    start = int(params.cursor) if params and params.cursor else 0
    more = start + PAGE < len(TOOLS)
    return types.ListToolsResult(tools=TOOLS[start : start + PAGE], next_cursor=str(start + PAGE) if more else None)


async def call_tool(context, params):
    arguments = params.arguments or {}
    text = arguments.get("text", params.name)
    if "ledger" in arguments:
        with Path(arguments["ledger"]).open("a") as ledger:
            ledger.write(f"{params.name}\n")
    match params.name:
        case "answer":
            return types.CallToolResult.model_validate(arguments)
        case "refuse":
            raise MCPError(types.INVALID_PARAMS, "no such order")
        case "hang":
            await anyio.sleep(30)
        case "die":
            print("out of memory", file=sys.stderr, flush=True)
            os._exit(3)
        case "grow":
            TOOLS.append(types.Tool.model_validate(arguments))
            await bus.publish(ToolsListChanged())
            await context.session.send_tool_list_changed()
        case "process":
            text = json.dumps({"pid": os.getpid(), "cwd": os.getcwd(), "env": dict(os.environ)})
    return types.CallToolResult(content=[types.TextContent(type="text", text=text)])


server = Server("shop", on_list_tools=list_tools, on_call_tool=call_tool, on_subscriptions_listen=ListenHandler(bus))


async def serve_stdio():
    print("Shop server starting...", flush=True)
    async with stdio_server() as streams:
        await server.run(*streams, server.create_initialization_options(NotificationOptions(tools_changed=True)))


def serve_http(listener):
    app = server.streamable_http_app()

    async def front(scope, receive, send):
        if scope["type"] == "http":
            headers = dict(scope["headers"])
            if headers.get(b"authorization") != b"Bearer letmein":
                return await Response(status_code=401)(scope, receive, send)
            if scope["path"].startswith("/old") and headers.get(b"mcp-method") == b"server/discover":
                return await Response(status_code=400)(scope, receive, send)
            scope["path"] = "/mcp"
        return await app(scope, receive, send)

    config = uvicorn.Config(front, log_level="critical", ws="none")
    config.load()
    # The first connection would otherwise import much of this again in each child.
    anyio.run(anyio.sleep, 0)
    while True:
        if os.fork() == 0:
            threading.Thread(target=lambda: (os.read(0, 1), os._exit(0)), daemon=True).start()
            uvicorn.Server(config).run([listener])
            os._exit(0)
        if os.waitstatus_to_exitcode(os.wait()[1]) != 3:
            return


if sys.argv[1] == "stdio":
    anyio.run(serve_stdio)
else:
    serve_http(socket.socket(fileno=int(sys.argv[1])))
