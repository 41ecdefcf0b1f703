"""What a person does who runs a queue from the console."""

from playwright.sync_api import expect

from support.console import SCRIPTED
from support.process import until
from support.provider import Gate, call, delta, say


def waiting(console, *script, **params):
    id = console.start(*script, **params)
    expect(console.page.locator("#sessions")).to_contain_text(f"{params['title']}Needs you")
    return id


def test_everything_that_needs_a_person_is_in_one_place(console):
    page = console.page
    console.open()
    asked = waiting(console, call("order"), title="Asks")
    unknown = waiting(console, call("pay", cents=5), title="Unsure")
    edited = waiting(console, call("shell", command="echo one"), title="Runs")
    console.create(title="Newer")
    expect(page).to_have_title("(3) Needs you · Tercet")
    expect(console.sessions).to_contain_text(["Asks", "Unsure", "Runs", "Newer"])
    page.get_by_role("link", name="Needs you 3").click()
    console.type(page.get_by_role("textbox", name="Answer"), "blue")
    console.button("Answer").click()
    expect(page).to_have_title("(2) Needs you · Tercet")
    console.button("It happened").click()
    expect(page).to_have_title("(1) Needs you · Tercet")
    console.button("Edit arguments").click()
    console.type(page.get_by_label("Arguments, as JSON"), '{"command": "echo two"}')
    console.button("Allow as edited").click()
    expect(page.get_by_text("Nothing needs you now.")).to_be_visible()
    for id, start in [(asked, "blue"), (unknown, "A person confirms"), (edited, "two")]:
        console.rpc("session.wait", session_id=id)
        assert console.events(id, "tool.succeeded")[0]["output"].startswith(start)
    console.open(asked)
    expect(page.locator(".entries li")).to_have_text(["reserve", "Waits for “colour”"])


def test_a_write_is_shown_as_a_diff_and_an_edited_prompt_takes_it_back(console):
    page, file = console.page, console.server.work / "list.txt"
    file.write_text("milk\ntea\n")
    console.open(console.start(call("write", path="list.txt", content="milk\noats\n"), say("first"), say("second")))
    expect(page.locator(".diff .line")).to_have_text(["@@ -1,2 +1,2 @@", " milk", "-tea", "+oats"])
    expect(page.get_by_text("This replaces the whole file.")).to_be_visible()
    console.button("Allow once").click()
    expect(console.answers).to_have_text("first")
    console.button("Edit").click()
    console.type(page.get_by_label("Edited text"), "leave it")
    console.button("Send it").click()
    expect(console.answers).to_have_text("second")
    assert file.read_text() == "milk\ntea\n"
    console.button("Regenerate").click()
    expect(console.answers).to_have_text("done")
    console.button("Fork here").click()
    expect(console.transcript).to_contain_text("Forked from")
    expect(console.prompt).to_have_value("leave it")


def test_a_command_shows_its_output_live_and_its_failure_and_its_family_can_be_taken_back(console):
    page = console.page
    (console.server.work / "run.sh").write_text(
        r"printf '\033[31m1%%\r99%%\033[0m\n'; test $1 = fail && exit 2; sleep 30"
    )
    (console.server.work / "run.sh").chmod(0o755)
    console.open(console.start(call("shell", command="./run.sh fail"), call("shell", command="./run.sh hang")))
    console.button("Always ./run.sh *").click()
    expect(page.locator(".outcome").first).to_contain_text("Failed")
    expect(page.locator(".live").last).to_have_text("99%")
    console.button("Stop").dblclick()
    expect(console.status).to_have_text("Idle")
    expect(page.locator(".live").last).to_have_text("99%")
    expect(console.transcript).not_to_contain_text("Resumed")
    page.locator("#needs-link").click()
    (grant := page.locator("#grants li", has_text="any of ./run.sh *")).get_by_role("button").click()
    page.mouse.move(0, 0)
    expect(grant).to_have_count(0)


