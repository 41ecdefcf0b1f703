"""The event hub: hands commits and live text to subscribers, and tells waiters when to look again.

The log is the authority. A subscriber is a cursor into it with a small buffer in front: if it falls behind, the buffer
is dropped and it reads on from SQL. So publishing never waits, and no event is lost or repeated.
"""

from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import TypeAlias

import trio

from tercet.actors.session.live import LiveStep
from tercet.actors.session.machine.commands import PartialOutput
from tercet.actors.session.machine.fold import Change
from tercet.actors.storage import projections, queries
from tercet.actors.storage.store import Store
from tercet.schema import events
from tercet.schema.errors import NotFound, TercetError, Unavailable
from tercet.schema.events import Record
from tercet.schema.values import Delta, DeltaKind, Outcome, Synced

Notice: TypeAlias = Record | Delta | Synced

BUFFERED_RECORDS = 256
BUFFERED_BYTES = 2**20
_STEP_ENDS = (events.StepEnded.tag, events.StepFailed.tag, events.StepInterrupted.tag)


class Follower:
    """Something that waits on one session."""

    def __init__(self, session_id: str) -> None:
        self.session_id = session_id
        self._news = trio.Event()
        self._ended: TercetError | None = None

    def committed(self, change: Change, records: list[Record]) -> None:
        raise NotImplementedError

    def streamed(self, live: LiveStep) -> None:
        pass

    def missed(self) -> None:
        """The log may hold events that were not handed over."""
        self._news.set()

    def end(self, error: TercetError) -> None:
        self._ended = error
        self._news.set()

    async def news(self) -> None:
        await self._news.wait()
        if self._ended is not None:
            raise self._ended
        self._news = trio.Event()


class Watch(Follower):
    """Wakes when an outcome may have been decided.

    While it has missed nothing, it also picks out the `outcome` of one input, which spares a read.
    """

    def __init__(self, session_id: str, input_id: str | None) -> None:
        super().__init__(session_id)
        self.outcome: Outcome | None = None
        self.promoted_seq: int | None = None
        self._input_id = input_id

    def committed(self, change: Change, records: list[Record]) -> None:
        for seq, _, _, data in change.events:
            if type(data) is events.PromptPromoted and data.id == self._input_id:
                self.promoted_seq = seq
            elif type(data) is events.StepEnded or type(data) is events.StatusChanged:
                if (ending := projections.ending(data)) == projections.NO_ENDING:
                    continue
                if self._input_id and seq > (self.promoted_seq or seq) and ending != projections.WENT_IDLE:
                    self.outcome, self._input_id = queries.outcome_of(data), None
                self._news.set()
            elif type(data) is events.PromptCancelled:
                self._news.set()

    def missed(self) -> None:
        self._input_id = None
        super().missed()


