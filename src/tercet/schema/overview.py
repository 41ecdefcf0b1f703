"""What a page for people asks of a gateway, beyond the session interface."""

from typing import Literal, TypeAlias

from attrs import field, frozen

from tercet.schema.codec import ALWAYS
from tercet.schema.messages import Failure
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


@frozen
class FailedItem:
    """An item of a map that did not complete. `session_id` is its child's."""

    session_id: str
    error: Failure


@frozen
class MapTally:
    """The items of a map that ended in a stretch of its log, up to the event `through`, and the first failures."""

    through: int
    completed: int
    failed: int
    spent: Spend = field(metadata=ALWAYS)
    failures: tuple[FailedItem, ...] = ()


@frozen
class BackgroundJob:
    """A call has the child that makes it. A command has the start of its text, and the `tail` of its output."""

    call_id: str
    tool: str
    child_id: str | None = None
    command: str | None = None
    tail: str | None = None


@frozen
class BackgroundJobs:
    jobs: tuple[BackgroundJob, ...]
