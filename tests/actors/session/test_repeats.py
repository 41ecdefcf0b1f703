"""A repeat meets the record: after a failed step, a stop or a revert, and across a tree."""

import dataclasses
import threading
import uuid

import pytest
import trio

import tercet
from support.agents import Hold, ask, call, data_of, tool_parts, transcript, until
from support.bodies import Bank, gather, on_both_loops
from support.stores import problems
from support.waiting import eventually, together


@pytest.fixture
def twice(reopen, patient):
    """The model makes a call, and makes it again. The body is told which of the two it runs for."""

    async def twice(body, *, stop_at=None):
        calls = []

        async def counted(context):
            calls.extend({context.call_id} - set(calls))
            return await body(context, len(calls) == 1)

        async with reopen() as runtime:
            session = await patient.start(runtime, counted)
            if stop_at:
                await stop_at(session)
                await session.interrupt()
            await session.wait()
            patient.stage.script = [call("work", amount=0)]
            await ask(session)
            assert await problems(runtime) == []
            return [part.output or part.error for part in await tool_parts(session)]

    return twice


@on_both_loops
@pytest.mark.parametrize("error", [ConnectionRefusedError(), TimeoutError()])
async def test_a_repeat_takes_over_the_steps_that_succeeded_and_the_keys_of_the_others(twice, error):
    bank = Bank()

    async def body(context, is_first):
        await bank.take(context, "pay")
        return await bank.take(context, "mail", error if is_first else None)

    first, second = await twice(body)
    assert (first.splitlines()[-1], second) == ("These steps had succeeded: 'pay'.", "mail")
    assert (bank.asked, bank.done) == (["pay", "mail", "mail"], ["pay", "mail"])


@pytest.mark.parametrize("error", [OSError(), tercet.ToolError("The mail is down.")])
@pytest.mark.parametrize("pays_back", [False, True])
async def test_a_steps_failure_that_is_worded_for_the_model_does_not_pay_twice(twice, error, pays_back):
    bank = Bank()

    async def body(context, is_first):
        await bank.take(context, "pay")
        try:
            return await bank.take(context, "mail", error if is_first else None)
        except Exception as caught:
            if pays_back:
                await bank.take(context, "pay back")
            if isinstance(caught, tercet.ToolError):
                raise
            raise tercet.ToolError("The mail is down.") from None

    first, second = await twice(body)
    assert (first.splitlines()[0], second) == ("The mail is down.", "mail")
    assert bank.asked == (["pay", "mail", "pay back", "pay", "mail"] if pays_back else ["pay", "mail", "mail"])


async def test_each_repeat_of_a_chain_goes_on_from_the_last(reopen, patient):
    bank = Bank()

    async def body(context):
        for label in "abc":
            await bank.take(context, label, None if label in bank.asked else OSError())
        return "through"

    async with reopen() as runtime:
        session = await patient.start(runtime, body)
        patient.stage.script += [call("work")] * 4
        await session.wait("msg_go")
        assert [part.status for part in await tool_parts(session)] == ["failed"] * 3 + ["succeeded"] * 2
    assert "".join(bank.done) == "abcabc" and "".join(bank.asked) == "aabbccabc"


async def test_a_failure_that_the_body_went_on_from_stays_and_a_signal_is_not_awaited_again(reopen, patient):
    bank = Bank()

    async def body(context):
        try:
            await bank.take(context, "card", ValueError())
        except ValueError:
            await bank.take(context, "voucher")
        parcel = await context.wait_for("parcel")
        await bank.take(context, "mail", None if context.repeats else OSError())
        return parcel

    async with reopen() as runtime:
        session = await patient.start(runtime, body)
        patient.stage.script.append(call("work"))
        await session.signal("parcel", "at the door")
        assert (await patient.result(session), bank.asked) == ("at the door", ["card", "voucher", "mail", "mail"])


@on_both_loops
async def test_the_step_that_ended_the_call_runs_again_though_another_task_went_on(twice):
    bank = Bank()

    async def body(context, is_first):
        async def attempt():
            try:
                await bank.take(context, "mail", OSError() if is_first else None)
            except OSError as error:
                return error

        [error] = await gather(attempt)
        await bank.take(context, "note")
        if error:
            raise error
        return "sent"

    assert ((await twice(body))[1], bank.asked) == ("sent", ["mail", "note", "mail"])


