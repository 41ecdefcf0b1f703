"""What the session interface returns, in Python and on the wire."""

from collections.abc import Iterable, Iterator
from decimal import Decimal
from typing import Generic, Literal, Self, TypeAlias, TypeVar

from attrs import field, frozen

from tercet.schema.arguments import check_flag, check_owner
from tercet.schema.codec import ALWAYS
from tercet.schema.errors import InvalidParams
from tercet.schema.json import Json, JsonObject
from tercet.schema.messages import Failure, Message, Usage
from tercet.schema.money import NOTHING, Budget

T = TypeVar("T")
Status: TypeAlias = Literal["idle", "running", "waiting", "failed"]
Delivery: TypeAlias = Literal["steer", "queue"]
PermissionReply: TypeAlias = Literal["once", "always", "reject"]
Reason: TypeAlias = Literal["answer", "length", "content_filter", "step_limit"]
DeltaKind: TypeAlias = Literal["text", "reasoning"]
WaitKind: TypeAlias = Literal["approval", "signal", "time", "child", "unknown"]


@frozen(kw_only=True)
class Session:
    """A session as it stood at `seq`. `total_usage` and `total_cost` include its children which have ended.

    `budget` is its own, which takes the place of its agent's.
    """

    id: str
    title: str | None = None
    agent: str
    model: str
    directory: str
    workspace: str | None = None
    status: Status
    seq: int
    usage: Usage
    error: Failure | None = None
    created_at: str
    updated_at: str
    owner: str | None = None
    metadata: JsonObject | None = field(default=None, hash=False)
    parent_id: str | None = None
    waiting_for: tuple[WaitKind, ...] = ()
    total_usage: Usage = field(default=Usage(), metadata=ALWAYS)
    cost: Decimal = field(default=NOTHING, metadata=ALWAYS)
    total_cost: Decimal = field(default=NOTHING, metadata=ALWAYS)
    budget: Budget | None = None
    forked_from: str | None = None


@frozen
class User:
    """Someone who reaches only their own sessions through a gateway. `id` is the `owner` of those."""

    id: str
    may_approve: bool = False

    def __attrs_post_init__(self) -> None:
        check_owner(self.id, "a user's id")
        check_flag(self.may_approve, "may_approve")


@frozen
class Receipt:
    """Proof that an input is committed. `duplicate` marks the answer to an exact retry."""

    id: str
    session_id: str
    delivery: Delivery
    admitted_seq: int
    duplicate: bool


@frozen
class Outcome:
    """How the work on an input, or a session's latest work, ended. One that the model completed has a `reason`.

    An agent that has an `output` gives its answer as `value`, and as JSON in `text`.
    """

    status: Literal["completed", "failed", "interrupted", "cancelled", "held"]
    text: str | None = None
    message_id: str | None = None
    error: Failure | None = None
    reason: Reason | None = None
    value: Json = field(default=None, hash=False)

    def value_as(self, kind: type[T]) -> T:
        """The value as an object of that type. Raises `InvalidParams` if there is none, or if it does not fit."""
        from tercet.schema.typed import convert

        if self.value is None and self.text != "null":
            why = self.error.message if self.error else "give the agent an `output`" if self.text else self.status
            raise InvalidParams(f"this outcome has no value: {why}")
        return convert(self.value, kind)


@frozen
class PendingInput:
    """An input that is admitted and not yet promoted. A held one does not ask for execution, nor one before `at`.

    Once a listing holds 4 MiB of text, it gives only the start of each further long text, and sets `cut`.
    """

    id: str
    text: str
    delivery: Delivery
    held: bool
    cut: bool = False
    at: str | None = None


@frozen
class PermissionRequest:
    """A tool call that waits for approval. With `repeats` it repeats that earlier call, whose outcome is unknown.

    With `once_only`, a reply of `always` is refused.
    """

    id: str
    session_id: str
    call_id: str
    tool: str
    arguments: JsonObject
    repeats: str | None = None
    once_only: bool = False


@frozen
class Wait:
    """A parked call. `name` is that of the signal, that of the children's agent, or the id of the permission request.

    `request` is what the tool shows to whoever must answer or, for an unknown call, what went wrong. `from_user` says
    that a gateway's user may send the signal.
    """

    session_id: str
    call_id: str
    tool: str
    arguments: JsonObject
    kind: WaitKind
    name: str | None = None
    request: Json = None
    until: str | None = None
    from_user: bool = False


