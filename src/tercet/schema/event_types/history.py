"""The events that change what a model is sent: context, summaries, reverts and copied messages."""

from decimal import Decimal

from attrs import frozen

from tercet.schema.event_types.base import EventData
from tercet.schema.messages import Failure, Message, Usage
from tercet.schema.money import Reservation
from tercet.schema.values import Event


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

    Each other sequence number is that of the latest event of its kind that still counts. With `clears_title`, the title
    was taken from `before`, and the next prompt gives the new one. `notice` tells the model of the calls that have
    left, and whose effects stand. With `regenerates`, the answer is written again.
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
    clears_title: bool = False
    notice: str | None = None
    regenerates: bool = False


@frozen
class MessageCopied(EventData):
    """A settled message from another session or program. In the transcript it has this event's sequence number.

    `asides` are the source's events that tell how its work went: stops, retries, approvals, steps and failures. They
    are for people to read, and change no state.
    """

    tag = "message.copied"
    message: Message
    asides: tuple[Event, ...] = ()


@frozen
class OutputCopied(EventData):
    """The whole of a copied call's output is stored too."""

    tag = "output.copied"
    call_id: str
    cut: bool