@pytest.mark.parametrize("ending", ["verdict", "undone"])
async def test_a_call_that_has_finished_by_itself_is_done_anew(twice, ending):
    bank = Bank()

    async def body(context, is_first):
        await bank.take(context, "pay")
        if is_first and ending == "verdict":
            raise tercet.ToolError("Out of stock.")
        try:
            await bank.take(context, "ship", OSError() if is_first else None)
        except OSError:
            await bank.take(context, "pay back")
            raise

    assert "'pay'" in (await twice(body))[0] and bank.done.count("pay") == 2


async def test_after_compensation_only_the_step_in_doubt_keeps_its_key(twice):
    bank = Bank()

    async def body(context, is_first):
        await bank.take(context, "hold")
        try:
            return await bank.take(context, "pay", "hang" if is_first else None)
        except tercet.Interrupted:
            await bank.take(context, "free")
            raise

    assert (await twice(body, stop_at=lambda _: eventually(lambda: "pay" in bank.asked)))[1] == "pay"
    assert (bank.asked, bank.done) == (["hold", "pay", "free", "hold", "pay"], ["hold", "pay", "free", "hold"])


@pytest.mark.parametrize("stopped_in", ["mail", "sleep"])
@pytest.mark.parametrize("given_as", ["argument", "closure"])
async def test_the_calls_own_key_is_new_once_what_it_paid_is_undone(twice, stopped_in, given_as):
    bank, keys = Bank(), []

    async def body(context, is_first):
        key = context.idempotency_key
        how = (keys.append, key) if given_as == "argument" else (lambda: keys.append(f"{key}:pay"),)
        await context.step("pay", *how)
        try:
            await bank.take(context, "mail", "hang" if is_first and stopped_in == "mail" else None)
            await context.sleep(600 * is_first)
        except tercet.Interrupted:
            await bank.take(context, "pay back")
            raise

    async def stop_at(session):
        await (eventually(lambda: "mail" in bank.asked) if stopped_in == "mail" else until(session, "tool.parked"))

    await twice(body, stop_at=stop_at)
    assert len(keys) == len(set(keys)) == 2


@pytest.mark.parametrize("form", [str, lambda key: str(uuid.uuid5(uuid.NAMESPACE_OID, key))], ids=["plain", "hashed"])
async def test_the_calls_own_key_stays_while_a_step_that_may_hold_it_is_in_doubt(twice, form):
    keys = []

    def pay(key):
        keys.append(key)
        if len(keys) == 1:
            raise TimeoutError

    async def body(context, is_first):
        await context.step("look up", int)
        try:
            await context.step("pay", pay, form(context.idempotency_key))
        except Exception:
            await context.step("log", str, context.idempotency_key)
            await context.step("tell staff", str, context.idempotency_key)
            raise

    await twice(body)
    assert len(keys) == 2 and len(set(keys)) == 1


async def test_a_stopped_calls_repeat_waits_again_and_does_not_pay_again(twice):
    bank = Bank()

    async def body(context, is_first):
        await bank.take(context, "pay")
        await context.sleep(600 * is_first)
        return await bank.take(context, "record")

    assert (await twice(body, stop_at=lambda session: until(session, "tool.parked")))[1] == "record"
    assert bank.asked == ["pay", "record"]


async def test_a_repeat_starts_only_the_children_that_did_not_answer(twice, patient):
    hold = Hold()
    patient.helper.default = lambda request: (
        hold if (task := request.messages[0].text) == "b" and not hold.reached.is_set() else task.upper()
    )

    async def body(context, is_first):
        return "".join(each.text for each in await context.run_agents("helper", ["a", "b", "c"]))

    async def two_have_answered(session):
        await until(session, "child.ended", after=(await until(session, "child.ended")).seq)
        await hold.reached.wait()

    assert (await twice(body, stop_at=two_have_answered))[1] == "ABC"
    assert sorted(prompts[0] for prompts in patient.helper.prompts) == ["a", "b", "b", "c"]


async def test_defaults_may_be_spelled_out_at_any_depth(host, stage):
    @dataclasses.dataclass
    class Line:
        price: float
        count: int = 1

    keys = []

    async def pay(lines: list[Line], context: tercet.ToolContext, currency: str = "EUR", note: str | None = None):
        keys.append(context.idempotency_key)
        raise TimeoutError

    stage.script = [
        call("pay", lines=[{"price": 2.0, "count": 1}], currency="EUR"),
        call("pay", lines=[{"price": 2}]),
        call("pay", note=None, lines=[{"price": 2}]),
        call("pay", lines=[{"price": 2, "count": 2}]),
    ]
    async with host.open([stage.agent(tools=[pay], permissions={})]) as session:
        await ask(session)
    assert keys[0] == keys[1] == keys[2] != keys[3]


