"""Children, and what follows the tree."""

import json

import pytest

import tercet
from support.agents import Hold, ask, call, family, tool_parts, until
from support.waiting import eventually, together


def answer(text, tokens):
    return tercet.Answer((tercet.TextPart(text),), usage=tercet.Usage(tokens, 0))


async def test_calls_of_a_subagent_run_together_and_give_its_answer_or_its_failure(sessions, patient):
    holds = {"a": Hold(answer("about a", 5)), "b": Hold(tercet.ModelError("authentication", "no key"))}
    patient.helper.default = lambda request: holds[request.messages[-1].text]
    patient.stage.script = [[call("helper", task=task) for task in holds], answer("done", 2)]
    session = await sessions.create_session(agent="patient", owner="one", metadata={"plan": "gold"})
    receipt = await session.prompt("go")
    for hold in holds.values():
        await hold.reached.wait()
    await until(session, "status", status="waiting")
    assert (await session.get()).waiting_for == ("child",)
    for hold in holds.values():
        hold.release()
    await session.wait(receipt.id)
    assert [part.output or part.error for part in await tool_parts(session)] == [
        "about a",
        "The agent failed: The work failed (authentication). The operator can see the details",
    ]
    children, view = await sessions.list_sessions(parent=session.id), await session.get()
    assert [(each.agent, each.owner, each.metadata) for each in children] == [("helper", "one", {"plan": "gold"})] * 2
    assert (view.usage.input_tokens, view.total_usage.input_tokens) == (2, 7)


async def test_outcomes_come_in_the_order_of_the_tasks(sessions, patient):
    async def body(context):
        return [outcome.text for outcome in await context.run_agents("helper", ["slow", "quick"])]

    slow = Hold("first")
    patient.helper.default = lambda request: slow if request.messages[-1].text == "slow" else "second"
    session = await patient.start(sessions, body)
    await until(session, "child.ended")
    slow.release()
    assert json.loads(await patient.result(session)) == ["first", "second"]


async def test_a_parent_lists_its_childs_request(sessions, patient):
    patient.helper.script = [call("guarded", label="a")]
    session = await patient.start(sessions, lambda context: context.run_agent("helper", "pay"))
    child_id = (await until(session, "child.started")).data["child_id"]
    await eventually(lambda: patient.helper.requests)
    await until(sessions.session(child_id), "permission.asked")
    [request] = await sessions.permission_requests(session.id)
    await sessions.reply_permission(request.id, "once")
    assert '"completed"' in await patient.result(session)
    assert (request.session_id, patient.helper.effects) == (child_id, ["a"])


@pytest.mark.parametrize("verb", ["interrupt", "delete"])
async def test_an_interrupt_or_a_deletion_reaches_a_grandchild(sessions, patient, verb):
    patient.helper.script = [call("work"), hold := Hold()]
    session = await patient.start(sessions, lambda context: context.run_agent("helper", "go deeper"))
    await hold.reached.wait()
    reads = [sessions.session(each.id).get for each in await family(sessions)]
    await getattr(session, verb)()
    await hold.cancelled.wait()
    left = [getattr(each, "status", None) or each.type for each in await together(*reads)]
    assert (left, list(await sessions.waits())) == (["idle" if verb == "interrupt" else "not_found"] * 3, [])


@pytest.mark.parametrize(("verb", "told"), [("interrupt", "was interrupted"), ("delete", "before it answered")])
async def test_a_parent_goes_on_when_its_child_is_stopped(sessions, patient, verb, told):
    patient.stage.script, patient.helper.script = [call("helper", task="a")], [hold := Hold()]
    session = await sessions.create_session(agent="patient")
    receipt = await session.prompt("go")
    await hold.reached.wait()
    [child] = await sessions.list_sessions(parent=session.id)
    await getattr(sessions.session(child.id), verb)()
    assert (await session.wait(receipt.id)).text == "done"
    assert told in (await tool_parts(session))[0].error


async def test_what_a_child_spends_later_still_counts(sessions, patient):
    patient.helper.default = answer("so", 3)
    session = await patient.start(sessions, lambda context: context.run_agent("helper", "a"))
    await patient.result(session)
    [child] = await sessions.list_sessions(parent=session.id)
    await ask(sessions.session(child.id), "and?")
    await until(session, "child.spent")
    assert (await session.get()).total_usage.input_tokens == 6
