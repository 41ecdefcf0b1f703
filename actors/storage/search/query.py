"""A search: it brings the index up to date for the sessions that it may find, and then asks it."""

from collections.abc import Sequence

from attrs import frozen

from tercet.actors.storage import log, queries
from tercet.actors.storage.batch import Batch, Operation
from tercet.actors.storage.engines.database import Dialect, Row, Sql, SqlValue, one
from tercet.actors.storage.pages import Sized, listing
from tercet.actors.storage.search import index, words
from tercet.schema import events
from tercet.schema.history import Match
from tercet.schema.values import Listing

BEHIND_AT_ONCE = 128


@frozen
class CatchUp(Operation[int]):
    """Answers how many of the sessions it has brought as far as their targets."""

    piece: Sequence[index.Stretch]

    def run(self, batch: Batch) -> int:
        batch.flush()
        batch.lock([stretch.session_id for stretch in self.piece])
        return index.write_piece(batch.sql, batch.dialect, self.piece)


def behind(sql: Sql, owner: str | None, after: str) -> list[tuple[str, int]]:
    """The next sessions that have events to index, each with its sequence number."""
    # SQLite keeps the order of a cross join.
    tables = "unindexed u CROSS JOIN session s" if owner is None else "session s CROSS JOIN unindexed u"
    statement = (
        f"SELECT s.id, s.seq FROM {tables} WHERE s.id = u.session_id AND u.session_id > ? "
        f"{'AND s.owned_by = ?' if owner else ''} ORDER BY u.session_id LIMIT {BEHIND_AT_ONCE}"
    )
    return [(id, seq) for id, seq in sql.execute(statement, (after, owner) if owner else (after,))]


def find(
    sql: Sql, dialect: Dialect, sought: list[str], owner: str | None, before: tuple[str, int, str] | None, limit: int
) -> Listing[Match]:
    """Words hold only letters and digits, so quotes keep them from being read as a query's syntax."""
    if dialect == "sqlite" and not one(sql.execute("SELECT 1 FROM search LIMIT 1", ())):
        return Listing.of([], None)
    terms = [*sought, index.owner_word(owner)] if owner else sought
    if dialect == "sqlite":
        source = "search_words w CROSS JOIN search x WHERE x.id = w.rowid AND w.search_words MATCH ?"
        values: list[SqlValue] = [" AND ".join(f'"{term}"' for term in terms)]
    else:
        source, values = "search x WHERE x.words @@ CAST(? AS tsquery)", [" & ".join(f"'{term}'" for term in terms)]
    if before:
        source, values = f"{source} AND (x.time, x.seq, x.session_id) < (?, ?, ?)", [*values, *before]
    order = "x.time DESC, x.seq DESC, x.session_id DESC"
    statement = f"SELECT x.time, x.seq, x.session_id FROM {source} ORDER BY {order} LIMIT ?"
    rows = list(sql.execute(statement, (*values, limit + 1)))
    heads = queries.heads(sql, list({row[2] for row in rows}))

    def read(row: Row) -> Sized[Match]:
        _, seq, session_id = row
        if not ((head := heads.get(session_id)) and owner in (None, head.owned_by)):
            raise queries.damaged(session_id)
        message_id, text = index.text_of(log.at(sql, session_id, seq, events.EventData))
        return Match(session_id, words.snippet(text, sought), message_id, head.title), len(text)

    return listing(rows, limit, read, 3)
