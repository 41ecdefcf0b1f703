"""What nodes tell each other through PostgreSQL: that they are alive, and that something changed.

A node has one lease, which covers all of its claims, so renewing it is one statement that locks no session.

A hint is the sender's name and some words: the id of a session that changed, or one of those below. Polling backs each.
"""

from collections.abc import Sequence

from attrs import frozen

from tercet.actors.storage.engines.database import Sql

CHANNEL = "tercet"
HINT = f"SELECT pg_notify('{CHANNEL}', ?)"
"""The driver sends this statement just after the commit."""
EVERYTHING, KEYED_STATE, NOTICES, LEAVING = "*", "state", "notices", "leaving"
OFFER, ANYONE = "offer", "anyone"
"""`offer NODE ID...` asks a node to run sessions that the sender will not."""
MAX_HINT_BYTES = 7000
MAX_OFFERS_A_HINT = 50
_NOW = "CAST(extract(epoch FROM clock_timestamp()) AS DOUBLE PRECISION)"
LIVE = f"lease WHERE expires_at > {_NOW}"
TAKES_NO_WORK = -1
"""What a node reports as its drains if it is stopping, or executes only its own callers' sessions."""


@frozen
class NodeLoad:
    """What a node said when it last renewed its lease."""

    expires_at: float
    drains: int


def renew(sql: Sql, node: str, seconds: float, drains: int) -> None:
    sql.execute(
        f"INSERT INTO lease (owner, expires_at, drains) VALUES (?, {_NOW} + ?, ?) "
        "ON CONFLICT (owner) DO UPDATE SET expires_at = excluded.expires_at, drains = excluded.drains",
        (node, seconds, drains),
    )


def release(sql: Sql, node: str) -> None:
    """Ends this node's lease, clears away long-dead ones, and tells the others to look for work."""
    sql.execute(f"DELETE FROM lease WHERE owner = ? OR expires_at < {_NOW} - 3600", (node,))
    sql.execute(HINT, (f"{node} {LEAVING}",))


def live_nodes(sql: Sql) -> dict[str, NodeLoad]:
    """Each node whose lease holds."""
    return {row[0]: NodeLoad(*row[1:]) for row in sql.execute(f"SELECT owner, expires_at, drains FROM {LIVE}", ())}


def announce(sql: Sql, node: str, session_ids: list[str], *, state_changed: bool) -> None:
    """Sends one hint for a whole batch."""
    subjects = " ".join(session_ids + [KEYED_STATE] * state_changed)
    if subjects:
        sql.execute(HINT, (f"{node} {subjects if len(subjects) <= MAX_HINT_BYTES else EVERYTHING}",))


def offer(sql: Sql, node: str, taker: str, session_ids: Sequence[str]) -> None:
    for start in range(0, len(session_ids), MAX_OFFERS_A_HINT):
        sql.execute(HINT, (" ".join([node, OFFER, taker, *session_ids[start : start + MAX_OFFERS_A_HINT]]),))
