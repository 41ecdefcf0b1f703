"""No statement's work grows with the store.

Each engine counts the work of every statement that a tour of the product runs. That also finds a walk along a whole
index, which looks harmless in a plan. PostgreSQL keeps the plans that it made while the store was small.

Left out is what is asked about the whole store: `check`, `prune`, and the operator's needs and latest sessions.
"""

import sqlite3
import sys
from collections import defaultdict, namedtuple
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import pytest
import trio

import tercet
from support.agents import Stage, ask, call
from support.stores import until_status, upkeep
from tercet.actors.storage import background, file_changes, listings, migrations, queries, tokens
from tercet.actors.storage.engines import sqlite
from tercet.gateway.console import methods
from tercet.gateway.server.table import Context
from tercet.schema.values import User

COPIES = 4000
MOST_WORK = {"sqlite": 3 * COPIES, "postgres": 3 * COPIES // 4}
"""In SQLite's instructions, or in the rows that PostgreSQL reads. A page takes less, and one pass over a table more."""
NAMES = {"id", "session_id", "parent_id", "owned_by", "hash", "tree", "user_id", "namespace"}
Statement = namedtuple("Statement", "function text is_long_read")
ROWS_READ = (
    "SELECT sum(pg_stat_get_xact_tuples_returned(oid)) FROM pg_class WHERE relnamespace = to_regnamespace('public')"
)


@pytest.fixture
def work(either, monkeypatch):
    """By `Statement`, the most work that one run took."""
    most = defaultdict(int)

    def note(statement, amount, is_long_read=False):
        frame = sys._getframe(2)
        while "/engines/" in frame.f_code.co_filename and frame.f_back:
            frame = frame.f_back
        function = f"{frame.f_globals['__name__'].rpartition('.')[2]}.{frame.f_code.co_qualname.partition('.<')[0]}"
        key = Statement(function, statement, is_long_read)
        most[key] = max(most[key], amount)

    class Counting(sqlite3.Connection):
        def execute(self, statement, parameters=()):
            if statement.startswith(("PRAGMA", "VACUUM", "SELECT work")):
                return super().execute(statement, parameters)
            steps = []
            self.set_progress_handler(lambda: steps.append(100), 100)
            rows = super().execute(statement, parameters).fetchall()
            note(statement, sum(steps))
            return rows

    if not either.url:
        connect = sqlite3.connect
        monkeypatch.setattr(
            sqlite.sqlite3,
            "connect",
            lambda *a, **k: connect(*a, **k, **({"factory": Counting} if k.get("uri") else {})),
        )
        return most

    from tercet.actors.storage.engines.pipeline import Pipeline

    def counted(self, statement, parameters, execute=Pipeline.execute):
        if statement.startswith("SET"):
            return execute(self, statement, parameters)
        [(before,)], rows = execute(self, ROWS_READ, ()), execute(self, statement, parameters)
        note(statement, (execute(self, ROWS_READ, ())[0][0] or 0) - (before or 0), bool(self._check_cancelled))
        return rows

    def in_transaction(self, work, begin, *rest, run=Pipeline.run):
        """The server starts its counts again between transactions."""
        return run(self, work, begin or ("BEGIN",), *rest)

    monkeypatch.setattr(Pipeline, "execute", counted)
    monkeypatch.setattr(Pipeline, "run", in_transaction)
    return most


def agent_of(stage):
    async def order(context: tercet.ToolContext) -> str:
        """Takes a step, and waits."""
        await context.step("pay", lambda: "paid")
        return await context.wait_for("shipped", request="Has it been shipped?")

    plain, helper = stage.agent(), stage.agent(name="helper")
    tools = [*plain.tools, tercet.tool(durable=True)(order), helper.as_tool(), *tercet.builtin_tools]
    return stage.agent(tools=tools, permissions={"guarded": "ask", "write": "allow"})


async def settle(runtime, stage, name):
    """Leaves rows of every kind."""
    session = await runtime.create_session(f"ses_{name}", owner=name, title=name, metadata={"name": name})
    stage.script = [[call("write", path=name, content="x"), call("emit", text="x\n", times=3000)]]
    await session.wait((await session.prompt("go", files=[tercet.FilePart("text/plain", "eHh4" * 2000, "a.txt")])).id)
    await session.signal("kept", id="once")
    await session.schedule("yearly", id="leap", cron="0 0 29 2 *")
    await session.prompt("later", at=datetime.now(UTC) + timedelta(days=1))
    await runtime.search(name, owner=name)
    stage.script = [call("hasty", label="slow"), call("helper", task="help"), call("guarded", label=name)]
    stage.hold("slow")
    await session.prompt("ask")
    while not await runtime.permission_requests(session.id):
        await trio.sleep(0.01)
    await until_status(session, "waiting")
    await runtime.state.set(name, "key", 1)
    await runtime._core.store.write(tokens.AddToken(name, "", User(name, False), tokens.NEVER))
    return session


async def tour(runtime, stage, name):
    session, core, maintenance = await settle(runtime, stage, name), runtime._core, upkeep(runtime)
    operator, user = (
        Context(SimpleNamespace(backend=SimpleNamespace(core=each), identity=SimpleNamespace(user=who)), None)
        for each, who in ((core, None), (core.for_user(name), User(name, True)))
    )
    for each, id in ((operator, session.id), (user, None), (user, session.id)):
        await methods.list_needs(each, id, None, 5)
        await methods.dismiss_need(each, session.id, "none")
    await methods.list_recent(user, None, None, 5)
    await methods.read_history(operator, session.id)
    for filter in ({}, {"owner": name}, {"parent": session.id}):
        for status in (None, "running", "waiting", "failed"):
            page = await runtime.list_sessions(limit=1, status=status, **filter)
            await runtime.list_sessions(limit=1, status=status, cursor=page.cursor, **filter)
    await runtime.list_sessions(owner=name, metadata={"name": name})
    for id in (None, session.id):
        for kind in (None, "approval", "signal"):
            await runtime.waits(session_id=id, kind=kind, cursor=(await runtime.waits(limit=1)).cursor, limit=5)
        await runtime.permission_requests(id, limit=5)
    for kind in (None, "approval"):
        await core.store.scan(listings.waits, listings.WaitFilter(None, name, ("", 0, ""), 5), kind)
    await core.store.read(listings.code_waits, ("", 0, ""))
    await core.store.read(queries.first_rest, session.id, 0)
    await core.store.read(background.running, bool(core.settings.database))
    for read in (listings.tree, listings.is_stopping, file_changes.edited):
        await core.store.scan(read, session.id)
    for read in (queries.any_output, background.output):
        await core.store.scan(read, session.id, "call_none")
    await core.store.read(tokens.holders, [name])
    await core.store.write(tokens.RevokeTokens("", name))
    await maintenance.open_calls()

    [request] = await runtime.permission_requests(session.id)
    await runtime.preview_permission(request.id)
    stage.script = ["helped", call("hasty", label="slow"), call("order")]
    await runtime.reply_permission(request.id, "always")
    while not (waits := await runtime.waits(session_id=session.id, kind="signal")):
        await trio.sleep(0.01)
    await maintenance.journal(session.id, waits[0].call_id)
    await session.signal("shipped", "yes")
    await session.wait()
    await runtime.revoke_grant((await runtime.grants(owner=name))[0].id)
    await session.wait((await session.prompt("soon", at=datetime.now(UTC) + timedelta(seconds=0.05))).id)
    messages = (await session.messages()).messages
    await session.output(
        next(part.id for each in messages for part in each.parts if getattr(part, "name", 0) == "emit")
    )
    await session.events()
    await session.schedules()
    await session.cancel_input((await session.inputs())[0].id)
    await session.update(title="renamed")
    await session.regenerate()
    await session.wait()
    fork = await session.fork(before=messages[-2].id)
    await ask(fork)
    await fork.compact()
    await fork.resume()
    await session.revert(before=messages[0].id, files=True)
    for owner in (name, None):
        await runtime.search("renamed", owner=owner)
    await maintenance.rebuild(session.id)
    log = await runtime.export_log(session.id)
    await session.delete()
    await runtime.import_log(log)
    await session.delete()
    await fork.delete()
    await runtime.state.list(name, prefix="k")
    await runtime.state.delete(name, "key")
    for _ in range(3):
        await runtime.ack_notices("crm", [each.id for each in await runtime.take_notices("crm", limit=5)])


def enlarge(place):
    """Copies each row many times, under other names."""

    def copied(table, column):
        if (table, column) in (("keyed_state", "revision"), ("search", "id")):
            return f"{column} + 1000 * i" if table == "search" else f"-{column} - 1000 * i"
        if (table, column) == ("session", "state"):
            return """replace(state, '"' || id || '"', '"' || id || '-' || i || '"')"""
        if column == "created_at":
            return "CAST(1000 + i / 4 AS TEXT) || substr(created_at, 5)"
        if column in NAMES or (column == "owner" and table in ("daily_usage", "owner_limit", "recent_prompt")):
            return f"{column} || '-' || i"
        return {"checksum": "CAST(NULL AS BIGINT)"}.get(column, column)

    numbers = f"WITH RECURSIVE n (i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < {COPIES})"
    with place.connect() as connection:
        connection.execute("INSERT INTO background VALUES ('ses_model', 'call_over', NULL, 'true', '')")
        for table in sorted(migrations.TABLES - {"migration", "meta", "lease", "feed", "unindexed"}):
            rows = connection.execute(f"SELECT * FROM {table}")
            values = ", ".join(copied(table, column[0]) for column in rows.description)
            rows.fetchall()
            connection.execute(f"{numbers} INSERT INTO {table} SELECT {values} FROM {table}, n")
        if not place.url:
            connection.execute("INSERT INTO search_words (rowid, words) SELECT id, 'go' FROM search WHERE id > 1000")


@pytest.mark.slow
async def test_no_statement_does_more_work_in_a_large_store(either, work, tmp_path):
    stage = Stage()
    options = {"database": either.url, "directory": tmp_path, "lease_seconds": 600}
    async with tercet.open_runtime(either.data, [agent_of(stage)], **options) as runtime:
        await runtime.create_feed("crm")
        await tour(runtime, stage, "small")
        await settle(runtime, stage, "model")
        await trio.to_thread.run_sync(enlarge, either)
        work.clear()
        await tour(runtime, stage, "large")
        if either.url:
            # A long read is planned each time, so it needs only the statistics that the server soon gathers.
            for key in [key for key in work if key.is_long_read]:
                del work[key]
            either.query("ANALYZE")
            await tour(runtime, stage, "analysed")
    assert {"offers.find", "listings.code_waits", "query.find", "delivery.due"} <= {key.function for key in work}
    assert {key: amount for key, amount in work.items() if amount > MOST_WORK[either.dialect]} == {}