class Subscription(Follower):
    def __init__(self, hub: "Hub", store: Store, session_id: str, after: int) -> None:
        super().__init__(session_id)
        self.before_read: Callable[[], Awaitable[None]] | None = None
        """Lets an owner of many subscriptions hold back their reads of the log."""
        self._hub, self._store = hub, store
        self._cursor, self._step_ended_seq = after, 0
        self._buffer: deque[Record | LiveStep] = deque()
        self._buffered_bytes = 0
        self._behind, self._synced = True, False
        self._live: LiveStep | None = None
        self._sent: dict[DeltaKind, tuple[int, int]] = {}

    async def receive(self) -> list[Notice]:
        """The next notices, in order. Cancelling it loses nothing. Raises `NotFound` once the session is deleted."""
        await trio.lowlevel.checkpoint()
        while not (notices := await self._catch_up() if self._behind else self._drain_buffer()):
            if not self._behind:
                await self.news()
        return notices

    def committed(self, change: Change, records: list[Record]) -> None:
        self._buffer.extend(records)
        self._buffered_bytes += sum([len(record.data) for record in records])
        if len(self._buffer) > BUFFERED_RECORDS or self._buffered_bytes > BUFFERED_BYTES:
            self._buffer.clear()
            self._buffered_bytes, self._behind = 0, True
        self._news.set()

    def streamed(self, live: LiveStep) -> None:
        if not self._buffer or self._buffer[-1] is not live:
            self._buffer.append(live)
        self._news.set()

    def missed(self) -> None:
        self._behind = True
        super().missed()

    async def _catch_up(self) -> list[Notice]:
        if self.before_read is not None:
            await self.before_read()
        if self._ended is not None:
            raise self._ended
        self._behind = False
        try:
            records, more = await self._store.patiently(
                lambda: self._store.read(queries.records, self.session_id, self._cursor, BUFFERED_RECORDS)
            )
        except BaseException:
            self._behind = True
            raise
        notices: list[Notice] = [self._pass(record) for record in records]
        self._behind = self._behind or more
        if not more:
            if not self._synced:
                self._synced = True
                notices.append(Synced(self.session_id, self._cursor))
            if live := self._hub.live.get(self.session_id):
                self._buffer.appendleft(live)
        return notices

    def _drain_buffer(self) -> list[Notice]:
        notices: list[Notice] = []
        while self._buffer and not self._behind:
            item = self._buffer.popleft()
            if isinstance(item, LiveStep):
                notices += self._deltas(item)
            elif item.seq == self._cursor + 1:
                notices.append(self._pass(item))
            elif item.seq > self._cursor:
                self._behind = True
        self._buffer.clear()
        self._buffered_bytes = 0
        return notices

    def _pass(self, record: Record) -> Record:
        self._cursor = record.seq
        if record.tag in _STEP_ENDS:
            self._step_ended_seq = record.seq
        return record

    def _deltas(self, live: LiveStep) -> list[Delta]:
        """All of a step's text that has not been sent, if the cursor is inside that step."""
        if not self._step_ended_seq < live.started_seq <= self._cursor:
            return []
        if live is not self._live:
            self._live, self._sent = live, {"reasoning": (0, 0), "text": (0, 0)}
        deltas = []
        for kind, (count, offset) in self._sent.items():
            if text := "".join(live.chunks[kind][count:]):
                deltas.append(Delta(self.session_id, live.message_id, kind, offset, text))
                self._sent[kind] = (len(live.chunks[kind]), offset + len(text))
        return deltas


class Hub:
    def __init__(self) -> None:
        self.live: dict[str, LiveStep] = {}
        """The step that each session is streaming in this process."""
        self.followers: dict[str, dict[Follower, None]] = {}
        self._closed = False

    @contextmanager
    def following(self, follower: Follower) -> Iterator[None]:
        if self._closed:
            raise Unavailable("the runtime has stopped")
        followers = self.followers.setdefault(follower.session_id, {})
        followers[follower] = None
        try:
            yield
        finally:
            del followers[follower]
            if not followers:
                del self.followers[follower.session_id]

    def committed(self, change: Change, records: list[Record]) -> None:
        state = change.state
        if (live := self.live.get(state.id)) and (state.step is None or state.step.message_id != live.message_id):
            del self.live[state.id]
        for follower in self.followers.get(state.id, ()):
            follower.committed(change, records)

    def streamed(self, session_id: str, live: LiveStep) -> None:
        if self.live.get(session_id) is live:
            for follower in self.followers.get(session_id, ()):
                follower.streamed(live)

    @contextmanager
    def frozen_text(self, session_id: str) -> Iterator[PartialOutput | None]:
        """The text so far of the step that a session is streaming here. No more is shown during the block."""
        live = self.live.get(session_id)
        try:
            yield None if live is None else live.freeze()
        finally:
            if live is not None and self.live.get(session_id) is live:
                live.thaw()

    def missed(self, session_id: str) -> None:
        for follower in self.followers.get(session_id, ()):
            follower.missed()

    def deleted(self, session_id: str) -> None:
        for follower in self.followers.get(session_id, ()):
            follower.end(NotFound(f"session {session_id} was deleted"))

    def close(self) -> None:
        self._closed = True
        for followers in self.followers.values():
            for follower in followers:
                follower.end(Unavailable("the runtime has stopped"))