@frozen
class Schedule:
    """A prompt that recurs. As in a list of inputs, `cut` marks a text of which only the start is given."""

    id: str
    text: str
    cron: str
    timezone: str
    next_at: str
    cut: bool = False


@frozen
class Grant:
    """What a reply of `always` allowed: a path, a command or `*`, for one tool, owner and `workspace:directory`.

    With `family`, it is a pattern of commands.
    """

    id: str
    tool: str
    resource: str
    location: str
    owner: str | None = None
    family: bool = False


@frozen
class Preview:
    """What to show beside a request for approval. `always` would allow `covers`, or as a family, `family`.

    For `write` and `edit`, `diff` is a unified diff of `path`, from `old` to `new`. A file that exists, and that
    `write` `replaces`, has no `old` if it is too long to show or may not be read.
    """

    covers: tuple[str, ...] = ()
    family: tuple[str, ...] = ()
    path: str | None = None
    replaces: bool = False
    old: str | None = None
    new: str | None = None
    diff: str | None = None


@frozen
class Skipped:
    """A file that a revert left as it is, or a call whose effects it cannot undo."""

    reason: str
    path: str | None = None
    call_id: str | None = None
    tool: str | None = None


@frozen
class Restoration:
    """What a revert did to files. `restored` are the paths that are now as they were before."""

    restored: tuple[str, ...] = field(default=(), metadata=ALWAYS)
    skipped: tuple[Skipped, ...] = field(default=(), metadata=ALWAYS)


@frozen
class Match:
    """A prompt, an answer or, with no `message_id`, a title in which a search found all of its words."""

    session_id: str
    snippet: str
    message_id: str | None = None
    title: str | None = None


@frozen
class Event:
    """One entry of a session's log."""

    id: str
    session_id: str
    seq: int
    type: str
    time: str
    data: JsonObject


@frozen
class Delta:
    """Live text of a step. `offset` counts the code points of this `kind` that came before it in the message."""

    session_id: str
    message_id: str
    kind: DeltaKind
    offset: int
    text: str


@frozen
class Progress:
    """Live output of a tool call. It is not stored, and a subscriber that falls behind misses some."""

    session_id: str
    call_id: str
    text: str


Update: TypeAlias = Event | Delta | Progress


@frozen
class Synced:
    """A subscription has caught up with the log."""

    session_id: str
    seq: int


@frozen(kw_only=True)
class StateEntry:
    """A value of keyed state and its version. Version 0 means absent."""

    value: Json = None
    version: int


@frozen
class OutputPage:
    """A stretch of a tool's whole output. `offset` and `length` count code points; `length` is of the whole."""

    text: str
    offset: int
    length: int
    more: bool


class Listing(tuple[T, ...]):
    """A tuple that is one page of a longer list. `cursor` is there if more follow."""

    cursor: str | None = None

    @classmethod
    def of(cls, items: Iterable[T], cursor: str | None) -> Self:
        listing = cls(items)
        listing.cursor = cursor
        return listing


class _Page(Generic[T]):
    """A page can be iterated, indexed and measured like the tuple that it holds."""

    __slots__ = ()

    def _items(self) -> tuple[T, ...]:
        raise NotImplementedError

    def __iter__(self) -> Iterator[T]:
        return iter(self._items())

    def __len__(self) -> int:
        return len(self._items())

    def __getitem__(self, index: int) -> T:
        return self._items()[index]


@frozen
class SessionPage(_Page[Session]):
    """Sessions, newest first. `cursor` is there if more follow."""

    sessions: tuple[Session, ...]
    cursor: str | None = None

    def _items(self) -> tuple[Session, ...]:
        return self.sessions


@frozen
class MessagePage(_Page[Message]):
    """Messages, oldest first."""

    messages: tuple[Message, ...]
    more: bool

    def _items(self) -> tuple[Message, ...]:
        return self.messages


@frozen
class EventPage(_Page[Event]):
    """Events, oldest first."""

    events: tuple[Event, ...]
    more: bool

    def _items(self) -> tuple[Event, ...]:
        return self.events


@frozen
class ActorStatistics:
    """One node of a supervision tree. A keyed supervisor lists its first children, and counts all in `child_count`."""

    name: str
    state: Literal["starting", "running", "idle", "restarting", "stopped"]
    restarts: int
    mailbox_depth: int
    child_count: int = 0
    children: "tuple[ActorStatistics, ...]" = ()
