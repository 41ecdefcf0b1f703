"""Runs the turn on an asyncio library, with the steps and the checks that Tercet gets."""

import asyncio
import time
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import Protocol, TypeAlias

from benchmarks.workload import (
    ANSWER,
    WARM_UP,
    Figures,
    arguments,
    ask_sqlite,
    expect,
    expect_transcript,
    peak_megabytes,
    prompt,
    report,
    stored_bytes,
)

FULL = 2


class Conversation(Protocol):
    async def answer(self, text: str) -> str:
        """Takes one turn, and returns once it is stored."""

    async def transcript(self) -> list[str]:
        """Each turn's prompt, tool result and answer, read from the store."""


Opener: TypeAlias = Callable[[Path], AbstractAsyncContextManager[Callable[[str], Conversation]]]


def main(open_peer: Opener) -> None:
    """`open_peer` takes a database's path, and gives a function that makes the conversation with a name."""
    report(asyncio.run(_measure(open_peer, **arguments())))


async def _measure(open_peer: Opener, directory: Path, sessions: int, turns: int) -> Figures:
    database, total = directory / "peer.sqlite3", sessions * turns
    async with open_peer(database) as create:
        await _converse(await _opened(create(WARM_UP)), 1)
        answered_at = time.monotonic()
        conversations = [await _opened(create(f"session-{index}")) for index in range(sessions)]
        bytes_before, cpu_before, began = stored_bytes(database), time.process_time(), time.monotonic()
        await asyncio.gather(*(_converse(conversation, turns) for conversation in conversations))
        figures = {
            "rate": total / (time.monotonic() - began),
            "cpu_seconds": (time.process_time() - cpu_before) / total,
            "bytes": (stored_bytes(database) - bytes_before) / total,
            "megabytes": peak_megabytes(),
            "answered_at": answered_at,
        }
        for index, conversation in enumerate(conversations):
            expect_transcript(f"session-{index}", await conversation.transcript(), turns)
        expect(ask_sqlite(database, "PRAGMA journal_mode") == "wal", "the peer's database is not in WAL mode")
        # A peer that does not set `synchronous` gets the default of this SQLite build.
        expect(ask_sqlite(database, "PRAGMA synchronous") == FULL, "this SQLite does not fsync each commit by default")
    return figures


async def _opened(conversation: Conversation) -> Conversation:
    """Creating a session is not timed, where that is a call of its own."""
    if hasattr(conversation, "open"):
        await conversation.open()
    return conversation


async def _converse(conversation: Conversation, turns: int) -> None:
    for number in range(turns):
        expect(await conversation.answer(prompt(number)) == ANSWER, "a turn ended without its answer")
