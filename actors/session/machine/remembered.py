"""Lists in keyed state that sessions add to: what `always` has allowed, and the models used last."""

import hashlib
from urllib.parse import quote

from attrs import frozen

from tercet.actors.session.machine.state import Summary

GRANTS_NAMESPACE = "tercet.permissions"
MAX_GRANTS = 1000
RECENT_MODELS = 10


@frozen
class Remembered:
    """Items for the front of a list."""

    namespace: str
    key: str
    items: tuple[str, ...]
    limit: int

    def merged(self, known: list[str]) -> list[str]:
        return list(dict.fromkeys([*self.items, *known]))[: self.limit]


def grant(session: Summary, tool: str, resources: tuple[str, ...]) -> Remembered:
    return Remembered(GRANTS_NAMESPACE, grants_key(session, tool), resources, MAX_GRANTS)


def grants_key(session: Summary, tool: str) -> str:
    """Grants are kept for one Location, tool and owner."""
    place = f"{session.workspace or ''}:{session.directory}"
    whose = "" if session.owned_by is None else f"/{quote(session.owned_by, safe='')}"
    return f"{tool}{whose}@{place if len(place.encode()) <= 512 else hashlib.sha256(place.encode()).hexdigest()}"


def recent_model(model: str) -> Remembered:
    return Remembered("tercet.models", "recent", (model,), RECENT_MODELS)
