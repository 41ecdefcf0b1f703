"""A FastAPI application on uvicorn. Its arguments are its port, the provider's URL and a directory."""

import json
import sys
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import Any

import uvicorn
from fastapi import FastAPI
from fastapi.responses import StreamingResponse


def run(lifespan: Callable[[FastAPI, str, Path], AbstractAsyncContextManager[None]]) -> None:
    port, url, directory = sys.argv[1:]
    app = FastAPI(lifespan=lambda app: lifespan(app, url, Path(directory)))
    uvicorn.run(app, host="127.0.0.1", port=int(port), log_level="error", backlog=4096)


def add_chat_route(app: FastAPI, answer: Callable[[str, str], AsyncIterator[str]]) -> None:
    """`answer` takes a chat's id and a prompt, and yields the text."""

    @app.post("/ai-sdk/default")
    async def chat(body: dict[str, Any]) -> StreamingResponse:
        deltas = answer(body["id"], body["messages"][-1]["parts"][0]["text"])
        events = (
            f"data: {json.dumps({'type': 'text-delta', 'id': 'text', 'delta': each})}\n\n" async for each in deltas
        )
        return StreamingResponse(events, media_type="text/event-stream")
