"""LangGraph as in `on_langgraph`, with `ChatOpenAI` as its model, streamed by messages."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

from langchain_core.messages import HumanMessage, convert_to_messages
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.graph import StateGraph
from langgraph.prebuilt import ToolNode, tools_condition

from benchmarks.peers.on_langgraph import State, perform
from benchmarks.peers.streaming import Turn, main


@asynccontextmanager
async def open_peer(database: Path, url: str, history: list[dict[str, Any]]) -> AsyncIterator[Turn]:
    model = ChatOpenAI(model="paced", base_url=url, api_key="none").bind_tools([perform])
    earlier = convert_to_messages([{"content": "", **message} for message in history])

    async def decide(state: State) -> State:
        return State(messages=[await model.ainvoke(state["messages"])])

    async def turn(text: str) -> AsyncIterator[str]:
        given, config = State(messages=[*earlier, HumanMessage(text)]), {"configurable": {"thread_id": "only"}}
        earlier.clear()
        async for chunk, source in compiled.astream(given, config, stream_mode="messages", durability="sync"):
            if source["langgraph_node"] == "decide":
                yield chunk.content

    graph = StateGraph(State).add_node(decide).add_node(ToolNode([perform]))
    graph.set_entry_point("decide").add_conditional_edges("decide", tools_condition).add_edge("tools", "decide")
    async with AsyncSqliteSaver.from_conn_string(str(database)) as saver:
        compiled = graph.compile(saver)
        yield turn


if __name__ == "__main__":
    main(open_peer)
