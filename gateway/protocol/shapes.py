"""The parameters and results of the methods that are no verbs of the session interface."""

from attrs import frozen

from tercet.schema.json import Json
from tercet.schema.messages import Failure


@frozen
class Empty:
    pass


@frozen
class OfSession:
    session_id: str


@frozen
class Subscribe(OfSession):
    after: int = 0
    subscription: str | None = None


@frozen
class Unsubscribe(OfSession):
    subscription: str | None = None


@frozen
class OfKey:
    namespace: str
    key: str


@frozen
class SetState(OfKey):
    value: Json
    if_version: int | None = None


@frozen
class DeleteState(OfKey):
    if_version: int | None = None


@frozen
class CancelRequest:
    id: Json


@frozen
class ServerInfo:
    """The first agent is the default, and `model` is the one that it runs. `data` is the data directory."""

    version: str
    agents: tuple[str, ...]
    model: str
    data: str | None = None
    tenant: str | None = None


@frozen
class Ended:
    """A subscription is over. The error's type is `not_found` if its session was deleted."""

    session_id: str
    error: Failure
