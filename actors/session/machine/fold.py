"""The fold: which event may follow which, and what each does to a session's state and projections.

Live commands, import and `check` all go through `Change.emit`, so projections cannot drift from the log. An event that
does not fit the state raises `LookupError`, which only a foreign or damaged log can cause. The folds of inputs, calls,
children and history are in `folds/`.
"""

from collections.abc import Callable
from decimal import Decimal
from functools import cached_property
from typing import Any

from attrs import Factory, define, evolve, frozen

from tercet.actors.session.machine import budget, messages, offers, sends
from tercet.actors.session.machine.folds import calls, children, history, inputs
from tercet.actors.session.machine.outcome import InputState, decided_by, ending
from tercet.actors.session.machine.remembered import Remembered
from tercet.actors.session.machine.state import NO_USAGE, OpenCall, OpenStep, Pending, SessionState, StepNeeds
from tercet.schema import events
from tercet.schema.calls import FileChange
from tercet.schema.ids import EventId, event_id
from tercet.schema.messages import Message, Usage
from tercet.schema.money import EXACT, Reservation
from tercet.schema.values import Outcome


@frozen
class Admission:
    """The earlier use of a message id. `data` is absent if that was not an input."""

    session_id: str
    seq: int
    data: events.PromptAdmitted | None
    cancelled: bool = False


@define
class Known:
    """What the rules must know of the store, beyond the session's state."""

    redact: Callable[[events.EventData], events.EventData] | None = None
    find_offers: offers.Finder = lambda tree, fingerprints: ()
    admissions: dict[str, Admission] = Factory(dict)
    signal_uses: dict[tuple[str, str], tuple[int, str]] = Factory(dict)
    """By session and id, the sequence number and the fingerprint of an earlier signal."""


class Extras:
    """The rows that most changes have none of."""

    def __init__(self) -> None:
        self.asked: list[tuple[int, str, str]] = []
        self.replied: list[tuple[str, str]] = []
        self.waits: dict[str, tuple[int, str, str] | None] = {}
        """By call: the sequence number, time and kind of the wait that it has begun, or `None` at its end."""
        self.signals: list[tuple[int, str | None, str, str]] = []
        """The sequence number, id, name and fingerprint of each signal that came."""
        self.consumed: list[int] = []
        self.copied: list[tuple[int, str]] = []
        self.reverted: list[range] = []
        self.sends: sends.Sends = {}
        self.offers: list[offers.Offer | offers.Spent | offers.Dropped] = []
        self.outputs: dict[str, str] = {}
        """The whole of each call's output that was cut. No event holds these, or the next."""
        self.file_changes: list[tuple[int, str, FileChange]] = []
        """With the sequence number of the call's end, and its id."""


