"""What needs a person is all listed, and an answer reaches what that person saw."""

from functools import partial

from playwright.sync_api import expect

from support.process import until
from support.provider import call, delta, finish, say

ON_BOTH_SCREENS = True

# The page hears nothing more until `release()`, as over a slow network.
HOLD_MESSAGES = """() => new Promise((resolve) => {
    const send = WebSocket.prototype.send;
    WebSocket.prototype.send = function (frame) {
        WebSocket.prototype.send = send;
        const [receive, held] = [this.onmessage, []];
        this.onmessage = (message) => held.push(message);
        window.release = () => held.forEach((this.onmessage = receive));
        resolve(send.call(this, frame));
    };
})"""
PROLONG_THE_MOMENT = "() => { const set = setTimeout; window.setTimeout = (run, ms) => ms === 500 || set(run, ms) }"


def together(*calls):
    """One answer with several calls, each a name and its arguments as JSON."""
    made = [
        {"index": index, "id": f"call_{index}", "function": {"name": name, "arguments": arguments}}
        for index, (name, arguments) in enumerate(calls)
    ]
    return [delta(tool_calls=made) + finish("tool_calls")]


def waiting(console, *script, **params):
    id = console.start(*script, **params)
    return id, until(lambda: console.needs(id))[0]


def answer(console, card, text):
    console.type(card.get_by_role("textbox", name="Answer"), text)
    card.get_by_role("button", name="Answer").click()


def test_the_second_of_two_questions_gets_its_own_answer(console):
    id = console.open(console.start(together(("ask", '{"question": "Size?"}'), ("ask", '{"question": "Colour?"}'))))
    size = console.cards.filter(has_text="Size?")
    console.type(size.get_by_role("textbox", name="Answer"), "la")
    answer(console, console.cards.filter(has_text="Colour?"), "blue")
    expect(console.cards).to_have_count(1)
    console.reload()
    size.get_by_role("textbox", name="Answer").click()
    console.page.keyboard.type("rge\n")
    expect(console.answers).to_have_text("done")
    parts = console.rpc("session.messages", session_id=id)["messages"][1]["parts"]
    assert [(part["arguments"]["question"], part["output"]) for part in parts] == [
        ("Size?", "large"),
        ("Colour?", "blue"),
    ]


def test_an_answer_to_a_question_that_has_ended_reaches_no_other(console):
    page = console.page
    id, first = waiting(console, call("ask", question="Size?"), call("ask", question="Colour?"))
    console.open(id)
    console.type(page.get_by_role("textbox", name="Answer"), "large")
    page.evaluate(HOLD_MESSAGES)
    console.rpc("session.signal", session_id=id, name="answer", value="small", call_id=first["wait"]["call_id"])
    until(lambda: [need for need in console.needs(id) if need["id"] != first["id"]])
    console.button("Answer").click()
    page.evaluate("release()")
    expect(console.problem).to_contain_text("or has ended. This was not sent: large")
    expect(console.cards).to_contain_text("Colour?")
    assert len(console.events(id, "signal.received")) == 1

    console.type(page.get_by_role("textbox", name="Answer"), "blue")
    console.rpc("session.interrupt", session_id=id)
    expect(console.problem).to_contain_text("This was not sent: blue")


def test_nothing_moves_under_the_pointer_when_the_list_changes(console):
    page = console.page
    (_, first), (second, _), (third, _) = (waiting(console, call("shell", command=f"echo {n}")) for n in (1, 2, 3))
    console.open_needs()
    place = console.point_at(console.cards.nth(0).get_by_role("button", name="Allow once"))
    console.rpc("permission.reply", id=first["approval"]["id"], reply="reject")
    expect(page.get_by_text("This is no longer waiting.")).to_be_visible()
    page.mouse.click(*place)
    console.cards.filter(has_text="echo 3").get_by_role("button", name="Allow once").click()
    until(lambda: console.events(third, "tool.succeeded"))
    assert console.events(second, "permission.replied") == []
    page.mouse.move(0, 0)
    expect(page.locator("#needs-list > li")).to_have_count(1)


