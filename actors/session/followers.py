"""Those who follow a session: subscribers, who get commits and live text, and waiters, who are told to look again.

The log is the authority. A subscriber is a cursor into it with a small buffer in front: if it falls behind, the buffer
is dropped and it reads on from SQL. So publishing never waits, and no event is lost or repeated.
"""

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from operator import attrgetter
from typing import Protocol, TypeAlias
from weakref import WeakValueDictionary

import trio

from tercet.actors.hub import Follower, Hub
from tercet.actors.session.charge import Charge
from tercet.actors.session.live import LiveStep, LiveText, TextCursor
from tercet.actors.session.machine.commands import PartialOutput
from tercet.actors.session.machine.fold import Change
from tercet.actors.session.machine.outcome import COMPACTION_ENDS
from tercet.actors.session.machine.state import Head
from tercet.actors.session.relayed import RelayedOutput
from tercet.actors.storage import queries
from tercet.actors.storage.store import Store
from tercet.bridge.tick import Tick
from tercet.schema import events
from tercet.schema.errors import TercetError
from tercet.schema.events import Record
from tercet.schema.updates import Delta, Progress, Synced
from tercet.schema.values import Outcome

Notice: TypeAlias = Record | Delta | Progress | Synced

BUFFERED_RECORDS = 256
BUFFERED_BYTES = 2**20
_ALSO_DECIDING = frozenset(kind.tag for kind in (events.PromptCancelled, *COMPACTION_ENDS))
_STEP_ENDS = (events.StepEnded.tag, events.StepFailed.tag, events.StepInterrupted.tag)


class Watch(Follower):
    """Wakes when an outcome may have been decided."""

    outcomes: Mapping[str, Outcome] = {}
    """Of the inputs that were answered last."""

    def committed(self, change: Change, records: list[Record]) -> None:
        if change.endings or not _ALSO_DECIDING.isdisjoint(map(attrgetter("tag"), records)):
            self.outcomes = change.outcomes or self.outcomes
            self._news.set()

    def streamed(self, live: LiveText) -> None:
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
        self.max_buffered_bytes = BUFFERED_BYTES
        self.on_text: Callable[[Delta], bool] | None = None
        """Is offered a tick's text while the reader waits, which saves waking that. It returns whether it took it."""
        self._declined: list[Notice] = []
        self._is_waiting, self._tick = False, Tick.shared()
        self.relayed: RelayedOutput | None = None
        self._hub, self._store = hub, store
        self._cursor, self._committed_seq, self._step_ended_seq = after, 0, 0
        self._buffer: deque[Record | LiveText | Progress] = deque()
        self._buffered_bytes = 0
        self._behind, self._synced = True, False
        self._text = TextCursor(session_id)

    @property
    def is_behind(self) -> bool:
        """Whether `take` will read the log."""
        return self._behind

    async def receive(self) -> list[Notice]:
        """The next notices, in order. Cancelling it loses nothing. Raises `NotFound` once the session is deleted."""
        while True:
            await self.wait()
            if notices := await self.take():
                return notices

    async def wait(self) -> None:
        """Until there may be something to take."""
        if self._behind or self._buffer or self._declined:
            await trio.lowlevel.checkpoint()
            return
        self._is_waiting = True
        try:
            await self.news()
        finally:
            self._is_waiting = False

    async def take(self) -> list[Notice]:
        if declined := self._declined:
            self._declined = []
            return declined
        return await self._catch_up() if self._behind else self._drain_buffer()

    def committed(self, change: Change, records: list[Record]) -> None:
        self._committed_seq = records[-1].seq
        self._keep(records, sum([len(record.data) for record in records]))

    def progressed(self, progress: Progress) -> None:
        if self._wants_progress:
            self._keep([progress], len(progress.text))

    def _keep(self, items: Sequence[Record | Progress], size: int) -> None:
        self._buffer.extend(items)
        self._buffered_bytes += size
        if len(self._buffer) > BUFFERED_RECORDS or self._buffered_bytes > self.max_buffered_bytes:
            self._buffer.clear()
            self._buffered_bytes, self._behind = 0, True
        self._news.set()

    def streamed(self, live: LiveText) -> None:
        if self.on_text and self._is_waiting and self._tick.is_on and not self._news.is_set():
            for delta in self._deltas(live):
                if self._declined or not self.on_text(delta):
                    self._declined.append(delta)
                    self._news.set()
            return
        if not self._buffer or self._buffer[-1] is not live:
            self._buffer.append(live)
        self._news.set()

    def missed(self) -> None:
        self._behind = True
        super().missed()

    def has_been_given(self, seq: int) -> bool:
        """Whether it has that event, or will without being told."""
        return seq <= max(self._cursor, self._committed_seq)

    def expect_from(self, node: str) -> None:
        """Says which other node runs the session."""
        self.relayed = self.relayed or RelayedOutput(self._cursor)
        self.relayed.node = node

    def take_relayed_text(self, seq: int, started_seq: int, delta: Delta) -> bool:
        """Returns false if text before it is missing."""
        assert self.relayed is not None
        is_next = self.relayed.add_text(seq, started_seq, delta)
        self._behind |= seq > self._cursor
        self.streamed(self.relayed.live)
        return is_next

    def take_relayed_progress(self, seq: int, progress: Progress) -> None:
        if self.relayed and self._wants_progress:
            self.relayed.add_progress(seq, progress)
            self._behind |= seq > self._cursor
            self._news.set()

    async def _catch_up(self) -> list[Notice]:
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
            if self.relayed:
                notices += self.relayed.progress_before(record.seq)
                self.relayed.reach(record)
                notices += self._deltas(self.relayed.live) if record.tag in _STEP_ENDS else ()
            notices.append(self._pass(record))
        self._behind = self._behind or more
        if not more:
            if not self._synced:
                self._synced = True
                self._hub.on_subscribed(self.key)
                notices.append(Synced(self.key, self._cursor))
            if live := self._hub.live.get(self.key) or (self.relayed and self.relayed.live):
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
            if isinstance(item, LiveText):
                notices += self._deltas(item)
            elif isinstance(item, Progress):
                notices.append(item)
            elif item.seq == self._cursor + 1:
                notices.append(self._pass(item))
            elif item.seq > self._cursor:
                self._behind = True
        self._buffer.clear()
        self._buffered_bytes = 0
        return notices + self.relayed.progress_before(self._cursor + 1) if self.relayed else notices

    def _pass(self, record: Record) -> Record:
        self._cursor = record.seq
        if record.tag in _STEP_ENDS:
            self._step_ended_seq = record.seq
        return record

    def _deltas(self, live: LiveText) -> list[Delta]:
        """All of a step's text that has not been sent, if the cursor is inside that step."""
        return self._text.advance(live) if self._step_ended_seq < live.started_seq <= self._cursor else []


