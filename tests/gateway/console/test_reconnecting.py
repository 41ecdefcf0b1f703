import json

from playwright.sync_api import expect

from support.process import until
from support.provider import Gate, delta, finish, say

# Keeps the page's sockets in reach, and can lose what the server sends on the newest one.
WATCH_SOCKETS = """() => {
    const send = WebSocket.prototype.send;
    WebSocket.prototype.send = function (frame) {
        window.socket = this;
        if (window.loseAnswer && frame.includes("session.prompt")) this.onmessage = window.loseAnswer = null;
        window.prompted = (window.prompted ?? 0) + frame.includes("session.prompt");
        send.call(this, frame);
    };
}"""


def test_a_kill_in_a_tool_is_marked_and_a_prompt_typed_meanwhile_survives_a_reload(console):
    page, server = console.page, console.server
    session = console.open(console.create())
    console.send("run echo once >> ran; sleep 60")
    console.button("Allow once").click()
    until(lambda: (server.work / "ran").exists())
    server.kill()
    expect(page.locator("#offline")).to_be_visible()
    console.send("list files", "Alt+Enter")
    expect(console.inbox).to_have_text("Unsentlist files")

    page.goto("about:blank")
    server.start()
    console.open(session)
    expect(page.locator(".tool .outcome")).to_contain_text(["Outcome unknown", "Done"])
    expect(page.locator(".marker.good")).to_contain_text("A tool was cut off")
    expect(console.prompts).to_have_text(["run echo once >> ran; sleep 60", "list files"])
    assert (server.work / "ran").read_text() == "once\n"
    console.open_needs()
    expect(console.cards).to_contain_text("shell was cut off, and its outcome is unknowncommandecho once")
    console.button("Take off the list").click()
    expect(page.get_by_text("Nothing needs you now.")).to_be_visible()


def test_a_prompt_that_cannot_be_taken_yet_says_why_and_holds_up_no_other_session(console):
    lines = console.server.run("export", console.create()).stdout
    stranded = "ses_stranded"
    first = json.loads(lines.splitlines()[0])
    first |= {"session_id": stranded, "data": first["data"] | {"agent": "gone"}}
    (console.server.work / "log.jsonl").write_text(json.dumps(first))
    assert console.server.run("import", "log.jsonl").returncode == 0
    console.open(stranded)
    console.send("anyone?")
    expect(console.inbox).to_contain_text("uses the agent 'gone'")
    expect(console.inbox.locator(".tag")).to_have_text("Retrying")
    console.open(console.create(say("Here")))
    console.send("go")
    expect(console.answers).to_have_text("Here")
    console.rpc("session.update", session_id=stranded, agent="default")
    console.open(stranded)
    expect(console.prompts).to_have_text("anyone?")


def test_a_kill_in_a_stream_leaves_the_page_as_a_fresh_one_would_be(console):
    console.open(console.create([delta(content="Half an ans"), Gate()], say("A whole answer")))
    console.send("go")
    expect(console.answers).to_have_text("Half an ans")
    console.server.kill()
    console.server.start()
    expect(console.answers).to_have_text("A whole answer")
    expect(console.page.locator(".marker.good")).to_contain_text("answer was cut off")
    lived = console.transcript.text_content()
    console.page.reload()
    expect(console.transcript).to_have_text(lived)


def test_text_is_neither_doubled_nor_lost_when_the_connection_drops_in_a_stream(console):
    away, back = Gate(), Gate()
    pieces = [
        delta(content="😀😀 one"),
        away,
        delta(content=" two 🎉"),
        back,
        delta(content=" three"),
        Gate(),
        finish(),
    ]
    console.open(console.create(pieces))
    console.page.evaluate(WATCH_SOCKETS)
    console.send("go")
    expect(console.answers).to_have_text("😀😀 one")
    console.page.evaluate("socket.onmessage = null; socket.close()")
    away.open()
    expect(console.answers).to_have_text("😀😀 one two 🎉")
    back.open()
    expect(console.answers).to_have_text("😀😀 one two 🎉 three")


def test_a_prompt_whose_acknowledgement_is_lost_is_admitted_once(console):
    session = console.open(console.create(say("heard")))
    console.page.evaluate(WATCH_SOCKETS)
    console.page.evaluate("window.loseAnswer = true")
    console.send("only once")
    until(lambda: console.events(session, "prompt.admitted"))
    console.page.evaluate("socket.close()")
    expect(console.answers).to_have_text("heard")
    expect(console.inbox).to_have_count(0)
    assert console.page.evaluate("prompted") == 2
    assert len(console.events(session, "prompt.admitted")) == 1
