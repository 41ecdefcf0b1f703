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
WaitKind: TypeAlias = Literal["approval", "signal", "time", "child", "unknown", "code"]


@frozen
class Children:
    """How many children a session has had in all, by what has become of them.

    Attributes:
        queued: Those that wait for room in a map's window.
        running: Those that have started, and have no outcome yet.
        completed: Those that have answered.
        failed: Those that have ended in any other way.
    """

    queued: int = field(default=0, metadata=ALWAYS)
    running: int = field(default=0, metadata=ALWAYS)
    completed: int = field(default=0, metadata=ALWAYS)
    failed: int = field(default=0, metadata=ALWAYS)


NO_CHILDREN = Children()


@frozen(kw_only=True)
class Session:
    """A session's status, settings and usage at one moment.

    Attributes:
        id: The session's id.
        title: Its name for people.
        agent: The name of its agent.
        model: The name of its model.
        directory: Where its file and shell tools work.
        workspace: The remote workspace that has that directory, if it is not local.
        status: `idle`, `running`, `waiting` (see `waiting_for`) or `failed` (see `error`).
        seq: The number of the latest event in its log.
        usage: The tokens of its own requests.
        error: Why it has failed, or that it waits because no process has its agent.
        created_at: When it was created, in RFC 3339.
        updated_at: The time of its latest event.
        owner: Whose session it is.
        metadata: What `create_session` or `update` was given.
        parent_id: The session that started it, if it is a subagent's.
        waiting_for: While it is `waiting`, the kinds of thing that it waits for.
        rate_limited: Whether its next request is held back by its model's rate limit.
        total_usage: `usage`, with that of its subagents that have ended.
        cost: What its own requests have cost, as far as their models have prices.
        total_cost: `cost`, with that of its subagents that have ended.
        budget: Its own budget, which takes the place of its agent's.
        forked_from: The session that it is a fork of.
        children: How far its maps, subagents and background calls have got.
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
    rate_limited: bool = False
    total_usage: Usage = field(default=Usage(), metadata=ALWAYS)
    cost: Decimal = field(default=NOTHING, metadata=ALWAYS)
    total_cost: Decimal = field(default=NOTHING, metadata=ALWAYS)
    budget: Budget | None = None
    forked_from: str | None = None
    children: Children = field(default=NO_CHILDREN, metadata=ALWAYS)


@frozen
class User:
    """Someone who reaches only their own sessions through a gateway.

    Attributes:
        id: The `owner` of those sessions, in up to 256 bytes.
        may_approve: Whether they may answer requests for approval, and settle calls whose outcome is unknown.
    """

    id: str
    may_approve: bool = False

    def __attrs_post_init__(self) -> None:
        check_owner(self.id, "a user's id")
        check_flag(self.may_approve, "may_approve")


@frozen
class Receipt:
    """Proof that a prompt is saved, and will outlast a crash.

    Attributes:
        id: The prompt's id, which `wait` and `cancel_input` take.
        session_id: Its session.
        delivery: `steer` or `queue`, as it was saved.
        admitted_seq: The number of the event that saved it.
        duplicate: Whether the same prompt had been saved under this id before, so that nothing was added.
    """

    id: str
    session_id: str
    delivery: Delivery
    admitted_seq: int
    duplicate: bool


@frozen
class Outcome:
    """How the work on a prompt, or a session's latest work, ended.

    Attributes:
        status: `completed`, `failed` or `interrupted`. A prompt that the model never saw is `cancelled`, or `held`
            until the session's next work.
        text: The final answer. For an agent that has an `output`, it is `value` as JSON.
        message_id: The message that has the answer.
        error: Why the work failed.
        reason: Why the model stopped: it gave its `answer`, or it met the `length` limit of its output, the provider's
            `content_filter` or the agent's `step_limit`.
        value: The answer of an agent that has an `output`, or the result of `session.call`, as JSON data.
    """

    status: Literal["completed", "failed", "interrupted", "cancelled", "held"]
    text: str | None = None
    message_id: str | None = None
    error: Failure | None = None
    reason: Reason | None = None
    value: Json = field(default=None, hash=False)

    def value_as(self, kind: type[T]) -> T:
        """Returns `value` as an object of your own type.

        Args:
            kind: The type, which is usually the agent's `output`.

        Raises:
            InvalidParams: There is no value, or it does not fit the type.
        """
        from tercet.schema.typed import convert

        if self.value is None and self.text != "null":
            why = self.error.message if self.error else "give the agent an `output`" if self.text else self.status
            raise InvalidParams(f"this outcome has no value: {why}")
        return convert(self.value, kind)


@frozen
class PendingInput:
    """A prompt that is saved, and that the model has not seen yet.

    Attributes:
        id: The prompt's id.
        text: Its text.
        delivery: `steer` or `queue`.
        held: Whether it starts no work by itself, as after an interrupt or with `resume=False`.
        cut: Whether `text` is only the start. Long texts are cut once a listing holds 4 MiB.
        at: When it joins the queue, in RFC 3339, if it was sent for later.
    """

    id: str
    text: str
    delivery: Delivery
    held: bool
    cut: bool = False
    at: str | None = None


@frozen
class PermissionRequest:
    """A tool call that waits for approval.

    Attributes:
        id: The request's id, which `reply_permission` takes.
        session_id: The session that made the call.
        call_id: The call's id.
        tool: The tool's name.
        arguments: What the tool would be run with.
        repeats: The id of an earlier, identical call whose effect may already have happened, in part or whole.
        once_only: Whether a reply of `always` is refused.
        owner: The session's owner.
        asked_at: When it began to wait, in RFC 3339.
        until: When it is rejected if nobody has answered, if the agent has an `approval_timeout`.
    """

    id: str
    session_id: str
    call_id: str
    tool: str
    arguments: JsonObject
    repeats: str | None = None
    once_only: bool = False
    owner: str | None = None
    asked_at: str = ""
    until: str | None = None


@frozen
class Wait:
    """A tool call that is waiting for something. It takes no memory meanwhile, and outlasts a restart.

    Attributes:
        session_id: The session that made the call.
        call_id: The call's id.
        tool: The tool's name.
        arguments: The call's arguments.
        kind: What it waits for: an `approval`, a `signal`, a `time`, a subagent (`child`), a person who finds out
            what happened (`unknown`), or `code` that fits what the call has done so far.
        name: The signal's name, the subagent's name, or the id of the request for approval.
        request: What the tool shows to whoever must answer or, for `unknown` and `code`, what went wrong.
        until: When the wait ends by itself, in RFC 3339.
        from_user: Whether a gateway's user may send the signal.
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
    """A prompt that recurs.

    Attributes:
        id: The schedule's name in its session.
        text: The prompt.
        cron: When it recurs, as a cron expression.
        timezone: The zone of those times.
        next_at: The next time, in RFC 3339.
        cut: Whether `text` is only the start, or `arguments` are left out, as they are once a listing holds 4 MiB.
        tool: The tool that it calls, if it asks no model.
        arguments: That call's arguments.
    """

    id: str
    text: str
    cron: str
    timezone: str
    next_at: str
    cut: bool = False
    tool: str | None = None
    arguments: JsonObject | None = field(default=None, hash=False)


