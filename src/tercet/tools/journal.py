"""A durable call's journal: its steps and waits, as its events tell them. Each has a kind, a name and an occurrence.

A repeat reads the events of the call that it continues first, and then its own.
"""

from collections import Counter
from typing import Literal, TypeAlias

from attrs import define, evolve, field

from tercet.schema import events
from tercet.schema.json import Json
from tercet.schema.values import Outcome

Kind: TypeAlias = Literal["step", "signal", "time", "child"]
Label: TypeAlias = tuple[Kind, str | None]


@define(eq=False)
class Entry:
    """A step or a wait. `details` tell those of one name apart: a wait's request, children's tasks, a step's digest."""

    label: Label
    occurrence: int
    details: list[Json] | None = None
    index: int | None = None
    """Its place in this call's own log. One that was taken over has none."""
    started: int = 0
    ended: int = 0
    """These two count the journal's events."""
    is_reopened: bool = False
    """An earlier attempt did not get past it, so it is taken again."""
    is_optional: bool = False
    """It is never ahead: a person has accepted code that may leave it out, or what came before it has been undone."""
    is_stopped: bool = False
    """It was open when a stop came."""

    # Of a step.
    start: events.ToolStepStarted | None = None
    end: events.ToolStepEnded | None = None
    was_in_doubt: bool = False
    may_have_undone: bool = False

    # Of a wait.
    reason: events.WakeReason | None = None
    signal: events.SignalReceived | None = None
    outcomes: list[Outcome | None] = field(factory=list)

    @property
    def id(self) -> str:
        return f"{self.occurrence}/{self.label[1]}"

    @property
    def compensates(self) -> bool:
        return self.start is not None and self.start.compensates

    @property
    def has_succeeded(self) -> bool:
        if self.start:
            return self.end is not None and self.end.error is None
        if self.label[0] == "child":
            return not self.unfinished_children
        return self.reason == self.label[0]

    @property
    def is_in_doubt(self) -> bool:
        if self.start is None or self.has_succeeded:
            return False
        return self.was_in_doubt or (self.end.unknown if self.end else not self.is_reopened)

    def may_have_raced(self, failed: "Entry") -> bool:
        """Whether another task may have started it while the error of `failed` was on its way to cancel that task."""
        is_cut_off = self.end is None or self.end.unknown
        return self.start is not None and self.start.code is not None and is_cut_off and self is not failed

    @property
    def unfinished_children(self) -> list[int]:
        return [number for number, each in enumerate(self.outcomes) if each is None or each.status != "completed"]

    def __str__(self) -> str:
        return describe(self.label) + ", which may have undone those before it" * self.may_have_undone