@pytest.mark.parametrize("ending", [tercet.ModelError("authentication", "no such key"), "Paid."], ids=str)
async def test_what_a_child_did_is_on_offer_only_if_it_never_answered(reopen, patient, ending):
    patient.stage.script = [call("helper", task="Pay."), call("helper", task="Please pay.")]
    patient.helper.script = [call("effect", label="a"), ending, call("effect", label="a")]
    async with reopen() as runtime:
        await ask(runtime.session("ses_1"))
    assert len({each.idempotency_key for each in patient.helper.contexts}) == (2 if ending == "Paid." else 1)


@pytest.mark.parametrize(("tool", "keys"), [("effect", 1), ("repeatable", 2)])
async def test_an_edit_offers_the_keys_of_what_it_takes_back_and_tells_the_model(host, stage, tool, keys):
    stage.script = [call(tool, label="a"), "Paid.", call(tool, label="a")]
    async with host.open() as session:
        await ask(session, "Pay.", id="msg_1")
        for is_retry in (False, True):
            assert (await session.prompt("Pay now.", id="msg_2", replaces="msg_1")).duplicate == is_retry
        await session.wait("msg_2")
        assert (stage.prompts[-1], await problems(host.runtime)) == (["Pay now."], [])
    assert len({each.idempotency_key for each in stage.contexts}) == keys
    assert ('effect({"label":"a"}), which succeeded' in stage.requests[-1].messages[0].text) == (keys == 1)


async def test_a_revert_offers_what_the_children_did(reopen, patient):
    patient.stage.script = [call("helper", task="Pay."), "Paid.", call("helper", task="Pay it.")]
    patient.helper.script = [call("effect", label="a"), "Paid."] * 2
    async with reopen() as runtime:
        await ask(session := runtime.session("ses_1"), id="msg_1")
        await session.revert(before="msg_1")
        await ask(session)
    first, second = patient.helper.contexts
    assert (second.idempotency_key, second.repeats) == (first.idempotency_key, first.call_id)


def refunding(bank, error):
    """A body whose first shipment raises `error`, and which then refunds its payment."""

    async def body(context):
        await bank.take(context, "pay")
        try:
            await bank.take(context, "ship", None if "ship" in bank.asked else error())
        except error:
            await bank.take(context, "refund")
            raise

    return body


async def test_an_edit_does_not_offer_the_key_of_a_payment_that_was_refunded(reopen, patient):
    body = refunding(bank := Bank(), OSError)
    async with reopen() as runtime:
        await (session := await patient.start(runtime, body)).wait("msg_go")
        patient.stage.script = [call("work")]
        await ask(session, replaces="msg_go")
    assert bank.done == ["pay", "ship", "refund", "pay", "ship"]


async def test_an_edit_does_not_offer_a_refunded_key_although_a_person_called_the_call_a_success(reopen, patient):
    body = refunding(bank := Bank(), TimeoutError)
    async with reopen() as runtime:
        session = await patient.start(runtime, body, "both")
        await session.resolve_call((await until(session, "tool.parked")).data["call_id"], output="It went through")
        await session.wait("msg_go")
        patient.stage.script = [call("both")]
        await ask(session, replaces="msg_go")
    assert bank.done == ["pay", "ship", "refund", "pay", "ship"]


async def test_an_edit_offers_the_keys_of_the_attempt_that_stands(reopen, patient):
    body = refunding(bank := Bank(), TimeoutError)
    async with reopen() as runtime:
        await (session := await patient.start(runtime, body)).wait("msg_go")
        for options in ({"id": "msg_2"}, {"id": "msg_3", "replaces": "msg_2"}, {"replaces": "msg_3"}):
            patient.stage.script = [call("work")]
            await ask(session, **options)
        assert await problems(runtime) == []
    assert bank.done == ["pay", "ship", "refund", "pay"]
    assert bank.requests[3:] == bank.requests[3:5] * 3


async def test_a_refused_edit_changes_nothing(host, stage):
    async with host.open(max_pending_inputs=1) as session:
        await ask(session, "Hello", id="msg_1")
        await session.prompt("later", resume=False)
        for text, options, error in [
            (" ", {}, tercet.InvalidParams),
            ("Hi", {"id": "msg_1"}, tercet.Conflict),
            ("Hi", {}, tercet.LimitExceeded),
        ]:
            with pytest.raises(error):
                await session.prompt(text, replaces="msg_1", **options)
        assert await transcript(session) == [("user", "Hello"), ("assistant", "done")]


