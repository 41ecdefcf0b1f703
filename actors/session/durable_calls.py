"""A durable call on the runtime's side: reading its journal, writing its steps, and judging how a run has ended."""

import hashlib
from collections import Counter
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TypeAlias

import trio
from attrs import evolve

from tercet.actors.session import children
from tercet.actors.session.machine.commands import StepNews, TakeSignal
from tercet.actors.session.machine.state import OpenCall, SessionState
from tercet.actors.session.services import Services
from tercet.actors.storage import queries
from tercet.actors.storage.store import Store
from tercet.bridge.loops import current_loop
from tercet.schema import events
from tercet.schema.calls import Ending, Parking, ToolResult, with_steps
from tercet.schema.maps import Map
from tercet.tools.durable import Durable
from tercet.tools.journal import Entry, Journal

NEAR_EVENTS = 2000
IN_DOUBT = "Some of its effects may still have happened."
TAKE_KEPT_SECONDS = 1
"""A tool's timeout starts again with each run. So a run that is older than this parks, also for a kept signal."""

Recorder: TypeAlias = Callable[[StepNews], Awaitable[bool]]
"""Commits news of a step. It answers false if the body is not to go on here."""


async def _record_nothing(news: StepNews) -> bool:
    return False


class StoredJournal:
    """It outlasts a run, so that only what is new is read."""

    def __init__(self, state: SessionState, call: OpenCall) -> None:
        self.journal = Journal()
        self._unread = [events.CallPlace(state.id, call.id, state.message_seq)]
        """The calls that are still to be read, the latest first, each from where it has been read to."""
        self._earlier = call.continues

    async def read(self, store: Store, state: SessionState) -> Journal:
        await store.patiently(partial(self._read, store, state))
        return self.journal

    async def _read(self, store: Store, state: SessionState) -> None:
        while self._earlier:
            earlier, self._earlier = self._earlier, await store.scan(queries.continued_call, self._earlier)
            self._unread.append(earlier)
        while True:
            place, is_own = self._unread[-1], len(self._unread) == 1
            read = store.read if is_own and state.seq - place.seq < NEAR_EVENTS else store.scan
            page, more = await read(queries.journal_events, place)
            for seq, data, signal in page:
                with queries.reading(place.session_id):
                    self.journal.take(data, signal)
                self._unread[-1] = evolve(place, seq=seq)
            if not more and is_own:
                return
            if not more:
                self._unread.pop()


class DurableRun:
    """One run of a call's body. It implements that body's `Log`. With nothing to `record`, it is a dry run."""

    def __init__(
        self,
        services: Services,
        state: SessionState,
        call: OpenCall,
        stored: StoredJournal,
        prompt: events.PromptAdmitted | None,
        record: Recorder | None,
    ) -> None:
        redactor = services.locations.redactor
        self.durable = Durable(call.id, stored.journal, self, current_loop(), redactor, dry=record is None)
        self._services, self._state, self._call = services, state, call
        self._stored, self._prompt, self._record = stored, prompt, record or _record_nothing
        self._next_index, self._occurrences = call.entries, stored.journal.occurrences.copy()
        self._kept = Counter[str | None](kept.name for kept in state.signals)
        self._take_kept_until = trio.current_time() + TAKE_KEPT_SECONDS
        self._taking_signal, self.follows_unrecorded = trio.Lock(), stored.journal.follows_unrecorded

    async def start_step(self, data: events.ToolStepStarted, entry: Entry | None) -> events.ToolStepStarted | None:
        # A wait that takes a kept signal gets an index too, unless another call is quicker. Only the log shows which.
        async with self._taking_signal:
            await trio.lowlevel.checkpoint_if_cancelled()
        if self.durable.is_closed:
            return None
        index = self._next_index if entry is None or entry.index is None else entry.index
        occurrence = entry.occurrence if entry else self._occurrences["step", data.name]
        self._next_index = max(self._next_index, index + 1)
        self._occurrences["step", data.name] += entry is None
        data = evolve(data, index=index, occurrence=occurrence)
        return data if await self._record(data) else None

    async def end_step(self, data: events.ToolStepEnded) -> bool:
        return await self._record(data)

    async def take_signal(self, parking: Parking) -> Entry | None:
        name, journal = parking.data.name, self._stored.journal
        if self._kept[name] <= 0 or trio.current_time() >= self._take_kept_until or self.durable.is_closed:
            return None
        self._kept[name] -= 1
        async with self._taking_signal:
            before = journal.waits_ended
            try:
                await self._record(TakeSignal(self._call.id, parking))
                await self._stored.read(self._services.store, self._state)
            except BaseException:
                self.durable.close()  # The next index is not known.
                raise
            if journal.waits_ended == before:
                return None
            self._next_index += 1
            return journal.last_wait

    async def describe_children(self, asked: Map) -> Parking:
        return await children.describe(self._services, self._state, self._call.id, self._prompt, asked)

    async def check_room(self, children: int) -> None:
        await self._services.trees.make_room(self._state, children)

    def has_succeeded(self, ending: Ending) -> bool:
        return self.durable.ending is None and isinstance(ending, ToolResult) and not ending.failed

    async def conclude(self, ending: Ending) -> Ending:
        """`ending` is what became of the body. A failure names the steps that stand, and leaves them to a repeat."""
        durable, ending = self.durable, self.durable.ending or ending
        if isinstance(ending, Parking) and ending.data.kind != "code":
            place = f"{self._state.log_id}/{self._call.id}/{self._next_index}"
            start = f"ses_{hashlib.blake2b(place.encode(), digest_size=12).hexdigest()}"
            named = [evolve(child, child_id=f"{start}-{number}") for number, child in enumerate(ending.children)]
            return evolve(ending, children=tuple(named))
        if isinstance(ending, events.ToolPaused) or (isinstance(ending, ToolResult) and not ending.failed):
            return ending
        if durable.is_closed and not self._call.is_stopping:
            return events.ToolPaused(self._call.id)
        journal = await self._stored.read(self._services.store, self._state)
        left = events.Leftover(journal.succeeded, durable.failed_steps, durable.is_undone)
        if isinstance(ending, Parking):
            return Parking(evolve(ending.data, left=left if journal.has_progress else None))
        is_unknown = ending.unknown
        if not ending.is_verdict and self._call.is_stopping:
            has_acted = self._call.has_acted or self._call.repeats is not None
            is_unknown = any(entry.is_in_doubt for entry in journal.entries) or (has_acted and not left.undone)
        elif not ending.is_verdict:
            # A doubt that the body was told of is its own business, if the body has had the last word.
            doubts = (each for each in journal.entries if each.is_in_doubt)
            is_unknown |= any(each.was_in_doubt or not (each.end and durable.has_raised) for each in doubts)
        # A `ToolError` that only puts a step's failure into words leaves the work as unfinished as that failure would.
        is_finished = ending.is_verdict and not journal.has_failed_midway
        is_over = is_finished or not journal.has_progress or (left.undone and not is_unknown)
        doubt = f"\n{IN_DOUBT}" if is_unknown and not ending.unknown else ""
        text = with_steps(ending.text + doubt, left.succeeded)
        if is_over:
            return evolve(ending, text=text, unknown=is_unknown, is_undone=left.undone)
        return evolve(ending, text=text, unknown=is_unknown, left=left)
