"""Maps, calls with no model, work in the background, rate limits, and a command that asks to leave the sandbox."""

import shutil

import pytest
from playwright.sync_api import expect

from support.process import until
from support.provider import call, refuse, say

ON_BOTH_SCREENS = True


def children(console, id):
    return console.rpc("session.list", parent=id, limit=1000)["sessions"]


def test_a_map_is_a_bar_that_fills_with_its_failures_and_a_fork_has_the_same(console):
    page, id = console.page, console.open(console.create())
    words = ["held", "<b>bad</b>", *["fine"] * 38]
    console.rpc("session.call", session_id=id, tool="check_all", arguments={"words": words})
    bar = page.get_by_role("progressbar", name="40 items for check")
    expect(bar).to_have_attribute("aria-valuetext", "38 done · 1 failed · 1 running")
    expect(console.transcript).to_contain_text("Called by the application No model was asked.")
    expect(console.prompts).to_have_count(0)
    console.reload()
    expect(bar).to_have_attribute("aria-valuenow", "39")
    page.get_by_text("1 failure").click()
    [held] = [each for each in children(console, id) if each["status"] == "waiting"]
    console.rpc("session.signal", session_id=held["id"], name="go")
    expect(page.locator(".map")).to_contain_text("39 done · 1 failed")
    expect(console.status).to_have_text("Idle")
    console.look("map")
    page.get_by_role("link", name="<b>bad</b> is no word").click()
    expect(page.locator(".call")).to_have_attribute("data-status", "failed")

    console.open(console.rpc("session.fork", session_id=id)["id"])
    expect(bar).to_have_attribute("aria-valuetext", "39 done · 1 failed")
    expect(console.prompts).to_have_count(0)


def test_a_map_of_agents_shows_what_it_has_cost(console):
    console.open(console.start(call("ask_all", tasks=["one", "two"]), say("1"), say("2")))
    expect(console.page.locator(".map")).to_contain_text("2 done")
    expect(console.page.locator(".map")).to_contain_text("30 tokens")


def test_a_background_call_is_under_way_until_its_approval_is_given(console):
    page = console.page
    id = console.open(console.start(call("refund", cents=500), say("I have asked."), say("It is refunded.")))
    row = page.locator(".call")
    expect(row.locator(".outcome")).to_have_text("Needs you")
    expect(console.answers).to_have_text("I have asked.")
    console.look("background-call")
    console.panel("Details")
    expect(page.locator("#jobs li")).to_have_text("refundNeeds you")
    page.keyboard.press("Escape")
    console.button("Allow once").click()
    expect(console.answers.last).to_have_text("It is refunded.")
    for session in (id, console.rpc("session.fork", session_id=id)["id"]):
        console.open(session)
        expect(row.locator(".outcome")).to_have_text("Done")
        expect(console.transcript).to_contain_text("The background call of refund has succeeded")
    row.get_by_role("link", name="Open its session").click()
    expect(console.transcript).to_contain_text("Called by its parent No model was asked.")


def test_a_background_command_shows_its_output_and_how_it_ended(console, tmp_path):
    command = f"echo serving; until test -e {tmp_path}/end; do sleep 0.1; done; exit 3"
    console.open(console.start(call("shell", command=command, background=True), say("Started."), say("It ended.")))
    expect(console.cards).to_contain_text("It would run in the background")
    console.button("Allow once").click()
    row = console.page.locator(".call")
    expect(row.locator(".outcome")).to_have_text("In the background")
    expect(row.locator(".live")).to_have_text("serving")
    console.look("background-command")
    (tmp_path / "end").touch()
    expect(row.locator(".outcome")).to_have_text("Failed")
    expect(row).to_contain_text("Exit status 3.")
    expect(console.answers.last).to_have_text("It ended.")


def test_a_command_that_the_model_has_stopped_is_not_shown_as_running(console):
    id = console.open(console.start(call("shell", command="sleep 60", background=True), say("Started.")))
    console.button("Allow once").click()
    expect(console.answers).to_have_text("Started.")
    [started] = console.events(id, "tool.called")
    console.provider.script.append(call("shell", command=f"tercet-stop {started['call_id']}"))
    console.send("stop it")
    expect(console.page.locator(".call .outcome").first).to_have_text("No longer running")


def test_a_session_that_waits_for_a_rate_limit_says_until_when(console, screen):
    page = console.page
    # A closed line holds up every session of its model.
    id = console.create(model=f"openai/busy-{screen}")
    console.provider.script.append(refuse(429, "Slow down", {"retry-after": "600"}))
    console.open(id)
    console.send("go")
    for _ in range(2):
        expect(console.status).to_have_text("Rate limited")
        expect(page.locator("#rate-limit")).to_contain_text("It tries again at")
        console.reload()
    expect(console.transcript).to_contain_text("Held back by the model's rate limit")
    console.look("rate-limit")
    console.panel("Sessions")
    expect(page.locator("#sessions [aria-current]")).to_contain_text("Rate limited")
    page.keyboard.press("Escape")
    console.button("Stop").click()
    expect(console.status).to_have_text("Idle")
    expect(page.locator("#rate-limit")).to_be_hidden()


@pytest.mark.skipif(not shutil.which("bwrap"), reason="the sandbox needs bubblewrap")
def test_a_command_that_asks_to_leave_the_sandbox_gives_its_reason(console):
    reason = "The registry is <b>only</b> on the network"
    id = console.start(call("shell", command="echo fetched", outside=reason), agent="confined")
    until(lambda: console.needs(id))
    console.open(id)
    expect(console.cards).to_contain_text("Allow shell to run outside the sandbox?")
    expect(console.cards.locator("dl > div", has_text="The model's reason").locator("dd")).to_have_text(reason)
    console.point_at(console.button("Allow once"))
    expect(console.cards.locator(".actions button")).to_have_text(["Allow once", "Reject"])
    console.look("outside")
    console.button("Allow once").click()
    expect(console.page.locator(".call")).to_contain_text("Run with no sandbox.")
    expect(console.answers).to_have_text("done")