@pytest.mark.parametrize(("tool", "runs"), [("effect", 1), ("repeatable", 2)])
async def test_regenerate_keeps_the_calls_that_had_effects(host, stage, tool, runs):
    stage.default = lambda request: call(tool, label="a") if request.messages[-1].role == "user" else "Again."
    stage.script = [call(tool, label="a"), "Paid."]
    async with host.open([stage.agent(max_steps=2)]) as session:
        await ask(session, "Pay.")
        await session.regenerate()
        assert ((await session.wait()).text, len(stage.effects)) == ("Again.", runs)
        assert await transcript(session) == [("user", "Pay."), ("assistant", ""), ("assistant", "Again.")]
        assert await problems(host.runtime) == []


async def test_two_regenerates_at_once_stop_the_work_and_leave_one_answer(host, stage):
    stage.script = ["One.", hold := Hold()]
    async with host.open() as session:
        await ask(session, "First", id="msg_1")
        await session.prompt("Second")
        await hold.reached.wait()
        results = await together(*[lambda: session.regenerate("msg_1")] * 2)
        await session.wait()
        assert [type(each) for each in results] == [tercet.Session] * 2
        assert await transcript(session) == [("user", "First"), ("assistant", "done")]


async def test_a_call_waits_for_the_abandoned_thread_of_the_one_before(host, stage):
    release, prices = threading.Event(), []

    @tercet.tool(timeout=0.1)
    def set_price(cents: int):
        release.wait(20 * (cents == 100))
        prices.append(cents)

    def let_go(request):
        release.set()
        return call("set_price", cents=300)

    stage.script = [call("set_price", cents=100), call("set_price", cents=200), let_go]
    async with host.open([stage.agent(tools=[set_price], permissions={})]) as session:
        await ask(session)
        assert (await tool_parts(session))[1].error.startswith("Not run: an earlier call of set_price is still")
    assert prices == [100, 300]


async def test_a_repeat_asks_a_person_when_nobody_knows_whether_the_refund_went_through(reopen, patient):
    bank = Bank()

    async def body(context):
        await bank.take(context, "pay")
        try:
            if "refund" not in bank.asked:
                await context.wait_for("packed")
        except tercet.Interrupted:
            await bank.take(context, "refund", TimeoutError())
        await bank.take(context, "ship")

    async with reopen() as runtime:
        await until(session := await patient.start(runtime, body), "tool.parked")
        await session.interrupt()
        patient.stage.script = [call("work")]
        await session.prompt("again")
        parked = (await until(session, "tool.parked", kind="code")).data
        assert "'refund', which may have undone those before it" in parked["request"]
        assert bank.asked == ["pay", "refund"]
        await session.resolve_call(parked["call_id"], retry=True)
        await session.wait()
    assert bank.asked == ["pay", "refund", "ship"]


async def test_a_repeat_asks_that_too_when_the_stop_came_in_the_last_step(reopen, patient):
    bank = Bank()

    async def body(context):
        await bank.take(context, "pay")
        try:
            await bank.take(context, "ship", None if context.repeats else "hang")
        except tercet.Interrupted:
            await bank.take(context, "refund", TimeoutError())
            raise

    async with reopen() as runtime:
        session = await patient.start(runtime, body)
        await eventually(lambda: "ship" in bank.asked)
        await session.interrupt()
        patient.stage.script = [call("work")]
        await session.prompt("again")
        assert "'refund', which may have undone" in (await until(session, "tool.parked", kind="code")).data["request"]
    assert bank.asked == ["pay", "ship", "refund"]


async def test_a_repeat_finishes_a_refund_that_an_errors_handler_left_in_doubt(reopen, patient):
    bank = Bank()

    async def body(context):
        await bank.take(context, "pay")
        try:
            await bank.take(context, "ship", None if "refund" in bank.asked else OSError())
        except OSError:
            await bank.take(context, "refund", None if context.repeats else TimeoutError())
            raise

    async with reopen() as runtime:
        session = await patient.start(runtime, body)
        patient.stage.script += [call("work")] * 2
        await session.wait("msg_go")
        assert [part.status for part in await tool_parts(session)] == ["failed", "failed", "succeeded"]
    assert bank.asked == ["pay", "ship", "refund", "refund", "pay", "ship"]
    assert bank.done == ["pay", "ship", "refund", "pay", "ship"]


async def test_a_repeat_does_not_succeed_past_a_step_in_doubt(reopen, patient):
    bank = Bank()

    async def body(context):
        await bank.take(context, "pay")
        try:
            return 1 / bool(context.repeats)
        except ZeroDivisionError:
            await bank.take(context, "refund", TimeoutError())

    async with reopen() as runtime:
        await (session := await patient.start(runtime, body)).wait()
        patient.stage.script = [call("work")]
        await session.prompt("again")
        assert "'refund'" in (await until(session, "tool.parked", kind="code")).data["request"]


