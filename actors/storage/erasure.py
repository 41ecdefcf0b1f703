"""Removes what the store holds of one owner. `runtime/erasure.py` puts these steps in order."""

import hashlib
from collections.abc import Sequence
from contextlib import suppress
from urllib.parse import quote

import orjson
from attrs import frozen

from tercet.actors.session.machine.remembered import GRANTS_NAMESPACE
from tercet.actors.storage import keyed_state, owners
from tercet.actors.storage.batch import Batch, Operation
from tercet.actors.storage.engines.database import Sql, one, select_in
from tercet.actors.storage.search import index
from tercet.schema import times
from tercet.schema.errors import UNREADABLE

KEYS_AT_ONCE = 10_000
DISMISSED_USERS = "dismissed_users"
"""The private key that tells gateways whose connections to end: the time and `digest` of each recent erasure."""
MAX_DISMISSED, DISMISSED_SECONDS = 1000, 60


def digest(owner: str) -> str:
    return hashlib.blake2b(owner.encode(), digest_size=4).hexdigest()


def sessions(sql: Sql, owner: str) -> tuple[list[str], list[str]]:
    """All of an owner's sessions, and those of them that are at work."""
    rows = list(sql.execute("SELECT id, status FROM session WHERE owned_by = ?", (owner,)))
    return [id for id, _ in rows], [id for id, status in rows if status not in ("idle", "failed")]


def unborn(sql: Sql, owner: str) -> list[str]:
    """Sessions that have text and no row yet: children that are still to start, and copies that were cut off."""
    found = []
    statement = (
        "SELECT s.session_id, coalesce(e.data, s.data) FROM send s "
        "LEFT JOIN event e ON e.session_id = s.session_id AND e.seq = 1 WHERE s.kind IN ('StartChild', 'Unstage')"
    )
    for id, text in sql.execute(statement, ()):
        with suppress(*UNREADABLE):
            data = orjson.loads(text)
            if data.get("created", data).get("owner") == owner:
                found.append(id)
    return found


def grant_keys(sql: Sql, owner: str) -> list[str]:
    """Also those that were revoked, as the owner's name is in the key."""
    rows = sql.execute("SELECT key FROM keyed_state WHERE namespace = ?", (GRANTS_NAMESPACE,))
    whose = quote(owner, safe="")
    return [key for (key,) in rows if key.partition("@")[0].partition("/")[2] == whose]


@frozen
class Dismiss(Operation[bool]):
    """Revokes the owner's tokens, and has every gateway end their connections. Answers whether there were tokens."""

    owner: str

    def run(self, batch: Batch) -> bool:
        sql, place = batch.sql, (keyed_state.PRIVATE_NAMESPACE, DISMISSED_USERS)
        keyed_state.lock(sql)
        since = times.after(batch.now, -DISMISSED_SECONDS)
        recent = [each for each in keyed_state.get(sql, *place).value or () if each[0] > since]
        text = orjson.dumps([*recent, (batch.now, digest(self.owner))][-MAX_DISMISSED:]).decode()
        batch.entries.append(keyed_state.put(sql, *place, text, None)[1])
        revoke = "DELETE FROM user_token WHERE tenant = '' AND user_id = ? RETURNING hash"
        return bool(list(sql.execute(revoke, (self.owner,))))


@frozen
class DeleteOwned(Operation[None]):
    """Deletes a session, unless it is at work or its id has passed to another owner."""

    session_id: str
    owner: str

    def session_ids(self) -> Sequence[str]:
        return (self.session_id,)

    def run(self, batch: Batch) -> None:
        id = self.session_id
        if state := batch.states.get(id):
            if state.owned_by == self.owner and not state.at_work:
                batch.delete(id)
        elif id in batch.staged:
            batch.wipe(id)
        elif id not in batch.damaged:
            batch.sql.execute("DELETE FROM send WHERE session_id = ? AND kind = 'StartChild'", (id,))
        elif one(batch.sql.execute("SELECT 1 FROM session WHERE id = ? AND owned_by = ?", (id, self.owner))):
            batch.delete(id)


@frozen
class Forget(Operation[bool]):
    """Deletes the owner's keyed state, keys and all, a page at a time, and their limits. Answers whether it is done."""

    owner: str
    grants: Sequence[str]

    def run(self, batch: Batch) -> bool:
        sql = batch.sql
        owners.forget(sql, self.owner)
        batch.charges[:] = [(None, *each[1:]) if each[0] == self.owner else each for each in batch.charges]
        keyed_state.lock(sql)
        select_in(sql, "DELETE FROM keyed_state WHERE key IN ({keys}) AND namespace = ?", self.grants, GRANTS_NAMESPACE)
        some = "SELECT revision FROM keyed_state WHERE owner = ? LIMIT ?"
        statement = f"DELETE FROM keyed_state WHERE revision IN ({some}) RETURNING revision"
        count = len(list(sql.execute(statement, (self.owner, KEYS_AT_ONCE))))
        if count or self.grants:
            _outdate_copies(batch)
        return count < KEYS_AT_ONCE


@frozen
class Scrub(Operation[None]):
    """Is answered once all that was deleted is out of this node's files. Other nodes' caches follow."""

    def run(self, batch: Batch) -> None:
        if batch.dialect == "sqlite":
            index.compact(batch.sql)
        batch.scrubs += (self,)
        _outdate_copies(batch)


def _outdate_copies(batch: Batch) -> None:
    batch.entries.append(keyed_state.put(batch.sql, *keyed_state.ERASED, "true", None)[1])
