"""The chat routes as people use them: late answers, edits at once, stops, deploys and long chats."""

import base64
import json
import random
import tracemalloc

import httpx2
import pytest
import trio

import tercet
from support.agents import call, transcript
from support.web import CutOff, Web, by_name, first, kinds, says, text_of
from tercet.gateway.front_ends.answers import TOO_LATE
from tercet.runtime.backend import Backend

USER = {"Authorization": "Bearer user-one"}
REGENERATE = {"trigger": "regenerate-message"}


@tercet.tool(background=True)
async def later() -> str:
    """Runs in the background, once it is approved."""
    return "did it later"


@pytest.fixture
async def web(open_site, stage, patient, monkeypatch):
    monkeypatch.setattr("tercet.actors.session.machine.actions.FIRST_RETRY_SECONDS", 0)
    monkeypatch.setattr("tercet.gateway.front_ends.pauses.PATIENCE_SECONDS", 0.2)
    tools = [*stage.agent().tools, *patient.agent().tools, later]
    agent = stage.agent(tools=tools, permissions={"guarded": "ask", "forbidden": "deny", "later": "ask"})
    async with (
        open_site([agent], authenticate=by_name) as site,
        httpx2.AsyncClient(base_url=site.gateway.url.replace("ws:", "http:"), timeout=30) as http,
    ):
        yield Web(site, http)


@pytest.fixture
def verbs(monkeypatch):
    """Each verb that is called, with the size of the page that it gave."""
    called, real = [], Backend.call

    async def spy(self, verb, params):
        result = await real(self, verb, params)
        called.append((verb.name, len(getattr(result, "events", getattr(result, "messages", ())))))
        return result

    monkeypatch.setattr(Backend, "call", spy)
    return called


def ask(context, **options):
    return context.wait_for("colour", request="Which?", from_user=True, **options)


def answers(call_id, value):
    part = {"type": "tool-work", "toolCallId": call_id, "state": "output-available", "output": value}
    return {"id": "a", "role": "assistant", "parts": [part]}


def questions(events):
    return [each["toolCallId"] for each in events if each.get("providerExecuted") is False]


async def until_waits(web, count):
    while len(waits := await web.site.runtime.waits()) != count:
        await trio.sleep(0.01)
    return waits


@pytest.mark.parametrize("asker", ["parent", "child"])
async def test_an_answer_reaches_its_own_question_once_and_another_is_too_late(web, stage, patient, asker):
    given = []

    async def body(context):
        given.append((context.call_id, await ask(context)))

    patient.body, both = body, [[call("work", amount=1), call("work", amount=2)]]
    stage.script, patient.helper.script = (both, []) if asker == "parent" else ([call("helper", task="x")], both)
    await web.chat(says("go"))
    while len(asked := questions(await web.events("GET", "ai-sdk/default/x7/stream"))) < 2:
        pass
    for _ in range(2):
        assert TOO_LATE not in text_of(await web.chat(answers(asked[1], "blue")))
    assert TOO_LATE in text_of(await web.chat(answers(asked[1], "red")))
    assert text_of(await web.chat(answers(asked[0], "green"))) == "done"
    assert sorted(given) == sorted([(asked[1], "blue"), (asked[0], "green")])


async def test_a_message_does_not_decline_what_its_own_turn_asks_for(web, stage, monkeypatch):
    real = Backend.call

    async def slow_to_acknowledge(self, verb, params):
        result = await real(self, verb, params)
        if verb.name == "session.prompt":
            await until_waits(web, 1)
        return result

    stage.script = ["first", call("guarded", label="a")]
    await web.chat(says("go"))
    monkeypatch.setattr(Backend, "call", slow_to_acknowledge)
    assert first(await web.chat(says("edited")), "tool-approval-request")
    assert [each.tool for each in await web.site.runtime.permission_requests()] == ["guarded"]


@pytest.mark.parametrize("asker", ["parent", "child"])
async def test_a_message_declines_what_holds_it_up_and_nothing_in_the_background(web, stage, patient, asker):
    asks = call("guarded", label="a")
    stage.script = [[call("later"), asks if asker == "parent" else call("helper", task="x")]]
    patient.helper.script = [asks]
    await web.chat(says("go"))
    while [each.kind for each in await web.site.runtime.waits()].count("approval") < 2:
        await trio.sleep(0.01)
    await web.chat(says("no, not that", "m2"))
    await (await web.session()).wait()
    assert [each.tool for each in await web.site.runtime.permission_requests()] == ["later"]
    assert stage.effects == patient.helper.effects == []


