"""The storage actor: the only writer of SQL and LMDB.

It takes every request that is ready and commits them in one transaction, one thread hop and one fsync. Then it writes
the hot plane, publishes, and replies, with no checkpoint in between. It never waits for a session or a subscriber.
"""

import logging
from collections.abc import Collection, Hashable, Iterable, Sequence
from typing import Any, Protocol

import trio
from attrs import frozen

from tercet.actors.mailbox import Mailbox
from tercet.actors.request import Request, protected
from tercet.actors.session.machine import commands
from tercet.actors.session.machine.fold import Change
from tercet.actors.statistics import Statistics
from tercet.actors.storage import freeing
from tercet.actors.storage.batch import Batch, Operation
from tercet.actors.storage.delivery import Deliver
from tercet.actors.storage.engines.database import DatabaseUnavailable, DiskFull, Sql, in_thread
from tercet.actors.storage.placement import Placement, Workload
from tercet.actors.turns import in_turns
from tercet.schema.events import Record

MAX_BATCH = 256
logger = logging.getLogger("tercet.storage")


class Observer(Workload, Protocol):
    """Hears of each commit, in order. None of its methods may wait."""

    def committed(self, change: Change, records: list[Record]) -> None: ...

    def deleted(self, session_id: str) -> None: ...

    def sent(self, session_ids: Collection[str]) -> None: ...

    def missed(self, perhaps_stopped: Collection[str] = ()) -> None:
        """Commits may have happened that were never published, and may have stopped these sessions."""


@frozen
class RefreshState(Operation[None]):
    """Has other nodes' keyed state copied into the hot plane before the next batch, or as soon as that works."""

    def run(self, batch: Batch) -> None:
        batch.refreshes_state = True


@protected
class Storage:
    def __init__(self, placement: Placement, observer: Observer, statistics: Statistics) -> None:
        self._placement, self._copies = placement, placement.copies
        self._observer, self._statistics = observer, statistics
        self._failing = False

    async def run(self, mailbox: Mailbox[Request[Any]]) -> None:
        def is_committing() -> bool:
            return bool(self._copies.committing) and not self._failing

        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._placement.renew_during_batches, self._observer, is_committing)
            await self._serve(mailbox)
            nursery.cancel_scope.cancel()

    async def _serve(self, mailbox: Mailbox[Request[Any]]) -> None:
        try:
            await self._placement.start(is_first=not mailbox.restarts)
            await self._upkeep()
            self._observer.missed()
            with trio.CancelScope() as scope:
                while requests := await self._next_batch(mailbox):
                    self._copies.committing, scope.shield = requests, True
                    await self._commit(requests)
                    self._copies.committing, scope.shield = (), False
        except trio.Cancelled:
            with trio.CancelScope(shield=True):
                while requests := mailbox.receive_batch_nowait(MAX_BATCH) if mailbox.stopping else []:
                    await self._commit(requests)
                    if self._failing:
                        break
            raise
        except BaseException:
            self._forget()
            raise
        finally:
            if mailbox.stopping:
                with trio.CancelScope(shield=True):
                    await self._stop()

    async def _stop(self) -> None:
        if self._placement.may_have_remnants:
            await in_thread(self._copies.hot.start_empty)
        stamp = await self._copies.close()
        try:
            await self._placement.stop(None if self._failing else stamp)
        except DatabaseUnavailable as error:
            logger.warning("Could not record a clean stop: %s", error)

    async def _next_batch(self, mailbox: Mailbox[Request[Any]]) -> list[Request[Any]]:
        if len(mailbox) > MAX_BATCH:
            mailbox._reorder(self._by_turns)
        while not (self._placement.is_alone and self._copies.hot.trusted):
            await self._upkeep()
            with trio.move_on_at(min(self._placement.renew_at, self._copies.upkeep_at)):
                return await mailbox.receive_batch(MAX_BATCH)
        return await mailbox.receive_batch(MAX_BATCH)

    def _by_turns(self, requests: Iterable[Request[Any]]) -> list[Request[Any]]:
        """Owners take turns. The writes of one session keep their order, and so do all that are for no session."""
        states, owners = self._copies.states, dict[str | None, Hashable]({None: None})

        def owner_of(request: Request[Any]) -> Hashable:
            if (session_id := getattr(request, "session_id", None)) not in owners:
                state = states.get(session_id or "")
                owners[session_id] = state.owned_by or state.tree if state else getattr(request, "for_user", None)
            return owners[session_id]

        return in_turns(requests, owner_of)

    async def _commit(
        self, requests: Sequence[Request[Any]], *, again: bool = True, full: DiskFull | None = None
    ) -> None:
        def work(sql: Sql) -> Batch:
            (batch := Batch(sql, self._placement)).run(requests)
            if full and not freeing.has_freed(requests[0], batch):
                raise DatabaseUnavailable(str(full))
            return batch

        try:
            batch = await (full.in_reserve if full else self._placement.database.transaction)(work)
        except DatabaseUnavailable as error:
            if not self._failing:
                logger.error("Refusing writes until the database works again: %s", error)
            self._forget()
            # A stop takes its whole tree with it, so any drain may have been fenced.
            may_stop = any(
                isinstance(each, commands.Interrupt | commands.AnswerPermission | Deliver) for each in requests
            )
            self._observer.missed(list(self._observer.drains) if may_stop else ())
            for request in requests:
                if isinstance(error, DiskFull) and not full and freeing.may_free(request):
                    await self._commit([request], again=False, full=error)
                else:
                    request.fail(DatabaseUnavailable(str(error)))
        except Exception as error:
            # One request is bad, or lost a race with another node. On its own, it cannot fail the others.
            if not again:
                requests[0].fail(error)
                return
            for request in requests:
                await self._commit([request], again=False)
                await self._renew_if_due()
        else:
            self._publish(batch)
            if batch.scrubs:
                await self._scrub(batch.scrubs)
            for request, (result, refusal) in zip(requests, batch.results, strict=True):
                if refusal is None:
                    request.reply(result)
                else:
                    request.fail(refusal)
            self._statistics.batch_sizes[len(requests)] += 1

    def _publish(self, batch: Batch) -> None:
        self._copies.follow(batch)
        if self._failing:
            logger.info("The database works again")
            self._failing = False
            self._observer.missed()
        for change, records in batch.committed:
            self._observer.committed(change, records)
        for session_id in batch.deleted:
            self._observer.deleted(session_id)
        if batch.freed:
            self._placement.account_lines.freed(batch.freed)
        if batch.addressed:
            self._observer.sent(batch.addressed)
        if batch.wakes_takers:
            self._placement.takers.missed()

    async def _scrub(self, askers: Sequence[Request[Any]]) -> None:
        await self._upkeep()
        try:
            await self._placement.database.scrub()
        except DatabaseUnavailable as error:
            for request in askers:
                request.fail(error)

    def _forget(self) -> None:
        self._failing = True
        self._copies.forget()
        self._placement.takers.missed()

    async def _upkeep(self) -> None:
        await self._renew_if_due()
        await self._copies.keep_up(self._renew_if_due)

    async def _renew_if_due(self) -> None:
        await self._placement.renew_if_due(self._observer)