def test_details_show_subagents_schedules_and_the_budget(console):
    page = console.page
    id = console.start(call("helper", task="Count"), call("shell", command="true"), budget={"steps": 9})
    console.rpc("schedule.create", session_id=id, id="daily", cron="@daily", text="Report")
    console.open(id)
    expect(page.locator("#family")).to_have_text("helper: CountNeeds you")
    expect(page.locator("#budget")).to_have_text("Budget of steps: 2 of 9")
    console.button("Change the budget").click()
    console.type(page.locator("#budget-steps"), "12")
    page.locator("#budget-dialog").get_by_role("button", name="Save").click()
    expect(page.locator("#budget")).to_have_text("Budget of steps: 2 of 12")
    console.button("End the schedule daily").click()
    expect(page.locator("#schedules-section")).to_be_hidden()
    expect(page.locator("#tree a").nth(1)).to_have_attribute("tabindex", "-1")
    page.locator("#tree a").first.press("ArrowDown")
    expect(page.locator("#tree a:focus")).to_have_attribute("tabindex", "0")
    page.locator("#family a").click()
    expect(console.button("Allow once")).to_be_visible()


def test_a_session_made_by_a_program_has_a_title_and_is_found_and_deleted_by_name(console):
    page = console.page
    id = console.create(history=[{"role": "user", "content": "Where is my quince jam?"}])
    other = console.open(console.create(title="Innocent"))
    console.type(page.get_by_label("Search sessions"), "QUINCE")
    expect(console.sessions).to_have_count(1)
    console.sessions.first.click()
    expect(page.locator("#title")).to_have_text("Where is my quince jam?")
    console.button("Delete").click()
    expect(page.locator("#delete-name")).to_have_text("Where is my quince jam?")
    page.go_back()
    expect(page.locator("#delete-dialog")).to_be_hidden()
    console.button("Rename").click()
    console.type(page.get_by_label("Title", exact=True), "  ")
    console.button("Save").click()
    expect(page.locator("#rename-dialog")).to_be_visible()
    assert [console.rpc("session.get", session_id=each).get("title") for each in (id, other)] == [None, "Innocent"]


def test_odd_answers_and_a_compaction_are_told_as_they_are(console):
    history = [{"role": role, "content": "word " * 500} for role in ("user", "assistant") * 3]
    console.open(
        console.create(say("a<br>b"), say(""), [delta(content="So"), gate := Gate(), *say(" far")], history=history)
    )
    for expected in ("a<br>b", "without any text"):
        console.send("go")
        expect(console.transcript).to_contain_text(expected)
    console.button("Compact").click()
    expect(console.status).to_have_text("Compacting")
    console.page.reload()
    expect(console.status).to_have_text("Compacting")
    gate.open()
    expect(console.transcript).to_contain_text("History compacted")


def test_right_to_left_words_read_rightly_and_keep_their_places_in_a_command(console):
    console.open(console.start(call("shell", command="mv אב גד")))
    first, second = (console.page.locator(".approval pre bdi").nth(index).bounding_box() for index in (0, 1))
    assert first["x"] < second["x"]


def test_the_printed_line_signs_in(console):
    page = console.page
    page.evaluate("sessionStorage.clear()")
    page.goto(console.server.http_url)
    page.get_by_label("Token", exact=True).click()
    page.keyboard.insert_text(f"console at {console.server.http_url}/#{console.server.token}")
    page.keyboard.press("Enter")
    expect(page.locator("#link")).to_have_text("Connected")


def test_a_question_is_found_behind_hundreds_of_waits_for_webhooks(console):
    console.provider.script += [call("ship")] * 205
    (console.server.work / "deployed").unlink(missing_ok=True)
    for _ in range(205):
        console.start(model=SCRIPTED)
    until(lambda: len(console.rpc("wait.list")["waits"]) == 205)
    console.start(call("order"))
    console.open_needs()
    expect(console.cards).to_contain_text(["Which colour?"])
    expect(console.page).to_have_title("(1) Needs you · Tercet")
