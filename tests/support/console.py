"""The console as a user meets it, beside a back door to its server."""

import json
import urllib.request

from playwright.sync_api import expect

SCRIPTED = "openai/scripted"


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

    def open(self, session_id=None):
        self.page.goto(f"{self.server.http_url}/#/{session_id or ''}")
        expect(self.status if session_id else self.page.locator("#welcome")).to_be_visible()
        return session_id

    def send(self, text, key="Enter"):
        self.prompt.fill(text)
        self.prompt.press(key)

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def events(self, session_id, tag):
        events = self.rpc("session.events", session_id=session_id, limit=1000)["events"]
        return [event["data"] for event in events if event["type"] == f"session.{tag}"]
