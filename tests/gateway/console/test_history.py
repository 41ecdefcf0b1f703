"""A transcript reads the same however it came to the page: live, from its end backwards, or as a fork."""

import re

from playwright.sync_api import expect

from support.provider import Gate, call, delta, finish, refuse, say

ON_BOTH_SCREENS = True
HEBREW = """הרץ `./install.sh --force` עכשיו, או ./setup.sh --all מחר.

- ראשון
- `make`

> ציטוט

| שם | ערך |
|---|---|
| אחד | 1 |
"""
# The characters of a text, in the order of their places on the screen.
AS_SEEN = """(node, text) => {
    const walker = document.createTreeWalker(node, NodeFilter.SHOW_TEXT);
    while (walker.nextNode() && !walker.currentNode.data.includes(text));
    const [found, range] = [walker.currentNode, new Range()];
    const places = [...text].map((character, index) => {
        range.setStart(found, found.data.indexOf(text) + index);
        range.setEnd(found, found.data.indexOf(text) + index + 1);
        const { top, left } = range.getBoundingClientRect();
        return { character, top, left };
    });
    return places.sort((a, b) => a.top - b.top || a.left - b.left).map((place) => place.character).join("");
}"""


def told(console):
    """Without what only a source has: its context, and how long its calls took."""
    text = console.transcript.text_content().replace("Forked fromthis session", "").replace("System context", "")
    return re.sub(r" in [\d.]+ m?s", "", text)


def test_a_fork_reads_as_its_source(console):
    page = console.page
    commands = (call("shell", command=each) for each in ("exit 3", "seq 3000", "true", "sleep 30"))
    cut_short = [delta(content="As I was") + finish("length")]
    id = console.open(console.start(refuse(503, "overloaded", {"retry-after": "0"}), *commands, cut_short, refuse(401)))
    for command, name in (("exit 3", "Allow once"), ("seq 3000", "Allow once"), ("true", ""), ("sleep", "Allow once")):
        card = console.cards.filter(has_text=command)
        if name:
            card.get_by_role("button", name=name).press("Enter")
        else:
            console.type(card.get_by_label("Reason for rejecting"), "no\n")
    expect(page.locator(".outcome").last).to_have_text("Running")
    console.button("Stop").click()
    for text, words in (("more", "length limit"), ("again", "refused")):
        expect(console.status).to_have_text("Idle")
        console.rpc("session.prompt", session_id=id, text=text)
        expect(console.transcript).to_contain_text(words)
    expect(console.status).to_have_text("Failed")
    source = told(console)
    assert all(word in source for word in ("Retry 1", "Failed", "Done", "Rejected", "Outcome unknown", "Stopped"))

    for _ in ("a fork", "its fork"):
        console.panel("Details")
        console.button("Fork").click()
        page.wait_for_url(lambda url, id=id: id not in url)
        id = page.url.rpartition("/")[2]
        expect(page.locator("#facts")).to_contain_text(id)
        assert told(console) == source
    page.locator(".tool summary").nth(1).click()
    console.button("Show the whole output").click()
    expect(page.locator(".output")).to_contain_text("1500 1501")


def test_a_long_session_opens_at_its_end_and_reads_no_further_back_than_it_is_asked(console):
    page, frames = console.page, []
    history = [{"role": role, "content": f"{role} {n}"} for n in range(1000) for role in ("user", "assistant")]
    id = console.create([delta(content="Still writ"), gate := Gate(), *say("ing")], history=history)
    console.rpc("session.prompt", session_id=id, text="last", resume=False)
    page.once("websocket", lambda socket: socket.on("framereceived", lambda frame: frames.append(frame)))
    console.open(id)
    expect(console.answers.last).to_be_in_viewport()
    console.button("Resume").click()
    expect(console.answers.last).to_have_text("Still writ")
    expect(console.prompts.last).to_have_text("last")
    gate.open()
    expect(console.answers.last).to_have_text("Still writing")
    assert "assistant 999" in "".join(frames) and "assistant 700" not in "".join(frames)
    for _ in range(4):
        shown = console.prompts.count()
        console.button("Show earlier messages").click()
        expect(console.prompts).to_have_count(shown + 50)
    numbers = [int(text.split()[1]) for text in console.prompts.all_text_contents()[:-1]]
    assert numbers == list(range(numbers[0], 1000))

    before = console.rpc("session.messages", session_id=id, limit=5)["messages"][4]["id"]
    console.rpc("session.revert", session_id=id, before=before)
    expect(console.answers).to_have_text(["assistant 0", "assistant 1"])


def test_right_to_left_text_is_laid_out_from_the_right_and_its_commands_are_as_written(console):
    page = console.page
    console.open(console.start(say(HEBREW), text="איך מריצים ./run.sh --now כאן?"))
    expect(console.answers).to_contain_text("אחד")
    for node, text in ((console.answers, "./install.sh --force"), (console.answers, "./setup.sh --all")):
        assert node.evaluate(AS_SEEN, text).replace(" ", "") == text.replace(" ", "")
    for node in (console.prompts, page.locator("#title")):
        assert node.evaluate(AS_SEEN, "./run.sh --now") == "./run.sh --now"
    whole = console.answers.bounding_box()
    for selector in ("li >> nth=0", "li >> nth=1", "blockquote p"):
        box = console.answers.locator(selector).bounding_box()
        assert box["x"] == whole["x"] and box["width"] < whole["width"], "its marker or bar is on the right"
    first, second = (page.locator("th").nth(index).bounding_box()["x"] for index in (0, 1))
    assert first > second


def test_the_meter_counts_what_was_charged_and_a_cleared_budget_can_be_set_again(console):
    page, tokens = console.page, console.page.get_by_role("spinbutton", name="Tokens")
    id = console.open(console.start([delta(content="Working"), Gate()], budget={"tokens": 90_000}))
    expect(console.answers).to_have_text("Working")
    console.button("Stop").click()
    expect(console.status).to_have_text("Idle")
    charged = console.rpc("session.overview", session_id=id)["spent"]["tokens"]
    console.panel("Details")
    assert charged > 0
    expect(page.locator("#budget")).to_have_text(f"Budget of tokens: {charged:,} of 90,000")
    console.button("Change the budget").click()
    console.type(tokens, "")
    page.keyboard.press("Enter")
    console.button("Set a budget").click()
    console.type(tokens, "70000\n")
    expect(page.locator("#budget")).to_have_text(f"Budget of tokens: {charged:,} of 70,000")
