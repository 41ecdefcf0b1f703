"""The upkeep of a runtime's store. Long reads run off the event loop, and writes go through the storage actor."""

import trio

from tercet.actors.storage import staging
from tercet.actors.storage.upkeep import export, log_format, pruning, replay
from tercet.actors.storage.upkeep.check import check_page
from tercet.actors.storage.upkeep.rebuild import refold
from tercet.runtime.core import Core
from tercet.schema.arguments import check_flag
from tercet.schema.errors import Conflict
from tercet.schema.ids import SessionId
from tercet.schema.maintenance import CheckPage, ExportPage, Imported, PrunePage
from tercet.schema.times import read_time
from tercet.schema.values import Session

IMPORT_ATTEMPTS = 5


async def check(core: Core, cursor: str | None) -> CheckPage:
    return await core.store.scan(check_page, cursor, integrity=core.settings.database is None)


async def rebuild(core: Core, session_id: str) -> Session:
    return (await core.store.write(await core.store.scan(refold, session_id))).view()


async def prune(core: Core, before: str, dry_run: bool, cursor: str | None) -> PrunePage:
    check_flag(dry_run, "dry_run")
    after = "" if cursor is None else SessionId.check(cursor, "cursor")
    trees, kept, cursor = await core.store.scan(pruning.old_trees, read_time(before, "before"), after)
    deleted = [id for tree in trees for id in tree.seqs] if dry_run else await _delete(core, trees)
    return PrunePage(tuple(deleted), kept + sum(len(tree.seqs) for tree in trees) - len(deleted), cursor)


async def export_log(core: Core, session_id: str, cursor: str | None) -> ExportPage:
    return await core.store.scan(export.page, session_id, cursor)


async def import_log(core: Core, log: bytes) -> Imported:
    logs = await trio.to_thread.run_sync(log_format.read_log, log, abandon_on_cancel=True)
    session_id, total = logs[0][0].session_id, sum(map(len, logs))
    for _ in range(IMPORT_ATTEMPTS):
        compared = await core.store.scan(lambda sql: [replay.compare(sql, lines) for lines in logs])
        if not (added := sum(len(new) for _, new in compared)):
            return Imported(session_id, total, 0, False)
        whole = await trio.to_thread.run_sync(replay.fold_all, compared, abandon_on_cancel=True)
        is_long = added > staging.PIECE_ROWS or len(log) > staging.PIECE_CHARACTERS
        if await (_in_pieces(core, whole) if is_long else core.store.write(whole)):
            return Imported(session_id, total, added, any(each.change.stopped for each in whole.imports))
    raise Conflict(f"{session_id} keeps changing during the import: leave it alone, and try again")


async def _in_pieces(core: Core, whole: replay.ImportAll) -> bool:
    """All is judged before any is written, and a session appears only after its descendants."""
    await core.store.scan(whole.check_ids)
    for each in reversed(whole.imports):
        if not await (core.store.write(replay.ImportAll([each])) if each.base.seq else _stage(core, each)):
            return False
    return True


async def _stage(core: Core, new: replay.Import) -> bool:
    builder = staging.Builder(core.store, new.base.id)
    await trio.to_thread.run_sync(builder.add, new.change, abandon_on_cancel=True)
    try:
        await builder.finish(new.check_ids)
    except staging.Taken:
        return False
    return True


async def _delete(core: Core, trees: list[pruning.OldTree]) -> list[str]:
    """The trees share commits. A large one takes several, and stops at the first that finds it changed."""
    deleted: list[str] = []
    left = [tree.deletions() for tree in trees]
    while left:
        sent = [(rest, rest[-1], core.store.submit(rest.pop())) for rest in left]
        left = []
        for rest, deletion, reply in sent:
            if await reply.wait():
                deleted += deletion.ids
                left += [rest] if rest else []
    return deleted
