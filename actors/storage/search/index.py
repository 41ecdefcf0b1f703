"""The index follows the logs, and only when someone searches. A commit merely notes that its session is behind.

A reader finds the words, so that the writer has only to store them.
"""

import hashlib
import itertools
from collections.abc import Iterator, Sequence
from contextlib import suppress

from attrs import define, field, frozen

from tercet.actors.session.machine import messages
from tercet.actors.storage import log
from tercet.actors.storage.engines.database import Dialect, Sql, one
from tercet.actors.storage.pages import PAGE_BYTES, size_of_row
from tercet.actors.storage.search import words
from tercet.schema import events
from tercet.schema.errors import Damaged
from tercet.schema.json import Json
from tercet.schema.messages import is_shown

_FOLLOWED = (
    events.Created,
    events.Updated,
    events.PromptAdmitted,
    events.PromptCancelled,
    events.StepEnded,
    events.StepInterrupted,
    events.AnswerAccepted,
    events.MessageCopied,
    events.Reverted,
)
FOLLOWED = frozenset(kind.tag for kind in _FOLLOWED)
PIECE_EVENTS = 512
PIECE_CHARACTERS = 2**17
"""Of distinct words, which are what the writer spends its time on."""
MAX_ENTRY_BYTES = 900_000
"""Of one text's distinct words. PostgreSQL takes a megabyte."""
_PLACE = (
    "SELECT s.created_at, s.owned_by, u.after_seq, s.seq FROM unindexed u JOIN session s ON s.id = u.session_id "
    "WHERE u.session_id = ?"
)
_FTS = (
    "CREATE VIRTUAL TABLE IF NOT EXISTS search_words "
    "USING fts5(words, tokenize = 'ascii', detail = none, columnsize = 0)"
)


def owner_word(owner: str) -> str:
    """No text gives such a word. With it, a search among one owner's sessions passes over all others'."""
    return "§" + hashlib.blake2b(owner.encode(), digest_size=8).hexdigest()


def text_of(event: log.Entry[events.EventData]) -> tuple[str | None, str]:
    """The message, or none for a title, and what of it can be found."""
    if isinstance(data := event.data, events.Created | events.Updated):
        return None, data.title or ""
    if isinstance(data, events.AnswerAccepted):
        return data.message_id, " ".join(_strings(data.value))
    message = messages.of_event(event.seq, event.id, data)
    return (message.id, message.text) if message and is_shown(message) else (None, "")


def forget(sql: Sql, dialect: Dialect, session_id: str, condition: str = "TRUE", *values: str | int) -> None:
    statement = (
        f"DELETE FROM search WHERE session_id = ? AND {condition} RETURNING {'id' if dialect == 'sqlite' else 'seq'}"
    )
    for (id,) in list(sql.execute(statement, (session_id, *values))):
        if dialect == "sqlite":
            sql.execute("DELETE FROM search_words WHERE rowid = ?", (id,))


def compact(sql: Sql) -> None:
    """SQLite's index keeps the words of a deleted entry until its segments are merged."""
    if one(sql.execute("SELECT 1 FROM sqlite_master WHERE name = 'search_words'", ())):
        sql.execute("INSERT INTO search_words (search_words) VALUES ('optimize')", ())


@frozen
class _Entry:
    seq: int
    message_id: str | None
    time: str
    words: str


@frozen
class _Removal:
    condition: str
    values: tuple[str | int, ...] = ()


@define
class Stretch:
    """What the index needs for a session's events after one sequence number and through another."""

    session_id: str
    created_at: str | None = None
    """None if it needs nothing."""
    owner: str | None = None
    after_seq: int = 0
    through_seq: int = 0
    reaches_target: bool = True
    edits: list[_Entry | _Removal] = field(factory=list)


