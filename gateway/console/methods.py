"""The methods that the console needs beyond the session interface. Any page may use them."""

from functools import partial
from typing import get_args

from tercet.actors.storage import budgets, needs, progress, recency
from tercet.gateway.server.table import Context, Table
from tercet.runtime.listing import read_cursor
from tercet.schema.arguments import MAX_PAGE, MAX_SEQ, check_choice, check_integer, check_name
from tercet.schema.ids import CallId, SessionId
from tercet.schema.overview import BackgroundJobs, HistoryPage, MapTally, NeedKind, NeedPage, Overview
from tercet.schema.values import SessionPage, Status

MAX_PLACE_BYTES = 512
CONSOLE_METHODS = Table()


@CONSOLE_METHODS.method("need.list", "read")
async def list_needs(
    context: Context, session_id: str | None = None, cursor: str | None = None, limit: int = 100
) -> NeedPage:
    """What the caller is needed for, in all sessions or in one and its subagents."""
    after = "" if cursor is None else check_name(cursor, "cursor", MAX_PLACE_BYTES)
    check_integer(limit, "limit", 1, MAX_PAGE)
    return await context.store.scan(needs.page, await _wanted(context, session_id), after, limit)


@CONSOLE_METHODS.method("need.dismiss", "write")
async def dismiss_need(context: Context, session_id: str, id: str) -> None:
    """Takes a spent budget or a cut-off call off the list, for everyone."""
    store, wanted = context.store, await _wanted(context, session_id, needs.DISMISSIBLE)
    if await store.scan(needs.is_listed, wanted, check_name(id, "id", MAX_PLACE_BYTES)):
        owner, stale = (await store.head(session_id)).owned_by, await store.scan(needs.stale_dismissals, wanted.now)
        await context.caller.backend.core.services.store.write(needs.Dismiss(id, owner, stale))


@CONSOLE_METHODS.method("session.overview", "read")
async def describe_session(context: Context, session_id: str) -> Overview:
    """A session, with its spending and what else only its whole log would tell."""
    head = await context.store.head(SessionId.check(session_id, "session_id"))
    budget, spent = await context.store.read(budgets.nearest, head, context.store.placement.agent_budgets)
    return Overview(head.view(), spent, budget, head.unanswered, head.compaction_requested, bool(head.stopping_through))


@CONSOLE_METHODS.method("session.history", "read")
async def read_history(
    context: Context, session_id: str, before_seq: int | None = None, limit: int = 100
) -> HistoryPage:
    """The last events before a sequence number, or of the log. It leaves out those that a revert took back.

    Of a long run of a map's `child` events it gives only the ends, since `session.tally` counts them.
    """
    before_seq = MAX_SEQ if before_seq is None else check_integer(before_seq, "before_seq", 1)
    read = partial(
        context.store.scan, recency.history, session_id, before_seq, check_integer(limit, "limit", 1, MAX_PAGE)
    )
    records, admissions = await context.store.of_one_session(session_id, read)
    seqs = {record.seq for record in records}
    earlier = tuple(each.event() for each in reversed(admissions) if each.seq not in seqs)
    start = recency.continues_before(records[-1]) if records else 1
    return HistoryPage(tuple(each.event() for each in reversed(records)), earlier, start if start > 1 else None)


@CONSOLE_METHODS.method("session.tally", "read")
async def tally_map(context: Context, session_id: str, call_id: str, after: int, through: int) -> MapTally:
    """Counts the items of a call's map that ended between two events. Ask again after the `through` that it gives."""
    asked = CallId.check(call_id, "call_id"), check_integer(after, "after", 0), check_integer(through, "through", 0)
    return await context.store.of_one_session(
        session_id, partial(context.store.scan, progress.tally, session_id, *asked)
    )


@CONSOLE_METHODS.method("session.background", "read")
async def list_background(context: Context, session_id: str) -> BackgroundJobs:
    """The calls and commands that a session has under way in the background."""
    return await context.store.of_one_session(session_id, partial(context.store.scan, progress.background, session_id))


@CONSOLE_METHODS.method("session.recent", "read")
async def list_recent(
    context: Context, status: Status | None = None, cursor: str | None = None, limit: int = 100
) -> SessionPage:
    """The sessions that are no subagent's, by their last event, latest first."""
    check_integer(limit, "limit", 1, MAX_PAGE)
    status = None if status is None else check_choice(status, "status", Status)
    before, store = None if cursor is None else read_cursor(cursor), context.store
    rows = await store.scan(recency.sessions, store.database.dialect, store.user, status, before, limit + 1)
    sessions = tuple(summary.view() for _, summary in rows[:limit])
    return SessionPage(sessions, rows[limit - 1][0] if len(rows) > limit else None)


async def _wanted(
    context: Context, session_id: str | None, kinds: tuple[NeedKind, ...] = get_args(NeedKind)
) -> needs.Wanted:
    """Only the operator can raise a budget."""
    if session_id is not None:
        await context.store.head(SessionId.check(session_id, "session_id"))
    if user := context.caller.identity.user:
        kinds = tuple(kind for kind in kinds if kind == "signal" or (user.may_approve and kind != "budget"))
    return needs.Wanted(kinds, context.store.user, session_id, context.store.placement.now())
