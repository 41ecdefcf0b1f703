"""Export and import."""

import pytest
import trio

import tercet
from support.stores import FORMAT, LONG_OUTPUT, ask, export, parse, problems, unparse, until_status, upkeep

LOG = (FORMAT / "ses_history.jsonl").read_bytes()


def without_origin(log):
    return [line | {"origin": None} for line in parse(log)]


async def test_a_line_is_an_event_as_on_the_wire_with_its_version_and_origin(place):
    async with place.open() as runtime:
        await ask(runtime, "ses_a", "report")
        await runtime.session("ses_a").update(title="one\u2028line\x85")
        log, events = await export(runtime, "ses_a"), (await runtime.session("ses_a").events()).events
    [(store_id,)] = place.query("SELECT value FROM meta WHERE name = 'store_id'")
    lines = parse(log)
    assert {(line.pop("version"), line.pop("origin")) for line in lines} == {(1, store_id)}
    assert [line.pop("whole_output") for line in lines if line["data"].get("cut")] == [LONG_OUTPUT]
    assert tuple(tercet.Event(**line) for line in lines) == events and len(log.decode().splitlines()) == len(events)


async def test_an_export_is_of_one_moment_however_it_is_paged(place, monkeypatch):
    async with place.open() as runtime:
        await ask(runtime, "ses_a", "report")
        whole = await export(runtime, "ses_a")
        monkeypatch.setattr("tercet.actors.storage.upkeep.export.PAGE_CHARACTERS", len(whole.splitlines(True)[0]) * 3)
        page = first = await upkeep(runtime).export_log("ses_a")
        await ask(runtime, "ses_a")
        text = page.text
        while page.cursor:
            page = await upkeep(runtime).export_log("ses_a", cursor=page.cursor)
            text += page.text
        assert text.encode() == whole

        await runtime.session("ses_a").delete()
        with pytest.raises(tercet.NotFound):
            await export(runtime, "ses_a")
        await ask(runtime, "ses_a")
        with pytest.raises(tercet.Conflict, match="start over"):
            await upkeep(runtime).export_log("ses_a", cursor=first.cursor)


@pytest.mark.parametrize("damage", ["event WHERE seq = 12", "event WHERE seq = 51", "tool_output"])
async def test_a_damaged_log_is_not_exported_as_if_it_were_whole(place, damage):
    place.load_sample().query(f"DELETE FROM {damage}")
    async with tercet.open_runtime(place.data) as runtime:
        with pytest.raises(tercet.Unavailable, match="tercet check"):
            await export(runtime, "ses_history")


async def test_a_session_moves_between_stores_and_back_with_its_ids_times_and_receipts(place, either):
    async with place.open() as here, either.open() as there:
        session = await here.create_session("ses_a")
        receipt = await session.prompt("report", id="msg_1")
        outcome = await session.wait("msg_1")
        log = await export(here, "ses_a")
        added = [(await upkeep(there).import_log(log)).added for _ in range(2)]
        moved = there.session("ses_a")
        assert added == [(await session.get()).seq, 0]
        assert (await moved.get(), await moved.messages()) == (await session.get(), await session.messages())
        again = await moved.prompt("report", id="msg_1")
        assert (again.admitted_seq, again.duplicate, await moved.wait("msg_1")) == (receipt.admitted_seq, True, outcome)
        assert without_origin(await export(there, "ses_a")) == without_origin(log) and either.shop.requests == []

        await ask(there, "ses_a", "report")
        await upkeep(here).import_log(await export(there, "ses_a"))
        assert await session.messages() == await moved.messages()
        assert await problems(here) == await problems(there) == []


async def test_unfinished_work_is_interrupted_and_never_starts_by_itself(place, elsewhere):
    names = ["ses_step", "ses_tool", "ses_waiting", "ses_held", "ses_exhausted", "ses_retried"]
    async with tercet.open_runtime(place.load_sample().data) as source, elsewhere.open() as runtime:
        logs = [await export(source, name) for name in names]
        results = [await upkeep(runtime).import_log(log) for log in logs]
        assert [result.interrupted for result in results] == [True, True, True, False, False, False]
        assert [(await upkeep(runtime).import_log(log)).added for log in logs] == [0] * 6
    async with elsewhere.open() as runtime:
        assert {session.status for session in await runtime.list_sessions()} == {"idle", "failed"}
        assert (await runtime.session("ses_tool").wait("msg_tool")).status == "interrupted"
        assert (await runtime.permission_requests(), elsewhere.shop.requests, await problems(runtime)) == ((), [], [])
        assert (await runtime.session("ses_tool").resume()).text == "done" and elsewhere.shop.effects == []


