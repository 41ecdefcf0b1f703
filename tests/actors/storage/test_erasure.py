"""Erasing an owner: nothing of theirs is left in any file, and nothing of anyone else's is touched."""

import base64
import sqlite3
from contextlib import closing

import pytest
import trio

import tercet
from support.agents import Hold, ask, call, transcript, until
from support.feed import take_all
from support.stores import upkeep
from support.waiting import eventually
from tercet.actors.storage import erasure, migrations, staging
from tercet.actors.storage.engines import sqlite
from tercet.gateway.server.users import Users

ZEBRA = "zebra@example.invalid"


def files_with(folder, word="zebra"):
    return [path.name for path in folder.rglob("*") if path.is_file() and word.encode() in path.read_bytes()]


@pytest.mark.parametrize("rewritten_bytes", [sqlite.REWRITTEN_BYTES, 0], ids=["small", "large"])
async def test_no_file_has_an_erased_owners_text(either, patient, stage, monkeypatch, rewritten_bytes):
    monkeypatch.setattr(sqlite, "REWRITTEN_BYTES", rewritten_bytes)
    monkeypatch.setattr(erasure, "KEYS_AT_ONCE", 2)
    monkeypatch.setattr("tercet.runtime.erasure.CONNECTIONS_END_SECONDS", 0)
    async with tercet.open_runtime(either.data, [stage.agent(), patient.agent()], database=either.url) as runtime:
        await runtime.create_feed("crm")
        gone = await runtime.create_session(owner=ZEBRA, title="zebratitle")
        kept = await runtime.create_session(owner="zeb")
        file = tercet.FilePart("text/plain", base64.b64encode(b"zebra " * 2000).decode(), "zebra.txt")
        for session, word in ((gone, "zebra"), (kept, "horse")):
            stage.script = [[call("guarded", label=word), call("emit", text=f"{word}\n", times=3000)], word]
            await session.prompt(f"{word}fever", files=[file] if session is gone else [])
            await until(session, "status", status="waiting")
            await runtime.reply_permission((await runtime.permission_requests())[0].id, "always")
            await session.wait()
            for number in range(4):
                await runtime.state.set("memory", f"{word}{number}", word, owner=(await session.get()).owner)
        await runtime.state.update("memory", "zebra0", lambda old: old * 2)
        await runtime.state.delete("memory", "zebra1")
        await gone.fork()
        await gone.schedule("zebra daily", id="daily", cron="@daily")
        await runtime.search("zebrafever")
        stage.script, patient.helper.script = [call("helper", task="zebratask")], [hold := Hold(text="zebrahalf")]
        await (await runtime.create_session(owner=ZEBRA, agent="patient")).prompt("zebra")
        await hold.reached.wait()

        assert await runtime.erase(ZEBRA) == 4
        assert hold.cancelled.is_set() and files_with(either.data) == files_with(either.data, file.data[:64]) == []
        for table in migrations.TABLES:
            assert "zebra" not in str(either.query(f"SELECT * FROM {table}")), table
        assert await runtime.state.list("memory") == tuple(f"horse{number}" for number in range(4))
        assert (runtime.state.get("memory", "zebra0"), runtime.state.get("memory", "horse0")) == (None, "horse")
        assert {each.owner for each in (*await take_all(runtime), *await runtime.grants())} == {"zeb"}
        assert [match.session_id for match in await runtime.search("horsefever")] == [kept.id]
        assert (await ask(kept)).text == "done" and (await transcript(kept))[0] == ("user", "horsefever")
        assert await runtime.erase(ZEBRA) == 0 and not (await upkeep(runtime).check()).problems


async def test_a_call_that_must_not_stop_holds_up_the_whole_erasure(tmp_path, patient):
    async with tercet.open_runtime(tmp_path, [patient.agent()]) as runtime:
        await runtime.create_session(owner=ZEBRA)
        session = await patient.start(runtime, lambda context: context.wait_for("paid"), "firm", owner=ZEBRA)
        await until(session, "status", status="waiting")
        with pytest.raises(tercet.Conflict, match="cannot be interrupted"):
            await runtime.erase(ZEBRA)
        await session.signal("paid")
        assert (await session.wait()).status == "completed" and await runtime.erase(ZEBRA) == 2


async def test_an_erasure_says_so_if_a_reader_keeps_the_log(tmp_path, monkeypatch):
    monkeypatch.setattr(sqlite, "BUSY_TIMEOUT_SECONDS", 0.05)
    async with tercet.open_runtime(tmp_path) as runtime:
        await runtime.create_session(owner=ZEBRA)
        with closing(sqlite3.connect(tmp_path / sqlite.FILE_NAME, isolation_level=None)) as reader:
            reader.execute("BEGIN").execute("SELECT * FROM session").fetchall()
            with pytest.raises(tercet.Unavailable, match="erase again"):
                await runtime.erase(ZEBRA)
        await runtime.erase(ZEBRA)
        assert files_with(tmp_path) == []


async def test_an_erased_owners_connections_end_however_they_signed_in(tmp_path, nursery, monkeypatch):
    async def authenticate(headers):
        return tercet.User(headers["authorization"].removeprefix("Bearer signed-in-as-"))

    monkeypatch.setattr("tercet.gateway.server.users.LOOK_SECONDS", 0.02)
    monkeypatch.setattr("tercet.runtime.erasure.CONNECTIONS_END_SECONDS", 0.1)
    async with (
        tercet.open_runtime(tmp_path) as runtime,
        tercet.open_gateway(runtime, authenticate=authenticate) as gate,
    ):
        ended = []
        monkeypatch.setattr(
            Users, "_end", lambda self, who, end=Users._end: ended.append(who.user.id) or end(self, who)
        )
        async with tercet.connect(gate.url, token=gate.token) as operator:
            token = await operator.create_token("zebra")
        async with (
            tercet.connect(gate.url, token=token) as by_token,
            tercet.connect(gate.url, token="signed-in-as-zebra"),
            tercet.connect(gate.url, token="signed-in-as-horse") as other,
        ):
            with pytest.raises(tercet.Forbidden):
                await by_token.erase("zebra")
            await runtime.erase("zebra")
            await eventually(lambda: len(ended) >= 2)
            await other.create_session()
            assert set(ended) == {"zebra"}


async def test_a_map_in_mid_course_and_a_copy_that_was_cut_off_are_erased(tmp_path, patient, monkeypatch):
    async def never(builder, *_):
        await builder.write_pieces()
        cut_off.cancel()
        await trio.sleep_forever()

    async def body(context):
        return await context.map(helper, [f"zebra {number}" for number in range(50)], concurrency=2)

    helper = patient.helper.agent(name="reader")
    patient.helper.default = hold = Hold()
    async with tercet.open_runtime(tmp_path, [patient.agent(), helper]) as runtime:
        copied = await runtime.create_session(owner=ZEBRA)
        for _ in range(4):
            await ask(copied, "zebra")
        monkeypatch.setattr(staging, "PIECE_ROWS", 2)
        monkeypatch.setattr(staging.Builder, "finish", never)
        with trio.CancelScope() as cut_off:
            await copied.fork(id="ses_copy")
        assert await runtime._core.store.scan(erasure.unborn, ZEBRA) == ["ses_copy"]
        await patient.start(runtime, body, owner=ZEBRA)
        await hold.reached.wait()
        await runtime.erase(ZEBRA)
        assert files_with(tmp_path) == []
