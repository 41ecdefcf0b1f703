"""LangChain's agent on LangGraph behind a chat route, with its SQLite checkpointer."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from fastapi import FastAPI
from langchain.agents import create_agent
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver

from benchmarks.live.application import add_chat_route, run
from benchmarks.workload import result_of


async def perform(task: str) -> str:
    """Perform a task."""
    return result_of(task)


@asynccontextmanager
async def serve(app: FastAPI, url: str, directory: Path) -> AsyncIterator[None]:
    async def answer(chat: str, text: str) -> AsyncIterator[str]:
        given, config = {"messages": [("user", text)]}, {"configurable": {"thread_id": chat}}
        async for message, source in graph.astream(given, config, stream_mode="messages"):
            if source["langgraph_node"] == "model" and message.content:
                yield message.content

    async with AsyncSqliteSaver.from_conn_string(str(directory / "peer.sqlite3")) as saver:
        graph = create_agent(ChatOpenAI(model="paced", base_url=url), [perform], checkpointer=saver)
        add_chat_route(app, answer)
        yield


if __name__ == "__main__":
    run(serve)
