"""Durable sends: what one session's event asks of a session, later or elsewhere.

The fold writes each as a row, in the transaction of its event, and the transaction that applies it deletes the row. So
each is applied once, and no rule touches two sessions. A row replaces one with the same session and key. These classes
are a stored format.
"""

from typing import TypeAlias, get_args

from attrs import frozen

from tercet.schema import events
from tercet.schema.json import JsonObject
from tercet.schema.messages import Failure, Usage
from tercet.schema.money import Spend
from tercet.schema.values import Outcome

AT_ONCE = ""
"""A due time that no clock can be behind."""
SOON = "1970-01-01T00:00:00.000000Z"
"""That of a child's start, which no clock can be behind either. However many there are, all else passes them."""
STAGING = "staging"
FROM_PARENT = "parent"
"""The key of all that a parent sends, so that a stop takes the place of a start that has not been delivered."""


@frozen
class TimeUp:
    call_id: str


@frozen
class RetryNow:
    pass


@frozen
class InputDue:
    id: str


@frozen
class Fire:
    """The row has only `schedule_id`. Delivery reads the rest from the log."""

    schedule_id: str
    text: str = ""
    tool: str | None = None
    arguments: JsonObject | None = None


@frozen
class StartChild:
    created: events.Created
    text: str
    metadata: JsonObject | None = None
    from_user: bool = False
    tool: str | None = None
    arguments: JsonObject | None = None
    prompt_seq: int = 0
    """The parent's prompt from which delivery is to take `metadata` and `from_user`."""


@frozen
class StopChild:
    parent_log_id: str
    parent_id: str


@frozen
class DeleteChild:
    pass


@frozen
class ChildReport:
    child_id: str
    outcome: Outcome | None = None
    spent: Usage | None = None
    parent_log_id: str | None = None
    charge: Spend | None = None
    next_child: events.ChildStarted | None = None
    """The one that takes its place in a window. Delivery reads it from the log."""


@frozen
class Unstage:
    """Removes the rows of a session that was being written in pieces, and never became whole."""

    token: str


Message: TypeAlias = Unstage | TimeUp | RetryNow | InputDue | Fire | StartChild | StopChild | DeleteChild | ChildReport
KINDS: dict[str, type[Message]] = {kind.__name__: kind for kind in get_args(Message)}


@frozen
class Send:
    due_at: str
    message: Message


Sends: TypeAlias = dict[tuple[str, str], Send | None]
"""By session and key. `None` withdraws one."""


def lost_child(parent_id: str, child_id: str, error: Failure) -> Sends:
    """For a child that cannot report by itself."""
    return {(parent_id, f"child/{child_id}"): Send(AT_ONCE, ChildReport(child_id, Outcome("failed", error=error)))}
