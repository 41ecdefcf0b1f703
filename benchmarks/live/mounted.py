"""Tercet's gateway, mounted in the application that serves each peer."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from fastapi import FastAPI

import tercet
from benchmarks.live.application import run
from benchmarks.live.users import TOKEN
from benchmarks.probes.agent import perform


@asynccontextmanager
async def mount(app: FastAPI, url: str, directory: Path) -> AsyncIterator[None]:
    agent = tercet.Agent(model=tercet.model("openai-chat/paced", base_url=url), tools=[perform])
    app.mount("/", gateway := tercet.AsgiGateway(token=TOKEN))
    async with tercet.open_runtime(directory / "data", [agent]) as runtime, gateway.serving(runtime):
        yield


if __name__ == "__main__":
    run(mount)
