"""The rows of keys on offer, whose rules are in `machine/offers.py`. They span a tree, so no one log rebuilds them."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

import orjson

from tercet.actors.session.machine import offers
from tercet.actors.session.machine.offers import Dropped, Offer, Spent
from tercet.actors.session.machine.state import Head
from tercet.actors.storage import log, past_calls, queries
from tercet.actors.storage.engines.database import Sql, insert, or_update, select_in
from tercet.schema import events, times
from tercet.schema.errors import UNREADABLE, Damaged

_COLUMNS = "fingerprint, key, session_id, call_id, seq, cause, until"
_OR_REPLACE = or_update("tree, key, fingerprint", "session_id, call_id, seq, cause, until")


def find(sql: Sql, tree: str, fingerprints: Sequence[str]) -> list[Offer]:
    rows = select_in(
        sql, f"SELECT {_COLUMNS} FROM offer WHERE fingerprint IN ({{keys}}) AND tree = ?", fingerprints, tree
    )
    found = []
    for same, key, session_id, call_id, seq, cause, until in rows:
        place = events.CallPlace(session_id, call_id, seq)
        steps = {"unfinished": place, "unknown": None}
        found.append(Offer(same, key, place, cause, until, steps[cause] if cause in steps else _attempts(sql, place)))
    return sorted(found, key=lambda offer: (offer.until, offer.place.seq, offer.key))


def _attempts(sql: Sql, place: events.CallPlace) -> events.CallPlace | None:
    """If a call went on from an earlier attempt, only the log says which keys its steps had."""
    with suppress(Damaged):
        earlier, was_retried = queries.continued_call(sql, place), False
        news = (events.ToolWoken, events.ToolSucceeded, events.ToolFailed)
        for _, _, _, data in log.read(sql, place.session_id, range(place.seq, log.END), news):
            if not isinstance(data, news) or data.call_id != place.call_id:
                continue
            if not isinstance(data, events.ToolWoken):
                return place if earlier or was_retried else None
            was_retried |= data.reason == "retry"
        return earlier  # It is still at work, in a child of the session that was reverted.
    return None


def write(sql: Sql, head: Head, news: Sequence[Offer | Spent | Dropped], now: str) -> None:
    """The log must have been written up to `head`."""
    for each in news:
        match each:
            case Offer():
                _add(sql, head.tree, [each], replaces=True)
            case Spent(key):
                sql.execute("DELETE FROM offer WHERE tree = ? AND key = ?", (head.tree, key))
            case Dropped(seqs, cause):
                until = times.after(now, offers.REVERTED_SECONDS if cause == "reverted" else offers.SECONDS)
                _add(sql, head.tree, list(_of_dropped(sql, head.id, seqs, cause, until)), replaces=False)


def _add(sql: Sql, tree: str, made: Sequence[Offer], *, replaces: bool) -> None:
    rows = {
        (each.key, each.fingerprint): (
            *(tree, each.fingerprint, each.key),
            *(each.place.session_id, each.place.call_id, each.place.seq, each.cause, each.until),
        )
        for each in made
    }
    tail = _OR_REPLACE if replaces else "ON CONFLICT (tree, key, fingerprint) DO NOTHING"
    insert(sql, f"INSERT INTO offer (tree, {_COLUMNS})", list(rows.values()), tail)


def _of_dropped(sql: Sql, session_id: str, seqs: range, cause: offers.Cause, until: str) -> Iterator[Offer]:
    calls = list(_with_childrens(sql, session_id, seqs))
    # A service would take such a key for done, though what was done under it has been taken back.
    undone = {call.key for _, call in calls if call.is_undone}
    for its_session_id, call in calls:
        is_own_effect = not call.data.background  # That is its child's, under the child's key.
        if is_own_effect and call.key not in undone and (cause == "reverted" or call.end == "succeeded"):
            place = events.CallPlace(its_session_id, call.data.call_id, call.seq - 1)
            yield from (Offer(each, call.key, place, cause, until) for each in sorted(call.fingerprints))


def _with_childrens(sql: Sql, session_id: str, seqs: range) -> Iterator[tuple[str, past_calls.PastCall]]:
    for call in past_calls.standing(sql, session_id, seqs):
        yield session_id, call
        for child_id in call.children:
            yield from _with_childrens(sql, child_id, range(log.END))


def move_from_heads(sql: Sql) -> None:
    """The migration of 0.2's offers, which each session kept in its row as `inherited_keys`."""
    in_a_day = times.after(events.timestamp(), 86_400)
    for id, row in list(sql.execute("SELECT id, state FROM session WHERE state LIKE ?", ('%"inherited_keys"%',))):
        with suppress(*UNREADABLE):
            head = orjson.loads(row)
            for kept in head.get("inherited_keys", ()):
                values = (kept["fingerprint"], kept["key"], id, kept.get("call_id") or kept["key"])
                sql.execute(
                    "INSERT INTO offer (tree, fingerprint, key, session_id, call_id, seq, cause, until) "
                    "VALUES (?, ?, ?, ?, ?, 0, 'unknown', ?) ON CONFLICT DO NOTHING",
                    (head.get("parent_log_id") or head["log_id"], *values, kept.get("until") or in_a_day),
                )
