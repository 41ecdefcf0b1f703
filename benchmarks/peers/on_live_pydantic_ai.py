"""Pydantic AI behind a chat route. It stores nothing, and groups tokens by a thirtieth of a second."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from fastapi import FastAPI
from pydantic_ai import Agent
from pydantic_ai.messages import ModelMessage
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from benchmarks.live.application import add_chat_route, run
from benchmarks.workload import result_of


async def perform(task: str) -> str:
    """Perform a task."""
    return result_of(task)


@asynccontextmanager
async def serve(app: FastAPI, url: str, directory: Path) -> AsyncIterator[None]:
    agent = Agent(OpenAIChatModel("paced", provider=OpenAIProvider(base_url=url)), tools=[perform])
    histories: dict[str, list[ModelMessage]] = {}

    async def answer(chat: str, text: str) -> AsyncIterator[str]:
        async with agent.run_stream(text, message_history=histories.get(chat)) as result:
            async for delta in result.stream_text(delta=True, debounce_by=1 / 30):
                yield delta
        histories[chat] = result.all_messages()

    add_chat_route(app, answer)
    yield


if __name__ == "__main__":
    run(serve)
