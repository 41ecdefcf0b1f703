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
    `detail` is the text of an exception, where `error` has only its class.
    """

    tag = "tool.failed"
    call_id: str
    error: str
    cut: bool = False
    unknown: bool = False
    key_offered_until: str | None = None
    detail: str | None = None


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
    markers: tuple[str, ...] = ()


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