async def test_an_old_doubt_does_not_keep_the_key_of_a_later_payment_that_was_undone(reopen, patient):
    bank, keys = Bank(), []

    async def body(context):
        await context.step("pay", keys.append, context.idempotency_key)
        try:
            await bank.take(context, "pack", OSError() if len(keys) == 2 else None)
            await bank.take(context, "ship", TimeoutError() if len(keys) == 1 else None)
        except OSError:
            await bank.take(context, "refund")
            raise

    async with reopen() as runtime:
        session = await patient.start(runtime, body)
        patient.stage.script += [call("work")] * 2
        await session.wait("msg_go")
    assert len(set(keys)) == 3


async def test_every_failed_repeat_of_a_reverted_payment_says_that_it_may_stand(reopen, patient):
    bank = Bank()
    async with reopen() as runtime:
        session = await patient.start(runtime, lambda context: bank.take(context, "pay", bank.asked and OSError()))
        await session.wait("msg_go")
        patient.stage.script = [call("work"), call("work")]
        await ask(session, replaces="msg_go")
        assert [each.get("unknown") for each in await data_of(session, "tool.failed")] == [True, True]
    assert bank.done == ["pay"]


async def test_of_two_repeats_that_wait_for_approval_only_the_first_to_start_runs(reopen, patient):
    helper = patient.helper.agent(name="helper", permissions={"effect": "ask"})
    patient.stage.script = [call("helper", task="Pay."), "Paid.", [call("helper", task=each) for each in "ab"]]
    patient.helper.script = [call("effect", label="a"), "Paid.", *[call("effect", label="a")] * 2]

    async def approve(count):
        while len(requests := await runtime.permission_requests()) < count:
            await trio.sleep(0.01)
        for request in requests:
            await runtime.reply_permission(request.id, "once")
        await session.wait()
        return [part.error or "ran" for each in requests for part in await tool_parts(runtime.session(each.session_id))]

    async with reopen(agents=[patient.agent(tools=[helper.as_tool()])]) as runtime:
        await (session := runtime.session("ses_1")).prompt("go", id="msg_1")
        await approve(1)
        await session.prompt("go on", replaces="msg_1")
        assert sorted(each[:7] for each in await approve(2)) == ["Not run", "ran"]
    first, second = patient.helper.contexts
    assert second.idempotency_key == first.idempotency_key


async def test_a_repeat_does_not_run_while_the_call_that_it_repeats_is_still_open(reopen, patient):
    bank, runs = Bank(), set()

    async def body(context):
        runs.add(context.call_id)
        await bank.take(context, "pay")
        await bank.take(context, "mail", OSError() if len(runs) == 1 else None)
        if context.session_id != "ses_1":
            await context.wait_for("read")

    patient.body, patient.stage.script = body, [call("work"), "Failed.", call("helper", task="Hello.")]
    async with reopen() as runtime:
        await ask(session := runtime.session("ses_1"))
        await ask(session, id="msg_2")
        [child] = (await runtime.list_sessions(parent="ses_1")).sessions
        patient.helper.script = [call("work")]
        await runtime.session(child.id).prompt("Try it again.")
        await until(runtime.session(child.id), "tool.parked")
        patient.stage.script = [call("work")]
        await ask(session, replaces="msg_2")
        assert "is still at work" in (await tool_parts(session))[-1].error
        await runtime.session(child.id).signal("read")
        await runtime.session(child.id).wait()
        patient.stage.script = [call("work")]
        await ask(session)
        assert (await tool_parts(session))[-1].status == "succeeded" and await problems(runtime) == []
    assert bank.done == ["pay", "mail"]


@pytest.mark.parametrize("ending", ["hang", TimeoutError()], ids=["cut off", "timed out"])
async def test_a_step_stays_in_doubt_if_a_hook_fails_the_call_after_a_crash(reopen, patient, ending):
    class Broken:
        async def around_call(self, call, context, proceed):
            raise ValueError("the hook broke")

    async def body(context):
        try:
            await bank.take(context, "pay", ending)
        except TimeoutError:
            await trio.sleep_forever()

    bank = Bank()
    async with reopen(crash=True) as runtime:
        session = await patient.start(runtime, body)
        await (eventually(lambda: bank.asked) if ending == "hang" else until(session, "tool.step_ended"))
    async with reopen(agents=[patient.agent(hooks=[Broken()])]) as runtime:
        await (session := runtime.session("ses_1")).wait("msg_go")
        assert (await data_of(session, "tool.failed"))[0]["unknown"]
