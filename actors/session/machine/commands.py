"""What can be asked of one session. The storage actor answers each by the rules, inside its transaction."""

from collections.abc import Callable, Container, Mapping
from decimal import Decimal
from typing import TypeAlias, TypeVar

from attrs import field, frozen

from tercet.actors.request import Request
from tercet.actors.session.machine.fold import Change
from tercet.actors.session.machine.state import Head, SessionState
from tercet.schema import events
from tercet.schema.calls import Ending, JudgedCall, Parking, ToolResult
from tercet.schema.errors import Conflict
from tercet.schema.json import JsonObject
from tercet.schema.messages import Failure, ReasoningPart, TextPart, Usage
from tercet.schema.money import Quote
from tercet.schema.values import PermissionReply, Receipt, Schedule

T = TypeVar("T")
Lack: TypeAlias = Callable[[Head], str | None]
"""Says what a session needs that the only process to execute it does not have."""


class Stale(Conflict):
    """An execution write named an epoch that has passed."""


class Outdated(Conflict):
    """A command was worked out from a state that has changed since."""


@frozen(slots=False, eq=False)
class Command(Request[T]):
    session_id: str
    for_user: str | None = field(default=None, kw_only=True)
    """To this user, a session that another owns does not exist."""


@frozen(eq=False)
class Create(Command[SessionState]):
    data: events.Created


@frozen(eq=False)
class Update(Command[SessionState]):
    """`data.model` applies to a pinned session only if it pins too. A user can leave only `users_agents`."""

    data: events.Updated
    users_agents: Container[str] = ()
    renew_setup: Callable[[Head], dict[str, str]] | None = None


@frozen(slots=False, eq=False)
class Admit(Command[Receipt]):
    """`chosen` says that the caller chose the id, so that it may be in use."""

    data: events.PromptAdmitted
    chosen: bool
    max_pending: int
    lack: Lack | None = None
    replacing: "Cut | None" = None
    refusal: str | None = None
    """Why its call cannot be made. An exact retry is still answered, as the code may have changed since the first."""


@frozen(eq=False)
class CancelInput(Command[None]):
    id: str


@frozen(eq=False)
class Resume(Command[SessionState]):
    lack: Lack | None = None


@frozen(eq=False)
class PartialOutput:
    """What an open step has shown, and what it is charged if it ends now."""

    message_id: str
    parts: tuple[TextPart | ReasoningPart, ...]
    usage: Usage | None = None
    cost: Decimal | None = None


@frozen(eq=False)
class Interrupt(Command[SessionState | None]):
    """Answers `None` if there was no work. With `relayed`, it only carries out another node's request."""

    partial: PartialOutput | None = None
    drop_pending: bool = False
    relayed: bool = False
    for_good: bool = False
    """Its history is about to go."""


@frozen(eq=False)
class AnswerPermission(Command[SessionState]):
    id: str
    answer: PermissionReply
    message: str | None
    by: str | None = None
    arguments: JsonObject | None = None
    covers: tuple[str, ...] = ()
    """What `always` saves, in place of the request's own resources."""
    fingerprint: str | None = None


@frozen(eq=False)
class Signal(Command[bool]):
    data: events.SignalReceived
    call_id: str | None = None


@frozen(eq=False)
class ResolveCall(Command[None]):
    """With no `result`, the call runs again."""

    call_id: str
    result: ToolResult | None


@frozen(eq=False)
class CodeFits(Command[None]):
    """This process has code that fits the call which was parked at `seq`."""

    call_id: str
    seq: int


@frozen(eq=False)
class CreateSchedule(Command[Schedule]):
    id: str
    text: str
    cron: str
    timezone: str
    tool: str | None = None
    arguments: JsonObject | None = None


@frozen(eq=False)
class DeleteSchedule(Command[None]):
    id: str


@frozen(eq=False)
class Abandon(Command[None]):
    """Fails a session whose actor keeps crashing."""

    error: Failure


@frozen(eq=False)
class RequestCompaction(Command[SessionState]):
    lack: Lack | None = None


