"""The index follows the logs, and only when someone searches. A commit merely notes that its session is behind."""

import hashlib
import itertools
from collections.abc import Iterator, Sequence
from contextlib import suppress

import orjson
from attrs import frozen

from tercet.actors.storage import event_rows
from tercet.actors.storage.engines.database import Dialect, Row, Sql, one
from tercet.actors.storage.search import words
from tercet.schema import events
from tercet.schema.json import Json

FOLLOWED = frozenset(
    kind.tag
    for kind in (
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
)
PIECE_EVENTS = 512
PIECE_CHARACTERS = 2**19
MAX_ENTRY_BYTES = 900_000
"""Of one text's distinct words. PostgreSQL takes a megabyte."""
_TITLES = (events.Created.tag, events.Updated.tag)
_FTS = (
    "CREATE VIRTUAL TABLE IF NOT EXISTS search_words "
    "USING fts5(words, tokenize = 'ascii', detail = none, columnsize = 0)"
)


def owner_word(owner: str) -> str:
    """No text gives such a word. With it, a search among one owner's sessions passes over all others'."""
    return "§" + hashlib.blake2b(owner.encode(), digest_size=8).hexdigest()


def text_of(tag: str, data: Json) -> tuple[str | None, str]:
    """The message, or none for a title, and what of it can be found."""
    if tag in _TITLES:
        return None, data.get("title", "")
    if tag == events.PromptAdmitted.tag:
        return data["id"], "" if data.get("synthetic") else data["text"]
    if tag == events.AnswerAccepted.tag:
        return data["message_id"], " ".join(_strings(data.get("value")))
    message = data.get("message", data)
    if message.get("synthetic") or message.get("role") == "system":
        return None, ""
    if message.get("error", {}).get("type", "interrupted") != "interrupted":
        return None, ""
    text = "".join(part["text"] for part in message.get("parts", ()) if part["type"] == "text")
    return message.get("id") or data["message_id"], text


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
class Indexer:
    sql: Sql
    dialect: Dialect

    def follow(self, targets: Sequence[tuple[str, str | None, int]]) -> int:
        """Takes one piece of the sessions, each with its owner and how far to go. Returns how many are through."""
        if self.dialect == "sqlite":
            self.sql.execute(_FTS, ())
        count = size = 0
        for done, (session_id, owner, through) in enumerate(targets):
            if not (
                row := one(self.sql.execute("SELECT after_seq FROM unindexed WHERE session_id = ?", (session_id,)))
            ):
                continue
            for after, tag, time, micros, text in self._events(session_id, row[0]):
                # A damaged event is left out, and stops no search.
                with suppress(LookupError, ValueError, TypeError, AttributeError):
                    self._take(session_id, owner, after, tag, time or event_rows.time_of(micros), orjson.loads(text))
                count, size = count + 1, size + len(text)
                if count == PIECE_EVENTS or size > PIECE_CHARACTERS:
                    self.sql.execute("UPDATE unindexed SET after_seq = ? WHERE session_id = ?", (after, session_id))
                    return done + int(after >= through)
            self.sql.execute("DELETE FROM unindexed WHERE session_id = ?", (session_id,))
        return len(targets)

    def _events(self, session_id: str, after: int) -> Iterator[Row]:
        """A few at a time, because a prompt may be large."""
        statement = (
            "SELECT seq, type, time, micros, data FROM event WHERE session_id = ? AND seq > ? "
            f"AND type IN {tuple(sorted(FOLLOWED))} ORDER BY seq LIMIT 32"
        )
        while True:
            yield from (page := list(self.sql.execute(statement, (session_id, after))))
            if len(page) < 32:
                return
            after = page[-1][0]

    def _take(self, session_id: str, owner: str | None, seq: int, tag: str, time: str, data: Json) -> None:
        sql, dialect = self.sql, self.dialect
        if tag == events.PromptCancelled.tag:
            admitted = "seq IN (SELECT admitted_seq FROM session_input WHERE id = ?)"
            forget(sql, dialect, session_id, admitted, data["id"])
        elif tag == events.Reverted.tag:
            # A prompt is indexed at its admission, and belongs to the history from its promotion.
            inputs = "SELECT admitted_seq FROM session_input WHERE session_id = ?"
            cut = (data["from_seq"], seq)
            promoted = f"seq IN ({inputs} AND promoted_seq BETWEEN ? AND ?)"
            forget(sql, dialect, session_id, promoted, session_id, *cut)
            others = f"message_id IS NOT NULL AND seq BETWEEN ? AND ? AND seq NOT IN ({inputs})"
            forget(sql, dialect, session_id, others, *cut, session_id)
            if data.get("clears_title"):
                forget(sql, dialect, session_id, "message_id IS NULL")
        else:
            if tag == events.Updated.tag and "title" in data:
                forget(sql, dialect, session_id, "message_id IS NULL")
            message_id, text = text_of(tag, data)
            if found := _within_limit(list(dict.fromkeys(words.indexed(text)))):
                self._add(
                    (session_id, seq, message_id, time), " ".join([*found, owner_word(owner)] if owner else found)
                )

    def _add(self, entry: tuple[str, int, str | None, str], text: str) -> None:
        head, once = "INSERT INTO search (session_id, seq, message_id, time", "ON CONFLICT (session_id, seq) DO NOTHING"
        if self.dialect == "postgres":
            vector = "array_to_tsvector(string_to_array(?, ' '))"
            self.sql.execute(f"{head}, words) VALUES (?, ?, ?, ?, {vector}) {once}", (*entry, text))
            return
        for (id,) in list(self.sql.execute(f"{head}) VALUES (?, ?, ?, ?) {once} RETURNING id", entry)):
            self.sql.execute("INSERT INTO search_words (rowid, words) VALUES (?, ?)", (id, text))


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
