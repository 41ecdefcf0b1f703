"""The rows of keys on offer, whose rules are in `machine/offers.py`. They span a tree, so no one log rebuilds them."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Literal

import orjson
from attrs import define

from tercet.actors.session.machine import offers
from tercet.actors.session.machine.offers import Dropped, Offer, Spent
from tercet.actors.session.machine.state import Head
from tercet.actors.storage import queries
from tercet.actors.storage.engines.database import Sql, insert, select_in
from tercet.schema import events, times
from tercet.schema.calls import FINAL_ANSWER, fingerprint
from tercet.schema.errors import Damaged
from tercet.schema.json import JsonObject
from tercet.schema.messages import ToolPart

NO_END = 2**62
_COLUMNS = "fingerprint, key, session_id, call_id, seq, cause, until"
_CALL_EVENTS = (
    events.ToolCalled,
    events.PermissionReplied,
    events.ToolStarted,
    events.ToolStepStarted,
    events.ToolSucceeded,
    events.ToolFailed,
    events.ChildStarted,
    events.MessageCopied,
)


def find(sql: Sql, tree: str, fingerprints: Sequence[str]) -> list[Offer]:
    rows = select_in(
        sql, f"SELECT {_COLUMNS} FROM offer WHERE fingerprint IN ({{keys}}) AND tree = ?", fingerprints, tree
    )
    found = []
    for same, key, session_id, call_id, seq, cause, until in rows:
        place = events.CallPlace(session_id, call_id, seq)
        found.append(
            Offer(same, key, place, cause, until, cause in ("reverted", "untold") and _has_attempts(sql, place))
        )
    return sorted(found, key=lambda offer: (offer.until, offer.place.seq, offer.key))


def _has_attempts(sql: Sql, place: events.CallPlace) -> bool:
    with suppress(Damaged):
        own, _ = queries.call_events(sql, place.session_id, place.call_id, place.seq)
        was_retried = any(isinstance(data, events.ToolWoken) and data.reason == "retry" for _, data in own)
        return was_retried or queries.continued_call(sql, place) is not None
    return False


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
    update = ", ".join(f"{name} = excluded.{name}" for name in ("session_id", "call_id", "seq", "cause", "until"))
    action = f"UPDATE SET {update}" if replaces else "NOTHING"
    statement = f"INSERT INTO offer (tree, {_COLUMNS})"
    insert(sql, statement, list(rows.values()), f"ON CONFLICT (tree, key, fingerprint) DO {action}")


def _of_dropped(sql: Sql, session_id: str, seqs: range, cause: offers.Cause, until: str) -> Iterator[Offer]:
    calls = list(_with_childrens(sql, session_id, seqs))
    # A service would take such a key for done, though what was done under it has been taken back.
    undone = {call.key for _, call in calls if call.is_undone}
    for its_session_id, call in calls:
        if call.key not in undone and (cause == "reverted" or call.end == "succeeded"):
            place = events.CallPlace(its_session_id, call.data.call_id, call.seq - 1)
            yield from (Offer(each, call.key, place, cause, until) for each in sorted(call.fingerprints))


def _with_childrens(sql: Sql, session_id: str, seqs: range) -> Iterator[tuple[str, "StandingCall"]]:
    for call in standing_calls(sql, session_id, seqs):
        yield session_id, call
        for child_id in call.children:
            yield from _with_childrens(sql, child_id, range(NO_END))


@define
class StandingCall:
    """A call that has ended, and whose effect may stand."""

    seq: int
    data: events.ToolCalled
    arguments: JsonObject
    key: str
    fingerprints: set[str]
    children: list[str]
    end: Literal["succeeded", "unknown", "partial"] | None = None
    has_steps: bool = False
    is_undone: bool = False

    def runs_with(self, arguments: JsonObject, key: str | None, without_defaults: str | None) -> None:
        self.arguments, self.key = arguments, key or self.data.call_id
        self.fingerprints |= {fingerprint(self.data.name, arguments), *filter(None, [without_defaults])}


def standing_calls(sql: Sql, session_id: str, seqs: range) -> list[StandingCall]:
    """Those that were made within `seqs`. Calls of idempotent and built-in tools are left out."""
    calls: dict[str, StandingCall] = {}

    def add(seq: int, data: events.ToolCalled) -> StandingCall:
        calls[data.call_id] = call = StandingCall(seq, data, {}, "", set(), [])
        call.runs_with(data.arguments, data.idempotency_key, data.fingerprint)
        return call

    for seq, data in queries.log(sql, session_id, seqs, _CALL_EVENTS):
        call = calls.get(getattr(data, "call_id", ""))
        match data:
            case events.ToolCalled() if not (data.idempotent or data.builtin or data.answers_with):
                add(seq, data)
            case events.MessageCopied():
                for part in data.message.parts:
                    if isinstance(part, ToolPart) and part.status == "succeeded" and part.name != FINAL_ANSWER:
                        add(seq, events.ToolCalled(part.id, part.name, part.arguments, 0)).end = "succeeded"
            case events.PermissionReplied() if call and data.arguments is not None:
                call.runs_with(data.arguments, data.idempotency_key, data.fingerprint)
            case events.ToolStarted() if call:
                call.end = "unknown"
            case events.ToolStepStarted() if call:
                call.has_steps = True
            case events.ChildStarted() if call:
                call.children.append(data.child_id)
            case events.ToolSucceeded() if call:
                call.end = "succeeded"
            case events.ToolFailed() if call and not data.unknown:
                call.end = "partial" if call.has_steps or call.children else None
                call.is_undone = data.undone
    return [call for call in calls.values() if call.end]


def move_from_heads(sql: Sql) -> None:
    """The migration of 0.2's offers, which each session kept in its row as `inherited_keys`."""
    in_a_day = times.after(events.timestamp(), 86_400)
    for id, row in list(sql.execute("SELECT id, state FROM session WHERE state LIKE ?", ('%"inherited_keys"%',))):
        with suppress(*queries.UNREADABLE):
            head = orjson.loads(row)
            for kept in head.get("inherited_keys", ()):
                values = (kept["fingerprint"], kept["key"], id, kept.get("call_id") or kept["key"])
                sql.execute(
                    "INSERT INTO offer (tree, fingerprint, key, session_id, call_id, seq, cause, until) "
                    "VALUES (?, ?, ?, ?, ?, 0, 'unknown', ?) ON CONFLICT DO NOTHING",
                    (head.get("parent_log_id") or head["log_id"], *values, kept.get("until") or in_a_day),
                )
