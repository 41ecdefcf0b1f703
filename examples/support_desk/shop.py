"""What the shop had before it had an agent: accounts, and a pool of connections to its database."""

import asyncio
import contextlib
import sqlite3
from collections.abc import AsyncIterator
from typing import Any

ACCOUNTS = {"key-of-customer-1": "customer-1", "key-of-customer-2": "customer-2", "key-of-staff": "staff"}
"""By API key. It stands in for real sign-in."""
SCHEMA = """
    CREATE TABLE IF NOT EXISTS orders (id TEXT PRIMARY KEY, customer TEXT, item TEXT, cents INTEGER);
    CREATE TABLE IF NOT EXISTS refunds (key TEXT PRIMARY KEY, order_id TEXT UNIQUE);
    CREATE TABLE IF NOT EXISTS credit_notes (order_id TEXT PRIMARY KEY);
    CREATE TABLE IF NOT EXISTS staff_queue (id TEXT PRIMARY KEY, customer TEXT, item TEXT, done INTEGER DEFAULT 0);
    INSERT OR IGNORE INTO orders VALUES ('17', 'customer-1', 'kettle', 2500), ('18', 'customer-2', 'lamp', 4000);
"""


class Pool:
    """Like asyncpg's, it works only on the asyncio loop that made it."""

    def __init__(self) -> None:
        self.idle = asyncio.Queue[sqlite3.Connection]()

    async def fetch(self, statement: str, *values: object) -> list[Any]:
        connection = await self.idle.get()
        try:
            return await asyncio.to_thread(lambda: connection.execute(statement, values).fetchall())
        finally:
            self.idle.put_nowait(connection)


@contextlib.asynccontextmanager
async def open_pool(path: str, size: int = 4) -> AsyncIterator[Pool]:
    pool = Pool()
    with contextlib.ExitStack() as connections:
        for _ in range(size):
            connection = sqlite3.connect(path, timeout=30, isolation_level=None, check_same_thread=False)
            connections.callback(connection.close)
            connection.executescript(SCHEMA)
            pool.idle.put_nowait(connection)
        yield pool
