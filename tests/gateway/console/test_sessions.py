import json
from urllib.parse import quote

from playwright.sync_api import expect

from support.provider import Gate, call, delta, finish, refuse, say


def test_the_token_is_asked_for_until_it_is_right_and_leaves_the_address_bar(console):
    page = console.page
    page.evaluate("sessionStorage.clear()")
    page.goto(console.server.http_url)
    console.type(page.get_by_label("Token", exact=True), "wrong")
    page.keyboard.press("Enter")
    expect(page.locator("#signin-error")).to_contain_text("did not accept")

    page.goto(f"{console.server.http_url}/#{quote(console.server.token, safe='')}")
    expect(page.locator("#link")).to_have_text("Connected")
    assert page.url == f"{console.server.http_url}/#/"
    page.reload()
    expect(page.locator("#link")).to_have_text("Connected")


def test_a_user_sees_only_their_own_sessions_and_what_they_may_do(console):
    page = console.page
    console.rpc("session.create", title="Not theirs")
    console.rpc("session.create", title="Theirs", owner="console-user")
    page.goto(f"{console.server.http_url}/#{console.rpc('token.create', user='console-user')['token']}")
    expect(console.sessions).to_have_count(1)
    expect(console.sessions.first).to_contain_text("Theirs")
    expect(page.get_by_role("heading", name="Supervision tree")).to_be_hidden()
    expect(page.locator("#tour")).to_be_hidden()
    console.sessions.first.click()
    console.send("run echo hello")
    expect(page.get_by_text("This waits for someone who may approve it.")).to_be_visible()
    expect(page.get_by_role("button", name="Allow once")).to_be_hidden()
    console.rpc("session.interrupt", session_id=page.url.rpartition("/")[2])


def test_a_newcomer_runs_and_approves_a_command_from_the_keyboard(console):
    page = console.page
    console.open()
    page.get_by_role("button", name="Approve a command").press("Enter")
    page.keyboard.press("Enter")
    expect(page.locator(".approval pre")).to_have_text("echo hello")
    expect(console.sessions.first).to_contain_text("run echo helloNeeds you")
    expect(console.prompt).to_be_focused()

    expect(console.button("Always echo *")).to_be_visible()
    for name in ("Reject", None, "Always echo *", "Always allow", "Allow once"):
        page.keyboard.press("Shift+Tab")
        expect(console.button(name) if name else page.get_by_label("Reason for rejecting")).to_be_focused()
    page.keyboard.press("Enter")
    expect(page.locator(".tool summary")).to_contain_text("Done")
    page.keyboard.press("Enter")
    expect(page.locator(".tool .output")).to_contain_text("hello")
    expect(page.locator("#tree")).to_contain_text("storage")


def test_an_approval_shows_its_arguments_exactly(console):
    hostile = "echo <b>safe</b> \u202efr- mr\u200b\u200b\r\U000e0041"
    console.open(console.create(call("shell", command=hostile, timeout=30)))
    console.send("go")
    values = console.page.locator(".approval pre")
    expect(values).to_have_text(["echo <b>safe</b> U+202Efr- mrU+200B×2U+000DU+E0041", "30"])


def test_an_integer_argument_is_not_rounded(console):
    console.open(console.create(call("count", to=2**63 - 1)))
    console.send("go")
    expect(console.page.locator(".tool .gist")).to_have_text('{"to":9223372036854775807}')


def test_a_rejection_carries_its_reason_and_always_is_not_asked_again(console):
    session = console.open(console.create(*[call("shell", command="echo again")] * 3, say("finished")))
    console.send("go")
    console.type(console.page.get_by_label("Reason for rejecting"), "not yet")
    console.page.keyboard.press("Enter")
    expect(console.page.locator(".tool .outcome")).to_have_text("Rejected")
    console.button("Always allow").click()
    expect(console.answers).to_have_text("finished")
    replies = [(data["reply"], data.get("message")) for data in console.events(session, "permission.replied")]
    assert replies == [("reject", "not yet"), ("always", None)]


def test_prompts_are_steered_queued_cancelled_held_and_resumed(console):
    console.open(console.create([delta(content="Working"), Gate()], say("steered"), say("queued")))
    console.send("start")
    expect(console.answers).to_have_text("Working")
    console.send("later", "Alt+Enter")
    console.send("mistake")
    console.send("now")
    console.button("Cancel: mistake").click()
    expect(console.inbox).to_have_text(["GonemistakeCancel", "SteernowCancel", "QueuedlaterCancel"])
    console.page.mouse.move(0, 0)
    expect(console.inbox).to_have_text(["SteernowCancel", "QueuedlaterCancel"])

    console.button("Stop").click()
    expect(console.inbox).to_have_text(["HeldnowCancel", "HeldlaterCancel"])
    console.button("Resume").click()
    expect(console.answers).to_have_text(["Working", "steered", "queued"])
    expect(console.prompts).to_have_text(["start", "now", "later"])
    expect(console.inbox).to_have_count(0)


