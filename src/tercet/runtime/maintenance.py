"""The upkeep of a runtime's store. Long reads run off the event loop, and writes go through the storage actor."""

import contextlib

import trio

from tercet.actors.session.machine.state import Head
from tercet.actors.storage import queries, staging
from tercet.actors.storage.batch import DeleteSession
from tercet.actors.storage.engines.database import Sql
from tercet.actors.storage.upkeep import log_format, replay
from tercet.actors.storage.upkeep.check import check_page
from tercet.actors.storage.upkeep.rebuild import refold
from tercet.runtime.core import Core
from tercet.schema.arguments import check_flag
from tercet.schema.errors import Conflict, Damaged, NotFound
from tercet.schema.ids import SessionId
from tercet.schema.maintenance import CheckPage, ExportPage, Imported, PrunePage
from tercet.schema.times import read_time
from tercet.schema.values import Session

PRUNE_SESSIONS = 200
PRUNE_EVENTS = 10_000
IMPORT_ATTEMPTS = 5


async def check(core: Core, cursor: str | None) -> CheckPage:
    return await core.store.scan(check_page, cursor, integrity=core.settings.database is None)


async def rebuild(core: Core, session_id: str) -> Session:
    return (await core.store.write(await core.store.scan(refold, session_id))).view()


async def prune(core: Core, before: str, dry_run: bool, cursor: str | None) -> PrunePage:
    check_flag(dry_run, "dry_run")
    after = "" if cursor is None else SessionId.check(cursor, "cursor")
    old, cursor = await core.store.scan(_older_than, read_time(before, "before"), after)
    due = [state for state in old if not (state.at_work or state.pending_from or state.schedules)]
    deleted = [state.id for state in due] if dry_run else await _delete(core, due)
    return PrunePage(tuple(deleted), len(old) - len(deleted), cursor)


async def export_log(core: Core, session_id: str, cursor: str | None) -> ExportPage:
    return await core.store.scan(log_format.export_page, session_id, cursor)


async def import_log(core: Core, log: bytes) -> Imported:
    lines = await trio.to_thread.run_sync(log_format.read_log, log, abandon_on_cancel=True)
    session_id = lines[0].session_id
    for _ in range(IMPORT_ATTEMPTS):
        base, new = await core.store.scan(replay.compare, lines)
        if not new:
            return Imported(session_id, len(lines), 0, False)
        operation = await trio.to_thread.run_sync(replay.fold, base, new, abandon_on_cancel=True)
        is_long = len(new) > staging.PIECE_ROWS or len(log) > staging.PIECE_CHARACTERS
        if await (_in_pieces(core, operation) if is_long and not base.seq else core.store.write(operation)):
            return Imported(session_id, len(lines), len(new), operation.change.stopped)
    raise Conflict(f"{session_id} keeps changing during the import: leave it alone, and try again")


async def _in_pieces(core: Core, operation: replay.Import) -> bool:
    builder = staging.Builder(core.store, operation.base.id)
    await core.store.scan(operation.check_ids)
    await trio.to_thread.run_sync(builder.add, operation.change, abandon_on_cancel=True)
    try:
        await builder.finish(operation.check_ids)
    except staging.Taken:
        return False
    return True


async def _delete(core: Core, states: list[Head]) -> list[str]:
    """A session that has changed since it was read is kept."""
    replies = [(state.id, core.store.submit(DeleteSession(state.id, at_seq=state.seq))) for state in states]
    deleted = []
    for session_id, reply in replies:
        with contextlib.suppress(NotFound, Damaged):
            if await reply.wait():
                deleted.append(session_id)
    return deleted


def _older_than(sql: Sql, before: str, after: str) -> tuple[list[Head], str | None]:
    """The old sessions of the next page, which is no more than one transaction can delete quickly, and its cursor."""
    rows = list(sql.execute("SELECT id, state FROM session WHERE id > ? ORDER BY id LIMIT ?", (after, PRUNE_SESSIONS)))
    old, weight = [], 0
    for id, text in rows:
        try:
            state = queries.read_head(id, text, Head)
        except Damaged:
            continue
        if state.updated_at < before:
            old.append(state)
            weight += state.seq
        if weight >= PRUNE_EVENTS:
            return old, id
    return old, rows[-1][0] if len(rows) == PRUNE_SESSIONS else None
