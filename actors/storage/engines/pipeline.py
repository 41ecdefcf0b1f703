"""One PostgreSQL connection in libpq's pipeline mode. Everything here blocks its thread.

A statement that gives no rows travels with the next one that does, or with the commit. So a batch takes about two round
trips however many tables it writes, and holds its row locks for one. A write's error may thus come from a later call.
"""

import contextlib
import functools
import itertools
import re
import select
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import psycopg
from psycopg.adapt import PyFormat, Transformer
from psycopg.pq import ConnStatus, DiagnosticField, ExecStatus, TransactionStatus
from psycopg.pq.abc import PGresult

from tercet.actors.storage.engines.database import Row, Sql, SqlValue
from tercet.actors.storage.leases import lease

T = TypeVar("T")

MAX_PREPARED = 256
LONG_PATIENCE_SECONDS = 3600
_gives_no_rows = re.compile(r"(BEGIN|SET|INSERT|UPDATE|DELETE) (?!.* RETURNING )", re.DOTALL).match


class Silent(psycopg.OperationalError):
    """The server has said nothing for longer than any statement may take."""


class Pipeline:
    """Implements `Sql`. Parameters are sent as untyped text, so that a statement is prepared once for all values."""

    def __init__(self, connection: psycopg.Connection[Any], patience_seconds: float) -> None:
        self.commit_sent = False
        """Whether the latest `run` may have committed."""
        self._connection, self._wire = connection, connection.pgconn
        self._usual_patience = self._patience = patience_seconds
        self._values = Transformer(connection)
        self._prepared: dict[str, bytes] = {}
        self._numbers = itertools.count()
        self._awaited: list[tuple[str, bool]] = []
        self._hints: list[Sequence[SqlValue]] = []
        self._committed = False
        self._wire.enter_pipeline_mode()

    @property
    def is_sound(self) -> bool:
        """Between runs, a server sends nothing except its farewell."""
        return self._wire.status == ConnStatus.OK and not self._is_ready(select.POLLIN, 0)

    def close(self) -> None:
        self._connection.close()

    def run(self, work: Callable[[Sql], T], begin: Sequence[str]) -> T:
        """Runs `work` in the transaction that `begin` opens, or in none if that is empty."""
        self.commit_sent, self._committed, self._hints = False, False, []
        self._patience = self._usual_patience
        try:
            for statement in begin:
                self.execute(statement, ())
            result = work(self)
            if begin:
                self._commit()
            elif self._awaited:
                self._exchange()
            return result
        except BaseException:
            self._roll_back()
            raise

    def execute(self, statement: str, parameters: Sequence[SqlValue], /) -> list[Row]:
        if statement is lease.HINT:
            self._hints.append(parameters)
            return []
        if statement.startswith("SET LOCAL statement_timeout"):
            self._patience = LONG_PATIENCE_SECONDS
        self._send(statement, parameters)
        return [] if _translate(statement)[1] else self._exchange()

    def _commit(self) -> None:
        self.commit_sent = True
        self._send("COMMIT", ())
        # A transaction that notifies holds a server-wide lock through its fsync, so hints follow on their own.
        for hint in self._hints:
            self._send(lease.HINT, hint)
        try:
            self._exchange()
        except psycopg.Error:
            if not self._committed:
                raise
            self.close()

    def _roll_back(self) -> None:
        try:
            if self._awaited:
                with contextlib.suppress(psycopg.Error):
                    self._exchange()
            if self._wire.transaction_status != TransactionStatus.IDLE:
                self._send("ROLLBACK", ())
                self._exchange()
        except psycopg.Error:
            self.close()

    def _send(self, statement: str, parameters: Sequence[SqlValue]) -> None:
        text, name = _translate(statement)[0], self._prepared.get(statement)
        values = self._values.dump_sequence(parameters, [PyFormat.TEXT] * len(parameters))
        if name is None and parameters and len(self._prepared) < MAX_PREPARED:
            name = self._prepared[statement] = b"s%d" % next(self._numbers)
            self._wire.send_prepare(name, text)
            self._awaited.append((statement, True))
        if name is None:
            self._wire.send_query_params(text, values)
        else:
            self._wire.send_query_prepared(name, values)
        self._awaited.append((statement, False))

    def _exchange(self) -> list[Row]:
        """Sends all that is queued. Returns the last statement's rows, or raises the first error."""
        wire, awaited, self._awaited = self._wire, self._awaited, []
        wire.pipeline_sync()
        while wire.flush():
            self._wait(select.POLLIN | select.POLLOUT)
        error: psycopg.Error | None = None
        for statement, preparing in awaited:
            result = self._next_result()
            if result.status in (ExecStatus.COMMAND_OK, ExecStatus.TUPLES_OK):
                self._committed |= result.command_status == b"COMMIT"
                continue
            error = error or _error_of(result)
            if preparing:
                del self._prepared[statement]
        self._next_result()
        if error is not None:
            raise error
        if not result.ntuples:
            return []
        self._values.set_pgresult(result)
        return self._values.load_rows(0, result.ntuples, tuple)

    def _next_result(self) -> PGresult:
        # libpq ends each statement's results with a `None`. Two in a row mean that no more will come.
        for _ in range(2):
            while self._wire.is_busy():
                self._wait(select.POLLIN)
            if (result := self._wire.get_result()) is not None:
                return result
        raise psycopg.OperationalError("the connection was lost")

    def _wait(self, events: int) -> None:
        if not self._is_ready(events, self._patience):
            self.close()
            raise Silent(f"it has not answered for {self._patience:g} s")
        self._wire.consume_input()

    def _is_ready(self, events: int, seconds: float) -> bool:
        poller = select.poll()
        poller.register(self._wire.socket, events)
        return bool(poller.poll(min(seconds, LONG_PATIENCE_SECONDS) * 1000))


@functools.lru_cache(maxsize=512)
def _translate(statement: str) -> tuple[bytes, bool]:
    """The statement with numbered parameters, and whether its result can wait."""
    first, *rest = statement.split("?")
    numbered = first + "".join(f"${number}{text}" for number, text in enumerate(rest, 1))
    return numbered.encode(), bool(_gives_no_rows(statement))


def _error_of(result: PGresult) -> psycopg.Error:
    """Leaves out the detail, which may quote stored text."""
    code, message = result.error_field(DiagnosticField.SQLSTATE), result.error_field(DiagnosticField.MESSAGE_PRIMARY)
    text = (message or result.error_message).decode(errors="replace")
    try:
        return psycopg.errors.lookup((code or b"").decode())(text)
    except KeyError:
        return psycopg.OperationalError(text)
