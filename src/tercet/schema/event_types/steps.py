"""The events of requests to a model: steps, their retries and recoveries, and probes."""

from decimal import Decimal

from attrs import frozen

from tercet.schema.event_types.base import EventData
from tercet.schema.json import Json
from tercet.schema.messages import Failure, ReasoningPart, TextPart, Usage
from tercet.schema.money import Reservation


@frozen(slots=False)
class StepStarted(EventData):
    """`last` marks the last step of the allowance, which forbids tools. Under a budget, a step has `reserved`.

    A `direct` step is no request. It holds the one call that an input has asked for.
    """

    tag = "step.started"
    message_id: str
    model: str
    epoch: int
    last: bool = False
    reserved: Reservation | None = None
    direct: bool = False


@frozen(slots=False)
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
class CallEnded(EventData):
    """The end of a direct step's call completes its input with the `value`, or fails it with the `error`."""

    tag = "call.ended"
    call_id: str
    message_id: str
    value: Json = None
    error: Failure | None = None
    retried: bool = False
    """A child makes the call again, and does not report this failure."""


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
    """The error's type is `interrupted` after an interrupt, and `unknown` after a crash, which leaves no usage."""

    tag = "step.interrupted"
    message_id: str
    error: Failure
    parts: tuple[TextPart | ReasoningPart, ...] = ()
    usage: Usage | None = None
    cost: Decimal | None = None


@frozen
class StepRecovered(EventData):
    """`attempt` counts the recoveries since the last real input or final answer."""

    tag = "step.recovered"
    message_id: str
    attempt: int


@frozen
class RetryScheduled(EventData):
    """With `until`, the provider asked for the wait, and no step starts before `retry.due`.

    After a rate limit it spends no retry, and `limited_seconds` is the sum of such waits since the last answer.
    """

    tag = "retry.scheduled"
    attempt: int
    delay_seconds: float
    error: Failure
    until: str | None = None
    limited_seconds: float | None = None


@frozen
class StepDelayed(EventData):
    """A rate limit holds the next step back: until `retry.due`, or with no `until`, until its turn comes."""

    tag = "step.delayed"
    until: str | None = None
    limited_seconds: float = 0


@frozen
class RetryDue(EventData):
    tag = "retry.due"


@frozen
class ProbeStarted(EventData):
    """A short test request. Only logs of release 0.2 have probes."""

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
class RecoveryExhausted(EventData):
    tag = "recovery.exhausted"
    attempts: int
