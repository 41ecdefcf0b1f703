"""Background commands. A row has the node that runs its command until the session has been told of its end."""

from collections.abc import Sequence

import orjson
from attrs import frozen

from tercet.actors.storage.batch import Batch, Operation
from tercet.actors.storage.engines.database import Sql, one
from tercet.actors.storage.leases import lease

MAX_LISTED = 10_000


@frozen
class Entry:
    session_id: str
    call_id: str
    node: str
    command: str


@frozen
class Add(Operation[None]):
    entry: Entry

    def session_ids(self) -> Sequence[str]:
        return (self.entry.session_id,)

    def run(self, batch: Batch) -> None:
        entry = self.entry
        batch.change(entry.session_id)
        batch.sql.execute(
            "INSERT INTO background (session_id, call_id, node, command, output) VALUES (?, ?, ?, ?, '\"\"') "
            "ON CONFLICT (session_id, call_id) DO UPDATE SET node = excluded.node",
            (entry.session_id, entry.call_id, entry.node, entry.command),
        )


@frozen
class Update(Operation[bool]):
    """Saves a command's output, or marks its end. Answers whether it still counted as running."""

    session_id: str
    call_id: str
    output: str | None = None
    ends: bool = False

    def run(self, batch: Batch) -> bool:
        statement = (
            f"UPDATE background SET output = coalesce(?, output){', node = NULL' * self.ends} "
            "WHERE session_id = ? AND call_id = ? AND node IS NOT NULL RETURNING 1"
        )
        output = None if self.output is None else orjson.dumps(self.output).decode()
        return bool(list(batch.sql.execute(statement, (output, self.session_id, self.call_id))))


def running(sql: Sql, has_peers: bool) -> tuple[list[Entry], set[str]]:
    """The commands that count as running, and the nodes that are alive if there are several."""
    statement = "SELECT session_id, call_id, node, command FROM background WHERE node IS NOT NULL LIMIT ?"
    entries = [Entry(*row) for row in sql.execute(statement, (MAX_LISTED,))]
    return entries, set(lease.live_nodes(sql)) if entries and has_peers else set()


def output(sql: Sql, session_id: str, call_id: str) -> str | None:
    row = one(sql.execute("SELECT output FROM background WHERE session_id = ? AND call_id = ?", (session_id, call_id)))
    return str(orjson.loads(row[0])) if row else None
