"""Lists and takes back what replies of `always` have saved in keyed state."""

import base64
import contextlib
import hashlib
from collections.abc import Iterator
from urllib.parse import unquote

import orjson
from attrs import frozen

from tercet.actors.session.machine.remembered import GRANTS_NAMESPACE
from tercet.actors.storage import keyed_state
from tercet.actors.storage.batch import Batch, Operation
from tercet.actors.storage.engines.database import Sql
from tercet.schema.approvals import Grant
from tercet.schema.calls import FAMILY_MARK
from tercet.schema.errors import NotFound
from tercet.schema.values import Listing

PREFIX = "grt_"
ROWS_AT_ONCE = 64
PAGE_CHARACTERS = 4 * 2**20


def listing(sql: Sql, owner: str | None, cursor: str | None, limit: int) -> Listing[Grant]:
    """A cursor is the id of the last grant given."""
    found: list[Grant] = []
    first, size = key_of(cursor or "") or "", 0
    for key, resources in _rows_from(sql, first):
        for grant in _grants(key, resources):
            if owner in (None, grant.owner) and (key != first or grant.id > (cursor or "")):
                if len(found) == limit or size > PAGE_CHARACTERS:
                    return Listing.of(found, found[-1].id)
                found.append(grant)
                size += len(grant.resource)
    return Listing.of(found, None)


@frozen
class Revoke(Operation[None]):
    id: str
    for_user: str | None = None

    def run(self, batch: Batch) -> None:
        keyed_state.lock(batch.sql)
        key = key_of(self.id) or ""
        resources = keyed_state.get(batch.sql, GRANTS_NAMESPACE, key).value or []
        grant = next((each for each in _grants(key, resources) if each.id == self.id), None)
        if grant is None or self.for_user not in (None, grant.owner):
            raise NotFound(f"there is no grant {self.id!r:.80}")
        left = [resource for resource in resources if resource != FAMILY_MARK * grant.family + grant.resource]
        text = orjson.dumps(left).decode() if left else None
        batch.entries.append(keyed_state.put(batch.sql, GRANTS_NAMESPACE, key, text, None)[1])


def key_of(id: str) -> str | None:
    """An id is its entry's key, and a digest of its resource."""
    with contextlib.suppress(ValueError):
        key = base64.urlsafe_b64decode(id.removeprefix(PREFIX).partition(".")[0] + "==").decode()
        return key if id.startswith(PREFIX) and "\0" not in key else None
    return None


def _rows_from(sql: Sql, key: str) -> Iterator[tuple[str, list[str]]]:
    statement = "SELECT key, value FROM keyed_state WHERE namespace = ? AND key {} ? ORDER BY key LIMIT ?"
    comparison = ">="
    while rows := list(sql.execute(statement.format(comparison), (GRANTS_NAMESPACE, key, ROWS_AT_ONCE))):
        yield from ((each, orjson.loads(value or "[]")) for each, value in rows)
        key, comparison = rows[-1][0], ">"


def _grants(key: str, resources: list[str]) -> list[Grant]:
    whose, _, location = key.partition("@")
    tool, _, owner = whose.partition("/")
    start = PREFIX + base64.urlsafe_b64encode(key.encode()).decode().rstrip("=")
    ids = {f"{start}.{hashlib.blake2b(each.encode(), digest_size=8).hexdigest()}": each for each in resources}
    place = (location.removeprefix(":"), unquote(owner) or None)
    return [
        Grant(id, tool, each.removeprefix(FAMILY_MARK), *place, each.startswith(FAMILY_MARK))
        for id, each in sorted(ids.items())
    ]
