"""What a page for people asks of a gateway, beyond the session interface."""

from typing import Literal, TypeAlias

from attrs import field, frozen

from tercet.schema.codec import ALWAYS
from tercet.schema.money import Budget, Spend
from tercet.schema.values import Event, PermissionRequest, Session, Wait

NeedKind: TypeAlias = Literal["approval", "signal", "unknown", "code", "budget", "cut_off"]


@frozen
class Need:
    """Something that needs a person. `root` is the top of the session's tree, if the session is a subagent's.

    An `approval` has `approval`. A `budget` is a session that failed for its budget. The others have `wait`, though a
    call that was `cut_off` waits no more: its outcome is unknown, and its session has gone on.
    """

    id: str
    kind: NeedKind
    session: Session
    root: Session | None = None
    approval: PermissionRequest | None = None
    wait: Wait | None = None


@frozen
class NeedPage:
    """`count` is of all pages."""

    needs: tuple[Need, ...]
    count: int
    cursor: str | None = None


@frozen
class Overview:
    """A session with what otherwise only its whole log tells. `spent` is what counts against `budget`."""

    session: Session
    spent: Spend = field(metadata=ALWAYS)
    budget: Budget | None = None
    unanswered: bool = False
    compacting: bool = False
    stopping: bool = False


@frozen
class HistoryPage:
    """Events, oldest first. `before_seq` asks for the page before, if there is one.

    `admissions` are those of the prompts that these events promote, where they were admitted before the page.
    """

    events: tuple[Event, ...]
    admissions: tuple[Event, ...] = ()
    before_seq: int | None = None
