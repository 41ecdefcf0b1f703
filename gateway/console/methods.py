"""The methods that the console needs beyond the session interface. Any page may use them."""

from typing import get_args

from tercet.gateway.server.table import Context, Table
from tercet.runtime import overview, progress
from tercet.schema.overview import BackgroundJobs, HistoryPage, MapTally, NeedKind, NeedPage, Overview
from tercet.schema.values import SessionPage, Status

CONSOLE_METHODS = Table()


@CONSOLE_METHODS.method("need.list", "read")
async def list_needs(
    context: Context, session_id: str | None = None, cursor: str | None = None, limit: int = 100
) -> NeedPage:
    """What the caller is needed for, in all sessions or in one and its subagents."""
    return await overview.list_needs(context.caller.backend.core, _kinds(context), session_id, cursor, limit)


@CONSOLE_METHODS.method("need.dismiss", "write")
async def dismiss_need(context: Context, session_id: str, id: str) -> None:
    """Takes a spent budget or a cut-off call off the list, for everyone."""
    await overview.dismiss_need(context.caller.backend.core, _kinds(context), session_id, id)


@CONSOLE_METHODS.method("session.overview", "read")
async def describe_session(context: Context, session_id: str) -> Overview:
    """A session, with its spending and what else only its whole log would tell."""
    return await overview.overview(context.caller.backend.core, session_id)


@CONSOLE_METHODS.method("session.history", "read")
async def read_history(
    context: Context, session_id: str, before_seq: int | None = None, limit: int = 100
) -> HistoryPage:
    """The last events before a sequence number, or of the log. It leaves out those that a revert took back.

    Of a long run of a map's `child` events it gives only the ends, since `session.tally` counts them.
    """
    return await overview.history(context.caller.backend.core, session_id, before_seq, limit)


@CONSOLE_METHODS.method("session.tally", "read")
async def tally_map(context: Context, session_id: str, call_id: str, after: int, through: int) -> MapTally:
    """Counts the items of a call's map that ended between two events. Ask again after the `through` that it gives."""
    return await progress.tally(context.caller.backend.core, session_id, call_id, after, through)


@CONSOLE_METHODS.method("session.background", "read")
async def list_background(context: Context, session_id: str) -> BackgroundJobs:
    """The calls and commands that a session has under way in the background."""
    return await progress.background(context.caller.backend.core, session_id)


@CONSOLE_METHODS.method("session.recent", "read")
async def list_recent(
    context: Context, status: Status | None = None, cursor: str | None = None, limit: int = 100
) -> SessionPage:
    """The sessions that are no subagent's, by their last event, latest first."""
    return await overview.recent_sessions(context.caller.backend.core, status, cursor, limit)


def _kinds(context: Context) -> tuple[NeedKind, ...]:
    """Only the operator can raise a budget."""
    if (user := context.caller.identity.user) is None:
        return get_args(NeedKind)
    return ("signal", "approval", "unknown", "code", "cut_off") if user.may_approve else ("signal",)