class Relay(Protocol):
    """Passes live output to other nodes."""

    def committed(self, change: Change) -> None: ...

    def streamed(self, session_id: str) -> None: ...

    def progressed(self, progress: Progress) -> None: ...


class SessionHub(Hub[Watch | Subscription]):
    def __init__(self) -> None:
        super().__init__()
        self.live: dict[str, LiveStep] = {}
        """The step that each session is streaming in this process."""
        self.summaries = WeakValueDictionary[tuple[str, int], Charge]()
        """By session and its count of requests, what a request for a summary has cost."""
        self.relay: Relay | None = None
        self.on_subscribed: Callable[[str], object] = bool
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
        if self.relay:
            self.relay.committed(change)

    def streamed(self, session_id: str, live: LiveStep) -> None:
        if self.live.get(session_id) is live:
            for follower in self.followers.get(session_id, ()):
                follower.streamed(live)
            if self.relay:
                self.relay.streamed(session_id)

    def progressed(self, progress: Progress) -> None:
        for follower in self.followers.get(progress.session_id, ()):
            follower.progressed(progress)
        if self.relay:
            self.relay.progressed(progress)

    def remove(self, follower: Watch | Subscription) -> None:
        super().remove(follower)
        if isinstance(follower, Subscription):
            follower.on_text = None  # It leads back to the subscription, so only the collector would free the two.

    def used_so_far(self, state: Head) -> PartialOutput | None:
        """For a stop that comes with no `frozen_text`. It only reads, so the writer's thread may call it.

        Nothing holds the request back, so it counts as sent: it may leave while the stop is being committed.
        """
        if state.summarising:
            charge = self.summaries.get((state.id, state.requests))
            return PartialOutput("", (), *charge.total(0, may_yet_leave=True)) if charge else None
        live = self.live.get(state.id)
        return live.partial(may_yet_leave=True) if live and state.parent_id else None

    @contextmanager
    def frozen_text(self, session_id: str) -> Iterator[PartialOutput | None]:
        """The text so far of the step that a session is streaming here. No more is shown during the block."""
        live = self.live.get(session_id)
        try:
            yield None if live is None else live.freeze()
        finally:
            if live is not None and self.live.get(session_id) is live:
                live.thaw()
