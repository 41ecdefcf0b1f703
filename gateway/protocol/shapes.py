"""The results of the methods that are no verbs of the session interface."""

from attrs import field, frozen

from tercet.schema.maintenance import Imported
from tercet.schema.messages import Failure
from tercet.schema.money import Budget
from tercet.schema.values import User


@frozen
class Received:
    """How many bytes of a log have come and, after its last piece, what was imported."""

    size: int
    imported: Imported | None = None


@frozen
class ServerInfo:
    """The first agent is the default, and `model` is the one that it runs. `data` is the data directory."""

    version: str
    agents: tuple[str, ...]
    model: str
    data: str | None = None
    tenant: str | None = None
    user: User | None = None
    budgets: dict[str, Budget] = field(factory=dict)
    """Of the agents that have one."""


@frozen
class Token:
    """A user's token."""

    token: str


@frozen
class Ended:
    """A subscription is over. The error's type is `not_found` if its session was deleted."""

    session_id: str
    error: Failure


@frozen
class Keys:
    keys: tuple[str, ...]
    cursor: str | None = None