async def test_a_turn_pauses_for_its_own_approval_and_for_none_in_the_background(web, stage, patient):
    stage.script, patient.helper.script = (
        [call("later"), "asked", call("helper", task="x")],
        [call("guarded", label="a")],
    )
    await web.chat(says("refund"))
    await until_waits(web, 1)
    [interrupt] = (await web.run(says("escalate", "m2")))[-1]["outcome"]["interrupts"]
    requests = {each.id: each.tool for each in await web.site.runtime.permission_requests()}
    assert (requests[interrupt["id"]], len(requests)) == ("guarded", 2)


async def test_a_resume_replaces_the_answer_to_a_background_result_that_a_reload_has(web, stage):
    stage.script = [call("later"), "asked", "heard"]
    await web.chat(says("refund"))
    [wait] = await until_waits(web, 1)
    await web.site.runtime.reply_permission(wait.name, "once")
    while stage.script:
        await trio.sleep(0.01)
    resumed = await web.events("GET", "ai-sdk/default/x7/stream")
    last = (await web.http.get("ai-sdk/default/x7/messages", headers=USER)).json()[-1]
    texts = [part["text"] for part in last["parts"] if part["type"] == "text"]
    assert (last["id"], texts) == (first(resumed, "start")["messageId"], [text_of(resumed)]) and texts == ["heard"]


async def test_an_answer_on_an_earlier_message_is_too_late_and_replays_nothing(web, stage):
    stage.script = [call("guarded", label="a")]
    asked = first(await web.chat(says("go")), "tool-approval-request")
    await web.chat(says("no", "m2"))
    part = {"type": "tool-guarded", "toolCallId": asked["toolCallId"], "state": "approval-responded"}
    old = {
        "id": "a1",
        "role": "assistant",
        "parts": [part | {"approval": {"id": asked["approvalId"], "approved": True}}],
    }
    last = {"id": "a2", "role": "assistant", "parts": [{"type": "text", "text": "done"}]}
    events = await web.chat(says("go"), old, says("no", "m2"), last, messageId="a1")
    assert (text_of(events).strip(), events[-1]["type"], stage.effects) == (f"*({TOO_LATE})*", "finish", [])
    assert first(events, "tool-output-error")["toolCallId"] == asked["toolCallId"]


async def test_answers_after_a_stop_are_too_late_in_ag_ui(web, stage, patient):
    patient.body, stage.script = ask, [[call("guarded", label="a"), call("work")]]
    approval, question = (await web.run(says("go")))[-1]["outcome"]["interrupts"]
    await (await web.session()).interrupt()
    for id, payload in [(approval["id"], {"approved": True}), (question["id"], "blue")]:
        resume = [{"interruptId": id, "status": "resolved", "payload": payload}]
        assert TOO_LATE in text_of(await web.run(says("go"), run=id, resume=resume))
    assert stage.effects == []


@pytest.mark.parametrize("id", ["m1", "msg_" + "b" * 120])
async def test_regenerate_keeps_effects_and_every_replay_has_only_the_last_answer(web, stage, id):
    stage.script = [call("effect", label="a"), "one", "two", "three", "edited", "again"]
    await web.chat(says("pay", id))
    for text in ("two", "three"):
        events = await web.chat(says("pay", id), **REGENERATE)
        assert (text_of(events), kinds(events).count("start-step")) == (text, 2)
        assert first(events, "tool-output-available")
    assert await web.events("GET", "ai-sdk/default/x7/stream") == events == await web.chat(says("pay", id))
    assert text_of(await web.chat(says("wait", id))) == "edited"
    reloaded = (await web.http.get("ai-sdk/default/x7/messages", headers=USER)).json()[0]["id"]
    assert text_of(await web.chat(says("no", reloaded))) == "again"
    assert (await transcript(await web.session()))[1:] == [("user", "no"), ("assistant", "again")]
    assert stage.effects == ["a"]


async def test_regenerate_after_a_stop_or_a_failure_goes_past_it(web, stage):
    stage.script = [call("effect", label="a"), tercet.ModelError("quota", "no credit"), "paid"]
    assert (await web.chat(says("pay")))[-1]["type"] == "error"
    assert text_of(await web.chat(says("pay"), **REGENERATE)) == "paid"
    stage.script = [call("guarded", label="b"), "fine"]
    await web.chat(says("more", "m2"))
    await (await web.session()).interrupt()
    assert text_of(await web.chat(says("more", "m2"), **REGENERATE)) == "fine" and stage.effects == ["a"]