class Journal:
    def __init__(self) -> None:
        self.entries: list[Entry] = []
        self.occurrences = Counter[Label]()
        self.is_stopping = False
        self.attempt = 1
        """Part of the call's own key. It grows when the work is undone, or a service would take that work for done."""
        self.follows_unrecorded = False
        """Its first call repeated one whose steps it does not have, and whose effect may stand."""
        self.waits_ended = 0
        self.last_wait: Entry | None = None
        self._count = self._attempt_began = 0
        self._steps: dict[int, Entry] = {}
        self._by_id: dict[tuple[Label, int], Entry] = {}
        self._wait: Entry | None = None
        self._children: dict[str, int] = {}
        self._children_to_start: list[int] = []
        self._left: events.Leftover | None = None

    @property
    def succeeded(self) -> tuple[str, ...]:
        """The names of the steps that have."""
        return tuple([entry.start.name for entry in self.entries if entry.start and entry.has_succeeded])

    @property
    def has_progress(self) -> bool:
        """Whether it holds anything that a repeat should not do or wait for again."""
        return any(entry.start or entry.outcomes or entry.reason == "signal" for entry in self.entries)

    @property
    def has_failed_midway(self) -> bool:
        """Whether a step has succeeded, and the body got no further than the error of another."""
        failed = (entry for entry in self.entries if entry.end and entry.end.error)
        return bool(self.succeeded) and any(map(self.is_last_failure, failed))

    def is_last_failure(self, entry: Entry) -> bool:
        """Whether it gave the body an error, and the body has started nothing since but compensations."""
        has_failed = entry.ended and not entry.has_succeeded and entry.label[0] != "child"
        later = [each for each in self.entries if each.started > entry.ended and not each.compensates]
        return bool(has_failed) and all(each.may_have_raced(entry) for each in later)

    def take(self, data: events.EventData, signal: events.SignalReceived | None = None) -> None:
        """Raises `LookupError` for an event that does not fit."""
        self._count += 1
        match data:
            case events.ToolCalled() | events.PermissionReplied() if data.repeats and not data.continues:
                self.follows_unrecorded = True
            case events.ToolStepStarted():
                again = self._steps.get(data.index)
                entry = self._open(("step", data.name), again.occurrence if again else data.occurrence)
                entry.start, entry.end, entry.index = data, None, data.index
                entry.details = None if data.arguments is None else [data.arguments]
                self._steps[data.index] = entry
            case events.ToolStepEnded():
                self._steps[data.index].end, self._steps[data.index].ended = data, self._count
            case events.ToolParked():
                self._parked(data)
            case events.ChildStarted() | events.ChildQueued() if data.child_id not in self._children:
                self._child_started(data)
            case events.ChildEnded():
                self._open_wait().outcomes[self._children[data.child_id]] = data.outcome
            case events.ToolWoken():
                self._woken(data, signal)
            case events.ToolStopping():
                self.is_stopping = True
                if self._wait:
                    self._wait.is_stopped = True
            case events.ToolFailed():
                self._reopen(data.left or events.Leftover(), only_in_doubt=False)
                self._hand_on()
            case events.ToolSucceeded():
                self._start_over()
                self._hand_on()

    def _hand_on(self) -> None:
        """What follows is the log of a repeat."""
        self._steps.clear()
        for entry in self.entries:
            entry.index = None

    def _start_over(self) -> None:
        """The repeat of a call that has succeeded takes every step again, under the key that it had."""
        self.entries = [entry for entry in self.entries if entry.start and not entry.compensates]
        self.is_stopping = False
        for entry in self.entries:
            entry.was_in_doubt, entry.end = entry.has_succeeded or entry.is_in_doubt, None
            entry.is_reopened = entry.is_optional = True

    def _open(self, label: Label, occurrence: int | None) -> Entry:
        occurrence = self.occurrences[label] if occurrence is None else occurrence
        self.occurrences[label] = max(self.occurrences[label], occurrence + 1)
        if (entry := self._by_id.get((label, occurrence))) is None:
            entry = self._by_id[label, occurrence] = Entry(label, occurrence)
            self.entries.append(entry)
        entry.started, entry.ended, entry.is_reopened = self._count, 0, False
        return entry

    def _parked(self, data: events.ToolParked) -> None:
        if data.kind == "unknown" or data.kind == "code":
            self._left = data.left
            return
        entry = self._wait = self._open((data.kind, data.name), data.occurrence)
        entry.index, self._children_to_start = -1, entry.unfinished_children[::-1]
        if not entry.outcomes:
            entry.details = details_of(data)

    def _child_started(self, data: events.ChildStarted | events.ChildQueued) -> None:
        entry = self._open_wait()
        if self._children_to_start:
            self._children[data.child_id] = self._children_to_start.pop()
        else:
            self._children[data.child_id] = len(entry.outcomes)
            entry.outcomes.append(None)
            assert entry.details is not None
            entry.details.append(data.task)

    def _woken(self, data: events.ToolWoken, signal: events.SignalReceived | None) -> None:
        if self._wait:
            self._wait.reason, self._wait.signal, self._wait.ended = data.reason, signal, self._count
            self._wait, self.last_wait, self.waits_ended = None, self._wait, self.waits_ended + 1
        elif data.reason == "retry":
            self._reopen(self._left or events.Leftover(), only_in_doubt=True)
        elif data.reason == "accepted":
            for entry in self.entries:
                entry.is_optional = True

    def _open_wait(self) -> Entry:
        if self._wait is None:
            raise LookupError("no wait is open")
        return self._wait

    def _reopen(self, left: events.Leftover, *, only_in_doubt: bool) -> None:
        """Lets the next attempt take again what ended this one. A failure that the body went on from stays."""
        is_undone = left.undone or any(entry.compensates and entry.has_succeeded for entry in self.entries)
        self.follows_unrecorded &= not is_undone
        for entry in self.entries:
            if entry.start and entry.compensates and entry.is_in_doubt and not (is_undone or only_in_doubt):
                # Nobody knows whether the other steps stand. As a step that is ahead, it parks the repeat.
                entry.start, entry.may_have_undone = evolve(entry.start, compensates=False), True
        entries = [entry for entry in self.entries if not entry.compensates]
        if is_undone and _may_renew_key([entry for entry in entries if entry.started > self._attempt_began]):
            self.attempt, self._attempt_began = self.attempt + 1, self._count
        # What has been undone is done again, as a later occurrence and so under another key.
        self.entries = [entry for entry in entries if entry.is_in_doubt] if is_undone else entries
        self.is_stopping, last_start = False, max((entry.started for entry in entries), default=0)
        # If a step in a failure's handler is in doubt, that failure stays too. The handler then takes its step again.
        doubts = [each.started for each in entries if each.is_in_doubt and each.start and each.start.code is None]
        for entry in self.entries:
            is_unhandled = entry.id in left.failed and entry.ended > max(doubts, default=0)
            has_ended_it = is_undone or not 0 < entry.ended < last_start or is_unhandled
            is_settled = entry.has_succeeded or (only_in_doubt and entry.start and not entry.is_in_doubt)
            if has_ended_it and not is_settled:
                entry.was_in_doubt, entry.end, entry.reason, entry.is_reopened = entry.is_in_doubt, None, None, True
            entry.is_stopped, entry.is_optional = False, entry.is_optional or is_undone


def _may_renew_key(undone: list[Entry]) -> bool:
    """A step in doubt must keep its key. It may hold the call's in a hidden form, unless another step plainly does."""
    doubts = [entry.started for entry in undone if entry.is_in_doubt]
    given_key = [entry for entry in undone if entry.start and entry.start.has_key]
    if any(entry.is_in_doubt for entry in given_key):
        return False
    return not doubts or any(entry.has_succeeded and entry.started < max(doubts) for entry in given_key)


def details_of(data: events.ToolParked) -> list[Json]:
    return [] if data.kind == "child" else [data.request, data.seconds]


def describe(label: Label) -> str:
    kind, name = label
    words = {"step": "the step", "signal": "the signal", "child": "children for"}
    return f"{words[kind]} {name!r}" if kind in words else "a sleep"