class Change:
    """One command's events, and the rows that they change. It works on a copy, so a refusal leaves no trace.

    Once it is committed, it is the answer to the drain and the news for all who follow the session.
    """

    wake = has_extras = has_given_ids = False
    is_claimed_elsewhere = False
    """Another node holds the claim, and its lease has not expired."""
    stopped = False
    """Whatever ran under an earlier epoch is to be cancelled."""
    step_needs: StepNeeds | None = None
    """Why the rules did not start the step that was planned."""
    grant: Remembered | None = None
    model_used: str | None = None
    accounts: budget.Accounts | None = None
    """Absent where no account can be above the session."""
    settled: OpenCall | None = None
    """The call that has ended last, as it was then."""

    def __init__(self, state: SessionState, now: str, known: Known | None = None) -> None:
        self.state, self.now, self.known = state.copy(), now, known or Known()
        self.events: list[tuple[int, str, str, events.EventData]] = []
        self.messages: dict[int, Message] = {}
        self.endings: dict[int, int] = {}
        """The marks of the events that end work, as `outcome.py` gives them."""
        self.outcomes: dict[str, Outcome] = {}
        """Of the inputs that were `answering`."""
        self.charges: list[tuple[str | None, str, Usage, Decimal | None]] = []
        """The owner, model, usage and cost of each request that has ended."""
        self.message_ends: dict[int, int] = {}
        """For those that `messages.py` can rebuild from the log, the last event of each."""
        self.admitted: list[tuple[Pending, events.PromptAdmitted]] = []
        self.inputs: list[tuple[Pending, InputState, int | None]] = []
        """Each later change of an input's state, with the sequence number of a promotion."""

    @cached_property
    def extras(self) -> Extras:
        self.has_extras = True
        return Extras()

    def emit(self, data: events.EventData, id: str | None = None) -> None:
        state = self.state
        if self.known.redact:
            data = self.known.redact(data)
        seq = state.seq = state.seq + 1
        now = state.updated_at = self.now
        if seq == 1:
            if type(data) is not events.Created:
                raise LookupError("a log starts with session.created")
            id = id or EventId.create()  # It tells this log from any other that has had the session's id.
        if id:
            self.has_given_ids = True
        self.events.append((seq, id or event_id(state.id, seq, now), now, data))
        _FOLDS[type(data)](self, state, data)
        if state.message and not state.calls and not data.tag.startswith(("step.ended", "tool.")):
            state.message = None

    def decide(self, data: events.EventData) -> Outcome | None:
        """For an event that may end work."""
        self.endings[self.state.seq] = ending(data)
        if outcome := decided_by(data):
            self.outcomes |= dict.fromkeys(self.state.answering, outcome)
            self.state.answering = ()
        return outcome

    def set_message(self, message: Message) -> None:
        """The open message, as this event leaves it."""
        self.state.message = self.messages[message.seq] = message
        self.message_ends[message.seq] = self.state.seq

    def add_message(self) -> None:
        """The system message of the latest event, if it has one."""
        seq, id, _, data = self.events[-1]
        if message := messages.of_event(seq, id, data):
            self.messages[seq], self.message_ends[seq] = message, seq

    def send(self, session_id: str, key: str, message: sends.Message) -> None:
        self.extras.sends[session_id, key] = sends.Send(sends.AT_ONCE, message)

    def set_timer(self, key: str, due_at: str, message: sends.Message) -> None:
        """A send to the session itself."""
        self.extras.sends[self.state.id, key] = sends.Send(due_at, message)

    def clear_timer(self, key: str) -> None:
        self.extras.sends[self.state.id, key] = None


def _created(change: Change, state: SessionState, data: events.Created) -> None:
    if state.seq != 1:
        raise LookupError("only the first event may be session.created")
    state.log_id, state.created_at = change.events[-1][1], change.now
    state.title, state.agent, state.model, state.model_pinned = data.title, data.agent, data.model, data.model_pinned
    state.directory, state.workspace, state.setup = data.directory, data.workspace, data.setup
    state.owned_by, state.metadata, state.parent_id = data.owner, data.metadata, data.parent_id
    state.parent_log_id, state.depth, state.by_user = data.parent_log_id, data.depth, data.by_user
    state.root_log_id, state.retries_left = data.root_log_id, data.retries
    state.budget, state.accounts, state.forked_from = data.budget, data.accounts, data.forked_from


def _updated(change: Change, state: SessionState, data: events.Updated) -> None:
    if data.title is not None:
        state.title, state.awaits_title = data.title, False
    state.setup = state.setup if data.setup is None else data.setup
    state.metadata = state.metadata if data.metadata is None else data.metadata
    if data.budget:
        state.budget, state.accounts = data.budget, ()
    if data.agent and (state.step or state.calls):
        state.step_agent = state.step_agent or state.agent
    state.agent = data.agent or state.agent
    if data.model is not None:
        state.model, state.model_pinned = data.model, data.model_pinned