@pytest.mark.parametrize("texts", ["aaa", "bbb", "bcd", "abc"])
async def test_edits_and_regenerations_at_once_leave_one_whole_turn(web, texts):
    await web.chat(says("a"))
    async with trio.open_nursery() as nursery:
        for text in texts:
            nursery.start_soon(lambda text=text: web.chat(says(text), **(REGENERATE if text == "a" else {})))
    await (session := await web.session()).wait()
    assert await transcript(session) in [[("user", text), ("assistant", "done")] for text in texts]


async def test_a_refused_edit_leaves_the_history_and_another_file_is_an_edit(web, stage):
    def file(text):
        return {"type": "file", "url": f"data:text/plain;base64,{base64.b64encode(text).decode()}"}

    stage.script = ["one", "two"]
    await web.chat(says("a", "m1", file(b"x")))
    refused = await web.http.post("ai-sdk/default", json={"id": "x7", "messages": [says(" ")]}, headers=USER)
    assert (refused.status_code, len(await transcript(await web.session()))) == (400, 2)
    assert [text_of(await web.chat(says("a", "m1", file(each)))) for each in (b"x", b"y")] == ["one", "two"]


async def test_a_stop_that_a_call_outlasts_ends_the_stream_with_the_reason(web, stage, patient):
    patient.body, stage.script = lambda context: context.wait_for("parcel"), [call("firm")]
    async with web.started("tool-input-available") as lines:
        await until_waits(web, 1)
        stopped = (await web.http.post("ai-sdk/default/x7/stop", headers=USER)).json()
        assert "firm waits for a signal" in stopped["waiting"]
        assert stopped["waiting"] in "".join([line async for line in lines])
    await (await web.session()).signal("parcel")
    assert (await web.events("GET", "ai-sdk/default/x7/stream"))[-1] == {"type": "finish", "finishReason": "other"}


async def test_a_call_whose_code_has_changed_ends_the_stream_with_the_reason(web, stage, patient):
    async def body(context, step="pay"):
        await context.step(step, lambda: None)
        await ask(context)

    patient.body, stage.script = body, [call("work")]
    [asked] = questions(await web.chat(says("go")))
    patient.body = lambda context: body(context, "charge")
    assert "work waits for the operator" in (await web.chat(answers(asked, "blue")))[-1]["errorText"]
    assert (await web.run())[-1]["code"] == "waiting"


async def test_a_parked_stream_reads_nothing_and_hears_of_a_childs_question(web, stage, patient, verbs):
    async def body(context):
        await context.wait_for("parcel")
        await ask(context)

    patient.body, stage.script, patient.helper.script = body, [call("helper", task="x")], [call("work")]
    async with web.started("tool-input-available") as lines:
        waits = await until_waits(web, 2)
        while verbs:
            verbs.clear()
            await trio.sleep(0.6)
        await web.site.runtime.session(waits[1].session_id).signal("parcel")
        assert '"providerExecuted":false' in "".join([line async for line in lines])


async def test_a_turn_on_a_long_chat_reads_only_its_end(web, verbs):
    await web.chat(says("first"))
    session = await web.session()
    for number in range(60):
        await session.wait((await session.prompt(str(number))).id)
    verbs.clear()
    await web.chat(says("a", "m2"))
    await web.chat(says("a", "m2"), **REGENERATE)
    await web.chat(says("b", "m2"))
    await web.run(says("c", "m3"))
    assert sum(size for _, size in verbs) < 150 < (await session.get()).seq


@pytest.mark.parametrize("protocol", ["chat", "run"])
async def test_all_new_messages_are_taken_and_a_bad_one_does_not_end_the_chat(web, stage, protocol):
    messages = [says("a"), says(" ", "m2"), says("c", "m3")]
    for _ in range(2):
        assert text_of(await getattr(web, protocol)(*messages)) == "done"
    [(one, two, three)] = stage.prompts
    assert (one, "refused" in two, three) == ("a", True, "c")


async def test_a_failed_steps_reasoning_leaves_an_ag_ui_page(web, stage):
    def fail(request):
        request.live.reasoning("wrong")
        return CutOff("")

    stage.script = [fail]
    snapshot = first(await web.run(says("go")), "MESSAGES_SNAPSHOT")["messages"]
    assert [(each["role"], each["content"]) for each in snapshot] == [("user", "go"), ("reasoning", "")]


