"""What the storage tests share: a small agent, the stored format's sample, and ways to look inside a store."""

import contextlib
import json
import sqlite3
from pathlib import Path

import trio

import tercet
from tercet.actors.storage import migrations
from tercet.schema.maintenance import Maintenance
from tercet.testing import Call, ScriptedModel

FORMAT = Path(__file__).parents[1] / "storage" / "format"
LONG_OUTPUT = "é\0\n" + "x\n" * 2100


class Shop:
    """An agent that calls the tool that a prompt names, and otherwise answers. It notes what it was asked to do."""

    def __init__(self):
        self.requests, self.effects = [], []
        self.receipt = "charged"
        self.entered, self.gate = trio.Event(), trio.Event()

        async def refund() -> str:
            """Needs approval."""
            self.effects.append("refund")
            return "refunded"

        async def report(size: int = 0) -> str:
            """Says too much."""
            return 'a"é' * size if size else LONG_OUTPUT

        async def charge() -> str:
            """Waits at the gate."""
            self.effects.append("charge")
            self.entered.set()
            await self.gate.wait()
            return self.receipt

        tools = [refund, report, charge]
        self.agent = tercet.Agent(
            name="shop", model=ScriptedModel(self._answer), tools=tools, permissions={"refund": "ask"}
        )

    def _answer(self, request):
        self.requests.append(request)
        last = request.messages[-1]
        name, _, size = last.text.partition(" ")
        if last.role == "user" and name in ("refund", "report", "charge"):
            return Call(name, {"size": int(size)} if size else {})
        return "done"

    def open(self, data, **options):
        return tercet.open_runtime(data, [self.agent], **{"grace_seconds": 0} | options)


class Place:
    """Where a store is or will be, on either engine."""

    def __init__(self, data, url=None):
        self.data, self.url, self.file = data, url, data / "tercet.sqlite3"
        self.dialect = "postgres" if url else "sqlite"
        self.shop = Shop()

    def open(self, **options):
        return self.shop.open(self.data, database=self.url, **options)

    def connect(self):
        """A connection of another program's."""
        if self.url:
            import psycopg

            return psycopg.connect(self.url, autocommit=True)
        self.data.mkdir(exist_ok=True)
        return contextlib.closing(sqlite3.connect(self.file, isolation_level=None))

    def query(self, statement):
        with self.connect() as connection:
            cursor = connection.execute(statement)
            return cursor.fetchall() if cursor.description else None

    def load(self, *names):
        script = "".join((FORMAT / name).read_text(encoding="utf-8") for name in names)
        with self.connect() as connection:
            (connection.execute if self.url else connection.executescript)(f"BEGIN;\n{script}COMMIT;")
        return self

    def migrate(self):
        with self.connect() as connection:
            for id in migrations.missing(connection, "sqlite", "the sample"):
                migrations.apply(connection, "sqlite", id)
        return self

    def load_sample(self):
        return self.load(f"{self.dialect}.sql", "rows.sql")


async def ask(runtime, session_id, text="hello", **options):
    session = await runtime.create_session(session_id)
    return await session.wait((await session.prompt(text, **options)).id)


async def until_status(session, status):
    with trio.fail_after(30):
        while (await session.get()).status != status:
            await trio.sleep(0.002)


async def pages(method, *arguments, **options):
    found = [await method(*arguments, **options)]
    while found[-1].cursor is not None:
        found.append(await method(*arguments, cursor=found[-1].cursor, **options))
    return found


def upkeep(source):
    return Maintenance(source) if isinstance(source, tercet.Runtime | tercet.Client) else source


async def problems(source):
    return [problem for page in await pages(upkeep(source).check) for problem in page.problems]


async def export(source, session_id):
    return "".join(page.text for page in await pages(upkeep(source).export_log, session_id)).encode()


def parse(log):
    return [json.loads(line) for line in log.splitlines()]


def unparse(lines):
    return "".join(json.dumps(line) + "\n" for line in lines).encode()
