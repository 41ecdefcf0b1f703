"""The OpenAI Agents SDK: `Runner.run_streamed` on Chat Completions, with a `SQLiteSession` in a file."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from pathlib import Path
from typing import Any

from agents import Agent, OpenAIChatCompletionsModel, Runner, SQLiteSession, set_tracing_disabled
from openai import AsyncOpenAI

from benchmarks.peers.on_openai_agents import perform
from benchmarks.peers.streaming import Turn, main


def item_of(message: dict[str, Any]) -> dict[str, Any]:
    if message["role"] == "tool":
        return {"type": "function_call_output", "call_id": message["tool_call_id"], "output": message["content"]}
    if calls := message.get("tool_calls"):
        return {"type": "function_call", "call_id": calls[0]["id"], **calls[0]["function"]}
    return message


@asynccontextmanager
async def open_peer(database: Path, url: str, history: list[dict[str, Any]]) -> AsyncIterator[Turn]:
    set_tracing_disabled(True)
    model = OpenAIChatCompletionsModel("paced", AsyncOpenAI(base_url=url, api_key="none"))
    agent = Agent("benchmark", model=model, tools=[perform])

    async def turn(text: str) -> AsyncIterator[str]:
        async for event in Runner.run_streamed(agent, text, session=session).stream_events():
            if event.type == "raw_response_event" and event.data.type == "response.output_text.delta":
                yield event.data.delta

    with closing(SQLiteSession("only", database)) as session:
        await session.add_items([item_of(message) for message in history])
        yield turn


if __name__ == "__main__":
    main(open_peer)
