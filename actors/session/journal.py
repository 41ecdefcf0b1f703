"""A durable call's journal: its steps and waits as the log has them, and one run of its body against those.

A body must ask for what the log holds, in that order. Its tasks may reach their steps in another order at each run, so
one whose turn has not come waits a little for the others. Waits that share a name are told apart by what they ask. If
none asks exactly what the log holds, as when a request quotes the time, the name is enough.
"""

import hashlib
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import TypeAlias

import trio
from attrs import define, evolve, field

from tercet.actors.session.machine.commands import Ending, StepNews, TakeSignal
from tercet.actors.session.machine.state import OpenCall, SessionState
from tercet.actors.session.services import Services
from tercet.actors.storage import queries
from tercet.actors.storage.store import Store
from tercet.agents.agent import Agent
from tercet.schema import events
from tercet.schema.arguments import check_prompt
from tercet.schema.calls import Parking, ToolResult
from tercet.schema.errors import EffectUnknown, InvalidParams, LimitExceeded
from tercet.schema.json import Json
from tercet.schema.values import Outcome
from tercet.tools import failures
from tercet.tools.durable import Begun, Woken

MAX_ENTRIES = 1000
MAX_CHILDREN = 100
MAX_DEPTH = 8
TURN_SECONDS = 1
NEAR_EVENTS = 2000
TAKE_KEPT_SECONDS = 1
"""A tool's timeout starts again with each run. So a run that is older than this parks, also for a kept signal."""
_EARLIER = "What it did before this has happened."

Recorder: TypeAlias = Callable[[StepNews], Awaitable[bool]]
"""Commits news of a step. It answers false, with nothing done, if the body is not to go on here."""


@define
class Entry:
    """A step or a wait. `label` is what a later run must ask for."""

    label: str
    started_seq: int
    idempotent: bool = False
    end: events.ToolStepEnded | None = None
    ended_seq: int = 0
    is_retried: bool = False
    reason: events.WakeReason = "withdrawn"
    value: Json = None
    markers: tuple[str, ...] = ()
    outcomes: dict[str, Outcome | None] = field(factory=dict)
    details: list[object] = field(factory=list)
    """A wait's request and length, or its children's tasks."""


class Entries:
    """One call's steps and waits, as far as they have been read. They outlast a run, so only what is new is read."""

    def __init__(self, call_id: str, after: int) -> None:
        self.items: list[Entry] = []
        self._call_id, self._read_through = call_id, after

    async def read(self, store: Store, state: SessionState) -> None:
        more = True
        while more:
            read = store.read if state.seq - self._read_through < NEAR_EVENTS else store.scan
            page, more = await read(queries.call_events, state.id, self._call_id, self._read_through)
            for seq, data in page:
                if isinstance(data, events.ToolWoken) and data.signal_seq:
                    signal = await store.read(queries.event_data, state.id, data.signal_seq, events.SignalReceived)
                    self.items[-1].value, self.items[-1].markers = signal.value, signal.markers
                with queries.reading(state.id):
                    self._take(seq, data)
                self._read_through = seq

    def _take(self, seq: int, data: events.EventData) -> None:
        items = self.items
        match data:
            case events.ToolStepStarted():
                items[data.index : data.index + 1] = [Entry(_label("step", data.name), seq, data.idempotent)]
            case events.ToolStepEnded():
                items[data.index].end, items[data.index].ended_seq = data, seq
            case events.ToolParked() if data.kind != "unknown":
                items.append(Entry(_label(data.kind, data.name), seq, details=_details(data)))
            case events.ChildStarted():
                items[-1].outcomes[data.child_id] = None
                items[-1].details.append(data.text)
            case events.ChildEnded():
                items[-1].outcomes[data.child_id] = data.outcome
            case events.ToolWoken(reason="retry"):
                self._retry()
            case events.ToolWoken():
                items[-1].reason = data.reason

    def _retry(self) -> None:
        """Lets the steps whose unknown outcome ended the call run again. One that the body went on from stays."""
        last_start = max((entry.started_seq for entry in self.items), default=0)
        for entry in self.items:
            if entry.end is None or (entry.end.unknown and entry.ended_seq > last_start):
                entry.end, entry.is_retried = None, True