def read_piece(sql: Sql, targets: Sequence[tuple[str, int]]) -> list[Stretch]:
    """A stretch for each of the first few sessions, which come with how far to go. It needs one snapshot."""
    piece, count, read, kept = list[Stretch](), 0, 0, 0
    for session_id, target in targets:
        row = one(sql.execute(_PLACE, (session_id,)))
        piece.append(stretch := Stretch(session_id, *row or ()))
        seqs = range(stretch.after_seq + 1, log.END if row else 0)
        for event in log.rows(sql, session_id, seqs, log.is_one_of(_FOLLOWED), at_once=32):
            # A damaged event is left out, and stops no search.
            with suppress(Damaged):
                for edit in _edits(stretch, log.entry(sql, session_id, event, events.EventData)):
                    stretch.edits.append(edit)
                    kept += len(edit.words) if isinstance(edit, _Entry) else 0
            seq, count, read = event[0], count + 1, read + size_of_row(event)
            if count == PIECE_EVENTS or read > PAGE_BYTES or kept > PIECE_CHARACTERS:
                stretch.through_seq, stretch.reaches_target = seq, seq >= target
                return piece
    return piece


def write_piece(sql: Sql, dialect: Dialect, piece: Sequence[Stretch]) -> int:
    """Returns how many sessions have reached their targets. It stops at one that is no longer where it was read."""
    if dialect == "sqlite":
        sql.execute(_FTS, ())
    for done, stretch in enumerate(piece):
        id = stretch.session_id
        if stretch.created_at is None:
            continue
        row = one(sql.execute(_PLACE, (id,)))
        if row is None or tuple(row[:3]) != (stretch.created_at, stretch.owner, stretch.after_seq):
            return done
        for edit in stretch.edits:
            if isinstance(edit, _Entry):
                _add(sql, dialect, id, edit)
            else:
                forget(sql, dialect, id, edit.condition, *edit.values)
        if stretch.through_seq < row[3]:
            sql.execute("UPDATE unindexed SET after_seq = ? WHERE session_id = ?", (stretch.through_seq, id))
        else:
            sql.execute("DELETE FROM unindexed WHERE session_id = ?", (id,))
    return sum(stretch.reaches_target for stretch in piece)


def _edits(stretch: Stretch, event: log.Entry[events.EventData]) -> Iterator[_Entry | _Removal]:
    id, title, (seq, _, time, data) = stretch.session_id, _Removal("message_id IS NULL"), event
    if isinstance(data, events.PromptCancelled):
        yield _Removal("seq IN (SELECT admitted_seq FROM session_input WHERE id = ?)", (data.id,))
    elif isinstance(data, events.Reverted):
        # A prompt is indexed at its admission, and belongs to the history from its promotion.
        inputs = "SELECT admitted_seq FROM session_input WHERE session_id = ?"
        cut = (data.from_seq, seq)
        yield _Removal(f"seq IN ({inputs} AND promoted_seq BETWEEN ? AND ?)", (id, *cut))
        yield _Removal(f"message_id IS NOT NULL AND seq BETWEEN ? AND ? AND seq NOT IN ({inputs})", (*cut, id))
        if data.clears_title:
            yield title
    else:
        if isinstance(data, events.Updated) and data.title is not None:
            yield title
        message_id, text = text_of(event)
        if found := _within_limit(words.indexed(text)):
            owned = [*found, owner_word(stretch.owner)] if stretch.owner else found
            yield _Entry(seq, message_id, time, " ".join(owned))


def _add(sql: Sql, dialect: Dialect, session_id: str, entry: _Entry) -> None:
    head, once = "INSERT INTO search (session_id, seq, message_id, time", "ON CONFLICT (session_id, seq) DO NOTHING"
    values = (session_id, entry.seq, entry.message_id, entry.time)
    if dialect == "postgres":
        vector = "array_to_tsvector(string_to_array(?, ' '))"
        sql.execute(f"{head}, words) VALUES (?, ?, ?, ?, {vector}) {once}", (*values, entry.words))
        return
    for (id,) in list(sql.execute(f"{head}) VALUES (?, ?, ?, ?) {once} RETURNING id", values)):
        sql.execute("INSERT INTO search_words (rowid, words) VALUES (?, ?)", (id, entry.words))


def _within_limit(found: list[str]) -> list[str]:
    sizes = itertools.accumulate(len(word.encode()) + 4 for word in found)
    return (
        found
        if len(found) < 2000
        else [word for word, size in zip(found, sizes, strict=True) if size <= MAX_ENTRY_BYTES]
    )


def _strings(value: Json) -> Iterator[str]:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings(item)
    elif value is not None:
        yield str(value)
