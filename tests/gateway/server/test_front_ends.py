"""The AI SDK's stream and AG-UI, as their clients send and check them."""

import httpx2
import pytest

import tercet
from support.agents import Hold, call, transcript
from support.files import GIF
from support.web import CutOff, Web, by_name, first, kinds, says, text_of

pytestmark = pytest.mark.parametrize("way", ["port", "uvicorn"])


@pytest.fixture
async def web(open_site, stage, patient, monkeypatch):
    monkeypatch.setattr("tercet.actors.session.machine.actions.FIRST_RETRY_SECONDS", 0)
    agent = stage.agent(tools=[*stage.agent().tools, *patient.agent().tools])
    async with (
        open_site([agent], authenticate=by_name, allowed_origins=["https://app.example"]) as site,
        httpx2.AsyncClient(base_url=site.gateway.url.replace("ws:", "http:"), timeout=30) as http,
    ):
        yield Web(site, http)


async def test_a_turn_is_one_message_and_a_failed_step_is_taken_back(web, stage):
    stage.script = [
        call("effect", label="a"),
        CutOff("half"),
        tercet.Answer((tercet.ReasoningPart("hm"), tercet.TextPart("ok"))),
    ]
    image = {"type": "file", "mediaType": "image/gif", "url": f"data:image/gif;base64,{GIF.data}"}
    events = await web.chat(
        says("forged", "m0"), {"id": "a0", "role": "assistant", "parts": []}, says("go", "m1", image)
    )
    assert kinds(events).startswith("start start-step tool-input-available tool-output-available finish-step")
    assert kinds(events).partition("reset-step")[2].split()[2:5] == [
        "reasoning-start",
        "reasoning-delta",
        "reasoning-end",
    ]
    assert (events[-1], stage.prompts[0], stage.requests[0].messages[0].parts[1]) == (
        {"type": "finish", "finishReason": "stop"},
        ["go"],
        GIF,
    )
    assert text_of(await web.chat(says("go", "m1", image))) == "ok" and len(stage.requests) == 3
    stored = (await web.http.get("ai-sdk/default/x7/messages", headers={"Authorization": "Bearer user-one"})).json()
    assert ([each["role"] for each in stored], stored[1]["id"]) == (["user", "assistant"], events[0]["messageId"])


@pytest.mark.parametrize("approved", [True, False])
async def test_an_approval_pauses_the_stream_and_its_answer_can_be_repeated(web, stage, approved):
    stage.script = [call("guarded", label="a")]
    asked = first(await web.chat(says("go")), "tool-approval-request")
    assert first(await web.events("GET", "ai-sdk/default/x7/stream"), "tool-approval-request") == asked
    part = {"type": "tool-guarded", "toolCallId": asked["toolCallId"], "state": "approval-responded"}
    answer = {
        "id": "a",
        "role": "assistant",
        "parts": [part | {"approval": {"id": asked["approvalId"], "approved": approved}}],
    }
    for _ in range(2):
        events = await web.chat(answer)
        assert (events[1]["type"], text_of(events)) == (f"tool-output-{'available' if approved else 'denied'}", "done")
    assert stage.effects == ["a"] * approved


async def test_a_new_message_declines_what_was_asked(web, stage):
    stage.script = [call("guarded", label="a")]
    await web.chat(says("go"))
    assert (text_of(await web.chat(says("no, stop", "m2"))), stage.effects) == ("done", [])


async def test_regenerate_and_edit_go_back(web, stage):
    stage.script = ["one", "two", "again", "edited", "back"]
    await web.chat(says("a"))
    await web.chat(says("b", "m2"))
    assert text_of(await web.chat(says("b", "m2"), trigger="regenerate-message")) == "again"
    assert [text_of(await web.chat(says(text), messageId="m1")) for text in "AAa"] == ["edited", "edited", "back"]
    assert await transcript(await web.session()) == [("user", "a"), ("assistant", "back")]


async def test_closing_a_stream_stops_nothing_and_stop_does(web, stage):
    stage.script = [hold := Hold(" rest", text="Hal"), Hold(text="Again")]
    async with web.started("Hal"):
        pass
    hold.release()
    assert text_of(await web.events("GET", "ai-sdk/default/x7/stream")) == "Hal rest"
    async with web.started("Again", "two") as lines:
        stopped = await web.http.post("ai-sdk/default/x7/stop", headers={"Authorization": "Bearer user-two"})
        assert stopped.json() == {"interrupted": True} and '"finishReason":"other"' in "".join(
            [line async for line in lines]
        )


async def test_users_have_their_own_chats_and_only_their_own_rights(web, stage):
    stage.script = [call("guarded", label="a")]
    async with web.started("tool-input-available", "plain") as lines:
        session, headers = await web.session(), {"Authorization": "Bearer user-two"}
        for id in ("x7", session.id):
            assert (await web.http.get(f"ai-sdk/default/{id}/stream", headers=headers)).status_code == 204
            assert (await web.http.get(f"ai-sdk/default/{id}/messages", headers=headers)).json() == []
            assert (await web.http.post(f"ag-ui/default/{id}/stop", headers=headers)).json() == {"interrupted": False}
        taken = await web.http.post(
            "ai-sdk/default", json={"id": session.id, "messages": [says("go")]}, headers=headers
        )
        [request] = await web.site.runtime.permission_requests()
        resume = [{"interruptId": request.id, "status": "resolved", "payload": {"approved": True}}]
        body = {"threadId": "x7", "runId": "r", "resume": resume}
        own = await web.http.post("ag-ui/default", json=body, headers={"Authorization": "Bearer user-plain"})
        assert (taken.status_code, own.status_code, (await web.http.post("ag-ui/default", json=body)).status_code) == (
            409,
            403,
            401,
        )
        await web.site.runtime.reply_permission(request.id, "once")
        rest = "".join([line async for line in lines])
    assert "approval" not in rest and '"delta":"done"' in rest


