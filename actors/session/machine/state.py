"""A session's state, in layers. None of it grows with the history.

`Summary` is what callers see. `Head` adds what the rules keep and the `Claim`, and is the session's row. `SessionState`
adds the pending inputs, the kept signals and the open message, which have rows of their own.
"""

from collections.abc import Sequence
from decimal import Decimal
from typing import Literal, Self, TypeAlias

from attrs import define, field, frozen

from tercet.schema.codec import TRANSIENT
from tercet.schema.events import AnswersWith, CallPlace, Leftover
from tercet.schema.json import JsonObject, copy_json
from tercet.schema.messages import Failure, Message, ToolPart, Usage
from tercet.schema.money import EXACT, NOTHING, Budget, Reservation, Spend
from tercet.schema.values import NO_CHILDREN, Children, Delivery, Session, Status, WaitKind

NO_USAGE, NO_SPEND = Usage(), Spend()
StepNeeds: TypeAlias = Literal["quote", "another_model"]


@frozen(slots=False)
class Pending:
    id: str
    delivery: Literal[Delivery, "call"]
    """A call is queued too."""
    admitted_seq: int
    held: bool
    synthetic: bool
    has_metadata: bool = False
    due_seq: int = 0
    """Where it joined the queue, if that was not at its admission."""

    @property
    def queued_seq(self) -> int:
        return self.due_seq or self.admitted_seq


@frozen
class KeptSignal:
    seq: int
    name: str


@frozen
class Recurring:
    """A schedule. Its text is in the event at `seq`."""

    id: str
    seq: int
    cron: str
    timezone: str
    next_at: str
    last_input: str | None = None


@frozen
class OpenStep:
    message_id: str
    model: str
    started_seq: int
    last: bool = False


@frozen
class OpenWait:
    """Why a call is parked. An approval's `name` is its request's id, and `children` are those yet to end."""

    kind: WaitKind
    name: str | None = None
    seq: int = 0
    until: str | None = None
    interruptible: bool = False
    from_user: bool = False
    children: tuple[str, ...] = ()
    resources: tuple[str, ...] = ()
    once_only: bool = False
    left: Leftover | None = None
    is_counted: bool = False
    """Its children are in the session's counts, as those of earlier releases are not."""
    queued: int = 0
    queued_seq: int = 0
    """How many more children are to start, and where the log has the next."""


@frozen(slots=False)
class OpenCall:
    """A call with no outcome yet. A `parked` one has a `wait`."""

    id: str
    status: Literal["ready", "parked", "running"]
    idempotency_key: str
    idempotent: bool = False
    repeats: str | None = None
    sequential: bool = False
    durable: bool = False
    asks_if_unknown: bool = False
    answers_with: AnswersWith | None = None
    wait: OpenWait | None = None
    corrected: JsonObject | None = None
    """The arguments that its approver gave."""
    has_run: bool = False
    """It has been parked or paused since its start."""
    has_acted: bool = False
    """It has started a step or a child, or has been unknown."""
    entries: int = 0
    """Its steps and waits so far."""
    open_steps: int = 0
    """Those that the present run of its body has started and not ended."""
    pauses: int = 0
    """Since its last step or wait."""
    unanswered_signals: tuple[str, ...] = ()
    """Those whose latest wait ended without them."""
    continues: CallPlace | None = None
    fingerprints: tuple[str, ...] = ()
    """Of its arguments without their defaults, where those differ from the arguments as they are."""
    uninterruptible: bool = False
    is_stopping: bool = False
    background: bool = False

    def running(self) -> "OpenCall":
        """As `evolve`, which would cost each call several times as much."""
        started = object.__new__(OpenCall)
        vars(started).update(vars(self), status="running")
        return started

    @property
    def has_started(self) -> bool:
        return self.has_run or self.status == "running"

    @property
    def may_have_acted(self) -> bool:
        """It, or a call whose key it has taken over."""
        return self.has_acted or self.status == "running" or (self.has_run and self.repeats is not None)

    @property
    def may_outlast_a_stop(self) -> bool:
        return self.uninterruptible or self.durable or self.asks_if_unknown

    @property
    def has_journal(self) -> bool:
        return bool(self.entries or self.continues)

    @property
    def needs_person(self) -> bool:
        """It waits for `resolve_call`."""
        return self.wait is not None and self.wait.kind in ("unknown", "code")


@frozen
class BackgroundCall:
    """One that a child is making."""

    call_id: str
    child_id: str
    tool: str
    fingerprint: str


@frozen(slots=False)
class Claim:
    """The right to execute the session. It is this store's own, and is not in the log."""

    epoch: int = 0
    owner: str | None = None
    claimed_seq: int = 0
    last_write: int = 0
    stop_seq: int = 0
    """Set when another node asks the owner to interrupt: the sequence number at that moment."""


