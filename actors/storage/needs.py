"""What needs a person, across sessions, as one list: the calls that wait, then spent budgets, then cut-off calls.

The last two hold nothing up, so they can be dismissed. That is noted in private keyed state, under the need's id.
Each dismissal removes the notes of needs that have ended, so they never pile up.
"""

from collections.abc import Collection, Sequence

from attrs import frozen

from tercet.actors.storage import keyed_state, listings, log, queries
from tercet.actors.storage.batch import Batch, Operation
from tercet.actors.storage.engines.database import Sql, SqlValue, select_in
from tercet.actors.storage.keyed_state import PRIVATE_NAMESPACE
from tercet.actors.storage.pages import listing, sized
from tercet.schema import events
from tercet.schema.overview import Need, NeedKind, NeedPage
from tercet.schema.values import Session, Wait

DISMISSED = "dismissed/"
DISMISSIBLE: tuple[NeedKind, ...] = ("budget", "cut_off")
PRUNED_AT_ONCE = 500

# Each gives a need's place in the order, its id, kind, session and call, and the event that tells of it.
# A signal that shows nothing and is not for a user is a program's to send.
_WAITS = """
    SELECT '0' || w.since || w.call_id AS place, w.call_id || '/' || w.seq AS id, w.kind AS kind,
        w.session_id AS session_id, w.call_id AS call_id, w.seq AS seq
    FROM wait w WHERE (w.kind IN ('approval', 'unknown', 'code') OR w.kind = 'signal' AND EXISTS (
        SELECT 1 FROM event e WHERE e.session_id = w.session_id AND e.seq = w.seq AND (e.data LIKE ? OR e.data LIKE ?)))
"""
# A child's failure is told to its parent. The id names no session, because a dismissal outlasts the session.
_BUDGETS = """
    SELECT '1' || s.created_at || s.id, s.created_at || '/' || coalesce(e.checksum, e.seq), 'budget', s.id, '', e.seq
    FROM session s JOIN event e ON e.session_id = s.id AND e.seq = (
        SELECT seq FROM event WHERE session_id = s.id AND type = 'status' ORDER BY seq DESC LIMIT 1)
    WHERE s.status = 'failed' AND s.parent_id IS NULL AND e.data LIKE ?
"""
# Whoever stopped a call knows that it was cut off.
_CUT_OFF = """
    SELECT '2' || o.until || o.call_id, o.call_id, 'cut_off', o.session_id, o.call_id, o.seq
    FROM offer o WHERE o.cause = 'unknown' AND o.until > ? AND 'status' <> coalesce((
        SELECT e.type FROM event e WHERE e.session_id = o.session_id AND e.seq > o.seq
        AND (e.type IN ('step.started', 'step.recovered') OR e.type = 'status' AND e.data LIKE ?)
        ORDER BY e.seq LIMIT 1), '')
"""
_FOR_USER, _SHOWS_REQUEST = '%"from_user":true%', '%"request":%'
_IS_SPENT, _IS_STOP = '%"type":"budget_exhausted"%', '%"stopped":"interrupted"%'


@frozen
class Wanted:
    """With an `owner`, it is what that user can act on. `session_id` stands for its descendants too."""

    kinds: Collection[NeedKind]
    owner: str | None
    session_id: str | None
    now: str


def page(sql: Sql, wanted: Wanted, after: str, limit: int) -> NeedPage:
    """It reads several tables, so it must run on one snapshot."""
    source, values = _source(wanted)
    statement = f"SELECT * FROM (SELECT n.*, count(*) OVER () AS total FROM {source}) n WHERE place > ? ORDER BY place"
    rows = list(sql.execute(f"{statement} LIMIT ?", (*values, after, limit + 1)))
    [(count,)] = [rows[0][-1:]] if rows else sql.execute(f"SELECT count(*) FROM {source}", values) if after else [(0,)]
    found = listing(rows, limit, lambda row: sized(_need(sql, *row[1:-1])), 1)
    return NeedPage(tuple(found), count, found.cursor)


def is_listed(sql: Sql, wanted: Wanted, id: str) -> bool:
    source, values = _source(wanted)
    return bool(list(sql.execute(f"SELECT 1 FROM {source} AND n.id = ?", (*values, id))))


