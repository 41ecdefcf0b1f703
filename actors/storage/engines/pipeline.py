"""One PostgreSQL connection in libpq's pipeline mode. Everything here blocks its thread.

A statement that gives no rows travels with the next one that does, or with the commit. So a batch takes about two round
trips however many tables it writes, and holds its row locks for one. A write's error may thus come from a later call.

Behind a pooler, the server's session may be another client's after each transaction. There, nothing is left in it:
settings are made again in each transaction, and no statement is prepared.
"""

import contextlib
import functools
import itertools
import re
import select
import time
from collections.abc import Callable, Mapping, Sequence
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
CHECK_SECONDS = 0.05
CANCEL_SECONDS = 2
_gives_no_rows = re.compile(r"(BEGIN|SET|INSERT|UPDATE|DELETE) (?!.* RETURNING )", re.DOTALL).match


class Silent(psycopg.OperationalError):
    """The server has said nothing for longer than any statement may take."""


class Unreplicated(psycopg.OperationalError):
    """The server was made to give up its wait for a standby. It reports such a commit as a success."""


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
        self._unreplicated = False
        self._most_prepared = MAX_PREPARED
        self._local_settings: tuple[str, list[SqlValue]] | None = None
        self._in_transaction = False
        self._check_cancelled: Callable[[], None] | None = None
        connection.add_notice_handler(self._note)
        self._wire.enter_pipeline_mode()

    def configure(self, settings: Mapping[str, str], *, prepares: bool) -> None:
        """Has the settings hold for all that follows."""
        probe = "SELECT pg_backend_pid(), current_setting('synchronous_commit')"
        [(process, durability)] = self.run(lambda sql: list(sql.execute(probe, ())), ())
        # A pooler makes up the process id that it greets its clients with.
        is_pooled = process != self._wire.backend_pid
        settings = {**settings, "synchronous_commit": durability if durability == "remote_apply" else "on"}
        statement = "SELECT " + ", ".join([f"set_config(?, ?, {is_pooled})"] * len(settings))
        values: list[SqlValue] = [*itertools.chain.from_iterable(settings.items())]
        self._most_prepared = MAX_PREPARED if prepares and not is_pooled else 0
        if is_pooled:
            self._local_settings = statement, values
        else:
            self.run(lambda sql: sql.execute(statement, values), ())

    @property
    def is_sound(self) -> bool:
        """Between runs, a server sends nothing except its farewell."""
        return self._wire.status == ConnStatus.OK and not self._is_ready(select.POLLIN, 0)

    def close(self) -> None:
        self._connection.close()

    def run(
        self, work: Callable[[Sql], T], begin: Sequence[str], check_cancelled: Callable[[], None] | None = None
    ) -> T:
        """Runs `work` in the transaction that `begin` opens, or in none if that is empty.

        Once `check_cancelled` raises, the statement that is running is cancelled, and no other is sent.
        """
        self.commit_sent, self._committed, self._unreplicated, self._hints = False, False, False, []
        self._patience, self._check_cancelled = self._usual_patience, check_cancelled
        self._in_transaction, began_at = bool(begin), time.monotonic()
        try:
            if begin:
                self._send(begin[0], ())
                self._send_settings()
            for statement in begin[1:]:
                self.execute(statement, ())
            result = work(self)
            if begin:
                # A standby may need as long for a migration as the primary did.
                self._patience = max(self._usual_patience, time.monotonic() - began_at)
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
        if self._check_cancelled:
            self._check_cancelled()
        if not (self._in_transaction or self._awaited):
            self._send_settings()  # All that is sent in one exchange is one transaction.
        self._send(statement, parameters)
        return [] if _translate(statement)[1] else self._exchange()

    def _send_settings(self) -> None:
        if self._local_settings:
            self._send(*self._local_settings)

    def _note(self, notice: psycopg.errors.Diagnostic) -> None:
        # Its text depends on the server's language, and its code is that of any warning.
        self._unreplicated |= notice.source_function == "SyncRepWaitForLSN"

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
        if self._unreplicated:
            self.close()
            raise Unreplicated("its wait for a synchronous standby was cancelled")

    def _roll_back(self) -> None:
        self._check_cancelled = None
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
        if name is None and parameters and len(self._prepared) < self._most_prepared:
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
        try:
            for statement, preparing in awaited:
                result = self._next_result()
                if result.status in (ExecStatus.COMMAND_OK, ExecStatus.TUPLES_OK):
                    self._committed |= result.command_status == b"COMMIT"
                    continue
                error = error or _error_of(result)
                if preparing:
                    del self._prepared[statement]
            self._next_result()
        except psycopg.OperationalError:
            # A server that hangs up may first have said why.
            if not isinstance(error, psycopg.OperationalError):
                raise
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
        deadline = time.monotonic() + self._patience
        while not self._is_ready(events, CHECK_SECONDS if self._check_cancelled else self._patience):
            if not self._check_cancelled or time.monotonic() >= deadline:
                self.close()
                raise Silent(f"it has not answered for {self._patience:.4g} s")
            try:
                self._check_cancelled()
            except BaseException:
                self._cancel()
                raise
        self._wire.consume_input()

    def _cancel(self) -> None:
        """The server does not notice a closed connection while it works."""
        with contextlib.suppress(psycopg.Error):
            self._connection.cancel_safe(timeout=CANCEL_SECONDS)
        self.close()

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
