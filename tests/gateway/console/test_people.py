"""All that the page keeps belongs to whoever is signed in."""

from playwright.sync_api import expect

ON_BOTH_SCREENS = True
KEPT_FILES = """async () => {
    const done = (request) => new Promise((resolve) => (request.onsuccess = () => resolve(request.result)));
    const database = await done(indexedDB.open("tercet"));
    return done(database.transaction("files").objectStore("files").getAll());
}"""


def sign_in(console, user):
    field = console.page.get_by_label("Token", exact=True)
    console.type(field, console.rpc("token.create", user=user)["token"] + "\n")
    expect(console.page.locator("#user")).to_have_text(user)
    expect(console.page.locator("#link")).to_have_text("Connected")


def sign_out(console):
    console.panel("Sessions")
    console.button("Sign out").click()


def test_nothing_carries_over_to_the_next_user_and_all_does_to_the_same(console, screen):
    page, ann, bob = console.page, f"ann-{screen}", f"bob-{screen}"
    console.open()
    sign_out(console)
    sign_in(console, ann)
    console.panel("Sessions")
    console.type(page.get_by_label("Search sessions"), "secret search")
    page.get_by_role("link", name="New session").click()
    console.lose_prompts()
    console.send("secret prompt")
    console.type(console.prompt, "secret draft")
    console.attach(("secret.txt", "text/plain", b"secret"))
    expect(console.attached).to_have_text("secret.txt")

    console.rpc("token.revoke", user=ann)
    expect(page.get_by_text("This tab has unsent work")).to_be_visible()
    expect(page).to_have_title("Tercet")
    sign_in(console, ann)
    expect(console.prompt).to_have_value("secret draft")
    expect(console.inbox).to_contain_text("secret prompt")

    console.rpc("token.revoke", user=ann)
    sign_in(console, bob)
    expect(console.prompt).to_have_value("")
    expect(page.locator("#search")).to_have_value("")
    assert "secret" not in page.content() + page.evaluate("JSON.stringify(sessionStorage)")
    assert "c2VjcmV0" not in page.evaluate(KEPT_FILES)
    assert console.rpc("session.list", owner=bob)["sessions"] == []


def test_signing_out_asks_before_it_discards_a_draft(console):
    page = console.page
    console.open()
    expect(page.locator("#user")).to_have_text("Operator")
    console.type(console.prompt, "half a thought")
    sign_out(console)
    page.keyboard.press("Enter")
    expect(console.prompt).to_have_value("half a thought")
    sign_out(console)
    console.button("Discard and sign out").click()
    expect(page.get_by_label("Token", exact=True)).to_be_focused()
    assert [word for word in ("token", "thought") if word in page.evaluate("JSON.stringify(sessionStorage)")] == []
