"""The data of each event type. These classes are the stored format: a field may be added, never changed."""

import zlib
from datetime import UTC, datetime
from decimal import Decimal
from typing import ClassVar, Literal, TypeAlias

import orjson
from attrs import frozen

from tercet.schema.json import Json, JsonObject
from tercet.schema.messages import Attachment, Failure, FilePart, ImagePart, Message, ReasoningPart, TextPart, Usage
from tercet.schema.money import Budget, Reservation, Spend
from tercet.schema.values import Delivery, Event, Outcome, PermissionReply, Status

PREFIX = "session."
TOOL_INTERRUPTED = "Tool execution interrupted"
STEP_UNKNOWN = "Provider Step outcome unknown after server restart"
AnswersWith: TypeAlias = Literal["arguments", "value"]


class EventData:
    """`tag` is the event's type without `PREFIX`. It is stored beside `version`."""

    __slots__ = ()
    tag: ClassVar[str]
    version: ClassVar[int] = 1


@frozen
class Created(EventData):
    """A pinned model was chosen for this session. Any other follows the agent's.

    `parent_log_id` is the id of the parent's first event, `depth` counts the ancestors, and `share` is what the
    parent has lent it.
    """

    tag = "created"
    agent: str
    model: str
    directory: str
    model_pinned: bool = False
    title: str | None = None
    workspace: str | None = None
    owner: str | None = None
    metadata: JsonObject | None = None
    parent_id: str | None = None
    parent_log_id: str | None = None
    depth: int = 0
    budget: Budget | None = None
    share: Budget | None = None
    forked_from: str | None = None
    forked_before: str | None = None


@frozen
class Updated(EventData):
    tag = "updated"
    title: str | None = None
    agent: str | None = None
    model: str | None = None
    model_pinned: bool = False
    metadata: JsonObject | None = None
    budget: Budget | None = None


@frozen
class StatusChanged(EventData):
    """`stopped` ends the work without an answer, and holds the pending inputs admitted up to `held_through`.

    `resumed` lets go of every held input, and continues a history that is unanswered. `waiting` with an `error` says
    that no process has the session's agent.
    """

    tag = "status"
    status: Status
    stopped: Literal["interrupted", "failed"] | None = None
    error: Failure | None = None
    held_through: int = 0
    resumed: bool = False


@frozen
class PromptAdmitted(EventData):
    """`from_user` marks metadata that a gateway's user supplied. With `at`, it is not pending until `prompt.due`."""

    tag = "prompt.admitted"
    id: str
    text: str
    delivery: Delivery
    images: tuple[ImagePart, ...] = ()
    held: bool = False
    synthetic: bool = False
    metadata: JsonObject | None = None
    from_user: bool = False
    at: str | None = None
    schedule_id: str | None = None
    files: tuple[FilePart, ...] = ()
    tools: tuple[JsonObject, ...] = ()


@frozen
class PromptDue(EventData):
    """An input joins the end of the queue: one for later, or a schedule's that was held."""

    tag = "prompt.due"
    id: str
    held: bool = False


@frozen
class PromptPromoted(EventData):
    tag = "prompt.promoted"
    id: str


@frozen
class PromptCancelled(EventData):
    tag = "prompt.cancelled"
    id: str


@frozen
class StepStarted(EventData):
    """`last` marks the last step of the allowance, which forbids tools. Under a budget, a step has `reserved`."""

    tag = "step.started"
    message_id: str
    model: str
    epoch: int
    last: bool = False
    reserved: Reservation | None = None


@frozen
class StepEnded(EventData):
    """The answer's text and reasoning. Its calls follow as `tool.called`. A `final` answer completes the inputs.

    `at_limit` marks one that the step allowance forced. `cut_in_a_row` counts the answers whose calls were not run
    because the answer was not whole. `missed` marks one that should have been a typed answer, and was not.
    """

    tag = "step.ended"
    message_id: str
    finish: str
    parts: tuple[TextPart | ReasoningPart, ...] = ()
    usage: Usage | None = None
    final: bool = False
    at_limit: bool = False
    cut_in_a_row: int = 0
    cost: Decimal | None = None
    missed: bool = False


