"""Serves `fork`: it copies a history into a new session, a page at a time."""

import bisect
from collections.abc import Callable, Sequence
from functools import partial

from attrs import evolve, frozen

from tercet.actors.session.machine import budget
from tercet.actors.session.machine.fold import Change
from tercet.actors.session.machine.messages import COMPACTION_PART, CONTEXT_PART
from tercet.actors.session.machine.state import Head
from tercet.actors.storage import queries, revert_points
from tercet.actors.storage.batch import Batch, Operation
from tercet.actors.storage.engines.database import Sql
from tercet.actors.storage.staging import PIECE_CHARACTERS, Builder, Taken
from tercet.actors.storage.store import Store
from tercet.runtime.asides import asides_of
from tercet.runtime.core import Core
from tercet.schema import events
from tercet.schema.errors import Conflict, NotFound
from tercet.schema.ids import MessageId, SessionId
from tercet.schema.messages import Message, ToolPart
from tercet.schema.money import Budget
from tercet.schema.values import Event, Session

PAGE_MESSAGES = 256


@frozen
class ShareAccounts(Operation[tuple[tuple[str, ...], Budget | None]]):
    """Answers the accounts that a fork is to draw on, and what is left in them, which limits it in any other store."""

    session_id: str

    def session_ids(self) -> Sequence[str]:
        return (self.session_id,)

    def run(self, batch: Batch) -> tuple[tuple[str, ...], Budget | None]:
        source = batch.change(self.session_id).state
        if not (ids := batch.accounts.share(source)):
            return (), None
        return ids, budget.left([each for each in batch.accounts.balances(source) if each.account in ids])


async def fork(core: Core, session_id: str, before: str | None, id: str | None) -> Session:
    id = SessionId.create() if id is None else SessionId.check(id, "id")
    if before is not None:
        MessageId.check(before, "before")
    source, store = await core.store.head(session_id), core.services.store
    try:
        return await _adopt(store, id, source, before)
    except NotFound:
        end = source.settled_seq + 1 if before is None else await store.scan(revert_points.position, session_id, before)
    if before is not None and await store.scan(revert_points.gave_title, session_id, end):
        source = evolve(source, title=None)
    # Whatever has the message has settled all before it, even if that came after `source` was read.
    copier = _Copier(source, end, Builder(store, id), store.placement.now)
    may_draw = source.budget or source.parent_id or store.placement.has_agent_budgets
    accounts, rest = await store.write(ShareAccounts(source.id)) if may_draw else ((), None)
    copier.start(accounts, rest, before, core.store.user is not None)
    try:
        while await store.scan(copier.copy_page):
            await copier.builder.write_pieces()
        return (await copier.builder.finish(partial(_check_unchanged, source))).view()
    except Taken:
        return await _adopt(store, id, source, before)


async def _adopt(store: Store, id: str, source: Head, before: str | None) -> Session:
    found = await store.head(id)
    made = await store.read(queries.event_data, id, 1, events.Created)
    if (found.forked_from, found.owned_by, made.forked_before) != (source.id, source.owned_by, before):
        raise Conflict(f"{id} exists, and is no fork of {source.id} at that place: choose another id")
    return found.view()


def _check_unchanged(source: Head, sql: Sql) -> None:
    """Only a revert or a deletion changes a settled message."""
    now = queries.head(sql, source.id)
    if (now.log_id, now.revert_seq) != (source.log_id, source.revert_seq):
        raise Conflict(f"{source.id} was reverted or replaced while it was being forked: fork it again")


class _Copier:
    """Updates of the context stay behind: the fork's first step starts a Context Epoch of its own."""

    def __init__(self, source: Head, end: int, builder: Builder, now: Callable[[], str]) -> None:
        self._source, self._end, self.builder, self._now = source, end, builder, now
        self._old_seqs, self._new_seqs = [0], [1]
        self._after = 0
        self._cut_calls: set[str] | None = None

    def start(self, accounts: tuple[str, ...], rest: Budget | None, before: str | None, by_user: bool) -> None:
        source, change = self._source, Change(self.builder.state, self._now())
        place = (source.agent, source.model, source.directory, source.model_pinned, source.title, source.workspace)
        created = events.Created(*place, source.owned_by, source.metadata, budget=rest, by_user=by_user)
        change.emit(evolve(created, forked_from=source.id, forked_before=before, setup=source.setup, accounts=accounts))
        self.builder.add(change)

    def copy_page(self, sql: Sql) -> bool:
        """Returns whether more follows."""
        id, change = self._source.id, Change(self.builder.state, self._now())
        if self._cut_calls is None:
            self._cut_calls = {
                each for (each,) in sql.execute("SELECT call_id FROM tool_output WHERE session_id = ?", (id,))
            }
        page, more = queries.messages(sql, id, self._after, PAGE_MESSAGES)
        asides = asides_of(sql, id, [message.seq for message in page]) if page else {}
        for message in page:
            if message.seq >= self._end:
                more = False
                break
            self._copy(sql, change, message, asides.get(message.seq, ()), self._cut_calls)
            self._after = message.seq
            if change.extras.outputs and sum(map(len, change.extras.outputs.values())) > PIECE_CHARACTERS:
                more = True
                break
        if not more and self._source.withheld_seq:
            change.emit(queries.event_data(sql, id, self._source.withheld_seq, events.ContentWithheld))
        self.builder.add(change)
        return more

    def _copy(self, sql: Sql, change: Change, message: Message, asides: tuple[Event, ...], cut_calls: set[str]) -> None:
        kind = getattr(message.parts[0], "id", None) if message.role == "system" else None
        if kind == COMPACTION_PART:
            made = queries.event_data(sql, self._source.id, message.seq, events.CompactionEnded)
            through = self._new_seqs[bisect.bisect_right(self._old_seqs, made.through_seq) - 1]
            change.emit(events.CompactionEnded(MessageId.create(), made.summary, through, task=made.task))
        elif kind != CONTEXT_PART:
            change.emit(events.MessageCopied(evolve(message, seq=0, cost=None), asides))
            self._old_seqs.append(message.seq)
            self._new_seqs.append(change.state.seq)
        for part in message.parts:
            if isinstance(part, ToolPart) and part.id in cut_calls:
                change.extras.outputs[part.id] = queries.whole_output(sql, self._source.id, part.id) or ""
                change.emit(events.OutputCopied(part.id, True))