@frozen(eq=False)
class Cut:
    """A revert, as it was worked out from the log up to `seq`. It is `Outdated` if the log has grown since."""

    data: events.Reverted
    log_id: str
    seq: int


@frozen(eq=False)
class Revert(Command[SessionState]):
    cut: Cut
    lack: Lack | None = None


@frozen(eq=False)
class AwaitAgent(Command[None]):
    """Says that this process lacks the agent that the session had at `seq`, or an option that it ran with."""

    seq: int
    lack: str


@frozen(slots=False, eq=False)
class Plan:
    """All that the next step needs, if there is one. It is void if the agent or the pinned model has changed.

    Under a budget, a plan with no `quote` only promotes inputs, so that they can be counted.
    With `has_other_model`, a model that is too dear gives way to the next of its `Fallback`.
    """

    agent: str
    pinned_model: str | None
    model: str
    max_steps: int
    message_id: str
    context: events.ContextUpdated | None
    setup: dict[str, str] | None = None
    has_other_model: bool = False
    quote: Quote | None = None


@frozen(eq=False)
class TakeClaim:
    """`rerunnable` are the started calls whose tools are still declared idempotent."""

    log_id: str
    max_recoveries: int
    rerunnable: frozenset[str] = frozenset()


@frozen(slots=False, eq=False)
class ModelAnswered:
    message_id: str
    parts: tuple[TextPart | ReasoningPart | JudgedCall, ...]
    finish: str = "stop"
    usage: Usage | None = None
    had_tools: bool = True
    cost: Decimal | None = None
    wants_value: bool = False


@frozen(eq=False)
class CallJudged:
    """The call that an input asks for. It is void if that input is no longer next, or the agent has changed."""

    input_id: str
    agent: str
    message_id: str
    call: JudgedCall
    setup: dict[str, str]


@frozen(eq=False)
class ModelFailed:
    """With no `retry_seconds`, the drain fails. A wait that the provider `asked` for outlasts a restart."""

    data: events.StepFailed
    retry_seconds: float | None
    asked: bool = False
    limited_seconds: float | None = None


@frozen(eq=False)
class Delayed:
    """The line of the model that it was bound to is closed for `seconds`, or with none, slow."""

    agent: str
    pinned_model: str | None
    seconds: float | None
    limited_seconds: float


@frozen(eq=False)
class TakeSignal:
    """A wait that a kept signal may end at once, so that the body need not be unwound and replayed."""

    call_id: str
    parking: Parking


StepNews: TypeAlias = events.ToolStepStarted | events.ToolStepEnded | TakeSignal


def is_overtaken(news: StepNews, state: SessionState) -> bool:
    """Whether it starts a step that a stop has come before. Such a step is neither recorded nor run."""
    is_start = isinstance(news, events.ToolStepStarted) and not news.compensates
    return is_start and any(call.id == news.call_id and call.is_stopping for call in state.calls)


@frozen(eq=False)
class CallsEnded:
    results: Mapping[str, Ending]
    """By call id."""
    steps: tuple[StepNews, ...] = ()


@frozen(eq=False)
class Summarise:
    """Starts a request for a summary, if the budget has room. It ends the one before, so no crash falls between."""

    quote: Quote
    after: events.CompactionContinued | None


@frozen(eq=False)
class Compacting:
    """The next event of a compaction, or a change of what is withheld.

    A compaction's end comes with the baseline of the Context Epoch that it starts.
    """

    data: events.EventData
    context: events.ContextUpdated | None = None


@frozen(eq=False)
class CannotStart:
    """The drain cannot start a step."""

    error: Failure


Report: TypeAlias = (
    TakeClaim
    | ModelAnswered
    | CallJudged
    | ModelFailed
    | Delayed
    | CallsEnded
    | Summarise
    | Compacting
    | CannotStart
    | None
)


@frozen(slots=False, eq=False)
class Execute(Command[Change]):
    """A drain's write: it records `report`, then starts whatever comes next, unless `proceed` is false.

    Sending the same `write_id` again changes nothing, so a drain can repeat a write whose outcome it never heard.
    """

    owner: str
    epoch: int
    write_id: int
    report: Report
    plan: Plan | None
    proceed: bool
