"""The list of sessions, and search."""

from playwright.sync_api import expect

from support.process import until
from support.provider import call

ON_BOTH_SCREENS = True


def search(console, text):
    console.panel("Sessions")
    console.type(console.page.get_by_label("Search sessions"), text)


def talk(*texts):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]


def test_search_takes_keys_and_its_matches_are_plain_filtered_and_true(console, screen):
    page, word = console.page, f"quince{screen}"
    doomed = console.create(
        title="Doomed", history=talk("hi", f"## Jam\n\n**Boil** the `{word}` [now](https://a.test)")
    )
    asking = console.start(call("order"), text=f"order {word}", title="Asking")
    until(lambda: console.needs(asking))
    console.open()
    search(console, word + "x")
    expect(page.get_by_text("Nothing has all of these whole words.")).to_be_visible()
    page.keyboard.press("Backspace")
    expect(page.locator(".snippet")).to_have_text([f"order {word}", f"Jam Boil the {word} now"])
    page.keyboard.press("Tab")
    page.keyboard.press("w")
    expect(console.sessions).to_contain_text(["Asking"])
    expect(console.sessions).to_have_count(1)
    page.keyboard.press("Home")
    expect(console.sessions).to_have_count(2)
    console.rpc("session.delete", session_id=doomed)
    expect(console.sessions).to_have_count(1)


def test_matches_are_paged_and_open_at_their_message(console, screen):
    word = f"medlar{screen}"
    console.create(title="Orchard", history=talk(*(f"{word} number {n}" for n in range(260))))
    console.open()
    search(console, word)
    for shown in range(50, 260, 50):
        expect(console.sessions).to_have_count(shown)
        console.button("Show more matches").click()
    expect(console.sessions).to_have_count(260)
    console.sessions.nth(229).click()
    expect(console.page.locator(".hit")).to_have_text(f"{word} number 30")
    expect(console.page.locator(".hit")).to_be_in_viewport()
    console.button("Show later messages").click()
    expect(console.transcript).to_contain_text("number 200")
    console.button("Jump to latest").click()
    expect(console.transcript.get_by_text("number 259")).to_be_in_viewport()


def test_in_an_outage_neither_search_nor_needs_claims_that_there_is_nothing(console):
    console.open_needs()
    expect(console.page.get_by_text("Nothing needs you now.")).to_be_visible()
    console.page.evaluate("""() => {
        WebSocket.prototype.send = function () { this.close() };
        window.WebSocket = class { close() {} };
    }""")
    expect(console.page.locator("#no-needs")).to_contain_text("not known while the server cannot be reached")
    search(console, "anything")
    expect(console.page.get_by_text("Could not search. The server cannot be reached.")).to_be_visible()


def test_a_row_follows_its_sessions_name_and_work(console):
    asking, idle = console.start(call("order"), title="Old name"), console.create(title="Dormant")
    until(lambda: console.needs(asking))
    for number in range(51):
        console.create(title=f"Newer {number}")
    console.open(asking)
    console.panel("Details")
    console.button("Rename").click()
    console.page.keyboard.press("Control+a")
    console.page.keyboard.type("New name\n")
    expect(console.sessions.first).to_contain_text("New name")
    console.open(idle)
    console.send("wake up")
    expect(console.sessions.nth(1)).to_contain_text("Dormant")
