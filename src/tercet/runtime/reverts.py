"""Serves `revert`. Files go back first, which can be repeated. So once the event is committed, all of it is done."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress

from attrs import evolve

from tercet.actors.session.machine import commands, rules
from tercet.actors.session.machine.state import Head
from tercet.actors.storage import file_changes, past_calls, queries, revert_points
from tercet.actors.storage.engines.database import Sql
from tercet.runtime.core import Core
from tercet.schema import events
from tercet.schema.arguments import check_flag
from tercet.schema.calls import FileChange
from tercet.schema.errors import Conflict, EffectUnknown, Unavailable
from tercet.schema.history import Restoration, Skipped
from tercet.schema.ids import MessageId
from tercet.workspace.workspace import Workspace, WorkspaceError

ATTEMPTS = 5
MAX_LISTED_CALLS = 1000
_ONLY_READ, _ONLY_CHANGE_A_FILE = ("read", "glob", "grep"), ("write", "edit")


async def revert(core: Core, session_id: str, before: str, files: bool) -> Restoration:
    MessageId.check(before, "before")
    check_flag(files, "files")
    for _ in range(ATTEMPTS):
        rules.check_at_rest(head := await core.store.head(session_id))
        data, is_done = await core.store.scan(_plan, head, before)
        workspace = core.locations.get(head.directory, head.workspace).files
        seqs = range(data.from_seq, head.revert_seq if is_done else head.seq + 1)
        result = await _restore(core, head, seqs, workspace) if files else Restoration()
        with suppress(commands.Outdated):
            if not is_done:
                await core.store.write(commands.Revert(session_id, commands.Cut(data, head.log_id, head.seq)))
            return result
    raise Conflict(f"{session_id} keeps changing: leave it alone, and revert it again")


def _plan(sql: Sql, head: Head, before: str) -> tuple[events.Reverted, bool]:
    """The event, and whether it is the last thing that was done to the history."""
    if head.revert_seq:
        last = queries.event_data(sql, head.id, head.revert_seq, events.Reverted)
        if last.before == before and not queries.messages(sql, head.id, head.revert_seq, 1)[0]:
            return last, True
    return revert_points.revert_to(sql, head.id, before), False


async def _check_reach(core: Core, head: Head, workspace: Workspace) -> None:
    await workspace.resolve(".")
    if not core.locations.get(head.directory, head.workspace).is_here():
        raise Unavailable(f"{head.id} works in {head.directory}, which is not here: revert it where that is")


async def _restore(core: Core, head: Head, seqs: range, workspace: Workspace) -> Restoration:
    """What an earlier revert took back is not reported again. Its files are tried, since it may have left them."""
    changes = await core.store.scan(file_changes.between, head.id, seqs)
    if changes:
        await _check_reach(core, head, workspace)
    standing = await core.store.scan(revert_points.not_reverted, head.id, seqs)
    by_path = defaultdict[str, list[tuple[int, FileChange]]](list)
    for seq, _, change in changes:
        by_path[change.path].append((seq, change))
    restored, skipped = [], []
    for path, history in by_path.items():
        is_news = any(seq in stretch for seq, _ in history for stretch in standing)
        try:
            if await _put_back(core, head, history, workspace) or is_news:
                restored.append(path)
        except WorkspaceError as error:
            skipped += [Skipped(str(error).removeprefix(f"{path}: "), path)] * is_news
    calls = [call for stretch in standing for call in await core.store.scan(past_calls.started, head.id, stretch)]
    lasting = list(_lasting(calls, {call_id for _, call_id, change in changes if change.by is None}))
    if len(lasting) > MAX_LISTED_CALLS:
        lasting[MAX_LISTED_CALLS:] = [Skipped(f"nor can {len(lasting) - MAX_LISTED_CALLS:,} more calls be undone")]
    return Restoration(tuple(restored), (*skipped, *lasting))


async def _put_back(core: Core, head: Head, history: Sequence[tuple[int, FileChange]], workspace: Workspace) -> bool:
    (seq, first), known = history[0], _own_digests([change for _, change in history])
    content = await core.store.scan(file_changes.content, head.id, seq, first.path)
    if (now := await core.store.head(head.id)).at_work or now.message_seq != head.message_seq:
        raise Conflict(f"{head.id} got new work while its files were put back: revert it again at rest")
    try:
        return await workspace.restore(evolve(first, content=content), known)
    except EffectUnknown:
        raise Unavailable("the workspace went away while files were put back: revert it again") from None


def _own_digests(changes: Sequence[FileChange]) -> list[str]:
    """The contents that hold nobody else's work. An earlier revert may have gone back to any of them."""
    known = {changes[0].before: None}
    for change in changes:
        if change.before not in known:
            raise WorkspaceError("someone else changed it between two of the agent's changes")
        known[change.after] = None
    return list(known)


def _lasting(calls: Sequence[past_calls.PastCall], recorded: set[str]) -> Iterator[Skipped]:
    for call in calls:
        id, name, path = call.data.call_id, call.data.name, call.arguments.get("path")
        is_harmless = call.data.answers_with or ((call.data.idempotent or call.is_copy) and name in _ONLY_READ)
        if not (is_harmless or id in recorded or (call.end == "failed" and name in _ONLY_CHANGE_A_FILE)):
            is_write = name in _ONLY_CHANGE_A_FILE and isinstance(path, str)
            why = "its earlier content was not kept" if is_write else "the effects of this call cannot be undone"
            yield Skipped(why, path if is_write else None, id, name)
