"""Keyed state in SQL. A deleted key keeps its row, so that its version never comes round again."""

import orjson

from tercet.actors.session.machine.remembered import Remembered
from tercet.actors.storage.cache.hot import Entry
from tercet.actors.storage.engines.database import Sql, one
from tercet.schema.errors import Conflict
from tercet.schema.values import Listing, StateEntry

RESERVED_PREFIX = "tercet."
PRIVATE_NAMESPACE = "tercet.private"
ERASED = (PRIVATE_NAMESPACE, "erased")
"""An erasure leaves no row behind, so it changes this key. Each copy is then made anew, in new files."""
PAGE = 256
MAX_KEY_BYTES = 1024
ABSENT = StateEntry(version=0)


def hot_key(namespace: str, key: str) -> str:
    return f"{namespace}\0{key}"


def get(sql: Sql, namespace: str, key: str) -> StateEntry:
    version, value = _row(sql, namespace, key)
    return ABSENT if value is None else StateEntry(value=orjson.loads(value), version=version)


def latest_revision(sql: Sql) -> int:
    [(revision,)] = sql.execute("SELECT coalesce(max(revision), 0) FROM keyed_state", ())
    return int(revision)


def lock(sql: Sql) -> int:
    """Takes the next revision. Between nodes this also makes writers of keyed state take turns."""
    [(revision,)] = sql.execute(
        "UPDATE meta SET value = CAST(CAST(value AS BIGINT) + 1 AS TEXT) WHERE name = 'state_revision' RETURNING value",
        (),
    )
    return int(revision)


def put(sql: Sql, namespace: str, key: str, value: str | None, if_version: int | None) -> tuple[int, Entry]:
    """Stores JSON text, or deletes with `None`. Returns the new version and the entry for the hot plane."""
    revision = lock(sql)
    version, old = _row(sql, namespace, key)
    current = 0 if old is None else version
    if if_version is not None and if_version != current:
        raise Conflict(f"if_version is {if_version}, but {key!r:.80} is at version {current}: read it again")
    if value is not None or old is not None:
        sql.execute(
            "INSERT INTO keyed_state (namespace, key, version, revision, value) VALUES (?, ?, ?, ?, ?) "
            "ON CONFLICT (namespace, key) DO UPDATE SET "
            "owner = CASE WHEN keyed_state.value IS NULL THEN NULL ELSE keyed_state.owner END, "
            "version = excluded.version, revision = excluded.revision, value = excluded.value",
            (namespace, key, version + 1, revision, value),
        )
    return 0 if value is None else version + 1, _entry(namespace, key, version + 1, value)


def set_owner(sql: Sql, namespace: str, key: str, owner: str) -> None:
    sql.execute("UPDATE keyed_state SET owner = ? WHERE namespace = ? AND key = ?", (owner, namespace, key))


def keys(sql: Sql, namespace: str, prefix: str, after: str, limit: int) -> Listing[str]:
    """A cursor is the last key given."""
    last = prefix + "\U0010ffff" * (MAX_KEY_BYTES // 4)
    start = (">", after) if after >= prefix else (">=", prefix)
    statement = (
        f"SELECT key FROM keyed_state WHERE namespace = ? AND key {start[0]} ? AND key <= ? AND value IS NOT NULL "
        "ORDER BY key LIMIT ?"
    )
    found = [key for (key,) in sql.execute(statement, (namespace, start[1], last, limit + 1))]
    return Listing.of(found[:limit], found[limit - 1] if len(found) > limit else None)


def tells_of_erasure(entries: list[Entry]) -> bool:
    return hot_key(*ERASED) in dict(entries)


def remember(sql: Sql, items: Remembered) -> list[Entry]:
    """Returns the entry for the hot plane, if the list has changed."""
    lock(sql)
    known = get(sql, items.namespace, items.key).value or []
    if (latest := items.merged(known)) == known:
        return []
    return [put(sql, items.namespace, items.key, orjson.dumps(latest).decode(), None)[1]]


def changed_since(sql: Sql, revision: int) -> tuple[list[Entry], int]:
    """The next page of changes, for the hot plane, and the revision that it reaches."""
    statement = (
        "SELECT namespace, key, version, value, revision FROM keyed_state WHERE revision > ? ORDER BY revision LIMIT ?"
    )
    rows = list(sql.execute(statement, (revision, PAGE)))
    return [_entry(*row[:4]) for row in rows], rows[-1][4] if rows else revision


def _row(sql: Sql, namespace: str, key: str) -> tuple[int, str | None]:
    row = one(sql.execute("SELECT version, value FROM keyed_state WHERE namespace = ? AND key = ?", (namespace, key)))
    return (row[0], row[1]) if row else (0, None)


def _entry(namespace: str, key: str, version: int, value: str | None) -> Entry:
    return hot_key(namespace, key), None if value is None else f"[{version},{value}]"