def test_a_button_that_has_just_come_under_the_pointer_takes_no_click(console):
    id, first = waiting(console, call("shell", command="echo safe"), call("shell", command="echo other"))
    console.open(id)
    expect(console.button("Always echo *")).to_be_enabled()
    console.page.evaluate(PROLONG_THE_MOMENT)
    console.rpc("permission.reply", id=first["approval"]["id"], reply="once")
    expect(console.cards).to_contain_text("echo other")
    expect(console.button("Always echo *")).to_be_disabled()
    console.button("Allow once").click(force=True)
    console.button("Reject").press("Enter")
    expect(console.status).to_have_text("Idle")
    assert [each["reply"] for each in console.events(id, "permission.replied")] == ["once", "reject"]


def test_a_card_follows_its_file_and_says_why_a_change_cannot_be_made(console):
    page, file = console.page, console.server.work / "shopping.txt"
    file.write_text("milk\ntea\n")
    console.open(console.start(call("write", path=file.name, content="milk\noats\n")))
    expect(page.locator(".diff .removed")).to_have_text("-tea")
    file.write_text("milk\ncoffee\n")
    expect(page.locator(".diff .removed")).to_have_text("-coffee")
    expect(console.cards).to_contain_text("it will fail: it has changed since approval was asked")
    console.open(console.start(call("edit", path=file.name, old="sugar", new="salt")))
    expect(console.cards.filter(has_text="sugar")).to_contain_text("it will fail")


def test_a_spent_budget_is_listed_and_raised(console):
    id = console.start(call("glob", pattern="*"), say("finished"), budget={"steps": 1}, title="Thrifty")
    console.open_needs()
    console.button("Raise it and resume").click()
    console.type(console.page.get_by_role("spinbutton", name="Steps"), "5\n")
    expect(console.page.get_by_text("Nothing needs you now.")).to_be_visible()
    assert console.rpc("session.wait", session_id=id)["text"] == "finished"


def test_a_subagents_need_shows_on_its_parent(console):
    parent, _ = waiting(console, call("helper", task="Count"), call("shell", command="echo child"), title="Boss")
    console.open_needs()
    expect(console.page.locator(".from")).to_contain_text("Boss›helper: Count")
    console.page.locator(".from a").first.click()
    expect(console.status).to_have_text("Needs you")
    expect(console.sessions.first).to_contain_text("BossNeeds you")
    console.button("Allow once").click()
    expect(console.answers).to_have_text("done")
    assert console.needs(parent) == []


def test_a_call_whose_code_has_changed_says_what_differs_and_has_three_answers(console):
    flag, sessions = console.server.work / "deployed", []
    flag.unlink(missing_ok=True)
    for _ in range(3):
        sessions.append(id := console.start(call("ship")))
        until(partial(console.events, id, "tool.parked"))
    flag.touch()
    for id in sessions:
        console.rpc("session.signal", session_id=id, name="collected", value="gone")
        until(partial(console.needs, id))
    for id, name in zip(sessions, ("Accept the new code", "End it as done", "End it as failed"), strict=True):
        console.open(id)
        expect(console.cards).to_contain_text("pack")
        console.button(name).click()
        expect(console.page.locator(".outcome")).to_contain_text("Failed" if "failed" in name else "Done")
    assert console.events(sessions[0], "tool.succeeded")[0]["output"] == "gone"
    assert console.events(sessions[1], "tool.succeeded")[0]["output"].startswith("A person")


def test_a_stop_that_a_call_outlasts_is_shown_until_it_is_through(console):
    id = console.open(console.start(call("transfer")))
    expect(console.status).to_have_text("Waiting")
    console.button("Stop").click()
    expect(console.status).to_have_text("Stopping")
    console.reload()
    expect(console.status).to_have_text("Stopping")
    console.rpc("session.signal", session_id=id, name="cleared", value="paid")
    expect(console.status).to_have_text("Idle")
    expect(console.page.locator(".marker strong")).to_contain_text(["Stopping", "Stopped"])