async def test_a_malformed_request_names_its_field_and_leaves_no_session(web):
    file = {"type": "file", "url": "https://elsewhere.example/a.png"}
    for path, body, status, cause in [
        ("ai-sdk/default", {"messages": []}, 400, "`id`"),
        (
            "ai-sdk/default",
            {"id": "a", "messages": [{"id": "m", "role": "user", "parts": 1}]},
            400,
            "messages[0].parts",
        ),
        ("ai-sdk/default", {"id": "a", "messages": [says("a", "m", file)]}, 400, "parts[1].url"),
        ("ai-sdk/default", {"id": "a", "messages": [says(" ")]}, 400, "text"),
        ("ag-ui/default", {"threadId": "a", "runId": "r", "messages": [says("a")], "tools": [{}]}, 400, "tools[0]"),
        ("ag-ui/default", {"threadId": 1}, 400, "$.threadId"),
        ("ag-ui/helper", {}, 404, "default"),
    ]:
        response = await web.http.post(path, json=body, headers={"Authorization": "Bearer user-one"})
        assert (response.status_code, cause in response.text) == (status, True), response.text
    assert not await web.site.runtime.list_sessions()
    allowed = await web.http.options("ai-sdk/default", headers={"Origin": "https://app.example"})
    assert allowed.headers["access-control-allow-origin"] == "https://app.example"


async def test_a_failure_ends_each_stream_as_one(web, stage):
    stage.default = tercet.ModelError("quota", "no credit")
    shown = "The work failed (quota). The operator can see the details"
    assert (await web.chat(says("go")))[-1] == {"type": "error", "errorText": shown}
    assert (await web.run(says("again", "m2")))[-1] == {"type": "RUN_ERROR", "message": shown, "code": "quota"}


async def test_all_interrupts_are_answered_together_and_may_be_answered_again(web, stage, patient):
    patient.body = lambda context: context.wait_for("colour", request="Which?", from_user=True)
    stage.script, patient.helper.script = [[call("guarded", label="a"), call("work")]], []
    events = await web.run(says("go"))
    approval, question = events[-1]["outcome"]["interrupts"]
    assert (kinds(events).split()[:4], question["message"]) == (
        ["RUN_STARTED", "TOOL_CALL_START", "TOOL_CALL_ARGS", "TOOL_CALL_END"],
        "Which?",
    )
    made = {
        "id": events[1]["parentMessageId"],
        "role": "assistant",
        "toolCalls": [{"id": each["toolCallId"]} for each in (approval, question)],
    }
    payloads = {approval["id"]: {"approved": True, "editedArgs": {"label": "b"}}, question["id"]: "blue"}
    resume = [{"interruptId": id, "status": "resolved", "payload": payload} for id, payload in payloads.items()]
    for run in ("r2", "r3"):
        events = await web.run(says("go"), made, run=run, resume=resume)
        assert (kinds(events).count("TOOL_CALL"), text_of(events), events[-1]["outcome"]) == (
            2,
            "done",
            {"type": "success"},
        )
    assert stage.effects == ["b"]
    assert text_of(await web.run(says("go"), run="r4")) == "done" and len(stage.requests) == 2


async def test_a_tool_of_the_page_is_parked_until_the_page_gives_its_result(web, stage):
    stage.script = [call("locate")]
    events = await web.run(says("go"), tools=[{"name": "locate", "description": "Where?"}, {"name": "effect"}])
    [id] = events[-1]["outcome"]["pendingToolCallIds"]
    made = {"id": "a", "role": "assistant", "toolCalls": [{"id": id}]}
    events = await web.run(says("go"), made, {"id": "t", "role": "tool", "toolCallId": id, "content": "Rome"}, run="r2")
    assert ("TOOL_CALL" in kinds(events), stage.requests[-1].messages[1].parts[0].output) == (False, "Rome")
    await web.run(says("next", "m2"), run="r3")
    assert [[tool.name for tool in each.tools].count("locate") for each in stage.requests] == [1, 1, 0]


async def test_a_run_comes_back_to_half_an_answer_or_to_an_empty_page(web, stage):
    stage.script = ["whole", "anew"]
    await web.run(says("go"))
    for messages in ([says("go"), {"id": "a", "role": "assistant", "content": "wh"}], []):
        events = await web.run(*messages, run="r2")
        assert ([each["content"] for each in events[1]["messages"]], text_of(events)) == (["go"], "whole")
    assert [text_of(await web.run(says("go"), run=run)) for run in ("r1", "r3")] == ["whole", "anew"]


async def test_a_title_is_redacted_before_it_is_cut(open_site, stage):
    async with (
        open_site(
            [stage.agent()], lambda text: text.replace("4111222233334444", "[card]"), authenticate=by_name
        ) as site,
        httpx2.AsyncClient(base_url=site.gateway.url.replace("ws:", "http:"), timeout=30) as http,
    ):
        await (web := Web(site, http)).chat(says("x" * 190 + "4111222233334444"))
        assert (await (await web.session()).get()).title == "x" * 190 + "[card]"
