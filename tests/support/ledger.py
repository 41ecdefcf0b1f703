"""What happened outside the store, and what the store says of it. `support.invariants` compares the two."""

import re
from collections import Counter
from decimal import Decimal

from attrs import define, field, frozen

import tercet
from support.journeys import Sight, StepRun


@frozen
class Effect:
    """One run of a tool. A tool that succeeds returns `result`, so the log shows which run it recorded."""

    session_id: str
    call_id: str
    tool: str
    key: str
    epoch: int

    @classmethod
    def of(cls, tool, context):
        return cls(context.session_id, context.call_id, tool, context.idempotency_key, context.epoch)

    @property
    def result(self):
        return f"done in epoch {self.epoch}."


@frozen
class Bill:
    """What a provider charges for one request under a budget. `error` is by how much its input was underestimated."""

    session_id: str
    tokens: int
    cost: Decimal
    error: int
    cost_of_error: Decimal
    started_seq: int
    input_tokens: int


@define(kw_only=True)
class Ledger:
    """Clients, tools and models write here. An intention is noted before it is sent, an answer once it has come."""

    max_recoveries: int = 5
    max_steps: int = 50
    idempotent_tools: frozenset = frozenset()
    sequential_tools: frozenset = frozenset()
    guarded_tools: frozenset = frozenset()
    """Tools that need approval."""
    durable_tools: frozenset = frozenset()
    """Those whose steps are in `steps`."""
    paying_tools: frozenset = frozenset()
    """Those whose runs are in a bank's ledger, and not in this one."""

    crashes: int = 0
    """Faults that may have cut work off. A handover is none."""
    receipts: list[tercet.Receipt] = field(factory=list)
    edits: list[tuple[tercet.Receipt, str]] = field(factory=list)
    """The receipt of each prompt that replaced a message, and the id of that message."""
    cancelled: set[str] = field(factory=set)
    """Inputs whose cancellation was acknowledged."""
    interrupts: list[tuple[str, int]] = field(factory=list)
    """For each interrupt that stopped work: the session, and a sequence number that it had reached before."""
    resumes: Counter = field(factory=Counter)
    """Resumes sent, by session."""
    approved_calls: set[str] = field(factory=set)
    granted_tools: set[tuple[str | None, str]] = field(factory=set)
    """The owners and tools for which `always` was sent."""
    contexts: list[tercet.ToolContext] = field(factory=list)
    outcomes: list[tuple[str, str, tercet.Outcome]] = field(factory=list)
    """The session, input and answer of each `wait`."""
    subscriptions: list[tuple[str, list[tercet.Event]]] = field(factory=list)
    """The session and events of each subscriber that began at 0."""
    effects: list[Effect] = field(factory=list)
    steps: list[StepRun] = field(factory=list)
    sights: list[Sight] = field(factory=list)
    signals: list[tuple[str, str]] = field(factory=list)
    """The session and id of each signal that was acknowledged. Its value is its id."""
    addressees: dict[str, str] = field(factory=dict)
    """The call that a signal was sent to, by the signal's id."""
    bills: list[Bill] = field(factory=list)
    budgets: dict[str, tercet.Budget] = field(factory=dict)
    caps: dict[str, tercet.Budget] = field(factory=dict)
    """By owner."""
    """The highest that each session was given."""
    model_requests: Counter = field(factory=Counter)
    """Steps and summaries, by session."""
    unsettled_requests: list[str] = field(factory=list)
    """Sessions that sent their model a call with no result."""


@frozen
class Log:
    """All that a session's interface tells of it."""

    session: tercet.Session
    events: tuple[tercet.Event, ...]
    messages: tuple[tercet.Message, ...]
    inputs: tuple[tercet.PendingInput, ...]

    def of(self, *types):
        """The events of these types, which are given without `session.`."""
        wanted = {f"session.{type}" for type in types}
        return [event for event in self.events if event.type in wanted]


def of_session(log, entries):
    return [entry for entry in entries if entry.session_id == log.session.id]


def root_of(log, logs):
    parent = logs.get(log.session.parent_id)
    return root_of(parent, logs) if parent else log.session.id


def is_final(event):
    return event.data.get("final") or kind(event) in ("answer.accepted", "call.ended")


def kind(event):
    return event.type.removeprefix("session.")


def is_doubtful(error):
    """Whether a call's error is of a kind that leaves its effect in doubt, if it had started."""
    return re.search("^(Tool execution interrupted|the tool gave up|TimeoutError)$|ha(ve|s) happened", error, re.M)


def holds_unsettled_call(request):
    parts = (part for message in request.messages for part in message.parts)
    return any(isinstance(part, tercet.ToolPart) and part.status in ("pending", "running") for part in parts)


async def read_log(session):
    """Reads a session that is at rest, through any `SessionHandle`."""
    return Log(await session.get(), await _all(session.events), await _all(session.messages), await session.inputs())


async def _all(read_page):
    items = []
    while True:
        page = await read_page(after=items[-1].seq if items else 0, limit=1000)
        items += page
        if not page.more:
            return tuple(items)
