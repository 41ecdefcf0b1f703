"""What a subscription brings beside the log's events."""

from typing import Literal, TypeAlias

from attrs import frozen

from tercet.schema.values import Event

DeltaKind: TypeAlias = Literal["text", "reasoning"]


@frozen
class Delta:
    """A piece of the text that the model is writing. It is not stored: an event later has the whole.

    Attributes:
        session_id: The session.
        message_id: The message that is being written.
        kind: `text` or `reasoning`.
        offset: How many code points of this kind came before it in the message.
        text: The new text.
    """

    session_id: str
    message_id: str
    kind: DeltaKind
    offset: int
    text: str


@frozen
class Progress:
    """Live output of a tool call. It is not stored, and a subscriber that falls behind misses some.

    Attributes:
        session_id: The session.
        call_id: The call.
        text: The new output.
    """

    session_id: str
    call_id: str
    text: str


Update: TypeAlias = Event | Delta | Progress


@frozen
class Synced:
    """A subscription has caught up with the log."""

    session_id: str
    seq: int