@define(slots=False, kw_only=True, repr=False)
class Summary:
    id: str
    title: str | None = None
    agent: str = ""
    model: str = ""
    directory: str = ""
    workspace: str | None = None
    status: Status = "idle"
    seq: int = 0
    usage: Usage = NO_USAGE
    children_usage: Usage = NO_USAGE
    cost: Decimal = NOTHING
    children_spend: Spend = NO_SPEND
    budget: Budget | None = None
    error: Failure | None = None
    created_at: str = ""
    updated_at: str = ""
    owned_by: str | None = None
    """The session's `owner`. In its row, that name is the claim's."""
    metadata: JsonObject | None = None
    rate_limited: bool = False
    parent_id: str | None = None
    forked_from: str | None = None
    children: Children = NO_CHILDREN

    @property
    def at_work(self) -> bool:
        return self.status in ("running", "waiting")

    @property
    def lacks_agent(self) -> bool:
        """It has work, which goes on as soon as a process has its agent."""
        return self.status == "waiting" and self.error is not None

    @property
    def needs_drain(self) -> bool:
        return self.status == "running" or self.lacks_agent

    @property
    def waiting_for(self) -> tuple[WaitKind, ...]:
        return ()

    def view(self) -> Session:
        fields = {name: getattr(self, name) for name in Summary.__annotations__}
        fields["metadata"], fields["total_usage"] = copy_json(self.metadata), self.usage + fields.pop("children_usage")
        fields["total_cost"] = EXACT.add(self.cost, fields.pop("children_spend").cost)
        return Session(owner=fields.pop("owned_by"), waiting_for=self.waiting_for, **fields)


@define(slots=False, kw_only=True, repr=False)
class Head(Summary):
    log_id: str = ""
    """The id of the first event. It tells this session from an earlier one that had the same id."""
    model_pinned: bool = False
    by_user: bool = False
    setup: dict[str, str] | None = None
    """The options that it does not go on without. `agents/setups.py` explains them."""
    awaits_title: bool = False
    pending_from: int = 0
    """The `admitted_seq` of the oldest input that is pending or for later, or 0 if there is none."""
    signals_from: int = 0
    """The same, of the kept signals."""
    late_signals: tuple[str, ...] = ()
    """Those that a call has ended without. One that comes now may be that call's, and must not end another's wait."""
    schedules: tuple[Recurring, ...] = ()
    step: OpenStep | None = None
    calls: tuple[OpenCall, ...] = ()
    step_agent: str | None = None
    """The agent whose tools the open calls are, if the session has been given another since their step began."""
    background: tuple[BackgroundCall, ...] = ()
    direct: bool = False
    """The open call is one that an input has asked for, and its end is that input's outcome."""
    unanswered: bool = False
    """The history ends in something other than a final answer."""
    continuing: bool = False
    """Another step is owed. An interrupt or a failure clears this, and leaves `unanswered` for a resume."""
    steps: int = 0
    retries: int = 0
    retry_at: str | None = None
    limited_seconds: float = 0
    """How long rate limits have put it off since its last answer."""
    cut_in_a_row: int = 0
    recoveries: int = 0
    recovered_step: str | None = None
    may_have_offers: bool = False
    """It spares most sessions the look for keys on offer. It is a hint, and not a fact of the log."""
    stopping_through: int = 0
    """While calls outlast an interrupt: the inputs up to here will be held."""
    compaction_requested: bool = False
    summarising: bool = False
    """A request for a summary, or a probe, has started, and has no outcome yet."""

    misses: int = 0
    """Steps since the last prompt that should have given a typed answer."""

    # What a budget counts.
    requests: int = 0
    unknown_tokens: int = 0
    """Those reserved by requests whose usage is not known."""
    reserved: Reservation | None = None
    accounts: tuple[str, ...] = ()
    """Those that a fork draws on, in place of its own."""

    # Of a child.
    parent_log_id: str | None = None
    root_log_id: str | None = None
    depth: int = 0
    retries_left: int = 0
    has_reported: bool = False
    """Its parent has been sent the outcome of its task."""
    unreported: Usage = NO_USAGE
    reported_spend: Spend = NO_SPEND

    # Where the log has the latest of each.
    message_seq: int = 0
    context_seq: int = 0
    baseline_seq: int = 0
    compaction_seq: int = 0
    revert_seq: int = 0
    withheld_seq: int = 0
    metadata_seq: int = 0
    """The admission of the latest promoted prompt, if that has metadata or tools."""

    claim: Claim = field(default=Claim(), metadata=TRANSIENT)
    """The row holds its fields beside the others."""
    replay_owner: str | None = None
    """The store whose events an import accepts. It is not in the log."""

    @property
    def pinned_model(self) -> str | None:
        """The model that was chosen for this session, or `None` if it follows its agent's."""
        return self.model if self.model_pinned else None

    @property
    def tree(self) -> str:
        """What all sessions of one tree have in common."""
        return self.root_log_id or self.parent_log_id or self.log_id

    @property
    def may_retry(self) -> bool:
        """Whether it is a child that is to try its task again if that fails now."""
        return self.retries_left > 0 and not (self.has_reported or self.stopping_through or self.claim.stop_seq)

    @property
    def in_flight(self) -> bool:
        """Whether something has started outside the store and has no outcome yet."""
        return self.step is not None or self.summarising or any(call.status == "running" for call in self.calls)

    @property
    def waiting_for(self) -> tuple[WaitKind, ...]:
        if self.status != "waiting":
            return ()
        return ("time",) if self.retry_at else tuple({call.wait.kind: None for call in self.calls if call.wait})

    @property
    def own_spend(self) -> Spend:
        return Spend(self.cost, self.usage.input_tokens + self.usage.output_tokens + self.unknown_tokens, self.requests)

    @property
    def total_spend(self) -> Spend:
        """With what its children have reported."""
        return self.own_spend + self.children_spend

    @property
    def settled_seq(self) -> int:
        """No message up to here will change."""
        return self.message_seq - 1 if self.calls else self.seq

    def startable(self) -> list[OpenCall]:
        """The ready calls whose turn it is. A sequential call waits for all before it, and all after it wait for it.

        A typed answer waits for all the others.
        """
        calls = [call for call in self.calls if not call.answers_with] or self.calls
        first = next((index for index, call in enumerate(calls) if call.sequential), len(calls))
        return [call for call in calls[: first or 1] if call.status == "ready"]

    def parked(self) -> list[tuple[OpenCall, OpenWait]]:
        """Oldest first."""
        return sorted([(call, call.wait) for call in self.calls if call.wait], key=lambda each: each[1].seq)

    def schedule(self, id: str) -> Recurring | None:
        return next((each for each in self.schedules if each.id == id), None)

    def call(self, call_id: str) -> OpenCall:
        for call in self.calls:
            if call.id == call_id:
                return call
        raise LookupError(f"{call_id} is not an open call")