@frozen
class Event:
    """One entry of a session's log, which records all that has happened in the session.

    Attributes:
        id: The event's id.
        session_id: Its session.
        seq: Its number in the log: 1, 2, 3 and so on, with no gaps.
        type: What happened, such as `session.step.ended`. Pass over types that you do not know.
        time: When it was saved, in RFC 3339.
        data: The details, whose fields depend on the type.
    """

    id: str
    session_id: str
    seq: int
    type: str
    time: str
    data: JsonObject


@frozen(kw_only=True)
class StateEntry:
    """A value of keyed state, with its version.

    Attributes:
        value: The value, or `None` if there is none.
        version: Grows with each write, and is what `if_version` takes. It is 0 if there is no value.
    """

    value: Json = None
    version: int


@frozen
class OutputPage:
    """A stretch of a tool's whole output.

    Attributes:
        text: The stretch.
        offset: How many code points come before it.
        length: How many code points the whole output has.
        more: Whether more follows.
    """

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
    """A page of sessions. It can be iterated, indexed and measured like a tuple.

    Attributes:
        sessions: The sessions, newest first.
        cursor: If more follow, pass this to `list_sessions` to get them.
    """

    sessions: tuple[Session, ...]
    cursor: str | None = None

    def _items(self) -> tuple[Session, ...]:
        return self.sessions


@frozen
class MessagePage(_Page[Message]):
    """A page of a conversation. It can be iterated, indexed and measured like a tuple.

    Attributes:
        messages: The messages, oldest first.
        more: Whether more follow. Pass the last one's `seq` as `after` to get them.
    """

    messages: tuple[Message, ...]
    more: bool

    def _items(self) -> tuple[Message, ...]:
        return self.messages


@frozen
class EventPage(_Page[Event]):
    """A page of a session's log. It can be iterated, indexed and measured like a tuple.

    Attributes:
        events: The events, oldest first.
        more: Whether more follow. Pass the last one's `seq` as `after` to get them.
    """

    events: tuple[Event, ...]
    more: bool

    def _items(self) -> tuple[Event, ...]:
        return self.events


@frozen
class ActorStatistics:
    """An actor or a supervisor, with all that runs below it.

    Attributes:
        name: Its name, or its key under a keyed supervisor.
        state: What it is doing.
        restarts: How often it has been started again. A keyed supervisor gives the total of its children.
        mailbox_depth: How many messages wait for it. A keyed supervisor gives the total.
        child_count: How many children it has.
        children: Those children. A keyed supervisor lists 100 at most.
    """

    name: str
    state: Literal["starting", "running", "idle", "restarting", "stopped"]
    restarts: int
    mailbox_depth: int
    child_count: int = 0
    children: "tuple[ActorStatistics, ...]" = ()