def _status(change: Change, state: SessionState, data: events.StatusChanged) -> None:
    state.status, state.error = data.status, data.error
    if state.rate_limited or state.limited_seconds:
        _end_rate_limit(state)
    outcome = change.decide(data) if data.stopped or data.status == "idle" else None
    if data.stopped:
        state.continuing, state.retries, state.cut_in_a_row, state.misses = False, 0, 0, 0
        state.stopping_through, state.direct = 0, False
        inputs.set_held(change, lambda pending: pending.held or pending.queued_seq <= data.held_through)
        if state.retry_at:
            _retry_due(change, state, data)
    elif data.resumed:
        state.continuing = state.unanswered
        inputs.set_held(change, lambda _: False)
    if data.retried:
        state.retries_left, state.steps = state.retries_left - 1, 0
    elif state.parent_log_id and not state.at_work:
        children.report(change, outcome or Outcome("cancelled"))


def _end_rate_limit(state: SessionState) -> None:
    if not state.at_work:
        state.rate_limited, state.limited_seconds = False, 0


def _stop_requested(change: Change, state: SessionState, data: events.StopRequested) -> None:
    state.stopping_through = data.held_through


def _step_started(change: Change, state: SessionState, data: events.StepStarted) -> None:
    if state.calls:
        calls.supersede(change)
    state.step = OpenStep(data.message_id, data.model, state.seq, data.last)
    state.steps += 1
    state.rate_limited = False
    if data.direct:
        state.direct = True
    else:
        _start_request(state, data.reserved)
    state.step_agent = None
    if data.epoch > state.claim.epoch:
        state.claim = evolve(state.claim, epoch=data.epoch)
    state.model = data.model


def _step_ended(change: Change, state: SessionState, data: events.StepEnded) -> None:
    state.message = _close_step(change, state, data)
    state.retries, state.cut_in_a_row = 0, 0 if data.final else data.cut_in_a_row
    state.misses += data.missed
    state.limited_seconds = 0
    if data.final:
        _answered(change, state, data)


def _answered(change: Change, state: SessionState, data: events.EventData) -> None:
    if state.step or state.calls:
        raise LookupError("an answer cannot end the work while a step or a call is open")
    state.unanswered = state.continuing = False
    state.recoveries = state.misses = 0
    outcome = change.decide(data)
    if state.parent_log_id:
        is_retried = isinstance(data, events.CallEnded) and data.retried
        state.retries_left -= is_retried
        children.report(change, None if is_retried else outcome)


def _call_ended(change: Change, state: SessionState, data: events.CallEnded) -> None:
    if not state.direct:
        raise LookupError(f"no input has asked for {data.call_id}")
    state.direct = False
    _answered(change, state, data)


def _close_step(change: Change, state: SessionState, end: messages.StepEnd) -> Message:
    if state.step is None or state.step.message_id != end.message_id:
        raise LookupError(f"{end.message_id} is not the open step")
    cost = None if state.direct else _end_request(change, state.step.model, end.usage, end.cost)
    message = messages.of_step(state.seq, end, state.step.model, cost)
    state.step, state.message_seq = None, state.seq
    change.messages[state.seq], change.message_ends[state.seq] = message, state.seq
    return message


def _start_request(state: SessionState, reserved: Reservation | None) -> None:
    """Of a step or a summary."""
    state.requests += 1
    state.reserved = reserved


def _end_request(change: Change, model: str, usage: Usage | None, cost: Decimal | None) -> Decimal | None:
    """Returns the cost that it charged."""
    state = change.state
    if usage:
        state.usage += usage
        if state.parent_log_id:
            state.unreported += usage
    elif state.reserved:
        state.unknown_tokens += state.reserved.tokens
        tokens, asked = state.reserved.tokens, state.reserved.input_tokens
        usage, cost = Usage(asked, tokens - asked, estimated_tokens=tokens), state.reserved.cost or None
    change.charges.append((state.owned_by, model, usage or NO_USAGE, cost))
    state.reserved = None
    if cost:
        state.cost = EXACT.add(state.cost, cost)
    return cost


def _recovered(change: Change, state: SessionState, data: events.StepRecovered) -> None:
    state.recoveries, state.recovered_step = data.attempt, data.message_id