async def test_a_log_cut_off_after_any_line_leaves_a_session_that_is_sound_and_can_run(place):
    async def try_prefix(count):
        log = b"\n".join(LOG.splitlines()[:count])
        for prefix in ("ses_", "msg_", "per_"):
            log = log.replace(f'"{prefix}'.encode(), f'"{prefix}{count}-'.encode())
        session = runtime.session((await upkeep(runtime).import_log(log)).session_id)
        assert (await session.get()).status == "idle" and all(each.held for each in await session.inputs())
        assert (await session.wait((await session.prompt("go on")).id)).text == "done"

    async with place.open() as runtime:
        async with trio.open_nursery() as nursery:
            for count in range(1, LOG.count(b"\n") + 1):
                nursery.start_soon(try_prefix, count)
        assert await problems(runtime) == []
    sent = [part for request in place.shop.requests for message in request.messages for part in message.parts]
    assert {part.status for part in sent if part.type == "tool"} == {"succeeded", "failed"}


async def test_a_session_follows_the_first_store_that_gave_it_events(place):
    lines = parse(LOG)
    other = [line | {"origin": "other"} for line in lines]
    async with place.open() as runtime:
        load = upkeep(runtime).import_log
        assert (await load(unparse(lines[:11]))).added == 11
        assert (await load(unparse(other[:11]))).added == 0
        with pytest.raises(tercet.Conflict, match=r"line 12: .*only from the store"):
            await load(unparse(other))
        assert (await load(unparse(lines[:31]))).added == 20
        assert (await load(unparse(lines[31:]))).added == 20
        assert (await ask(runtime, "ses_history")).text == "done"


async def test_a_session_that_has_gone_its_own_way_refuses_the_rest(place):
    async with place.open() as runtime:
        await upkeep(runtime).import_log(unparse(parse(LOG)[:11]))
        await ask(runtime, "ses_history")
        with pytest.raises(tercet.Conflict, match=r"line 12: .*different event at sequence 12"):
            await upkeep(runtime).import_log(LOG)


@pytest.mark.parametrize(("prompt", "status"), [("charge", "running"), ("refund", "waiting")])
async def test_a_session_at_work_takes_no_new_events(place, prompt, status):
    async with place.open() as runtime:
        session = await runtime.create_session("ses_a")
        await session.prompt(prompt)
        await (place.shop.entered.wait() if status == "running" else until_status(session, status))
        lines = parse(await export(runtime, "ses_a"))
        assert (await upkeep(runtime).import_log(unparse(lines))).added == 0
        update = lines[-1] | {"id": "evt_x", "seq": len(lines) + 1, "type": "session.updated", "data": {"title": "x"}}
        with pytest.raises(tercet.Conflict, match="at work"):
            await upkeep(runtime).import_log(unparse([*lines, update]))
        assert (await session.get()).status == status


async def test_imports_of_one_log_at_once_add_each_event_once(either):
    added = []

    async def load():
        added.append((await upkeep(runtime).import_log(LOG)).added)

    async with either.open() as runtime:
        async with trio.open_nursery() as nursery:
            for _ in range(3):
                nursery.start_soon(load)
        assert (sorted(added), await problems(runtime)) == ([0, 0, 51], [])


async def test_a_subscriber_is_told_of_imported_events(place):
    async with place.open() as runtime:
        await upkeep(runtime).import_log(unparse(parse(LOG)[:11]))
        async with runtime.session("ses_history").subscribe(after=10) as stream:
            await anext(stream)
            await upkeep(runtime).import_log(LOG)
            assert [(await anext(stream)).seq for _ in range(40)] == list(range(12, 52))


async def test_the_way_that_a_file_was_saved_changes_nothing(place):
    text = LOG.decode()
    spellings = [text.encode("utf-8-sig")]
    spellings += [LOG.replace(b"\n", end) for end in (b"\r\n", b"\r", b"\r\r\n", b"\n\n \t\n")]
    spellings += [
        b"\n" + LOG.rstrip(),
        text.encode("utf-8-sig") * 2,
        unparse(parse(LOG)),
        LOG.replace(b'Z","data"', b'+00:00","data"'),
    ]
    async with place.open() as runtime:
        for log in spellings:
            assert (await upkeep(runtime).import_log(log)).added == 51
            assert without_origin(await export(runtime, "ses_history")) == without_origin(LOG)
            await runtime.session("ses_history").delete()
