"""Every dialog fits the screen, and Escape closes it without acting."""

from playwright.sync_api import expect

from support.provider import say

ON_BOTH_SCREENS = True


def test_each_dialog_fits_and_escape_leaves_the_session_as_it_was(console):
    id = console.open(console.start(say("One."), say("Two."), title="A rather long title, " * 4))
    expect(console.answers).to_have_text("One.")
    console.send("again")
    expect(console.answers).to_have_text(["One.", "Two."])
    expect(console.status).to_have_text("Idle")
    console.type(console.prompt, "a draft")
    before, dialog = console.rpc("session.get", session_id=id), console.page.get_by_role("dialog")
    buttons = {None: ["Edit", "Regenerate"], "Details": ["Rename", "Set a budget", "Delete"], "Sessions": ["Sign out"]}
    for panel, names in buttons.items():
        if panel:
            console.panel(panel)
        for name in names:
            console.button(name).first.click()
            expect(dialog).to_be_in_viewport(ratio=1)
            console.look(f"dialog-{name.split()[-1].lower()}")
            console.page.keyboard.press("Escape")
            expect(dialog).to_have_count(0)
        console.page.keyboard.press("Escape")
    assert console.rpc("session.get", session_id=id) == before
    expect(console.prompt).to_have_value("a draft")
