"""The journal is by name: what replays, what parks for its code, and what frees it."""

import dataclasses
import datetime
import decimal
from functools import partial

import pytest
import trio

import tercet
from support.agents import data_of, until
from support.bodies import Bank, gather, library, on_both_loops, pause
from support.stores import problems
from support.waiting import eventually
from tercet.supervision import code_waits

pytestmark = on_both_loops


def body_of(bank, *names):
    async def body(context):
        for name in names:
            await (context.wait_for(name) if name.startswith("?") else bank.take(context, name))
        return "closed"

    return body


@pytest.fixture
def deploy(reopen, patient):
    """Parks a call of the old body at the signal `?go`, and sends that to the new one."""

    async def deploy(old, new):
        async with reopen() as runtime:
            await until(await patient.start(runtime, old), "status", status="waiting")
        patient.body = new
        async with reopen() as runtime:
            session = runtime.session("ses_1")
            await session.signal("?go")
            while (view := await session.get()).status == "running":
                await trio.sleep(0.01)
            assert await problems(runtime) == []
            return await patient.result(session) if view.status == "idle" else (await runtime.waits())[0]

    return deploy


@pytest.mark.parametrize(
    ("new", "added"),
    [
        (("b", "?go"), []),
        (("?go", "c"), ["c"]),
        (("b", "a", "?go"), []),
        (("a", "b", "c", "?go"), ["c"]),
    ],
)
async def test_steps_may_be_left_out_reordered_and_added(deploy, new, added):
    bank = Bank()
    assert await deploy(body_of(bank, "a", "b", "?go"), body_of(bank, *new)) == "closed"
    assert bank.asked == ["a", "b", *added]


@pytest.mark.parametrize(
    ("new", "why"),
    [
        (("refund", "?go"), "asks for the step 'refund' where its log has the step 'pay'"),
        (("pay", "?parcel"), "asks for the signal '?parcel' where its log has the signal '?go'"),
        (("pay",), "returns where its log has the signal '?go'"),
        (("pay", None), "raises AttributeError where its log has the signal '?go'"),
    ],
)
async def test_code_that_does_not_fit_parks_the_call_and_a_rollback_frees_it(deploy, reopen, patient, new, why):
    old = body_of(bank := Bank(), "pay", "?go")
    wait = await deploy(old, body_of(bank, *new))
    assert (wait.kind, wait.request, len(patient.stage.requests)) == ("code", f"its code {why}", 1)
    patient.body = old
    async with reopen() as runtime:
        assert (await patient.result(runtime.session("ses_1")), bank.asked) == ("closed", ["pay"])


async def test_a_rollback_frees_a_call_although_storage_fails_at_first(deploy, reopen, patient, monkeypatch):
    old, free, faults = body_of(bank := Bank(), "pay", "?go"), code_waits._free, [tercet.Unavailable("planned")]

    async def fail_once(*arguments):
        if faults:
            raise faults.pop()
        await free(*arguments)

    await deploy(old, body_of(bank, "refund", "?go"))
    patient.body = old
    monkeypatch.setattr(code_waits, "_free", fail_once)
    monkeypatch.setattr(code_waits, "FAULT_PAUSES", (0,))
    monkeypatch.setattr(code_waits, "AGAIN_SECONDS", 3600)
    async with reopen() as runtime:
        assert (await patient.result(runtime.session("ses_1")), faults) == ("closed", [])


@pytest.mark.parametrize(
    ("answer", "result", "asked"),
    [
        ({"retry": True}, "closed", ["pay", "refund"]),
        ({"output": "By hand."}, "By hand.", ["pay"]),
        ({"error": "No."}, "No.\nThese steps had succeeded: 'pay'.", ["pay"]),
    ],
)
async def test_a_person_accepts_the_code_or_ends_the_call(deploy, reopen, patient, answer, result, asked):
    bank = Bank()
    wait = await deploy(body_of(bank, "pay", "?go"), body_of(bank, "refund", "?go"))
    async with reopen() as runtime:
        session = runtime.session("ses_1")
        with pytest.raises(tercet.Conflict, match="resolve_call"):
            await session.delete()
        await session.resolve_call(wait.call_id, **answer)
        assert (await patient.result(session), bank.asked) == (result, asked)


async def test_a_tool_that_is_gone_or_takes_other_arguments_parks_its_call(reopen, patient):
    async def work(reason: str, context: tercet.ToolContext):
        return reason

    async with reopen() as runtime:
        await until(await patient.start(runtime, body_of(Bank(), "?go")), "status", status="waiting")
    async with reopen(agents=[patient.agent(tools=[tercet.tool(work, durable=True)])]) as runtime:
        await (session := runtime.session("ses_1")).signal("?go")
        assert "no longer takes these" in (await until(session, "tool.parked", kind="code")).data["request"]
    async with reopen(agents=[patient.agent(tools=[])]) as runtime:
        [wait] = await runtime.waits()
        await (session := runtime.session("ses_1")).resolve_call(wait.call_id, retry=True)
        seq = (await until(session, "tool.woken", reason="accepted")).seq
        assert "no longer has the tool work" in (await until(session, "tool.parked", after=seq)).data["request"]
    async with reopen() as runtime:
        assert await patient.result(runtime.session("ses_1")) == "closed"


