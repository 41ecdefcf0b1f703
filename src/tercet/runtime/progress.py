"""Serves what a page for people asks about a session's maps and its work in the background."""

from collections.abc import Callable
from typing import TypeVar

from tercet.actors.storage import progress, queries
from tercet.actors.storage.engines.database import Sql
from tercet.runtime.core import Core
from tercet.schema.arguments import check_integer
from tercet.schema.ids import CallId, SessionId
from tercet.schema.overview import BackgroundJobs, MapTally

T = TypeVar("T")


async def tally(core: Core, session_id: str, call_id: str, after: int, through: int) -> MapTally:
    CallId.check(call_id, "call_id")
    check_integer(after, "after", 0)
    check_integer(through, "through", 0)
    return await _read(
        core, session_id, lambda sql, last_seq: progress.tally(sql, session_id, call_id, after, min(through, last_seq))
    )


async def background(core: Core, session_id: str) -> BackgroundJobs:
    return await _read(core, session_id, lambda sql, _: progress.background(sql, session_id))


async def _read(core: Core, session_id: str, read: Callable[[Sql, int], T]) -> T:
    head = await core.store.head(SessionId.check(session_id, "session_id"))
    found = await core.store.scan(read, head.seq)
    # Its id may have passed to another owner meanwhile.
    if (await core.store.head(session_id)).log_id != head.log_id:
        raise queries.no_session(session_id)
    return found
