"""Nothing that a person typed or chose is dropped in silence."""

import base64

from playwright.sync_api import expect

from support.process import until
from support.provider import Gate, call, delta, say
from tercet.schema import attachments

ON_BOTH_SCREENS = True
PNG = base64.b64decode(
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8BQDwAEhQGAhKmMIQAAAABJRU5ErkJggg=="
)
NOTES = ("notes.csv", "text/csv", b"a,b")


def test_a_file_that_cannot_be_sent_is_named_at_once_and_the_others_stay(console):
    id = console.open(console.create(say("A red dot")))
    console.attach(
        ("photo.png", "image/png", PNG + bytes(4_500_000 - len(PNG))),
        ("dot.png", "image/png", PNG),
        ("all.zip", "application/zip", b"PK\x03\x04\x14\x00\x00\x00"),
        ("logo.svg", "image/svg+xml", b"<svg/>"),
    )
    for words in ("photo.png has 4.5 MB, and an image may have at most 3.9 MB", "all.zip is not", "logo.svg is not"):
        expect(console.problem).to_contain_text(words)
    expect(console.attached).to_have_text("dot.png")
    console.prompt.press("Enter")
    expect(console.answers).to_have_text("A red dot")
    assert base64.b64decode(console.events(id, "prompt.admitted")[0]["images"][0]["data"]) == PNG


def test_the_page_has_the_limits_of_the_server(console):
    console.open()
    in_base64 = (attachments.MAX_IMAGE_CHARACTERS, attachments.MAX_ALL_IMAGE_CHARACTERS, attachments.MAX_CHARACTERS)
    limits = dict(zip(("image", "images", "all"), (size * 3 / 4 for size in in_base64), strict=True))
    found = console.page.evaluate("import('/console/attachments.js').then((module) => module.LIMITS)")
    assert found == limits | {"count": attachments.MAX_FILES}


def test_attachments_stay_through_a_refusal_a_switch_and_a_reload(console):
    other = console.create(title="Other")
    console.open()
    before = console.rpc("session.list", limit=1)
    console.attach(NOTES, ("torn.png", "image/png", PNG[:30]))
    console.send("read these")
    expect(console.inbox).to_contain_text("torn.png is not a whole")
    assert console.rpc("session.list", limit=1) == before
    console.inbox.get_by_role("button", name="Edit").click()
    expect(console.attached).to_have_text(["notes.csv", "torn.png"])
    console.open(other)
    expect(console.attached).to_have_count(0)
    console.open()
    console.reload()
    console.button("Remove torn.png").click()
    console.page.keyboard.press("Enter")
    expect(console.prompts).to_have_text("read theseAttached: notes.csv")


def test_unsent_prompts_outlast_a_reload_with_a_large_file(console):
    id, content = console.open(console.create(say("Read"))), b"%PDF-1.4\n" + b"x" * 4_500_000
    console.lose_prompts()
    console.send("first")
    console.attach(("large.pdf", "application/pdf", content))
    console.send("second")
    expect(console.inbox).to_contain_text(["first", "With large.pdf"])
    console.reload()
    expect(console.inbox).to_have_count(0)
    first, second = until(lambda: (found := console.events(id, "prompt.admitted"))[1:] and found)
    assert (first["text"], second["text"], base64.b64decode(second["files"][0]["data"])) == ("first", "second", content)


def test_a_draft_that_the_browser_cannot_keep_is_warned_of(console):
    console.open()
    console.page.evaluate("Storage.prototype.setItem = () => { throw new DOMException('full') }; 0")
    console.type(console.prompt, "precious")
    expect(console.problem).to_contain_text("no room to keep this draft")
    with console.page.expect_event("dialog") as asked:
        console.page.reload()
    assert asked.value.type == "beforeunload"


def test_an_edit_that_is_blank_or_refused_leaves_the_conversation(console):
    page, box = console.page, console.page.get_by_label("Edited text")
    id = console.open(console.create(say("old answer"), say("new answer")))
    console.attach(NOTES)
    console.send("old prompt")
    expect(console.answers).to_have_text("old answer")
    expect(console.status).to_have_text("Idle")
    console.rpc("session.prompt", session_id=id, text="held steer", resume=False)
    expect(console.inbox).to_contain_text("Held")
    console.button("Edit").click()
    expect(page.locator("#redo-dialog")).to_contain_text(
        "1 held prompt will go to the model with this prompt: “held steer”"
    )
    console.type(box, "  ")
    console.button("Send it").click()
    expect(box).to_be_focused()
    # Laying out a megabyte in a text area takes seconds.
    box.evaluate(
        "box => { box.hidden = true; box.value = 'word '.repeat(210_000); box.dispatchEvent(new Event('input')) }"
    )
    console.button("Send it").click()
    expect(console.inbox.last).to_contain_text("Refused")
    expect(console.answers).to_have_text("old answer")

    console.button("Cancel: held steer").click()
    console.inbox.get_by_role("button", name="Edit").click()
    box.evaluate("box => { box.value = box.value.length; box.hidden = false }")
    expect(box).to_have_value("1050000")
    console.type(box, "new prompt")
    console.button("Send it").click()
    expect(console.answers).to_have_text("new answer")
    expect(console.prompts).to_have_text("new promptAttached: notes.csv")
    assert len(console.events(id, "reverted")) == 1


def test_regenerating_keeps_a_call_that_took_effect(console):
    id = console.open(console.start(call("order"), say("first"), say("second")))
    console.type(console.page.get_by_role("textbox", name="Answer"), "red\n")
    expect(console.answers).to_have_text("first")
    console.button("Regenerate").click()
    expect(console.answers).to_have_text("second")
    lived = console.transcript.text_content()
    console.reload()
    expect(console.transcript).to_have_text(lived)
    assert "Regenerated" in lived and len(console.events(id, "tool.called")) == 1


def test_the_buttons_fit_one_row_while_it_works_and_after_a_stop(console):
    console.open(console.start([delta(content="Working"), Gate()]))
    for name in ("Stop", "Resume"):
        expect(console.button(name)).to_be_in_viewport(ratio=1)
        boxes = [each.bounding_box() for each in console.page.locator("#composer button:visible").all()]
        assert len({box["y"] for box in boxes}) == 1
        assert all(box["x"] + box["width"] < console.page.viewport_size["width"] for box in boxes)
        console.button(name).click()
