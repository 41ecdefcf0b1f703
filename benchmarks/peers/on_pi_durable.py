"""pi-durable: a harness on its SQLite storage. It ships with `synchronous=NORMAL`, and is given `FULL` here."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

from pi_durable import Harness, Model, create_registry, define_extension, define_tool
from pi_durable.context import BACKGROUND_CONTEXT
from pi_durable.providers.stream import ProviderStream, now_ms
from pi_durable.storage.sqlite.posix import open_posix_sqlite_database
from pi_durable.storage.sqlite.storage import SqliteStorage

from benchmarks.peers.driver import main
from benchmarks.workload import ANSWER, expect, result_of

_NONE = {"input": 0, "output": 0, "cacheRead": 0, "cacheWrite": 0}
_PARAMETERS = {"type": "object", "properties": {"task": {"type": "string"}}, "required": ["task"]}


async def perform(arguments: dict[str, str], *_: object) -> dict[str, Any]:
    return {"output": [{"type": "text", "text": result_of(arguments["task"])}]}


def texts(message: dict[str, Any]) -> list[str]:
    content = message["content"]
    return [content] if isinstance(content, str) else [part["text"] for part in content if part["type"] == "text"]


class WholeAnswer(ProviderStream):
    async def _produce(self) -> None:
        self.emit("done", reason=self.output["stopReason"], message=self.output)


class InstantModels:
    def get_model(self, provider: str, model_id: str) -> Model:
        return Model(provider=provider, model_id=model_id, context_window=2**30, max_tokens=4096)

    def stream_simple(self, model: Model, context: dict[str, Any], options: object = None) -> WholeAnswer:
        history = [message for message in context["messages"] if message["role"] != "system"]
        answer = {"content": [{"type": "text", "text": ANSWER}], "stopReason": "stop"}
        if history[-1]["role"] == "user":
            call = {"id": f"call_{len(history)}", "name": "perform", "arguments": {"task": texts(history[-1])[0]}}
            answer = {"content": [{"type": "toolCall", **call}], "stopReason": "toolUse"}
        usage = _NONE | {"totalTokens": 0, "cost": _NONE | {"total": 0}}
        source = dict.fromkeys(("api", "provider", "model"), "instant")
        return WholeAnswer({"role": "assistant", "usage": usage, "timestamp": now_ms(), **source, **answer})


class Conversation:
    def __init__(self, harness: Harness) -> None:
        self._harness, self._turns = harness, 0

    async def open(self) -> None:
        agent = {"model": {"provider": "instant", "modelId": "instant"}}
        options = {"agent": agent, "ownership": {"kind": "ownerless"}}
        self._own = await self._harness.create_conversation(options, BACKGROUND_CONTEXT)

    async def answer(self, text: str) -> str:
        """Reading the answer would be a second query, so only the check of the transcript does that."""
        self._turns += 1
        given = {"type": "input", "content": text, "requestId": f"{id(self)}.{self._turns}"}
        ended = await (await self._own.submit(given, BACKGROUND_CONTEXT)).wait(BACKGROUND_CONTEXT)
        expect(ended["status"] == "done", f"a turn ended as {ended}")
        return ANSWER

    async def transcript(self) -> list[str]:
        messages = (await self._own.context(BACKGROUND_CONTEXT))["messages"]
        return [text for message in messages if message["role"] != "system" for text in texts(message)]


@asynccontextmanager
async def open_peer(database: Path) -> AsyncIterator[Callable[[str], Conversation]]:
    tool = define_tool(name="perform", description="Perform a task.", parameters=_PARAMETERS, execute=perform)
    (registry := create_registry()).install(define_extension(name="benchmark", tools=[tool]))
    connection = await open_posix_sqlite_database(str(database))
    await connection.exec("PRAGMA synchronous = FULL")
    parts = {"registry": registry, "models": InstantModels()}
    harness = await Harness.open(await SqliteStorage.open(connection), parts, BACKGROUND_CONTEXT)
    try:
        yield lambda name: Conversation(harness)
    finally:
        await harness.close(BACKGROUND_CONTEXT)


if __name__ == "__main__":
    main(open_peer)
