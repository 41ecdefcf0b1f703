"""The OpenAI Agents SDK behind a chat route, with a `SQLiteSession` for each chat."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import cache, partial
from pathlib import Path

from agents import Agent, OpenAIChatCompletionsModel, Runner, SQLiteSession, set_tracing_disabled
from fastapi import FastAPI
from openai import AsyncOpenAI

from benchmarks.live.application import add_chat_route, run
from benchmarks.peers.on_openai_agents import perform


@asynccontextmanager
async def serve(app: FastAPI, url: str, directory: Path) -> AsyncIterator[None]:
    set_tracing_disabled(True)
    agent = Agent("benchmark", model=OpenAIChatCompletionsModel("paced", AsyncOpenAI(base_url=url)), tools=[perform])
    session_of = cache(partial(SQLiteSession, db_path=directory / "peer.sqlite3"))

    async def answer(chat: str, text: str) -> AsyncIterator[str]:
        async for event in Runner.run_streamed(agent, text, session=session_of(chat)).stream_events():
            if event.type == "raw_response_event" and event.data.type == "response.output_text.delta":
                yield event.data.delta

    add_chat_route(app, answer)
    yield


if __name__ == "__main__":
    run(serve)