@frozen
class AnswerAccepted(EventData):
    """A typed answer completes the inputs, as a final answer does."""

    tag = "answer.accepted"
    message_id: str
    value: Json = None


@frozen
class StepFailed(EventData):
    tag = "step.failed"
    message_id: str
    error: Failure
    parts: tuple[TextPart | ReasoningPart, ...] = ()
    usage: Usage | None = None
    cost: Decimal | None = None


@frozen
class StepInterrupted(EventData):
    """The error's type is `interrupted` after an interrupt, and `unknown` after a crash."""

    tag = "step.interrupted"
    message_id: str
    error: Failure
    parts: tuple[TextPart | ReasoningPart, ...] = ()


@frozen
class StepRecovered(EventData):
    """`attempt` counts the recoveries since the last real input or final answer."""

    tag = "step.recovered"
    message_id: str
    attempt: int


@frozen
class RetryScheduled(EventData):
    """With `until`, the provider asked for the wait, and no step starts before `retry.due`."""

    tag = "retry.scheduled"
    attempt: int
    delay_seconds: float
    error: Failure
    until: str | None = None


@frozen
class RetryDue(EventData):
    tag = "retry.due"


@frozen
class ToolCalled(EventData):
    """`position` is the call's place among its message's parts. The idempotency key is `call_id` unless given.

    `repeats` is the unknown call whose key it has. A `sequential` call overlaps no other of its step. A valid typed
    answer has `answers_with`: its value is the arguments, or the one named `value`.
    """

    tag = "tool.called"
    call_id: str
    name: str
    arguments: JsonObject
    position: int
    idempotent: bool = False
    idempotency_key: str | None = None
    opaque: JsonObject | None = None
    repeats: str | None = None
    sequential: bool = False
    durable: bool = False
    asks_if_unknown: bool = False
    answers_with: AnswersWith | None = None


@frozen
class ToolStarted(EventData):
    tag = "tool.started"
    call_id: str


@frozen
class ToolSucceeded(EventData):
    """With `cut`, `output` is the head and tail of an output that is stored whole."""

    tag = "tool.succeeded"
    call_id: str
    output: str
    cut: bool = False
    files: tuple[Attachment, ...] = ()


@frozen
class ToolFailed(EventData):
    """With `unknown`, the tool had started and its effect may have happened.

    Its key is then on offer to a repeat until `key_offered_until` or, without that, until the next final answer.
    """

    tag = "tool.failed"
    call_id: str
    error: str
    cut: bool = False
    unknown: bool = False
    key_offered_until: str | None = None


@frozen
class ToolRetried(EventData):
    tag = "tool.retried"
    call_id: str
    attempt: int


@frozen
class ToolStepStarted(EventData):
    """`index` is its place among the call's steps and waits. A step that runs again starts again under its index."""

    tag = "tool.step_started"
    call_id: str
    index: int
    name: str
    idempotent: bool = False


@frozen
class ToolStepEnded(EventData):
    """The error's type names the exception's class. With `unknown`, the step's effect may have happened."""

    tag = "tool.step_ended"
    call_id: str
    index: int
    result: Json = None
    error: Failure | None = None
    unknown: bool = False


@frozen
class ToolParked(EventData):
    """`name` is that of a signal, or of the children's agent. A call that waits for approval has `permission.asked`."""

    tag = "tool.parked"
    call_id: str
    kind: Literal["signal", "time", "child", "unknown"]
    name: str | None = None
    request: Json = None
    until: str | None = None
    interruptible: bool = False
    from_user: bool = False
    seconds: float | None = None


WakeReason: TypeAlias = Literal["signal", "time", "prompt", "children", "resolved", "retry", "withdrawn"]


@frozen
class ToolWoken(EventData):
    """`signal_seq` is the `signal.received` that it consumes. `by` is the user who settled an unknown call."""

    tag = "tool.woken"
    call_id: str
    reason: WakeReason
    signal_seq: int = 0
    by: str | None = None


@frozen
class ToolPaused(EventData):
    """A durable call's body has stopped between two steps, at a handover or a crash."""

    tag = "tool.paused"
    call_id: str


