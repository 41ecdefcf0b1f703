"""A host whose runtime crashes once, at a chosen commit, and is started again on the same store."""

import sqlite3
from collections.abc import Awaitable, Callable
from typing import TypeVar

import orjson
import trio

from tercet.actors.storage.engines.database import Database, DatabaseUnavailable, Sql
from tercet.runtime.core import Core
from tercet.runtime.runtime import Runtime, open_core
from tercet.runtime.settings import Settings
from tercet.schema.errors import Unavailable
from tercet.testing.memory import MemoryDatabase
from tercet.tools.threads import tool_threads

T = TypeVar("T")

THREAD_TIMEOUT_SECONDS = 10
TOLD_EVENTS = 12


class CrashingHost:
    core: Core
    runtime: Runtime

    def __init__(self, settings: Settings, point: int) -> None:
        """Point 1 is before the first commit, 2 after it, 3 before the second, and so on. 0 is no crash."""
        self.database = _CrashingDatabase(point, self._crash)
        self.crashed = False
        self._settings = settings
        self._scope = trio.CancelScope()
        self._recovered = trio.Event()
        self._stopping = False

    @property
    def story(self) -> str:
        """Where the crash fell, in words."""
        return self.database.story

    async def run(self, *, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        try:
            await self._run_runtime(task_status.started)
            if not self._stopping:
                self._scope, self.database.cut_off = trio.CancelScope(), False
                await self._run_runtime(self._recovered.set)
        finally:
            self.database.discard()

    def stop(self) -> None:
        self._stopping = True
        self._scope.cancel()

    async def call(self, operation: Callable[[Runtime], Awaitable[T]]) -> T:
        """Returns `operation(runtime)`. If the crash cuts it off, it is sent again to the next runtime."""
        if not self.crashed:
            try:
                return await operation(self.runtime)
            except Unavailable:
                if not self.crashed:
                    raise
        await self._recovered.wait()
        return await operation(self.runtime)

    def unfinished(self) -> str:
        statement = "SELECT id, status FROM session WHERE status IN ('running', 'waiting') ORDER BY id LIMIT 5"
        rows = self.database.read_nowait(lambda sql: list(sql.execute(statement, ())))
        doing = {"running": "is still running", "waiting": "is waiting: answer what `waits()` lists"}
        return ", ".join(f"{id} {doing[status]}" for id, status in rows) or "no session has work left"

    def _crash(self) -> None:
        self.crashed = True
        self._scope.cancel()

    async def _run_runtime(self, started: Callable[[], None]) -> None:
        try:
            with self._scope:
                self.core = _Core(self._settings, self.database)
                async with open_core(self.core) as self.runtime:
                    self.database.armed = not self.crashed
                    started()
                    try:
                        await trio.sleep_forever()
                    finally:
                        self.database.armed = False
        finally:
            # A kill would end a plain tool's thread. Here it is waited for, or it would stray into a later run.
            with trio.CancelScope(relative_deadline=THREAD_TIMEOUT_SECONDS, shield=True):
                while tool_threads.running:  # noqa: ASYNC110
                    await trio.sleep(0.001)


class _Core(Core):
    def __init__(self, settings: Settings, database: Database) -> None:
        super().__init__(settings)
        self._database = database

    async def open_database(self) -> Database:
        return self._database


class _CrashingDatabase(MemoryDatabase):
    """Storage is cut off before anything is cancelled. Otherwise it would be a shutdown, whose last writes land."""

    def __init__(self, point: int, crash: Callable[[], None]) -> None:
        super().__init__()
        self.armed = self.cut_off = False
        self.spared = 0
        """While this is above 0, commits are no crash points."""
        self.story = "There was no crash in this run."
        self.on_commit: Callable[[Sql], None] = lambda sql: None
        self._point, self._passed, self._crash = point, 0, crash
        self._sequences: dict[str, int] = {}
        self._tools: dict[str, str] = {}
        self._history: list[str] = []

    @property
    def latest_events(self) -> str:
        return ", ".join(self._history[-TOLD_EVENTS:]) or "nothing"

    async def transaction(self, work: Callable[[Sql], T]) -> T:
        # A real commit takes time, in which other tasks run and their requests gather.
        await trio.lowlevel.cancel_shielded_checkpoint()
        if self.cut_off:
            raise DatabaseUnavailable("the runtime has crashed")
        if not self.armed:
            return self.transaction_nowait(work)
        try:
            return self.transaction_nowait(lambda sql: self._watch(sql, work))
        finally:
            if self.cut_off:
                self._crash()
                raise DatabaseUnavailable("the runtime has crashed")

    def _watch(self, sql: Sql, work: Callable[[Sql], T]) -> T:
        assert isinstance(sql, sqlite3.Connection)
        changes = sql.total_changes
        result = work(sql)
        if sql.total_changes == changes:
            return result
        events = self._new_events(sql) or ["a change of state"]
        if not self.spared:
            self._passed += 2
        if not self.spared and 0 <= self._passed - self._point < 2:
            before = self._point % 2 == 1
            self.cut_off, self.story = True, self._tell(before, events)
            if before:
                raise DatabaseUnavailable("the runtime has crashed")
        self._history += events
        self.on_commit(sql)
        return result

    def _new_events(self, sql: Sql) -> list[str]:
        sequences = {row[0]: row[1] for row in sql.execute("SELECT id, seq FROM session ORDER BY id", ())}
        statement = "SELECT type, data FROM event WHERE session_id = ? AND seq > ? ORDER BY seq"
        named = []
        for session_id in sequences:
            for tag, text in sql.execute(statement, (session_id, self._sequences.get(session_id, 0))):
                data = orjson.loads(text)
                if tag == "tool.called":
                    self._tools[data["call_id"]] = data["name"]
                subject = self._tools.get(data.get("call_id")) or data.get("status")
                named.append(tag + (f" ({subject})" if subject else "") + f" in {session_id}" * (len(sequences) > 1))
        self._sequences = sequences
        return named

    def _tell(self, before: bool, events: list[str]) -> str:
        side, fate = ("before", "lost with the crash") if before else ("after", "stored, and not acted on")
        return (
            f"The runtime crashed just {side} commit {self._passed // 2}.\n"
            f"  Stored earlier: {self.latest_events}\n"
            f"  In that commit, {fate}: {', '.join(events)}"
        )
