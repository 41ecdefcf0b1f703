"""The stored formats that were released. Every later release must pass these tests with their samples unchanged."""

import pytest

import tercet
from support.stores import FORMAT, LONG_OUTPUT, export, parse, problems, upkeep
from tercet.schema.events import EVENT_TYPES, STEP_UNKNOWN, TOOL_INTERRUPTED

LOGS = sorted(FORMAT.glob("*.jsonl"))


async def test_the_samples_have_every_event_type(place):
    """A new type needs a new exported log beside the others."""
    lines = [line for log in LOGS for line in parse(log.read_bytes())]
    exported = {(line["type"].removeprefix("session."), line["version"]) for line in lines}
    assert exported.union(place.load_sample().query("SELECT type, version FROM event")) == set(EVENT_TYPES)


@pytest.mark.parametrize("log", LOGS, ids=lambda log: log.stem)
async def test_each_sample_log_comes_out_as_it_went_in(place, log):
    async with place.open() as runtime:
        await upkeep(runtime).import_log(log.read_bytes())
        again = [line["data"] for line in parse(await export(runtime, log.stem))]
        assert (again, await problems(runtime)) == ([line["data"] for line in parse(log.read_bytes())], [])


async def test_the_sample_is_sound_and_reads_as_it_was_written(either):
    async with either.load_sample().open() as runtime:
        assert await problems(runtime) == []
        session = runtime.session("ses_history")
        view, messages = await session.get(), (await session.messages()).messages
        assert (view.title, view.status, view.usage.input_tokens) == ("Café's order 17", "idle", 840)
        assert [m.id for m in messages if m.role == "user"] == ["msg_hello", "msg_refund", "msg_report", "msg_thanks"]
        calls = [part for message in messages for part in message.parts if part.type == "tool"]
        assert [call.status for call in calls] == ["succeeded", "failed", "succeeded"]
        assert (await session.output(calls[2].id)).text == LONG_OUTPUT
        assert (await session.wait("msg_cancelled")).status == "cancelled"
        assert (await session.prompt("report", id="msg_report")).duplicate
        assert (await runtime.session("ses_exhausted").get()).error.type == "recovery_exhausted"
        assert await runtime.state.entry("shop", "stock") == tercet.StateEntry(value={"pears": 1}, version=2)
        assert (runtime.state.get("shop", "gone"), (await runtime.state.set("shop", "gone", 1)).version) == (None, 3)
        assert parse(await export(runtime, "ses_history")) == parse((FORMAT / "ses_history.jsonl").read_bytes())


async def test_the_sample_is_recovered_and_carries_on(either):
    async with either.load_sample().open() as runtime:
        step, tool, held, waiting = (runtime.session(f"ses_{name}") for name in ("step", "tool", "held", "waiting"))
        assert (await step.wait("msg_step")).text == (await tool.wait("msg_tool")).text == "done"
        assert (await step.messages()).messages[1].error.message == STEP_UNKNOWN
        assert (await tool.messages()).messages[1].parts[1].error == TOOL_INTERRUPTED
        assert [(each.text, each.held) for each in await held.inputs()] == [("first", True), ("second", True)]
        assert (either.shop.effects, len(either.shop.requests)) == ([], 2)

        [request] = await runtime.permission_requests()
        await runtime.reply_permission(request.id, "once")
        assert (await waiting.wait("msg_waiting")).text == (await held.resume()).text == "done"
        history = runtime.session("ses_history")
        assert (await history.wait((await history.prompt("more")).id)).text == "done"
        assert "Order 17 was refunded." in either.shop.requests[-1].messages[0].text
        assert (either.shop.effects, await problems(runtime)) == (["refund"], [])


async def test_the_sample_log_is_imported(either):
    async with either.open() as runtime:
        assert (await upkeep(runtime).import_log((FORMAT / "ses_history.jsonl").read_bytes())).added == 51
        assert ((await runtime.session("ses_history").wait("msg_thanks")).text, await problems(runtime)) == ("done", [])


async def test_the_samples_replay_owner_still_holds(place):
    line = b'{"id":"evt_2","session_id":"ses_imported","seq":2,"type":"session.updated","version":1,"origin":"other",'
    async with place.load_sample().open() as runtime:
        with pytest.raises(tercet.Conflict, match=r"only from the store '0{32}'"):
            await upkeep(runtime).import_log(line + b'"time":"2026-02-01T08:00:00.000000Z","data":{"title":"new"}}')


async def test_an_imported_session_keeps_its_owner_and_one_from_before_owners_has_none(either):
    async with either.load_sample().open() as runtime:
        await upkeep(runtime).import_log((FORMAT / "ses_owned.jsonl").read_bytes())
        [owned] = await runtime.list_sessions(owner="customer-1")
        assert (owned.id, owned.metadata, await problems(runtime)) == ("ses_owned", {"plan": "gold"}, [])
        assert {(each.owner, each.metadata) for each in await runtime.list_sessions() if each != owned} == {
            (None, None)
        }


async def test_the_sample_can_be_searched_forked_and_reverted(either):
    async with either.load_sample().open() as runtime:
        assert [each.message_id for each in await runtime.search("refund")][-1] == "msg_refund"
        session = runtime.session("ses_history")
        fork = await session.fork(before="msg_thanks")
        await session.revert(before="msg_thanks")
        kept = [[m.id for m in await each.messages() if m.role != "system"] for each in (fork, session)]
        assert (kept[0], await problems(runtime)) == (kept[1], [])