@frozen
class ToolResumed(EventData):
    """A call that was parked or paused runs again, from the top."""

    tag = "tool.resumed"
    call_id: str


@frozen
class SignalReceived(EventData):
    tag = "signal.received"
    name: str
    value: Json = None
    signal_id: str | None = None


@frozen
class ChildStarted(EventData):
    """`metadata` and `from_user` are those of the parent's latest prompt."""

    tag = "child.started"
    call_id: str
    child_id: str
    agent: str
    model: str
    text: str
    model_pinned: bool = False
    metadata: JsonObject | None = None
    from_user: bool = False
    share: Budget | None = None


@frozen
class ChildEnded(EventData):
    """`spent` and `charge` are what the child and its descendants have used. It gives back all but what it `holds`."""

    tag = "child.ended"
    call_id: str
    child_id: str
    outcome: Outcome
    spent: Usage | None = None
    charge: Spend | None = None
    holds: Spend | None = None


@frozen
class ChildSpent(EventData):
    """A child that no call waits for, as after an interrupt, has used this much more."""

    tag = "child.spent"
    child_id: str
    spent: Usage | None = None
    charge: Spend | None = None
    holds: Spend | None = None


@frozen
class ScheduleCreated(EventData):
    """It replaces one that has the same id."""

    tag = "schedule.created"
    schedule_id: str
    text: str
    cron: str
    timezone: str
    next_at: str


@frozen
class ScheduleFired(EventData):
    """Its prompt follows, unless the last one is still pending."""

    tag = "schedule.fired"
    schedule_id: str
    next_at: str
    skipped: bool = False


@frozen
class ScheduleDeleted(EventData):
    tag = "schedule.deleted"
    schedule_id: str


@frozen
class PermissionAsked(EventData):
    """`resources` are what a reply of `always` allows from then on."""

    tag = "permission.asked"
    id: str
    call_id: str
    tool: str
    arguments: JsonObject
    resources: tuple[str, ...] = ()
    repeats: str | None = None
    once_only: bool = False


@frozen
class PermissionReplied(EventData):
    """With `arguments`, the call runs with those, and has this `idempotency_key` and `repeats` in place of its own."""

    tag = "permission.replied"
    id: str
    call_id: str
    reply: Literal[PermissionReply, "withdrawn"]
    message: str | None = None
    by: str | None = None
    arguments: JsonObject | None = None
    idempotency_key: str | None = None
    repeats: str | None = None


@frozen
class ContextUpdated(EventData):
    """Every source's value, with either the `baseline` of a new Context Epoch or the `text` of a system message."""

    tag = "context.updated"
    values: dict[str, str]
    baseline: str | None = None
    message_id: str | None = None
    text: str | None = None


@frozen
class CompactionRequested(EventData):
    """A caller asks for a compaction. The next one to end, fail or be skipped answers it."""

    tag = "compaction.requested"


@frozen
class CompactionStarted(EventData):
    """One request for a summary is about to be sent."""

    tag = "compaction.started"
    model: str
    reserved: Reservation | None = None


@frozen
class CompactionContinued(EventData):
    """A request has ended, and the summary takes another. After a crash, `attempt` counts the recoveries."""

    tag = "compaction.continued"
    usage: Usage | None = None
    error: Failure | None = None
    attempt: int = 0
    cost: Decimal | None = None


@frozen
class CompactionFailed(EventData):
    tag = "compaction.failed"
    error: Failure
    usage: Usage | None = None
    cost: Decimal | None = None


@frozen
class CompactionSkipped(EventData):
    """There was too little to gain."""

    tag = "compaction.skipped"


@frozen
class CompactionEnded(EventData):
    """From here on the model sees `summary` in place of the messages up to `through_seq`.

    `usage` is of the requests that no `compaction.continued` has counted.
    """

    tag = "compaction.ended"
    message_id: str
    summary: str
    through_seq: int
    usage: Usage | None = None
    cost: Decimal | None = None
    task: str = ""
    """The prompts that were being worked on, word for word, if the summary covers them."""


@frozen
class ProbeStarted(EventData):
    """A short request that looks for what a provider refuses. Its answer is not kept."""

    tag = "probe.started"
    model: str
    reserved: Reservation | None = None


