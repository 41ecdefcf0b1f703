"""The stored format at the migration `compact_rows`. Every later release must pass with the sample unchanged."""

import base64

import pytest
import trio

import tercet
from support.depot import Depot
from support.stores import export, problems, upkeep
from tercet.schema.events import STEP_UNKNOWN, TOOL_INTERRUPTED

ORDER = tercet.FilePart("text/csv", base64.b64encode(b"pears,3\n").decode(), "order.csv")
REFUNDED = 'refunded 20\n[Whoever approved this call changed its arguments to: {"amount":20}]'


@pytest.fixture
def depot(clock):
    clock.set("2027-01-01T09:00:00Z")  # An hour after the crash, when no timer is due yet.
    return Depot()


@pytest.fixture
def sample(either):
    return either.load(f"compact_rows/{either.dialect}.sql", "compact_rows/rows.sql")


async def test_the_sample_is_sound_and_reads_as_it_was_written(sample, depot):
    async with depot.open(sample) as runtime:
        assert await problems(runtime) == []
        [view] = await runtime.list_sessions(owner="ada", metadata={"plan": "gold"}, limit=1)
        assert (view.id, view.title, view.forked_from) == ("ses_fork", "Café's order 17", "ses_history")

        history = runtime.session("ses_history")
        view, kept, forked = await history.get(), await history.messages(), await runtime.session("ses_fork").messages()
        assert [m.text for m in forked] == ["hello", "done", "refund", "", REFUNDED, "regret", "done"]
        assert [m.parts for m in kept] == [m.parts for m in forked][:5]
        assert (kept[0].files, forked[0].files, kept[0].metadata) == ((ORDER,), (ORDER,), {"page": "cart"})
        assert (kept[3].model, kept[3].parts[0].output) == ("scripted", REFUNDED)
        assert kept[3].cost == tercet.Price(input=2, output=10).of(kept[3].usage) > 0
        assert (view.budget, str(view.cost)) == (tercet.Budget(cost=1), "0.000734")
        last = (await history.events())[-1]
        assert (last.type, last.id, last.time) == (
            "session.reverted",
            "evt_f418631d3e1f8951e2861d",
            "2027-01-01T08:00:00.520067Z",
        )
        assert [(each.session_id, each.message_id) for each in await runtime.search("regret")] == [
            ("ses_fork", "msg_regret")
        ]

        timers = runtime.session("ses_timers")
        assert [(each.id, each.at) for each in await timers.inputs()] == [("msg_later", "2027-01-01T20:00:00.000000Z")]
        assert [(each.text, each.next_at) for each in await timers.schedules()] == [
            ("report", "2027-01-02T08:00:00.000000Z")
        ]
        [wait] = await runtime.waits("ses_parked")
        assert (wait.name, wait.request, wait.until[:10]) == ("delivered", {"order": 17}, "2027-01-08")
        assert runtime.state.get("depot", "stock") == {"pears": 1}


async def test_what_was_cut_off_is_recovered_and_what_waited_carries_on(sample, depot, clock):
    async with depot.open(sample) as runtime:
        step, tool, parent, parked, approval, timers = (
            runtime.session(f"ses_{name}") for name in ("step", "tool", "parent", "parked", "approval", "timers")
        )
        for session in (step, tool, parent):
            assert (await session.wait(session.id.replace("ses_", "msg_"))).text == "done"
        lost = (await step.messages())[1]
        assert (lost.error.message, lost.usage, lost.cost > 0) == (STEP_UNKNOWN, None, True)
        assert (await tool.messages())[1].parts[0].error == TOOL_INTERRUPTED
        [child], view = await runtime.list_sessions(parent="ses_parent"), await parent.get()
        assert (view.total_cost, depot.effects) == (view.cost + child.cost, [])

        assert not await parked.signal("rated", 5, id="hook-1")
        assert await parked.signal("delivered", "door")
        assert (await parked.wait("msg_order")).text == "order 17 is at the door, with 5 stars"
        [request] = await runtime.permission_requests()
        await runtime.reply_permission(request.id, "once")
        assert ((await approval.wait("msg_approval")).text, depot.effects) == ("refunded 50", ["refund 50"])

        clock.set("2027-01-02T08:30:00Z")
        with trio.fail_after(30):
            while len(messages := await timers.messages()) < 4:
                await trio.sleep(0.01)
        assert [m.text for m in messages if m.scheduled] == ["remind", "report"]

        history = runtime.session("ses_history")
        assert (await history.wait((await history.prompt("more")).id)).text == "done"
        assert [m.text for m in depot.requests[-1].messages if m.role == "user"] == ["hello", "refund", "more"]
        assert await problems(runtime) == []


async def test_the_sample_is_rebuilt_and_imported_unchanged(sample, elsewhere, depot):
    async with depot.open(sample) as runtime, depot.open(elsewhere) as other:
        for id in ("ses_history", "ses_fork", "ses_parked", "ses_approval", "ses_timers"):
            session = runtime.session(id)
            before = await session.get(), await session.messages()
            assert (await upkeep(runtime).rebuild(id), await session.messages()) == before
        await other.import_log(await export(runtime, "ses_history"))
        assert await other.session("ses_history").messages() == await runtime.session("ses_history").messages()
        assert await problems(runtime) == await problems(other) == []