async def test_version_6_of_the_ai_sdk_is_sent_no_reset(web, stage):
    stage.script = [tercet.ModelError("server", "lost"), "one", CutOff("half"), "two"]
    assert "reset-step" not in kinds(await web.chat(says("go")))
    web.http.headers["X-AI-SDK-Version"] = "6"
    events = await web.chat(says("go", "m2"))
    assert "reset-step" not in kinds(events) and text_of(events).endswith("is discarded.)*\n\ntwo")


async def test_a_denial_reloads_as_one(web, stage):
    stage.script = [call("guarded", label="a")]
    asked = first(await web.chat(says("go")), "tool-approval-request")
    await web.site.runtime.reply_permission(asked["approvalId"], "reject", message="Too dear")
    await (await web.session()).wait()
    part = (await web.http.get("ai-sdk/default/x7/messages", headers=USER)).json()[1]["parts"][1]
    assert part["state"] == "output-denied"
    assert part["approval"] == {"id": asked["approvalId"], "approved": False, "reason": "Too dear"}


@pytest.mark.parametrize("way", ["port", "uvicorn"])
async def test_a_chats_id_is_decoded_once(web):
    for id, *paths in [("a%41", "a%2541"), ("a/b", "a%2Fb", "a/b"), ("é ?", "%C3%A9%20%3F")]:
        await web.chat(says(id), id=id)
        for path in paths:
            stored = (await web.http.get(f"ai-sdk/default/{path}/messages", headers=USER)).json()
            assert stored[0]["parts"] == [{"type": "text", "text": id}]


@pytest.mark.parametrize("route", ["ai-sdk", "ag-ui"])
async def test_bodies_have_the_limits_of_rpc(web, route):
    for value, status, cause in [
        ("[" * 150 + "]" * 150, 413, "the body is nested"),
        ("[" * 5000 + "]" * 5000, 413, "the body is nested"),
        (f"[{'{},' * 300_000}1]", 413, "JSON values"),
        (str(2**70), 400, "64 bits"),
        ("1e999", 400, "inf"),
        ('"\\ud800"', 400, "the body"),
        ("NaN", 400, "not JSON"),
    ]:
        body = f'{{"id": "a", "threadId": "a", "runId": "r", "messages": [{{"x": {value}}}]}}'
        response = await web.http.post(f"{route}/default", content=body, headers=USER)
        assert (response.status_code, cause in response.text) == (status, True), response.text


@pytest.mark.parametrize("route", ["ai-sdk", "ag-ui"])
async def test_any_body_is_refused_or_answered_to_the_end(web, route):
    chance = random.Random(route)
    odd = [None, True, -1, 2**63, 0.5, "", " ", "\0", "é" * 300, "per_x", "msg_:again-", "tool", "user", [], {}, [{}]]
    odd += ["a" * 30_000, [{}] * 3000, json.loads("[" * 60 + "]" * 60)]

    def mutated(value):
        if chance.random() < 0.03:
            return chance.choice(odd)
        if isinstance(value, dict):
            return {key: mutated(item) for key, item in value.items() if chance.random() > 0.02}
        return list(map(mutated, value)) if isinstance(value, list) else value

    approval = {"state": "approval-responded", "approval": {"id": "per_1", "approved": True}}
    made = answers("call_1", "x") | {"toolCalls": [{"id": "call_1"}]}
    made["parts"].append(made["parts"][0] | approval)
    result = {"id": "t", "role": "tool", "toolCallId": "call_1", "content": "x"}
    resume = [{"interruptId": id, "status": "resolved", "payload": {"approved": True}} for id in ("per_1", "call_1")]
    page = {"tools": [{"name": "t"}], "context": [{"description": "d", "value": "v"}], "resume": resume}
    for number in range(150):
        messages = chance.choices([says("a"), says("b"), says("c", f"m{number}"), made, result], k=chance.randrange(4))
        body = mutated({"id": "a", "threadId": "a", "runId": str(number), "messages": messages, **page})
        tracemalloc.start()
        try:
            response = await web.http.post(f"{route}/default", content=json.dumps(body), headers=USER)
            _, peak = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
        assert peak < 2**24, body
        is_whole = any(end in response.text for end in ('"finish"', "RUN_FINISHED"))
        assert response.status_code in (400, 404, 413) or is_whole, (body, response.text)
