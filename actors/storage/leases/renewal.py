"""When the storage actor renews its node's lease."""

import logging
import math
from collections.abc import Awaitable, Callable
from typing import NoReturn

import trio

from tercet.actors.storage.engines.database import DatabaseUnavailable, Sql
from tercet.actors.storage.engines.postgres import PostgresDatabase
from tercet.actors.storage.leases import lease
from tercet.actors.storage.placement import Placement, Workload

logger = logging.getLogger("tercet.storage")


class Renewal:
    """It renews between batches, on the writer's connection, so that a node that cannot write loses its sessions."""

    def __init__(self, database: PostgresDatabase, placement: Placement, lease_seconds: float) -> None:
        self.due_at = -math.inf
        self.execute_until = -math.inf
        """When this node must have stopped executing, unless its lease is renewed first."""
        self._database, self._placement, self._lease_seconds = database, placement, lease_seconds
        self._node = placement.node
        self._interval_seconds = min(lease_seconds / 5, 1)
        self._one_at_a_time = trio.Lock()

    async def renew_if_due(self, workload: Workload) -> None:
        if trio.current_time() >= self.due_at:
            await self._renew(workload, self._database.transaction)

    async def cover_long_batches(self, workload: Workload, is_committing: Callable[[], bool]) -> NoReturn:
        """Renews on a second connection while a batch, such as a large import, keeps the writer's past its time."""
        while True:
            await trio.sleep(self._interval_seconds / 2)
            if is_committing() and trio.current_time() >= self.due_at + self._interval_seconds / 2:
                await self._renew(workload, self._database.transaction_aside)

    async def release(self) -> None:
        async with self._one_at_a_time:
            self.due_at = math.inf
            await self._database.transaction(lambda sql: lease.release(sql, self._node))

    async def _renew(self, workload: Workload, transaction: Callable[[Callable[[Sql], None]], Awaitable[None]]) -> None:
        async with self._one_at_a_time:
            now, takes_work = trio.current_time(), workload.mode == "all" and not workload.stopping
            drains = len(workload.drains) if takes_work else lease.TAKES_NO_WORK
            if now < self.due_at:
                return
            try:
                with trio.CancelScope(shield=True):
                    await transaction(lambda sql: lease.renew(sql, self._node, self._lease_seconds, drains))
            except DatabaseUnavailable as error:
                logger.debug("Could not renew the lease: %s", error)
                self.due_at = trio.current_time() + self._interval_seconds / 4
            else:
                self.due_at = now + self._interval_seconds
                if (margin := (now + self._lease_seconds - trio.current_time()) / 10) > 0:
                    self._placement.may_claim, self.execute_until = True, now + self._lease_seconds - margin
