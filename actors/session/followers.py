"""Those who follow a session: subscribers, who get commits and live text, and waiters, who are told to look again.

The log is the authority. A subscriber is a cursor into it with a small buffer in front: if it falls behind, the buffer
is dropped and it reads on from SQL. So publishing never waits, and no event is lost or repeated.
"""

from collections import deque
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeAlias

import trio

from tercet.actors.hub import Follower, Hub
from tercet.actors.session.live import LiveStep
from tercet.actors.session.machine.commands import PartialOutput
from tercet.actors.session.machine.fold import Change
from tercet.actors.session.machine.outcome import COMPACTION_ENDS, ending
from tercet.actors.storage import queries
from tercet.actors.storage.store import Store
from tercet.schema import events
from tercet.schema.errors import TercetError
from tercet.schema.events import Record
from tercet.schema.values import Delta, DeltaKind, Progress, Synced

Notice: TypeAlias = Record | Delta | Progress | Synced

BUFFERED_RECORDS = 256
BUFFERED_BYTES = 2**20
_ALSO_DECIDING = (events.PromptCancelled, *COMPACTION_ENDS)
_STEP_ENDS = (events.StepEnded.tag, events.StepFailed.tag, events.StepInterrupted.tag)


class Watch(Follower):
    """Wakes when an outcome may have been decided."""

    def committed(self, change: Change, records: list[Record]) -> None:
        if any(ending(data) or isinstance(data, _ALSO_DECIDING) for _, _, _, data in change.events):
            self._news.set()

    def streamed(self, live: LiveStep) -> None:
        pass

    def progressed(self, progress: Progress) -> None:
        pass


class QueueWatch(Watch):
    """One for all who wait for a session's unpromoted inputs. A commit wakes only those whose input it has changed."""

    def __init__(self, session_id: str) -> None:
        super().__init__(session_id)
        self.inputs = Hub[Follower]()

    def committed(self, change: Change, records: list[Record]) -> None:
        for pending, _, _ in change.inputs:
            for follower in self.inputs.followers.get(pending.id, ()):
                follower.missed()

    def missed(self) -> None:
        self.inputs.missed()

    def end(self, error: TercetError) -> None:
        for input_id in self.inputs.followers:
            self.inputs.end(input_id, error)


class Subscription(Follower):
    def __init__(self, hub: "SessionHub", store: Store, session_id: str, after: int, progress: bool = False) -> None:
        super().__init__(session_id)
        self._wants_progress = progress
        self.before_read: Callable[[], Awaitable[None]] | None = None
        """Lets an owner of many subscriptions hold back their reads of the log."""
        self._hub, self._store = hub, store
        self._cursor, self._step_ended_seq = after, 0
        self._buffer: deque[Record | LiveStep | Progress] = deque()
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
        self._keep(records, sum([len(record.data) for record in records]))

    def progressed(self, progress: Progress) -> None:
        if self._wants_progress:
            self._keep([progress], len(progress.text))

    def _keep(self, items: Sequence[Record | Progress], size: int) -> None:
        self._buffer.extend(items)
        self._buffered_bytes += size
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
                lambda: self._store.read(queries.records, self.key, self._cursor, BUFFERED_RECORDS)
            )
        except BaseException:
            self._behind = True
            raise
        notices: list[Notice] = []
        for record in records:
            notices += self._progress_before(record)
            notices.append(self._pass(record))
        self._behind = self._behind or more
        if not more:
            if not self._synced:
                self._synced = True
                notices.append(Synced(self.key, self._cursor))
            if live := self._hub.live.get(self.key):
                self._buffer.appendleft(live)
        return notices

    def _progress_before(self, record: Record) -> list[Progress]:
        """A read of the log must not overtake the live output that came before an event."""
        for count, item in enumerate(self._buffer if self._wants_progress else ()):
            if isinstance(item, Record) and item.seq == record.seq:
                taken = [self._buffer.popleft() for _ in range(count)]
                return [each for each in taken if isinstance(each, Progress)]
        return []

    def _drain_buffer(self) -> list[Notice]:
        notices: list[Notice] = []
        while self._buffer and not self._behind:
            item = self._buffer.popleft()
            if isinstance(item, LiveStep):
                notices += self._deltas(item)
            elif isinstance(item, Progress):
                notices.append(item)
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
                deltas.append(Delta(self.key, live.message_id, kind, offset, text))
                self._sent[kind] = (len(live.chunks[kind]), offset + len(text))
        return deltas


class SessionHub(Hub[Watch | Subscription]):
    def __init__(self) -> None:
        super().__init__()
        self.live: dict[str, LiveStep] = {}
        """The step that each session is streaming in this process."""
        self._queues: dict[str, QueueWatch] = {}

    @contextmanager
    def following_input(self, session_id: str, input_id: str) -> Iterator[Follower]:
        self.add(queue := self._queues.get(session_id) or QueueWatch(session_id))
        self._queues[session_id] = queue
        try:
            with queue.inputs.following(follower := Follower(input_id)):
                yield follower
        finally:
            if not queue.inputs.followers:
                self.remove(self._queues.pop(session_id))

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

    def progressed(self, progress: Progress) -> None:
        for follower in self.followers.get(progress.session_id, ()):
            follower.progressed(progress)

    @contextmanager
    def frozen_text(self, session_id: str) -> Iterator[PartialOutput | None]:
        """The text so far of the step that a session is streaming here. No more is shown during the block."""
        live = self.live.get(session_id)
        try:
            yield None if live is None else live.freeze()
        finally:
            if live is not None and self.live.get(session_id) is live:
                live.thaw()