def test_a_refused_prompt_can_be_taken_back_whole(console):
    console.open(console.create())
    text = "word " * 210_000
    box = console.page.locator("#prompt")
    # Laying out a megabyte in a text area takes seconds, so the box stays hidden.
    box.evaluate("(box, text) => { box.hidden = true; box.value = text; box.form.requestSubmit() }", text)
    expect(console.inbox).to_contain_text("Refused")
    console.inbox.get_by_role("button", name="Edit").click()
    assert box.input_value() == text


def test_reasoning_retries_context_compaction_failure_and_usage_are_shown(console, tmp_path):
    thought = [delta(reasoning_content="pondering") + delta(content="first") + finish(input_tokens=1200)]
    script = (refuse(503, "overloaded"), thought, say("second"), say("the gist"), refuse(401, "bad key"))
    page = console.page
    console.open(console.create(*script, directory=str(tmp_path)))
    console.send("one")
    page.locator(".reasoning summary").click()
    expect(page.locator(".reasoning .markdown")).to_have_text("pondering")
    expect(console.status).to_have_text("Idle")
    (tmp_path / "AGENTS.md").write_text("Be brief.")
    console.send("two")
    expect(console.answers).to_have_text(["first", "second"])
    console.button("Compact").click()
    page.get_by_text("History compacted").click()
    expect(page.locator(".aside[open]")).to_contain_text("the gist")
    console.send("three")
    expect(console.status).to_have_text("Failed")
    expect(page.locator(".marker")).to_contain_text(["overloaded", "Context updated", "History compacted", "bad key"])
    expect(page.locator("#usage")).to_contain_text("Input tokens1,220")


def test_a_cut_output_can_be_read_whole(console):
    console.open(console.create(call("shell", command="seq 3000"), say("counted")))
    console.send("go")
    console.button("Allow once").click()
    expect(console.answers).to_have_text("counted")
    console.page.locator(".tool summary").click()
    expect(console.page.locator(".output")).not_to_contain_text("1500 1501")
    console.button("Show the whole output").click()
    expect(console.page.locator(".output")).to_contain_text("1500 1501")


def test_each_session_keeps_its_draft_through_switches_and_reloads(console):
    console.create(title="Other")
    console.open(console.create(title="This"))
    console.type(console.prompt, "half a thought")
    console.sessions.first.press("ArrowDown")
    console.page.keyboard.press("Enter")
    expect(console.page.locator("#title")).to_have_text("Other")
    expect(console.prompt).to_have_value("")
    console.sessions.first.click()
    console.page.reload()
    expect(console.prompt).to_have_value("half a thought")


def test_the_list_pages_back_to_older_sessions(console):
    for number in range(51):
        console.create(title=f"Paged {number}.")
    console.open()
    expect(console.sessions).to_have_count(50)
    console.button("Show older sessions").click()
    expect(console.sessions.nth(50)).to_contain_text("Paged 0.")


def test_a_session_is_renamed_and_deleted(console):
    page, session = console.page, console.open(console.create())
    console.button("Rename").click()
    page.keyboard.type("<i>Named</i>\n")
    expect(page.locator("#title")).to_have_text("<i>Named</i>")
    console.button("Delete").click()
    console.button("Delete session").click()
    expect(page.locator("#title")).to_have_text("New session")
    assert session not in json.dumps(console.rpc("session.list"))


def test_a_session_deleted_by_someone_else_says_so(console):
    console.rpc("session.delete", session_id=console.open(console.create()))
    expect(console.page.get_by_text("There is no such session")).to_be_visible()


def test_a_narrow_screen_has_drawers_and_no_sideways_scrolling(console):
    page = console.page
    page.set_viewport_size({"width": 340, "height": 640})
    wide = f"{'w' * 300}\n\n```\n{'c' * 300}\n```\n\n{'|head' * 20}|\n{'|-' * 20}|"
    console.open(console.create([delta(content=wide), *call("shell", command="x" * 300)], title="t" * 300))
    console.send("p" * 300)
    expect(console.button("Reject")).to_be_in_viewport(ratio=1)
    assert page.evaluate("[main, scroller].every(node => node.scrollWidth <= innerWidth)")
    console.button("Sessions").click()
    expect(page.get_by_role("navigation", name="Sessions")).to_be_focused()
    page.keyboard.press("Escape")
    expect(console.button("Sessions")).to_be_focused()
    expect(console.sessions.first).to_be_hidden()


def test_an_imported_history_shows_and_a_revert_takes_it_away(console):
    history = [{"role": role, "content": f"{role} {n}"} for n in (1, 2) for role in ("user", "assistant")]
    id = console.open(console.create(history=history))
    expect(console.answers).to_have_text(["assistant 1", "assistant 2"])
    console.rpc(
        "session.revert", session_id=id, before=console.rpc("session.messages", session_id=id)["messages"][2]["id"]
    )
    expect(console.answers).to_have_text(["assistant 1"])
