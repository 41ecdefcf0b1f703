"""The database that the nodes share: SQLite in memory, with PostgreSQL's clock, notifications and row locks.

A transaction runs whole, in one instant. So the only one that is ever seen holding a lock is that of a node which
pauses inside it. That one is run and undone to learn its locks, and is run again when the node goes on.
"""

import functools
import math
from contextlib import contextmanager, suppress

import trio

from simulation.cluster.audit import Audit
from simulation.run import Disk
from simulation.shortcuts import empty_store
from tercet.supervision.cluster.placement import WRITERS


class Locked(BaseException):
    """A row is locked. The runtime must not hear of this: its statement would only have waited."""


class _Undo(BaseException):
    pass


class Server(Disk):
    def __init__(self, world):
        super().__init__()
        self._world, self._listeners, self._stalled = world, [], {}
        empty_store().backup(self._connection)
        self._connection.create_function("clock_timestamp", 0, world.database_time)
        self._connection.create_function("pg_advisory_xact_lock", 1, lambda key: None)
        self._connection.create_function("pg_notify", 2, lambda *notice: self._notices.append(notice))
        self._notices = []
        self._reader = _Statements(self._connection, frozenset())
        self.audit = Audit(world, self._connection)

    def read_nowait(self, work):
        self._notices = []
        result = work(self._reader)
        self._notify(self._notices)
        return result

    def commit(self, node, work):
        sql, result = self._run(work)
        notices = self._notices
        if self.audit.committed(node, sql.locked, result):
            self.trace_new_events(self._world)
            self._world.stir()
        self._notify(notices)
        return result

    @contextmanager
    def holding_locks(self, work, seconds):
        """Holds the rows that `work` locks during the block, but for no more than `seconds`."""

        def try_out(sql):
            work(sql)
            self._stalled[work] = (sql.locked, trio.current_time() + seconds)
            raise _Undo

        with suppress(_Undo):
            self._run(try_out)
        try:
            yield
        finally:
            del self._stalled[work]

    @contextmanager
    def listening(self, channel):
        send, receive = trio.open_memory_channel(math.inf)
        self._listeners.append((channel, send))
        try:
            yield receive
        finally:
            self._listeners.remove((channel, send))

    def _notify(self, notices):
        for channel, hint in notices:
            for listened_to, queue in self._listeners:
                if listened_to == channel:
                    queue.send_nowait(hint)

    def _run(self, work):
        held = {id for ids, until in self._stalled.values() if trio.current_time() < until for id in ids}
        sql, self._notices = _Statements(self._connection, held), []
        self.audit.begin()
        return sql, self.transaction_nowait(lambda _: work(sql))


class _Statements:
    """Implements `Sql` for one transaction. `held` are the sessions that other transactions have locked."""

    def __init__(self, connection, held):
        self.locked, self.renews_lease = set(), False
        self._connection, self._held = connection, held

    def execute(self, statement, parameters, /):
        text, locks = _translate(statement)
        rows = self._connection.execute(text, parameters).fetchall()
        if locks:
            self.locked.update(row[0] for row in rows)
            if self.locked & self._held:
                raise Locked
        elif text.startswith("INSERT INTO lease"):
            self.renews_lease = True
        return rows


@functools.lru_cache(maxsize=1024)
def _translate(statement):
    """The statement in SQLite's words, and whether it locks the rows that it gives."""
    if statement == WRITERS:  # No transaction is ever under way while another statement runs.
        return "SELECT 1 WHERE FALSE", False
    text = statement.removesuffix(" FOR UPDATE")
    is_locking = text != statement
    text = text.replace("json_array_elements_text(CAST(? AS json)) payload", "(SELECT value payload FROM json_each(?))")
    return text.replace("extract(epoch FROM clock_timestamp())", "clock_timestamp()"), is_locking