async def test_a_step_that_is_renamed_in_a_task_parks_the_call(deploy):
    bank = Bank()

    def version(name):
        async def body(context):
            await gather(partial(bank.take, context, "ship"), partial(bank.take, context, name))
            await context.wait_for("?go")

        return body

    assert "the step 'bill' where its log has the step 'pay'" in (await deploy(version("pay"), version("bill"))).request
    assert sorted(bank.asked) == ["pay", "ship"]


@pytest.mark.parametrize("wait", [partial(pause, 0.3), partial(pause, 0)], ids=["sleeps", "spins"])
async def test_a_new_step_is_held_until_a_slower_task_has_asked_for_its_own(reopen, patient, wait):
    bank, runs = Bank(), []

    async def body(context):
        async def slow():
            for _ in range((len(runs) > 1) * (1 if wait.args[0] else 100)):
                await wait()
            return await bank.take(context, "slow")

        async def quick():
            await pause(600 * (len(runs) == 1))
            return await bank.take(context, "quick")

        runs.append(None)
        return await gather(slow, quick)

    async with reopen(crash=True) as runtime:
        await until(await patient.start(runtime, body), "tool.step_ended")
    async with reopen() as runtime:
        assert (await patient.result(runtime.session("ses_1")), bank.asked) == ('["slow","quick"]', ["slow", "quick"])


async def test_tasks_behind_a_semaphore_replay_in_any_order_to_their_own_results(reopen, patient):
    done, runs = [], []

    async def fetch(number):
        done.append(number)
        return number

    async def body(context):
        async def one(number):
            await pause(0.02 * (number if len(runs) == 1 else 4 - number))
            async with turn:
                await pause(600 * (len(runs) == 1 and number == 2))
                return await context.step("fetch", fetch, number)

        runs.append(None)
        turn = library().Semaphore(1)
        return await gather(*[partial(one, number) for number in range(4)])

    async with reopen(crash=True) as runtime:
        await until(await patient.start(runtime, body), "tool.step_ended", index=1)
    async with reopen() as runtime:
        assert (await patient.result(runtime.session("ses_1")), sorted(done)) == ("[0,1,2,3]", [0, 1, 2, 3])


async def test_a_step_gives_the_json_form_of_its_result_and_its_errors_attributes(reopen, patient):
    @dataclasses.dataclass
    class Receipt:
        on: datetime.date
        amount: decimal.Decimal

    class Declined(Exception):
        def __init__(self, code):
            super().__init__("no")
            self.code, self.connection = code, object()

        @property
        def is_final(self):
            return self.connection is not None

    def fail(error):
        raise error

    seen = []

    async def body(context):
        found = [await context.step("pay", Receipt, datetime.date(2031, 5, 4), decimal.Decimal("1.10"))]
        for error, names in (
            (Declined(51), ("code", "is_final", "connection")),
            (OSError(2, "gone"), ("errno", "args")),
        ):
            with pytest.raises(type(error)) as caught:
                await context.step("fail", fail, error)
            found += [getattr(caught.value, name, None) for name in names]
        seen.append(found)
        await context.sleep(0)

    async with reopen() as runtime:
        await patient.result(session := await patient.start(runtime, body))
        assert await data_of(session, "tool.failed") == []
    assert seen == [[{"on": "2031-05-04", "amount": "1.10"}, 51, True, None, 2, (2, "gone")]] * 2


async def test_a_logged_error_waits_for_the_steps_that_other_tasks_took_before_it(reopen, patient):
    bank, booked = Bank(), []

    async def body(context):
        booked.clear()

        async def book():
            booked.append(await bank.take(context, "seat"))
            await pause(0.05)
            booked.append(await bank.take(context, "room"))

        try:
            await gather(lambda: context.step("car", pause, 600), book)
        except (tercet.EffectUnknown, ExceptionGroup):
            for each in list(booked):
                await bank.take(context, f"free {each}")
        return "undone"

    async with reopen(crash=True) as runtime:
        await patient.start(runtime, body)
        await eventually(lambda: len(booked) == 2)
    async with reopen() as runtime:
        assert await patient.result(runtime.session("ses_1")) == "undone"
    assert bank.asked == ["seat", "room", "free seat", "free room"]


async def test_a_step_that_started_while_another_tasks_error_was_on_its_way_still_fits(reopen, patient):
    bank, handled = Bank(), []

    async def body(context):
        async def fail():
            try:
                await bank.take(context, "car", OSError())
            finally:
                while "room" not in bank.asked:
                    await pause(0.005)

        async def book():
            await pause(0.2)
            await bank.take(context, "room", "hang")

        try:
            await gather(fail, book)
        except (OSError, tercet.EffectUnknown, ExceptionGroup):
            handled.append(True)
            await pause(600 * (len(handled) == 1))
            return await bank.take(context, "free")

    async with reopen(crash=True) as runtime:
        await patient.start(runtime, body)
        await eventually(lambda: handled)
    async with reopen() as runtime:
        assert await patient.result(runtime.session("ses_1")) == "free"
    assert bank.asked == ["car", "room", "free"]
