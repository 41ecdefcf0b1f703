"""The driver contract, against a host that offers nothing but its own transaction function."""

import re
import sqlite3
import threading

import pytest
import trio

import tercet
from support.stores import FORMAT, ask, export, pages, problems, until_status, upkeep


class Host:
    def __init__(self, path):
        self._connection = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
        self._connection.execute("PRAGMA synchronous = OFF")
        self._busy = threading.Lock()
        self.breaches, self.closed = [], 0
        self.failure, self.lost_reply = None, None

    def transaction(self, work):
        if self.closed or not self._busy.acquire(blocking=False):
            self.breaches.append("a transaction that overlaps another, or follows close")
            raise HostError("busy")
        try:
            with self._connection:
                self._connection.execute("BEGIN")
                self._statements = []
                result = work(self)
                if self.failure:
                    raise self.failure
            if self.lost_reply and any(self.lost_reply in statement for statement in self._statements):
                self.lost_reply = None
                raise HostError("the connection dropped")
            return result
        finally:
            self._busy.release()

    def execute(self, statement, parameters):
        if re.match(r"\s*(BEGIN|COMMIT|END|ROLLBACK|SAVEPOINT|RELEASE|PRAGMA|VACUUM|ATTACH)", statement, re.IGNORECASE):
            self.breaches.append(statement)
            raise HostError("not allowed")
        self._statements.append(f"{statement} {parameters}")
        try:
            return iter([list(row) for row in self._connection.execute(statement, parameters)])
        except sqlite3.Error as error:
            raise HostError(str(error)) from None

    def close(self):
        self.closed += 1
        self._connection.close()


class HostError(Exception):
    pass


@pytest.fixture
def host(tmp_path):
    host = Host(tmp_path / "host.db")
    yield host
    assert (host.breaches, host.closed) == ([], 1)


async def test_sessions_approvals_and_state_outlive_a_restart(place, tmp_path, host):
    async with place.shop.open(place.data, database=Host(tmp_path / "host.db")) as runtime:
        async with trio.open_nursery() as nursery:
            for number in range(10):
                nursery.start_soon(ask, runtime, f"ses_{number}", "report")
        await runtime.state.set("app", "k", 1)
        await runtime.session("ses_0").prompt("refund", id="msg_1")
        await until_status(runtime.session("ses_0"), "waiting")
    async with place.shop.open(place.data, database=host) as runtime:
        await runtime.reply_permission((await runtime.permission_requests())[0].id, "always")
        assert (await runtime.session("ses_0").wait("msg_1")).text == "done"
        assert (runtime.state.get("app", "k"), len((await runtime.list_sessions()).sessions)) == (1, 10)
        assert await problems(runtime) == []
    assert not place.file.exists()


async def test_maintenance_keeps_the_contract(place, host):
    log = (FORMAT / "ses_history.jsonl").read_bytes()
    async with place.shop.open(place.data, database=host) as runtime:
        await upkeep(runtime).import_log(log)
        assert await problems(runtime) == []
        assert len(await export(runtime, "ses_history")) == len(log)
        assert (await pages(upkeep(runtime).prune, "2999-01-01T00:00:00Z"))[0].deleted == ("ses_history",)


async def test_a_hosts_failure_is_unavailable_and_clears_by_itself(place, host):
    async with place.shop.open(place.data, database=host) as runtime:
        session = await runtime.create_session("ses_a")
        host.failure = HostError("over quota")
        with pytest.raises(tercet.Unavailable, match="over quota"):
            await session.prompt("hello", id="msg_1")
        host.failure = None
        assert not (await session.prompt("hello", id="msg_1")).duplicate


async def test_a_commit_whose_reply_was_lost_repeats_no_effect(place, host):
    place.shop.gate.set()
    host.lost_reply = "tool.started"
    async with place.shop.open(place.data, database=host) as runtime:
        assert (await ask(runtime, "ses_a", "charge")).text == "done"
        assert await problems(runtime) == []
    assert (place.shop.effects, host.lost_reply) == (["charge"], None)


async def test_an_error_of_tercets_own_is_not_taken_for_the_hosts(place, host):
    async with place.shop.open(place.data, database=host) as runtime:
        with pytest.raises(tercet.NotFound):
            await runtime.session("ses_none").messages()
        with pytest.raises(ZeroDivisionError):
            await runtime._core.services.store.database.transaction(lambda sql: 1 / 0)


async def test_a_hosts_database_with_other_tables_is_refused_and_closed(place, host):
    host.transaction(lambda sql: sql.execute("CREATE TABLE invoice (id INTEGER)", ()))
    with pytest.raises(tercet.Unavailable, match="not Tercet's"):
        async with place.shop.open(place.data, database=host):
            pass