@frozen
class ProbeEnded(EventData):
    tag = "probe.ended"
    usage: Usage | None = None
    error: Failure | None = None
    cost: Decimal | None = None


@frozen
class ContentWithheld(EventData):
    """What `model` is not sent from now on: each piece, with how many of its bytes are still shown.

    It replaces the earlier events of its kind.
    """

    tag = "content.withheld"
    model: str
    pieces: dict[str, int]
    reason: str


@frozen
class Reverted(EventData):
    """The messages from `from_seq` on, the first of which is `before`, leave the history. The rest says what is left.

    Each other sequence number is that of the latest event of its kind that still counts.
    """

    tag = "reverted"
    before: str
    from_seq: int
    message_seq: int = 0
    context_seq: int = 0
    baseline_seq: int = 0
    compaction_seq: int = 0
    metadata_seq: int = 0
    unanswered: bool = False


@frozen
class MessageCopied(EventData):
    """A settled message from another session or program. In the transcript it has this event's sequence number."""

    tag = "message.copied"
    message: Message


@frozen
class OutputCopied(EventData):
    """The whole of a copied call's output is stored too."""

    tag = "output.copied"
    call_id: str
    cut: bool


@frozen
class RecoveryExhausted(EventData):
    tag = "recovery.exhausted"
    attempts: int


EVENT_TYPES: dict[tuple[str, int], type[EventData]] = {
    (kind.tag, kind.version): kind
    for kind in (
        Created,
        Updated,
        StatusChanged,
        PromptAdmitted,
        PromptDue,
        PromptPromoted,
        PromptCancelled,
        StepStarted,
        StepEnded,
        AnswerAccepted,
        StepFailed,
        StepInterrupted,
        StepRecovered,
        RetryScheduled,
        RetryDue,
        ToolCalled,
        ToolStarted,
        ToolSucceeded,
        ToolFailed,
        ToolRetried,
        ToolStepStarted,
        ToolStepEnded,
        ToolParked,
        ToolWoken,
        ToolPaused,
        ToolResumed,
        SignalReceived,
        ChildStarted,
        ChildEnded,
        ChildSpent,
        ScheduleCreated,
        ScheduleFired,
        ScheduleDeleted,
        PermissionAsked,
        PermissionReplied,
        ContextUpdated,
        CompactionRequested,
        CompactionStarted,
        CompactionContinued,
        CompactionFailed,
        CompactionSkipped,
        CompactionEnded,
        RecoveryExhausted,
        ProbeStarted,
        ProbeEnded,
        ContentWithheld,
        Reverted,
        MessageCopied,
        OutputCopied,
    )
}
WithOutput: TypeAlias = ToolSucceeded | ToolFailed | OutputCopied


class Record:
    """An event as it is stored. Its data is encoded once, for the log and for every subscriber."""

    __slots__ = ("data", "id", "seq", "session_id", "tag", "time", "version")

    def __init__(self, session_id: str, seq: int, id: str, tag: str, version: int, time: str, data: str) -> None:
        self.session_id = session_id
        self.seq = seq
        self.id = id
        self.tag = tag
        self.version = version
        self.time = time
        self.data = data

    def checksum(self) -> int:
        return zlib.crc32(
            f"{self.session_id} {self.seq} {self.id} {self.tag} {self.version} {self.time} {self.data}".encode()
        )

    def event(self) -> Event:
        return Event(self.id, self.session_id, self.seq, PREFIX + self.tag, self.time, orjson.loads(self.data))

    def wire(self) -> JsonObject:
        """The event's wire form, for `orjson.dumps`."""
        return {
            "id": self.id,
            "session_id": self.session_id,
            "seq": self.seq,
            "type": PREFIX + self.tag,
            "time": self.time,
            "data": orjson.Fragment(self.data),
        }


def timestamp(time: datetime | None = None) -> str:
    """A time, or now, in RFC 3339. All timestamps have one length, so that they sort as text."""
    return (time or datetime.now(UTC)).astimezone(UTC).isoformat(timespec="microseconds")[:-6] + "Z"