class Run:
    """One run of a durable call's body, which replays the entries and then adds to them. It implements `Journal`."""

    def __init__(
        self,
        services: Services,
        state: SessionState,
        call: OpenCall,
        entries: Entries,
        record: Recorder,
        prompt: events.PromptAdmitted | None,
    ) -> None:
        self._services, self._state, self._call = services, state, call
        self._entries, self._record, self._prompt = entries, record, prompt
        self._kept, self._is_taking = Counter[str | None](kept.name for kept in state.signals), False
        self._take_kept_until = trio.current_time() + TAKE_KEPT_SECONDS
        self._next = self._children = 0
        self._occurrences = Counter[str]()
        self._running: dict[int, str] = {}
        self._ending: Ending | None = None
        self._changed = trio.lowlevel.ParkingLot()

    async def begin(self, name: str, idempotent: bool) -> Begun | events.ToolStepEnded | None:
        if (index := await self._take_turn(_label("step", name))) is None:
            return None
        if name in self._running.values():
            # A later run could not tell whose result is whose.
            await self._finish(self._failure(f"two of its steps named {name!r} overlap: give each its own name"))
            return None
        self._occurrences[name] += 1
        begun, entry = Begun(index, self._occurrences[name] - 1), self._entry(index)
        if entry and entry.end:
            return entry.end
        if entry and not (entry.is_retried or (entry.idempotent and idempotent)):
            doubt = EffectUnknown(f"The step {name!r} was cut off. Its effect may still have happened.")
            end = events.ToolStepEnded(self._call.id, index, error=failures.stored(doubt), unknown=True)
            return end if await self._record(end) else None
        self._running[index] = name
        try:
            if await self._record(events.ToolStepStarted(self._call.id, index, name, idempotent)):
                return begun
        except BaseException:
            self.give_up(index)
            raise
        self.give_up(index)
        await self._finish(events.ToolPaused(self._call.id))
        return None

    async def end(self, data: events.ToolStepEnded) -> bool:
        is_recorded = data.index in self._running and await self._record(data)
        self.give_up(data.index)
        return is_recorded

    def give_up(self, index: int) -> None:
        self._running.pop(index, None)
        self._changed.unpark_all()

    async def wait(self, parking: Parking) -> Woken | None:
        data = parking.data
        if (index := await self._take_turn(_label(data.kind, data.name), _details(data))) is None:
            return None
        if self._entry(index) is None and self._may_take_kept(data):
            await self._take_kept(parking)
        if entry := self._entry(index):
            return Woken(entry.reason, entry.value, markers=entry.markers)
        await self._finish(parking)
        return None

    async def run_agents(self, agent: object, texts: Sequence[str]) -> Woken | None:
        name = agent.name if isinstance(agent, Agent) else str(agent)
        children = self._describe(name, texts)
        if (index := await self._take_turn(_label("child", name), [child.text for child in children])) is None:
            return None
        self._children += len(texts)
        if (entry := self._entry(index)) is None:
            children = [evolve(child, child_id=self._child_id(index, n)) for n, child in enumerate(children)]
            agents, state = self._services.locations.agents, self._state
            parent = agents.get(state.step_agent or state.agent) or agents.get(state.agent)
            parked = events.ToolParked(self._call.id, "child", name)
            await self._finish(Parking(parked, tuple(children), parent.budget if parent else None))
        elif len(entry.outcomes) != len(texts):
            await self._finish(self._mismatch(f"{len(texts)} children", f"{len(entry.outcomes)} children"))
        else:
            return Woken(entry.reason, outcomes=tuple(each or Outcome("cancelled") for each in entry.outcomes.values()))
        return None

    def conclude(self, result: ToolResult) -> Ending:
        """How the run ends, whatever the body made of being unwound. Tasks that it left behind can do no more."""
        if self._ending is None and (entry := self._entry(self._next)):
            self._ending = (
                evolve(result, text=f"{result.text}\n{_EARLIER}", unknown=True)
                if result.failed and self._call.has_acted
                else self._mismatch("nothing more", entry.label)
            )
        self._ending = self._ending or result
        self._running.clear()
        self._changed.unpark_all()
        return self._ending

    def _may_take_kept(self, data: events.ToolParked) -> bool:
        is_kept = data.kind == "signal" and self._kept[data.name] > 0
        return is_kept and not self._running and trio.current_time() < self._take_kept_until

    async def _take_kept(self, parking: Parking) -> None:
        """Ends a wait with a signal that came earlier, without running the body again.

        Another call may take the signal first, which only the log shows. Until that has been read, the body's other
        tasks cannot know their places, and so they wait.
        """
        self._kept[parking.data.name] -= 1
        self._is_taking, store = True, self._services.store
        try:
            await self._record(TakeSignal(self._call.id, parking))
            await store.patiently(partial(self._entries.read, store, self._state))
        except BaseException:
            self._ending = self._ending or events.ToolPaused(self._call.id)
            raise
        finally:
            self._is_taking = False
            self._changed.unpark_all()

    def _entry(self, index: int) -> Entry | None:
        return self._entries.items[index] if index < len(self._entries.items) else None

    async def _take_turn(self, label: str, details: Sequence[object] = ()) -> int | None:
        deadline, seen = trio.current_time() + TURN_SECONDS, self._next
        while self._ending is None and ((entry := self._entry(self._next)) or self._is_taking):
            if entry is None:
                await self._changed.park()
                continue
            if (entry.label, entry.details) == (label, list(details)):
                break
            if self._running or self._next != seen:
                deadline, seen = trio.current_time() + TURN_SECONDS, self._next
            elif trio.current_time() >= deadline:
                if entry.label == label:
                    break
                self._ending = self._mismatch(label, entry.label)
            with trio.move_on_at(deadline):
                await self._changed.park()
        if self._ending is None and self._next < MAX_ENTRIES:
            self._next += 1
            self._changed.unpark_all()
            return self._next - 1
        await self._finish(self._failure(f"it has taken {MAX_ENTRIES:,} steps and waits, which is the limit of a call"))
        return None

    async def _finish(self, ending: Ending) -> None:
        """The first ending stands. Unwinding the body would cut off the steps that still run, so it waits for those."""
        self._ending = self._ending or ending
        self._changed.unpark_all()
        while self._running:
            await self._changed.park()

    def _mismatch(self, asked: str, logged: str) -> ToolResult:
        return self._failure(f"its code now asks for {asked} where its log has {logged}")

    def _failure(self, why: str) -> ToolResult:
        has_acted = self._call.has_acted or bool(self._occurrences)
        return ToolResult(f"The tool cannot go on: {why}. {_EARLIER * has_acted}".rstrip(), True, unknown=has_acted)

    def _describe(self, name: str, texts: Sequence[str]) -> list[events.ChildStarted]:
        state, prompt, locations = self._state, self._prompt, self._services.locations
        if name not in locations.agents:
            raise InvalidParams(f"the runtime has no agent {name!r:.80}: add it to `agents`, or use its as_tool()")
        if state.depth >= MAX_DEPTH:
            raise LimitExceeded(f"agents nest {MAX_DEPTH} deep at most: do this task without another")
        if self._children + len(texts) > MAX_CHILDREN:
            raise LimitExceeded(f"a call can have {MAX_CHILDREN} children, not {self._children + len(texts):,}")
        agent = locations.agents[name]
        pinned = state.pinned_model if agent.model is None else None
        model, limit = locations.model(agent, pinned).name, self._services.limits.max_prompt_bytes
        known = (pinned is not None, prompt.metadata if prompt else None, prompt.from_user if prompt else False)
        checked = [locations.redactor.text(check_prompt(text, "a child's task", limit)) for text in texts]
        return [events.ChildStarted(self._call.id, "", name, model, text, *known) for text in checked]

    def _child_id(self, index: int, number: int) -> str:
        place = f"{self._state.log_id}/{self._call.id}/{index}"
        return f"ses_{hashlib.blake2b(place.encode(), digest_size=12).hexdigest()}-{number}"


def _details(data: events.ToolParked) -> list[object]:
    return [] if data.kind == "child" else [data.request, data.seconds]


def _label(kind: str, name: str | None) -> str:
    words = {"step": "the step", "signal": "the signal", "child": "the agent"}
    return f"{words[kind]} {name!r}" if kind in words else "a sleep"