@define(slots=False, kw_only=True)
class SessionState(Head):
    """Only a `Change` assigns to one, and only to its own copy. Every field's value is immutable."""

    pending: tuple[Pending, ...] = field(default=(), metadata=TRANSIENT)
    later: tuple[Pending, ...] = field(default=(), metadata=TRANSIENT)
    """Inputs that are not yet due."""
    signals: tuple[KeptSignal, ...] = field(default=(), metadata=TRANSIENT)
    answering: tuple[str, ...] = field(default=(), metadata=TRANSIENT, eq=False)
    """The latest promoted inputs that have no outcome yet. A state that was read from SQL knows of none."""
    message: Message | None = field(default=None, metadata=TRANSIENT)
    """The message that holds `calls`, or that calls may still be added to."""
    summary_model: str | None = field(default=None, metadata=TRANSIENT, eq=False)
    """That of the latest request for a summary. A state that was read from SQL knows of none."""
    crowded_account: str | None = field(default=None, metadata=TRANSIENT, eq=False)
    """The one that its latest try at a request found too full for now."""

    def copy(self) -> Self:
        twin = object.__new__(type(self))
        twin.__dict__ = self.__dict__.copy()
        return twin

    def next_inputs(self) -> Sequence[Pending]:
        """Those that the next step promotes: all steers, or else one queued input once no step is owed."""
        steers = [pending for pending in self.pending if pending.delivery == "steer"]
        return steers or (() if self.continuing else self.pending[:1])

    def next_call(self) -> Pending | None:
        """The input that is next, if it makes a call and asks no model."""
        return next((each for each in self.next_inputs() if each.delivery == "call"), None)

    def metadata_seq_after(self, promoted: Sequence[Pending]) -> int:
        real = [pending for pending in promoted if not pending.synthetic]
        return real[-1].has_metadata * real[-1].admitted_seq if real else self.metadata_seq

    def arguments(self, call: OpenCall) -> JsonObject:
        return self.part(call.id).arguments if call.corrected is None else call.corrected

    def part(self, call_id: str) -> ToolPart:
        for part in self.message.parts if self.message else ():
            if isinstance(part, ToolPart) and part.id == call_id:
                return part
        raise LookupError(f"{call_id} is not an open call")
