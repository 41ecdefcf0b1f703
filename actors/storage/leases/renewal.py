"""When the storage actor renews its node's lease."""

import logging
import math
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, NoReturn

import trio

from tercet.actors.storage.engines.database import DatabaseUnavailable, Sql
from tercet.actors.storage.leases import lease

if TYPE_CHECKING:
    from tercet.actors.storage.actor import Listener
    from tercet.actors.storage.engines.postgres import PostgresDatabase

logger = logging.getLogger("tercet.storage")


class Renewal:
    """It renews between batches, on the writer's connection, so that a node that cannot write loses its sessions."""

    def __init__(self, database: "PostgresDatabase", listener: "Listener", node: str, lease_seconds: float) -> None:
        self.due_at = -math.inf
        self._database, self._listener, self._node, self._lease_seconds = database, listener, node, lease_seconds
        self._interval_seconds = min(lease_seconds / 5, 1)
        self._one_at_a_time = trio.Lock()

    async def renew_if_due(self) -> None:
        if trio.current_time() >= self.due_at:
            await self._renew(self._database.transaction)

    async def cover_long_batches(self, is_committing: Callable[[], bool]) -> NoReturn:
        """Renews on a second connection while a batch, such as a large import, keeps the writer's past its time."""
        while True:
            await trio.sleep(self._interval_seconds / 2)
            if is_committing() and trio.current_time() >= self.due_at + self._interval_seconds / 2:
                await self._renew(self._database.transaction_aside)

    async def release(self) -> None:
        async with self._one_at_a_time:
            self.due_at = math.inf
            await self._database.transaction(lambda sql: lease.release(sql, self._node))

    async def _renew(self, transaction: Callable[[Callable[[Sql], None]], Awaitable[None]]) -> None:
        async with self._one_at_a_time:
            now, drains = trio.current_time(), self._listener.load()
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
                self._listener.renewed(now + self._lease_seconds)