def _retry_scheduled(change: Change, state: SessionState, data: events.RetryScheduled) -> None:
    state.steps = max(state.steps - 1, 0)
    if data.limited_seconds is None:
        state.retries = data.attempt
        _put_off(change, data.until)
    else:
        _step_delayed(change, state, events.StepDelayed(data.until, data.limited_seconds))


def _step_delayed(change: Change, state: SessionState, data: events.StepDelayed) -> None:
    state.rate_limited, state.limited_seconds = True, data.limited_seconds
    _put_off(change, data.until)


def _put_off(change: Change, until: str | None) -> None:
    if until:
        change.state.retry_at = until
        change.set_timer("retry", until, sends.RetryNow())


def _retry_due(change: Change, state: SessionState, data: events.EventData) -> None:
    state.retry_at = None
    change.clear_timer("retry")


def _context_updated(change: Change, state: SessionState, data: events.ContextUpdated) -> None:
    state.context_seq = state.seq
    if data.baseline is not None:
        state.baseline_seq = state.seq
    change.add_message()


def _compaction_requested(change: Change, state: SessionState, data: events.CompactionRequested) -> None:
    state.compaction_requested = True


def _compaction_started(
    change: Change, state: SessionState, data: events.CompactionStarted | events.ProbeStarted
) -> None:
    if state.summarising:
        raise LookupError("a request for a summary is already open")
    state.summarising, state.summary_model = True, data.model
    _start_request(state, data.reserved)


def _compaction_continued(change: Change, state: SessionState, data: events.CompactionContinued) -> None:
    if not state.summarising:
        raise LookupError("no request for a summary is open")
    state.summarising, state.recoveries = False, data.attempt or state.recoveries
    _end_request(change, state.summary_model or state.model, data.usage, data.cost)


def _probe_ended(change: Change, state: SessionState, data: events.ProbeEnded) -> None:
    _compaction_continued(change, state, events.CompactionContinued(data.usage, cost=data.cost))


def _withheld(change: Change, state: SessionState, data: events.ContentWithheld) -> None:
    state.withheld_seq = state.seq


def _compaction_over(change: Change, state: SessionState, data: events.EventData) -> None:
    if (usage := getattr(data, "usage", None)) or state.summarising:
        _end_request(change, state.summary_model or state.model, usage, getattr(data, "cost", None))
    state.summarising = state.compaction_requested = False


def _compacted(change: Change, state: SessionState, data: events.CompactionEnded) -> None:
    if data.through_seq > min(state.settled_seq, state.seq - 1):
        raise LookupError("a summary can cover only messages that have settled")
    state.compaction_seq = state.seq
    _compaction_over(change, state, data)
    change.add_message()


_FOLDS: dict[type[events.EventData], Callable[[Change, SessionState, Any], object]] = {
    **inputs.FOLDS,
    **calls.FOLDS,
    **children.FOLDS,
    **history.FOLDS,
    events.RetryDue: _retry_due,
    events.Created: _created,
    events.Updated: _updated,
    events.StatusChanged: _status,
    events.StopRequested: _stop_requested,
    events.StepStarted: _step_started,
    events.StepEnded: _step_ended,
    events.StepFailed: _close_step,
    events.StepInterrupted: _close_step,
    events.AnswerAccepted: _answered,
    events.CallEnded: _call_ended,
    events.StepRecovered: _recovered,
    events.RetryScheduled: _retry_scheduled,
    events.StepDelayed: _step_delayed,
    events.ContextUpdated: _context_updated,
    events.CompactionRequested: _compaction_requested,
    events.CompactionStarted: _compaction_started,
    events.CompactionContinued: _compaction_continued,
    events.CompactionFailed: _compaction_over,
    events.CompactionSkipped: _compaction_over,
    events.CompactionEnded: _compacted,
    events.ProbeStarted: _compaction_started,
    events.ProbeEnded: _probe_ended,
    events.ContentWithheld: _withheld,
    events.RecoveryExhausted: lambda change, state, data: None,
}
