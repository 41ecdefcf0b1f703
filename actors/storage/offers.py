"""The rows of keys on offer, whose rules are in `machine/offers.py`. They span a tree, so no one log rebuilds them."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

import orjson
from attrs import evolve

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
        offer = Offer(same, key, place, cause, until, place if cause == "unfinished" else None)
        found.append(offer if cause in ("unfinished", "unknown") else _as_logged(sql, offer))
    return sorted(found, key=lambda offer: (offer.until, offer.place.seq, offer.key))


def _as_logged(sql: Sql, offer: Offer) -> Offer:
    """Only the log says whether a call has ended, and which keys its steps had if it went on from another."""
    place, has_started = offer.place, False
    with suppress(Damaged):
        earlier, was_retried = queries.continued_call(sql, place), False
        news = (events.ToolStarted, events.ToolWoken, events.ToolSucceeded, events.ToolFailed)
        for _, _, _, data in log.read(sql, place.session_id, range(place.seq, log.END), news):
            if not isinstance(data, news) or data.call_id != place.call_id:
                continue
            if isinstance(data, events.ToolSucceeded | events.ToolFailed):
                return evolve(offer, steps=place if earlier or was_retried else None)
            has_started = True
            was_retried |= isinstance(data, events.ToolWoken) and data.reason == "retry"
        return evolve(offer, steps=earlier, is_open=has_started)
    return offer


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
    if cause == "reverted":
        # A call in the background may have begun before the stretch, and left the history only with its result.
        for child_id in past_calls.reported_children(sql, session_id, seqs):
            calls += _with_childrens(sql, child_id, range(log.END))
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
