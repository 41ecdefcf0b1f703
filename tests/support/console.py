"""The console as a user meets it, with real keys and clicks, beside a back door to its server."""

import json
import os
import urllib.request

from playwright.sync_api import expect

SCRIPTED = "openai/scripted"
TYPED_CHARACTERS = 6
SCREENS = {"desktop": {"width": 1280, "height": 720}, "phone": {"width": 360, "height": 720}}
FITS = """() => [document.documentElement, ...document.querySelectorAll("#scroller, dialog[open]")]
    .every((node) => node.scrollWidth <= node.clientWidth)"""
LOSE_PROMPTS = """() => {
    const send = WebSocket.prototype.send;
    WebSocket.prototype.send = function (frame) { frame.includes("session.prompt") || send.call(this, frame) };
}"""


class Console:
    def __init__(self, page, server, provider):
        self.page, self.server, self.provider = page, server, provider
        self.prompt = page.get_by_role("textbox", name="Prompt")
        self.transcript = page.locator("#transcript")
        self.answers = page.locator("#transcript > .step > .markdown")
        self.prompts = page.locator("#transcript > .prompt")
        self.inbox = page.locator("#inputs > li")
        self.sessions = page.locator("#sessions a")
        self.status = page.locator("#status")
        self.problem = page.locator("#problem")
        self.cards = page.locator(".approval")
        self.attached = page.locator("#attached li")

    def rpc(self, method, **params):
        body = json.dumps({"jsonrpc": "2.0", "id": 1, "method": method, "params": params}).encode()
        headers = {"Authorization": f"Bearer {self.server.token}", "Content-Type": "application/json"}
        with urllib.request.urlopen(urllib.request.Request(f"{self.server.http_url}/rpc", body, headers)) as response:
            reply = json.load(response)
        assert "error" not in reply, reply
        return reply["result"]

    def create(self, *script, **params):
        """A session whose model gives the replies of `script`, or a demo session."""
        self.provider.script += script
        return self.rpc("session.create", **({"model": SCRIPTED} if script else {}), **params)["id"]

    def start(self, *script, text="go", **params):
        """As `create`, with a prompt."""
        id = self.create(*script, **params)
        self.rpc("session.prompt", session_id=id, text=text)
        return id

    def needs(self, session_id):
        return self.rpc("need.list", session_id=session_id)["needs"]

    def events(self, session_id, tag):
        events, more = [], True
        while more:
            page = self.rpc("session.events", session_id=session_id, after=len(events), limit=1000)
            events, more = events + page["events"], page["more"]
        return [event["data"] for event in events if event["type"] == f"session.{tag}"]

    def open(self, session_id=None):
        self.page.goto(f"{self.server.http_url}/#/{session_id or ''}")
        expect(self.status if session_id else self.page.locator("#welcome")).to_be_visible()
        return session_id

    def open_needs(self):
        self.page.goto(f"{self.server.http_url}/#/needs")
        # For a frame after the address changes, the cards of the session that was open are still there.
        expect(self.page.locator("#related .approval, #transcript .approval")).to_have_count(0)

    def reload(self):
        self.page.reload()
        expect(self.page.locator("#link")).to_have_text("Connected")

    def look(self, name):
        """Asserts that nothing is wider than the page. With `TERCET_TEST_SCREENSHOTS`, saves it light and dark."""
        assert self.page.evaluate(FITS)
        if folder := os.environ.get("TERCET_TEST_SCREENSHOTS"):
            for scheme in ("dark", "light"):
                self.page.emulate_media(color_scheme=scheme)
                self.page.screenshot(path=f"{folder}/{name}-{self.page.viewport_size['width']}-{scheme}.png")

    def lose_prompts(self):
        """Until a reload, none reaches the server."""
        self.page.evaluate(LOSE_PROMPTS)

    def panel(self, name):
        """Opens `Sessions` or `Details`, which on a phone are drawers."""
        toggle = self.page.locator(f"header [aria-label={name}]")
        if toggle.get_attribute("aria-expanded") != "true":
            toggle.click()

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def type(self, field, text):
        """Clicks into a field, and types over what it has. All but the end of a long text is pasted."""
        field.click()
        self.page.keyboard.press("Control+a")
        if pasted := text[:-TYPED_CHARACTERS]:
            self.page.keyboard.insert_text(pasted)
        self.page.keyboard.type(text[-TYPED_CHARACTERS:]) if text else self.page.keyboard.press("Delete")

    def send(self, text, key="Enter"):
        self.type(self.prompt, text)
        self.page.keyboard.press(key)

    def attach(self, *files):
        """Each is a name, a media type and bytes."""
        with self.page.expect_file_chooser() as chooser:
            self.button("Attach files").click()
        chooser.value.set_files([dict(zip(("name", "mimeType", "buffer"), file, strict=True)) for file in files])

    def point_at(self, control):
        """Rests the pointer on a control that is ready, and returns where."""
        control.hover()
        expect(control).to_be_enabled()
        box = control.bounding_box()
        return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2
