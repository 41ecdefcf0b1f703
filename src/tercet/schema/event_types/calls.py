"""The events of tool calls: their starts and ends, steps, waits, children and approvals."""

from typing import Literal, TypeAlias

from attrs import frozen

from tercet.schema.event_types.base import EventData
from tercet.schema.json import Json, JsonObject
from tercet.schema.messages import Attachment, Failure, Usage
from tercet.schema.money import Budget, Spend
from tercet.schema.values import Outcome, PermissionReply

AnswersWith: TypeAlias = Literal["arguments", "value"]


@frozen
class CallPlace:
    """Where a call's events are: in that session's log, after `seq`."""

    session_id: str
    call_id: str
    seq: int


@frozen
class Leftover:
    """What a durable call that was cut short leaves to its repeat.

    `succeeded` names the steps that did. `failed` are those whose errors ended it, each as `occurrence/name`. A call
    that took a step after it was cut short is `undone`, and its repeat takes over only the steps that are in doubt.
    """

    succeeded: tuple[str, ...] = ()
    failed: tuple[str, ...] = ()
    undone: bool = False


@frozen(slots=False)
class ToolCalled(EventData):
    """`position` is the call's place among its message's parts. The idempotency key is `call_id` unless given.

    `repeats` is the call whose key it has, and `continues` the one whose steps it takes over. `fingerprint` is that of
    its arguments without their defaults, if it spells any out. A `sequential` call overlaps no other of its step. A
    valid typed answer has `answers_with`: its value is the arguments, or the one named `value`.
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
    continues: CallPlace | None = None
    fingerprint: str | None = None
    uninterruptible: bool = False
    builtin: bool = False
    background: bool = False
    """It only starts a child, which makes the call."""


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

    If it is unknown, or has something `left`, its key is on offer to a repeat until `key_offered_until`.
    `detail` is the text of an exception, where `error` has only its class. A durable call that is `undone` has
    compensated and left nothing, so its key is never offered.
    """

    tag = "tool.failed"
    call_id: str
    error: str
    cut: bool = False
    unknown: bool = False
    key_offered_until: str | None = None
    detail: str | None = None
    left: Leftover | None = None
    undone: bool = False


@frozen
class ToolStopping(EventData):
    """A stop has reached a call that cannot end at once: it may compensate, or its outcome may need a person."""

    tag = "tool.stopping"
    call_id: str


@frozen
class ToolRetried(EventData):
    tag = "tool.retried"
    call_id: str
    attempt: int


@frozen
class ToolStepStarted(EventData):
    """`index` is its place among the call's steps and waits. A step that runs again starts again under its index.

    `occurrence` counts the earlier steps of its name. A step that one of the body's tasks took has digests of its
    `arguments` and of the `code` that asked for it. One that a stopped body's handler took `compensates`. One that
    `has_key` was given the call's own idempotency key.
    """

    tag = "tool.step_started"
    call_id: str
    index: int
    name: str
    idempotent: bool = False
    occurrence: int | None = None
    arguments: str | None = None
    code: str | None = None
    compensates: bool = False
    has_key: bool = False


@frozen
class ToolStepEnded(EventData):
    """The error's type names the exception's class. With `unknown`, the step's effect may have happened.

    `markers` are what `redact` has put into the result.
    """

    tag = "tool.step_ended"
    call_id: str
    index: int
    result: Json = None
    error: Failure | None = None
    unknown: bool = False
    markers: tuple[str, ...] = ()
    attributes: JsonObject | None = None
    """Those of the exception that JSON can carry."""


@frozen
class ToolParked(EventData):
    """`name` is that of a signal, or of the children's agent. A call that waits for approval has `permission.asked`.

    A wait that goes on from an earlier attempt's has that one's `occurrence`. Of its `total` children, `concurrency`
    run at once.
    """

    tag = "tool.parked"
    call_id: str
    kind: Literal["signal", "time", "child", "unknown", "code"]
    name: str | None = None
    request: Json = None
    until: str | None = None
    interruptible: bool = False
    from_user: bool = False
    seconds: float | None = None
    occurrence: int | None = None
    left: Leftover | None = None
    total: int = 0
    concurrency: int = 0


WakeReason: TypeAlias = Literal[
    "signal", "time", "prompt", "children", "resolved", "retry", "withdrawn", "accepted", "fits"
]


@frozen
class ToolWoken(EventData):
    """`signal_seq` is the `signal.received` that it consumes. `by` is the user who settled an unknown call.

    `unanswered` names the signal that it waited for in vain, which may still be on its way.
    """

    tag = "tool.woken"
    call_id: str
    reason: WakeReason
    signal_seq: int = 0
    by: str | None = None
    unanswered: str | None = None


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
    markers: tuple[str, ...] = ()


@frozen
class ChildStarted(EventData):
    """`metadata` and `from_user` are those of the parent's latest prompt.

    With `tool`, the child makes that call and asks no model. No call waits for one in the `background`.
    """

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
    tool: str | None = None
    arguments: JsonObject | None = None
    retries: int = 0
    background: bool = False

    @property
    def task(self) -> Json:
        return self.text if self.arguments is None else self.arguments


@frozen
class ChildQueued(EventData):
    """A child that starts once another has ended. It is otherwise as the first child of its wait."""

    tag = "child.queued"
    call_id: str
    child_id: str
    text: str
    arguments: JsonObject | None = None

    @property
    def task(self) -> Json:
        return self.text if self.arguments is None else self.arguments


@frozen
class ChildEnded(EventData):
    """`spent` and `charge` are what the child and its descendants have used. Only release 0.2 wrote `holds`."""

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
class PermissionAsked(EventData):
    """`resources` are what a reply of `always` allows from then on. At `until` it is rejected."""

    tag = "permission.asked"
    id: str
    call_id: str
    tool: str
    arguments: JsonObject
    resources: tuple[str, ...] = ()
    repeats: str | None = None
    once_only: bool = False
    until: str | None = None


@frozen
class PermissionReplied(EventData):
    """With `arguments`, the call runs with those, and the fields after them take the place of its own."""

    tag = "permission.replied"
    id: str
    call_id: str
    reply: Literal[PermissionReply, "withdrawn"]
    message: str | None = None
    by: str | None = None
    arguments: JsonObject | None = None
    idempotency_key: str | None = None
    repeats: str | None = None
    continues: CallPlace | None = None
    fingerprint: str | None = None
