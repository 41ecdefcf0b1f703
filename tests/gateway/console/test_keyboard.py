"""A day's work with no pointer."""

from playwright.sync_api import expect

from support.provider import Gate, call, delta, say

ON_BOTH_SCREENS = True
MAX_STOPS = 60
IS_FOCUSED = "(nodes) => nodes.includes(document.activeElement)"
# Tab goes round the page once. Gives the controls that it missed. A list with arrow keys is one stop.
NOTE_FOCUS = "window.reached = new Set(); addEventListener('focusin', ({ target }) => reached.add(target))"
MISSED = """[...document.querySelectorAll("a, button, input, select, textarea, summary")]
    .filter((node) => node.checkVisibility({ visibilityProperty: true }) && !node.closest("[inert], #sessions, #tree"))
    .filter((node) => !reached.has(node)).map((node) => node.outerHTML)"""


def test_every_control_is_reached_and_used_by_keyboard_alone(console, screen):
    page, keys, button = console.page, console.page.keyboard, console.button

    def go_to(control, key="Tab"):
        expect(control).to_be_attached()
        for _ in range(MAX_STOPS):
            if control.evaluate_all(IS_FOCUSED):
                return
            keys.press(key)
        raise AssertionError(f"{key} does not reach {control}")

    def use(control, key="Tab"):
        go_to(control, key)
        keys.press("Enter")

    def open_panel(name):
        if screen == "phone":
            use(page.locator(f"header [aria-label={name}]"), "Shift+Tab")

    def go_round():
        page.evaluate(NOTE_FOCUS)
        for _ in range(MAX_STOPS):
            keys.press("Tab")
            if not (missed := page.evaluate(MISSED)):
                break
        assert missed == []

    script = (call("shell", command="echo hi"), call("order"), [delta(content="Slowly"), Gate()], say("resumed"))
    id = console.open(console.create(*script, say("queued"), say("edited"), say("anew"), title=f"Keys{screen}"))
    keys.type("start\n")
    expect(button("Always echo *")).to_be_visible()
    go_round()
    use(button("Allow once"))
    go_to(page.get_by_role("textbox", name="Answer"))
    keys.type("red\n")
    expect(console.answers).to_have_text("Slowly")
    go_to(console.prompt)
    for text in ("oops", "later"):
        keys.type(text)
        keys.press("Alt+Enter")
    use(button("Cancel: oops"), "Shift+Tab")
    expect(console.inbox).to_have_count(1)
    keys.press("Control+.")
    use(button("Resume"))
    expect(console.answers.last).to_have_text("queued")
    expect(console.status).to_have_text("Idle")
    use(button("Edit").last, "Shift+Tab")
    keys.press("Control+a")
    keys.type("other")
    use(button("Send it"))
    expect(console.answers.last).to_have_text("edited")
    expect(console.status).to_have_text("Idle")
    use(button("Regenerate").last, "Shift+Tab")
    expect(console.answers.last).to_have_text("anew")

    open_panel("Details")
    go_round()
    use(button("Set a budget"))
    go_to(page.get_by_role("spinbutton", name="Steps"))
    keys.type("40\n")
    expect(page.locator("#budget")).to_contain_text("of 40")
    use(button("Fork"), "Shift+Tab")
    expect(console.transcript).to_contain_text("Forked from")
    open_panel("Details")
    use(button("Delete"))
    use(button("Delete session"), "Shift+Tab")
    expect(page.locator("#title")).to_have_text("New session")

    open_panel("Sessions")
    go_to(page.get_by_label("Search sessions"))
    keys.type(f"keys{screen}")
    expect(console.sessions).to_have_count(1)
    keys.press("ArrowDown")
    keys.press("Enter")
    page.wait_for_url(f"**/{id}")
    open_panel("Sessions")
    go_round()
    use(button("Sign out"))
    expect(page.get_by_label("Token", exact=True)).to_be_focused()
