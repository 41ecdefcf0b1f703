"""Serves what a page for people asks: what needs them, where a session stands, and the latest of logs and sessions."""

from collections.abc import Collection

from tercet.actors.storage import budgets, needs, queries, recency
from tercet.runtime.core import Core
from tercet.runtime.listing import read_cursor
from tercet.schema.arguments import MAX_PAGE, MAX_SEQ, check_choice, check_integer, check_name
from tercet.schema.ids import SessionId
from tercet.schema.overview import HistoryPage, NeedKind, NeedPage, Overview
from tercet.schema.values import SessionPage, Status

MAX_PLACE_BYTES = 512


async def list_needs(
    core: Core, kinds: Collection[NeedKind], session_id: str | None, cursor: str | None, limit: int
) -> NeedPage:
    after = "" if cursor is None else check_name(cursor, "cursor", MAX_PLACE_BYTES)
    check_integer(limit, "limit", 1, MAX_PAGE)
    return await core.store.scan(needs.page, await _wanted(core, kinds, session_id), after, limit)


async def dismiss_need(core: Core, kinds: Collection[NeedKind], session_id: str, id: str) -> None:
    wanted = await _wanted(core, [kind for kind in kinds if kind in needs.DISMISSIBLE], session_id)
    if await core.store.scan(needs.is_listed, wanted, check_name(id, "id", MAX_PLACE_BYTES)):
        owner = (await core.store.head(session_id)).owned_by
        stale = await core.store.scan(needs.stale_dismissals, wanted.now)
        await core.services.store.write(needs.Dismiss(id, owner, stale))


async def overview(core: Core, session_id: str) -> Overview:
    head = await core.store.head(SessionId.check(session_id, "session_id"))
    budget, spent = await core.store.read(budgets.nearest, head, core.store.placement.agent_budgets)
    is_compacting, is_stopping = head.compaction_requested, bool(head.stopping_through)
    return Overview(head.view(), spent, budget, head.unanswered, is_compacting, is_stopping)


async def history(core: Core, session_id: str, before_seq: int | None, limit: int) -> HistoryPage:
    before_seq = MAX_SEQ if before_seq is None else check_integer(before_seq, "before_seq", 1)
    check_integer(limit, "limit", 1, MAX_PAGE)
    head = await core.store.head(SessionId.check(session_id, "session_id"))
    records, admissions = await core.store.scan(recency.history, session_id, before_seq, limit)
    # Its id may have passed to another owner meanwhile.
    if (await core.store.head(session_id)).log_id != head.log_id:
        raise queries.no_session(session_id)
    seqs = {record.seq for record in records}
    earlier = tuple(each.event() for each in reversed(admissions) if each.seq not in seqs)
    start = recency.continues_before(records[-1]) if records else 1
    return HistoryPage(tuple(each.event() for each in reversed(records)), earlier, start if start > 1 else None)


async def recent_sessions(core: Core, status: Status | None, cursor: str | None, limit: int) -> SessionPage:
    check_integer(limit, "limit", 1, MAX_PAGE)
    status = None if status is None else check_choice(status, "status", Status)
    before, store = None if cursor is None else read_cursor(cursor), core.store
    rows = await store.scan(recency.sessions, store.database.dialect, store.user, status, before, limit + 1)
    sessions = tuple(summary.view() for _, summary in rows[:limit])
    return SessionPage(sessions, rows[limit - 1][0] if len(rows) > limit else None)


async def _wanted(core: Core, kinds: Collection[NeedKind], session_id: str | None) -> needs.Wanted:
    if session_id is not None:
        await core.store.head(SessionId.check(session_id, "session_id"))
    return needs.Wanted(kinds, core.store.user, session_id, core.store.placement.now())
