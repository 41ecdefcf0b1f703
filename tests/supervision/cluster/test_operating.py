"""PostgreSQL as it is operated: beside other tables, behind a pooler, and with a synchronous standby."""

import logging
from functools import partial

import psycopg
import pytest
import trio

import tercet
from support.postgres import Postgres, either_of, require_postgres
from support.stores import Place, ask, problems
from support.waiting import eventually, insist, together

TABLES = "SELECT tablename FROM pg_tables WHERE schemaname = '{}' ORDER BY 1"
STUCK = "SELECT pid FROM pg_stat_activity WHERE wait_event = 'SyncRep'"
SESSION_STATE = (
    "SELECT name FROM pg_settings WHERE source = 'session' AND name <> 'application_name' "
    "UNION ALL SELECT name FROM pg_prepared_statements UNION ALL SELECT pg_listening_channels()"
)


pytestmark = pytest.mark.slow


@pytest.fixture
def shop(postgres, postgres_url, tmp_path):
    """A role whose name, unlike the tests' usual one, does not put Tercet's schema on its search path."""
    if not postgres.execute("SELECT 1 FROM pg_roles WHERE rolname = 'shop'"):
        postgres.execute("CREATE ROLE shop LOGIN PASSWORD 'hush'")
    postgres.execute(f"ALTER DATABASE {postgres_url.rpartition('/')[2]} OWNER TO shop")
    return Place(tmp_path / "data", f"postgresql://shop:hush@{postgres_url.partition('@')[2]}")


async def sessions_in(place):
    async with place.open() as runtime:
        return [each.id for each in (await runtime.list_sessions()).sessions]


async def test_a_new_store_lives_in_a_schema_beside_an_applications_tables(shop):
    theirs = ["event", "message", "meta", "migration", "permission", "session", "spatial_ref_sys"]
    shop.query("".join(f"CREATE TABLE {name} (id INTEGER);" for name in theirs))
    async with shop.open() as runtime:
        assert (await ask(runtime, "ses_a", "needle")).text == "done"
        assert (await runtime.search("needle"))[0].session_id == "ses_a"
        assert await problems(runtime) == []
    assert await sessions_in(shop) == ["ses_a"]
    assert shop.query(TABLES.format("public")) == [(name,) for name in theirs]
    assert shop.query("SELECT id FROM session") == []


async def test_a_store_of_an_earlier_release_stays_in_public(shop):
    shop.load_sample().query("CREATE TABLE invoice (id INTEGER); CREATE SCHEMA shop")
    assert "ses_history" in await sessions_in(shop)
    assert shop.query(TABLES.format("tercet")) == shop.query(TABLES.format("shop")) == []


async def test_a_store_that_has_lost_its_journal_is_not_replaced_by_an_empty_one(shop):
    shop.load_sample().query("DROP TABLE migration")
    with pytest.raises(tercet.Unavailable, match="left untouched"):
        await sessions_in(shop)


async def test_of_two_stores_the_url_must_choose_one(shop):
    shop.query("CREATE SCHEMA tercet")
    assert await sessions_in(shop) == []
    shop.load_sample()
    with pytest.raises(tercet.InvalidParams, match="public and tercet each hold a store"):
        await sessions_in(shop)
    assert "ses_history" in await sessions_in(Place(shop.data, f"{shop.url}?options=-csearch_path%3Dpublic"))


async def test_a_search_path_in_the_url_keeps_a_second_store_apart(shop):
    async with shop.open() as runtime:
        await runtime.create_session("ses_a")
    second = Place(shop.data, f"{shop.url}?options=-csearch_path%3D%22Second%22")
    with pytest.raises(tercet.InvalidParams, match="names no schema"):
        await sessions_in(second)
    shop.query('CREATE SCHEMA "Second"')
    assert (await sessions_in(second), await sessions_in(shop)) == ([], ["ses_a"])


async def test_a_role_that_may_not_create_the_schema_can_be_given_it(shop, postgres, postgres_url):
    postgres.execute(f"ALTER DATABASE {postgres_url.rpartition('/')[2]} OWNER TO tercet")
    with pytest.raises(tercet.Unavailable, match="have an administrator run") as refusal:
        await sessions_in(shop)
    postgres.execute(str(refusal.value).partition(" run ")[2], postgres_url)
    assert await sessions_in(shop) == []


