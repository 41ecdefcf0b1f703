import pytest
import trio

import tercet
from support.stores import ask, pages, problems, upkeep
from tercet.actors.storage.upkeep import check
from tercet.runtime.runtime import open_settings
from tercet.runtime.settings import Settings

HISTORY = "session_id = 'ses_history'"
DAMAGE = [
    (f"DELETE FROM event WHERE {HISTORY} AND seq = 12", "gap: event 12 is missing"),
    (f"DELETE FROM event WHERE {HISTORY} AND seq = 51", "gap: event 51 is missing"),
    (f"DELETE FROM event WHERE {HISTORY}", "does not start with session.created"),
    (f"UPDATE event SET data = '{{' WHERE {HISTORY} AND seq = 2", "event 2 cannot be read"),
    (f"""UPDATE event SET data = '{{"title":5}}' WHERE {HISTORY} AND seq = 12""", "data.title must be a string"),
    (f"UPDATE event SET version = 9 WHERE {HISTORY} AND seq = 2", "event 2 has the unknown type"),
    (f"UPDATE event SET ending = 0 WHERE {HISTORY} AND seq = 10", "event 10 has the wrong mark"),
    (f"UPDATE event SET data = replace(data, 'msg_', 'msg_x') WHERE {HISTORY} AND seq = 5", "event 5 does not fit"),
    (f"UPDATE event SET data = replace(data, 'cancelled', 'hello') WHERE {HISTORY}", "an id is used twice"),
    ("UPDATE session SET state = replace(state, 'order 17', 'order 18')", "differs from replay in title"),
    ("UPDATE session SET state = '[]' WHERE id = 'ses_held'", "its row in session cannot be read"),
    ("UPDATE session SET status = 'failed' WHERE id = 'ses_held'", "columns of its row in session differ"),
    ("UPDATE session_input SET state = 'pending' WHERE id = 'msg_held-1'", "row in session_input for event 2 differs"),
    ("DELETE FROM session_input WHERE id = 'msg_held-1'", "session_input lacks the row for event 2"),
    (f"UPDATE message SET data = replace(data, 'done', 'undone') WHERE {HISTORY}", "row in message for event 10"),
    (f"UPDATE message SET data = 'x' WHERE {HISTORY} AND seq = 10", "row in message for event 10"),
    (f"DELETE FROM message WHERE {HISTORY} AND seq = 50", "message lacks the row for event 50"),
    ("INSERT INTO message (session_id, seq) VALUES ('ses_held', 1)", "message has a row for event 1 that"),
    (f"UPDATE permission SET reply = NULL WHERE {HISTORY}", "row in permission for event 21 differs"),
    ("DELETE FROM permission WHERE reply IS NULL", "permission lacks the row"),
    ("DELETE FROM tool_output", "whole output of call_"),
    ("UPDATE tool_output SET output = '5'", "whole output of call_"),
    ("INSERT INTO tool_output VALUES ('ses_held', 'call_1', '')", "call_1, whose output was not cut"),
    ("INSERT INTO message (session_id, seq) VALUES ('ses_a', 1)", "ses_a: message has rows for it, but there is no"),
    ("INSERT INTO tool_output VALUES ('ses_z\x1b[2J', 'call_1', '')", r"'ses_z\x1b[2J': tool_output has rows"),
    ("UPDATE keyed_state SET value = '{' WHERE key = 'stock'", "'stock' in 'shop' is not JSON"),
    ("UPDATE meta SET value = '1' WHERE name = 'state_revision'", "behind keyed_state"),
    ("DELETE FROM meta WHERE name = 'store_id'", "store_id is missing"),
]


async def test_each_kind_of_damage_is_found_and_named_once(either, monkeypatch):
    monkeypatch.setattr(check, "PAGE_SESSIONS", 5)
    async with open_settings(Settings(data=either.load_sample().data, database=either.url, executes="none")) as runtime:
        database = runtime._core.services.store.database

        def damage_and_check(sql):
            found = []
            for statement, _ in [("SELECT 1", ""), *DAMAGE]:
                sql.execute("SAVEPOINT sound", ())
                sql.execute(statement, ())
                found.append(check.problems(sql))
                sql.execute("ROLLBACK TO sound", ())
            return found

        sound, *found = await database.transaction(damage_and_check)
    assert sound == []
    assert [
        (each, said) for each, said in zip(DAMAGE, found, strict=True) if len(said) != 1 or each[1] not in said[0]
    ] == []


def test_rows_without_their_session_are_found_in_every_table(place):
    place.load_sample().migrate().query("DELETE FROM session WHERE id = 'ses_history'")
    with place.connect() as connection:
        tables = [problem.split()[1] for problem in check.problems(connection)]
    assert tables == ["event", "session_input", "message", "permission", "tool_output", "unindexed"]


def test_a_message_that_is_only_spelled_differently_is_sound(place):
    place.load_sample().migrate().query(
        """UPDATE message SET data = replace(data, '"role":', '"synthetic": false, "role": ')"""
    )
    with place.connect() as connection:
        assert check.problems(connection) == []


@pytest.mark.parametrize("index", ["session_by_age", "message_by_id"])
async def test_damage_that_only_the_engine_can_see_is_found(place, monkeypatch, index):
    [(page,)] = place.load_sample().query(f"SELECT rootpage FROM sqlite_master WHERE name = '{index}'")
    content = bytearray(place.file.read_bytes())
    if index == "session_by_age":
        content[content.index(b"ses_held", (page - 1) * 4096)] ^= 1
    else:
        content[(page - 1) * 4096 : page * 4096] = bytes(4096)
    place.file.write_bytes(content)
    monkeypatch.setattr("tercet.actors.storage.engines.sqlite.CHECKED_AT_OPEN_BYTES", 0)
    async with tercet.open_runtime(place.data) as runtime:
        assert (await problems(runtime))[0].startswith("the database")


async def test_pages_cover_every_session_once(place, monkeypatch):
    monkeypatch.setattr(check, "PAGE_EVENTS", 20)
    monkeypatch.setattr(check, "ROWS_AT_ONCE", 3)
    [totals] = place.load_sample().query("SELECT count(*), sum(seq), 0 FROM session")
    async with open_settings(Settings(data=place.data, executes="none")) as runtime:
        found = await pages(upkeep(runtime).check)
    counts = [(page.sessions, page.events, len(page.problems)) for page in found]
    assert tuple(map(sum, zip(*counts, strict=True))) == totals and max(counts)[0] < totals[0]


async def test_a_store_that_is_being_written_is_sound(either, monkeypatch):
    monkeypatch.setattr(check, "PAGE_SESSIONS", 2)

    async def churn(session_id):
        while True:
            await ask(runtime, session_id, "report")
            await runtime.session(session_id).delete()
            rounds.append(session_id)

    rounds, events = [], 0
    async with either.open() as runtime, trio.open_nursery() as nursery:
        for number in range(4):
            nursery.start_soon(churn, f"ses_{number}")
        while len(rounds) < 20 or not events:
            for page in await pages(upkeep(runtime).check):
                assert page.problems == ()
                events += page.events
        nursery.cancel_scope.cancel()


async def test_a_cursor_that_no_page_gave_is_refused(place):
    async with place.open() as runtime:
        for cursor in ("", "state/x", "sessions/\0", "state/" + "9" * 30):
            with pytest.raises(tercet.InvalidParams, match="cursor"):
                await upkeep(runtime).check(cursor=cursor)