def stale_dismissals(sql: Sql, now: str) -> list[str]:
    """The keys of some whose need has ended. Such a need never comes back under its id."""
    standing = f"WITH n (place, id, kind, session_id, call_id, seq) AS ({_BUDGETS} UNION ALL {_CUT_OFF})"
    statement = (
        f"{standing} SELECT key FROM keyed_state WHERE namespace = ? AND key > ? AND key < ? "
        "AND key NOT IN (SELECT ? || id FROM n) LIMIT ?"
    )
    keys = (PRIVATE_NAMESPACE, DISMISSED, f"{DISMISSED}~")
    return [key for (key,) in sql.execute(statement, (_IS_SPENT, now, _IS_STOP, *keys, DISMISSED, PRUNED_AT_ONCE))]


@frozen
class Dismiss(Operation[None]):
    """Notes one dismissal, and removes the `stale` ones. Nothing reads their versions, so no row has to stay."""

    id: str
    owner: str | None
    stale: Sequence[str]

    def run(self, batch: Batch) -> None:
        sql, key = batch.sql, DISMISSED + self.id
        batch.entries.append(keyed_state.put(sql, PRIVATE_NAMESPACE, key, "true", None)[1])
        if self.owner is not None:
            keyed_state.set_owner(sql, PRIVATE_NAMESPACE, key, self.owner)
        stale = [each for each in self.stale if each != key]
        select_in(sql, "DELETE FROM keyed_state WHERE key IN ({keys}) AND namespace = ?", stale, PRIVATE_NAMESPACE)
        batch.entries.extend((keyed_state.hot_key(PRIVATE_NAMESPACE, each), None) for each in stale)


def _source(wanted: Wanted) -> tuple[str, list[SqlValue]]:
    def within(column: str) -> str:
        """In each part, so that an owner's or a tree's list does not cost what everyone's does."""
        return "".join(f" AND {column} IN ({sessions})" for sessions in scopes)

    asked = {"SELECT id FROM session WHERE owned_by = ?": wanted.owner, listings.TREE: wanted.session_id}
    scopes = {sessions: value for sessions, value in asked.items() if value is not None}
    # Behind an expression, the index of kinds is not preferred to that of sessions.
    waits = _WAITS.replace("(w.kind IN", "(w.kind || '' IN") if scopes else _WAITS
    text = (
        f"({waits}{within('w.session_id')} UNION ALL {_BUDGETS}{within('s.id')} "
        f"UNION {_CUT_OFF}{within('o.session_id')}) n WHERE n.kind IN ({', '.join('?' * len(wanted.kinds))}) "
        "AND NOT EXISTS (SELECT 1 FROM keyed_state k WHERE k.namespace = ? AND k.key = ? || n.id)"
    )
    question, scope = _SHOWS_REQUEST if wanted.owner is None else _FOR_USER, scopes.values()
    values: list[SqlValue] = [_FOR_USER, question, *scope, _IS_SPENT, *scope, wanted.now, _IS_STOP, *scope]
    return text, [*values, *wanted.kinds, PRIVATE_NAMESPACE, DISMISSED]


def _need(sql: Sql, id: str, kind: NeedKind, session_id: str, call_id: str, seq: int) -> Need:
    state = queries.state(sql, session_id)
    about = (id, kind, state.view(), _root(sql, state.parent_id))
    if kind == "budget":
        return Need(*about)
    if kind == "cut_off":
        return Need(*about, wait=_cut_off(sql, session_id, call_id, seq))
    if kind == "approval":
        asked = log.at(sql, session_id, seq, events.PermissionAsked)
        return Need(*about, approval=listings.request_of(session_id, state.owned_by, asked))
    return Need(*about, wait=listings.wait_of(state, call_id, log.at(sql, session_id, seq, events.ToolParked).data))


def _root(sql: Sql, parent_id: str | None) -> Session | None:
    root = None
    while parent_id and (parent := queries.heads(sql, [parent_id]).get(parent_id)):
        root, parent_id = parent.view(), parent.parent_id
    return root


def _cut_off(sql: Sql, session_id: str, call_id: str, seq: int) -> Wait:
    tool, arguments = "", {}
    kinds = (events.ToolCalled, events.PermissionReplied, events.ToolFailed)
    for _, _, _, data in log.read(sql, session_id, range(seq, log.END), kinds):
        match data:
            case events.ToolCalled() if data.call_id == call_id:
                tool, arguments = data.name, data.arguments
            case events.PermissionReplied() if data.call_id == call_id and data.arguments is not None:
                arguments = data.arguments
            case events.ToolFailed() if data.call_id == call_id:
                break
    return Wait(session_id, call_id, tool, arguments, "unknown")