@pytest.mark.parametrize(("mode", "size"), [("session", 30), ("transaction", 1), ("transaction", 3)])
async def test_two_nodes_work_behind_a_pooler_and_leave_nothing_to_its_other_clients(
    postgres, postgres_url, tmp_path, caplog, mode, size
):
    def left_behind():
        clients = [psycopg.connect(url) for _ in range(min(size, 3))]  # Each holds a process in its transaction.
        found = [row for client in clients for row in client.execute(SESSION_STATE)]
        for client in clients:
            client.rollback()
            client.close()
        return found

    postgres.execute("CREATE TABLE session (id INTEGER)", postgres_url)
    caplog.set_level(logging.INFO, "tercet.storage")
    with postgres.pooler(mode, size) as pooled:
        url = pooled(postgres_url)
        async with Place(tmp_path / "a", url).open() as a, Place(tmp_path / "b", url).open() as b:
            asks = [partial(ask, node, f"ses_{n}", "report") for n, node in enumerate([a, b] * 3)]
            assert [outcome.text for outcome in await together(*asks)] == ["done"] * 6
            assert len(await b.search("done")) == 6 and await problems(a) == []
            await a.state.set("app", "key", 1)
            await eventually(lambda: b.state.get("app", "key") == 1)
            if mode == "session":
                listeners = "SELECT 1 FROM pg_stat_activity WHERE query LIKE '%LISTEN tercet'"
                await eventually(lambda: len(postgres.execute(listeners)) == 2)
            else:
                await eventually(lambda: caplog.text.count("this node polls") >= 2)
            assert await trio.to_thread.run_sync(left_behind) == []
            show = "SELECT current_setting('lock_timeout'), current_schema()"
            for run in (a._core.store.database.read, a._core.store.database.transaction_aside):
                assert await run(lambda sql: sql.execute(show, ()) + sql.execute(show, ())) == [("7s", "tercet")] * 2
        assert left_behind() == []


async def test_a_pooler_that_allows_no_transactions_is_refused_before_anything_is_made(
    postgres, postgres_url, tmp_path
):
    with postgres.pooler("statement", 2) as pooled, pytest.raises(tercet.Unavailable, match="statement pooling"):
        await sessions_in(Place(tmp_path, pooled(postgres_url)))
    assert postgres.execute(TABLES.format("public"), postgres_url) == []


@pytest.fixture
def pair():
    require_postgres()
    with Postgres() as primary:
        url = primary.create_database()
        primary.execute("ALTER ROLE tercet SET synchronous_commit = local")
        primary.execute("ALTER ROLE tercet SET client_min_messages = error")
        with Postgres(standby_of=primary) as standby:
            yield primary, standby, either_of(url, primary, standby)


async def test_without_its_standby_nothing_is_acknowledged_and_connections_do_not_pile_up(pair, tmp_path):
    primary, standby, url = pair
    async with Place(tmp_path, url).open(lease_seconds=2) as runtime:
        await ask(runtime, "ses_a")
        standby.crash()
        for number in range(20):
            with pytest.raises(tercet.Unavailable) as refusal:
                await runtime.create_session(f"ses_{number}")
        assert "synchronous standby" in str(refusal.value)
        assert len(primary.execute(STUCK)) <= 2
        assert [each.id for each in (await runtime.list_sessions()).sessions] == ["ses_a"]
        standby.start()
        assert (await insist(ask, runtime, "ses_b")).text == "done"

        primary.crash()
        standby.promote()
        assert (await insist(ask, runtime, "ses_b")).text == "done"
        assert len((await runtime.session("ses_b").messages()).messages) == 4


async def test_a_commit_whose_wait_for_the_standby_is_cancelled_is_not_acknowledged(pair, tmp_path, nursery):
    async def cancel_waits():
        while True:
            primary.execute(f"SELECT pg_cancel_backend(pid) FROM ({STUCK}) stuck")
            await trio.sleep(0.05)

    primary, standby, url = pair
    async with Place(tmp_path, url).open() as runtime:
        session = await runtime.create_session("ses_a")
        standby.crash()
        nursery.start_soon(cancel_waits)
        # The second try finds the first one's row, which only the primary has.
        for _ in range(2):
            with pytest.raises(tercet.Unavailable, match=r"may have been committed.*synchronous standby"):
                await session.prompt("hello", id="msg_1", resume=False)
        standby.start()
        assert (await insist(partial(session.prompt, "hello", id="msg_1", resume=False))).duplicate
    nursery.cancel_scope.cancel()
