"""The storage actor: the only writer of SQL and LMDB.

It takes every request that is ready and commits them in one transaction, one thread hop and one fsync. Then it writes
the hot plane, publishes, and replies, with no checkpoint in between. It never waits for a session or a subscriber.
"""

import logging
import math
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any, Protocol, cast

import trio
from attrs import frozen

from tercet.actors.mailbox import Mailbox
from tercet.actors.request import Request
from tercet.actors.session.machine import commands
from tercet.actors.session.machine.fold import Change
from tercet.actors.statistics import Statistics
from tercet.actors.storage.batch import Batch, Operation
from tercet.actors.storage.cache.copies import Copies
from tercet.actors.storage.engines.database import Database, DatabaseUnavailable, Sql, one
from tercet.actors.storage.engines.worker import in_thread
from tercet.actors.storage.leases.renewal import Renewal
from tercet.schema.events import Record, timestamp

if TYPE_CHECKING:
    from tercet.actors.storage.engines.postgres import PostgresDatabase

MAX_BATCH = 256
logger = logging.getLogger("tercet.storage")


class Listener(Protocol):
    """Hears of each commit, in order. None of its methods may wait."""

    def committed(self, change: Change, records: list[Record]) -> None: ...

    def deleted(self, session_id: str) -> None: ...

    def missed(self, perhaps_stopped: Collection[str] = ()) -> None:
        """Commits may have happened that were never published, and may have stopped these sessions."""

    def load(self) -> int:
        """What to report to other nodes with the lease."""

    def renewed(self, valid_until: float) -> None:
        """This node's lease holds at least until that time on Trio's clock."""


@frozen
class RefreshState(Operation[None]):
    """Has other nodes' keyed state copied into the hot plane before the next batch, or as soon as that works."""

    def run(self, batch: Batch) -> None:
        batch.refreshes_state = True


class Storage:
    def __init__(
        self,
        database: Database,
        copies: Copies,
        listener: Listener,
        statistics: Statistics,
        node: str | None,
        lease_seconds: float,
    ) -> None:
        """`node` is this node's name where several share the database."""
        self._database, self._copies, self._listener, self._statistics = database, copies, listener, statistics
        self._node = node
        self._last_model: str | None = None
        self._failing = False
        self._renewal = Renewal(cast("PostgresDatabase", database), listener, node, lease_seconds) if node else None

    async def run(self, mailbox: Mailbox[Request[Any]]) -> None:
        if self._renewal is None:
            await self._serve(mailbox)
            return
        async with trio.open_nursery() as nursery:
            nursery.start_soon(
                self._renewal.cover_long_batches, lambda: bool(self._copies.committing) and not self._failing
            )
            await self._serve(mailbox)
            nursery.cancel_scope.cancel()

    async def _serve(self, mailbox: Mailbox[Request[Any]]) -> None:
        try:
            await self._start(mailbox.restarts)
            while requests := await self._next_batch(mailbox):
                self._copies.expect(requests)
                with trio.CancelScope(shield=True):
                    await self._commit(requests)
                self._copies.expect(())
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

    async def _start(self, restarts: int) -> None:
        if restarts == 0 and self._node is None:
            # The stamp is spent before any other write, so that after a crash no copy of the map matches it.
            with trio.CancelScope(shield=True):
                stamp = await self._database.transaction(_take_stamp)
            if stamp is not None:
                await in_thread(lambda: self._copies.hot.reopen(stamp))
        await self._upkeep()
        self._listener.missed()

    async def _stop(self) -> None:
        stamp = await self._copies.close()
        try:
            if self._renewal is not None:
                await self._renewal.release()
            elif stamp is not None and not self._failing:
                await self._database.transaction(lambda sql: _put_stamp(sql, stamp))
        except DatabaseUnavailable as error:
            logger.warning("Could not record a clean stop: %s", error)

    async def _next_batch(self, mailbox: Mailbox[Request[Any]]) -> list[Request[Any]]:
        if self._node is None and self._copies.hot.trusted:
            return await mailbox.receive_batch(MAX_BATCH)
        while True:
            await self._upkeep()
            renew_at = self._renewal.due_at if self._renewal else math.inf
            with trio.move_on_at(min(renew_at, self._copies.upkeep_at)):
                return await mailbox.receive_batch(MAX_BATCH)

    async def _commit(self, requests: Sequence[Request[Any]], *, again: bool = True) -> None:
        def work(sql: Sql) -> Batch:
            batch = Batch(sql, timestamp(), self._node, self._last_model)
            batch.run(requests, self._copies.latest, self._copies.known)
            return batch

        try:
            batch = await self._database.transaction(work)
        except DatabaseUnavailable as error:
            if not self._failing:
                logger.error("Refusing writes until the database works again: %s", error)
            self._forget()
            stops = (commands.Interrupt, commands.AnswerPermission)
            self._listener.missed([request.session_id for request in requests if isinstance(request, stops)])
            for request in requests:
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
            for request, (result, refusal) in zip(requests, batch.results, strict=True):
                if refusal is None:
                    request.reply(result)
                else:
                    request.fail(refusal)
            self._statistics.count_commit(len(requests))

    def _publish(self, batch: Batch) -> None:
        self._last_model = batch.last_model
        self._copies.follow(batch)
        if self._failing:
            logger.info("The database works again")
            self._failing = False
            self._listener.missed()
        for change, records in batch.committed:
            self._listener.committed(change, records)
        for session_id in batch.deleted:
            self._listener.deleted(session_id)

    def _forget(self) -> None:
        self._failing, self._last_model = True, None
        self._copies.forget()

    async def _upkeep(self) -> None:
        await self._renew_if_due()
        await self._copies.keep_up(self._renew_if_due)

    async def _renew_if_due(self) -> None:
        if self._renewal is not None:
            await self._renewal.renew_if_due()


def _take_stamp(sql: Sql) -> str | None:
    row = one(sql.execute("DELETE FROM meta WHERE name = 'hot_stamp' RETURNING value", ()))
    return row[0] if row else None


def _put_stamp(sql: Sql, stamp: str) -> None:
    sql.execute("INSERT INTO meta (name, value) VALUES ('hot_stamp', ?) ON CONFLICT (name) DO NOTHING", (stamp,))
