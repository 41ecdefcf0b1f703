"""A session's control state: all that its rules need to know, and nothing that grows with its history."""

from typing import Literal

from attrs import define, field, frozen

from tercet.schema.codec import TRANSIENT
from tercet.schema.events import PromptAdmitted
from tercet.schema.messages import Failure, Message, ToolPart, Usage
from tercet.schema.values import Delivery, Session, Status

NO_USAGE = Usage()


@frozen
class Pending:
    id: str
    delivery: Delivery
    admitted_seq: int
    held: bool
    synthetic: bool
    prompt: PromptAdmitted | None = field(default=None, eq=False, repr=False)
    """At hand only if it is small, and was admitted since the state was loaded."""


@frozen
class OpenStep:
    message_id: str
    model: str
    started_seq: int
    last: bool = False


@frozen
class OpenCall:
    """A call with no outcome yet. Only a `running` one may have had an effect."""

    id: str
    status: Literal["ready", "asking", "running"]
    idempotency_key: str
    idempotent: bool = False
    permission_id: str | None = None
    resources: tuple[str, ...] = ()


@frozen
class InheritedKey:
    """The idempotency key of a call whose outcome is unknown, kept for the model's first repeat of that call."""

    fingerprint: str
    key: str


@define(slots=False, kw_only=True)
class SessionState:
    """Only a `Change` assigns to one, and only to its own copy. Every field's value is immutable."""

    id: str
    log_id: str = ""
    """The id of the first event. It tells this session from an earlier one that had the same id."""
    title: str | None = None
    agent: str = ""
    model: str = ""
    model_pinned: bool = False
    directory: str = ""
    workspace: str | None = None
    status: Status = "idle"
    seq: int = 0
    usage: Usage = NO_USAGE
    error: Failure | None = None
    created_at: str = ""
    updated_at: str = ""

    pending: tuple[Pending, ...] = field(default=(), metadata=TRANSIENT)
    pending_from: int = 0
    """The `admitted_seq` of the oldest pending input, which is where to start loading them."""
    step: OpenStep | None = None
    calls: tuple[OpenCall, ...] = ()
    message: Message | None = field(default=None, metadata=TRANSIENT)
    """The message that holds `calls`, while there are any."""
    step_agent: str | None = None
    """The agent whose tools the open calls are, if the session has been given another since their step began."""
    message_seq: int = 0
    tail: tuple[Message, ...] = field(default=(), metadata=TRANSIENT, eq=False)
    """Every message after `tail_after`. It reaches back one step at most, which is all that a drain has not read."""
    tail_after: int | None = field(default=None, metadata=TRANSIENT, eq=False)
    awaited: tuple[tuple[str, int], ...] = field(default=(), metadata=TRANSIENT, eq=False)
    """The latest promoted inputs that have no outcome yet, each with the sequence number of its promotion."""
    unanswered: bool = False
    """The history ends in something other than a final answer."""
    continuing: bool = False
    """Another step is owed. An interrupt or a failure clears this, and leaves `unanswered` for a resume."""
    steps: int = 0
    retries: int = 0
    recoveries: int = 0
    recovered_step: str | None = None
    inherited_keys: tuple[InheritedKey, ...] = ()
    context_seq: int = 0
    baseline_seq: int = 0
    compaction_seq: int = 0

    # The execution claim and the replay owner. They are this store's own, and are not in the log.
    epoch: int = 0
    owner: str | None = None
    claimed_seq: int = 0
    last_write: int = 0
    stop_seq: int = 0
    """Set when another node asks the owner to interrupt: the sequence number at that moment."""
    replay_owner: str | None = None

    def copy(self) -> "SessionState":
        twin = object.__new__(SessionState)
        twin.__dict__ = self.__dict__.copy()
        return twin

    @property
    def pinned_model(self) -> str | None:
        """The model that was chosen for this session, or `None` if it follows its agent's."""
        return self.model if self.model_pinned else None

    @property
    def in_flight(self) -> bool:
        """Whether something has started outside the store and has no outcome yet."""
        return self.step is not None or any(call.status == "running" for call in self.calls)

    def call(self, call_id: str) -> OpenCall:
        for call in self.calls:
            if call.id == call_id:
                return call
        raise LookupError(f"{call_id} is not an open call")

    def part(self, call_id: str) -> ToolPart:
        for part in self.message.parts if self.message else ():
            if isinstance(part, ToolPart) and part.id == call_id:
                return part
        raise LookupError(f"{call_id} is not an open call")

    def view(self) -> Session:
        return Session(
            id=self.id,
            title=self.title,
            agent=self.agent,
            model=self.model,
            directory=self.directory,
            workspace=self.workspace,
            status=self.status,
            seq=self.seq,
            usage=self.usage,
            error=self.error,
            created_at=self.created_at,
            updated_at=self.updated_at,
        )


UNLOGGED_FIELDS = ("epoch", "owner", "claimed_seq", "last_write", "stop_seq", "replay_owner")
