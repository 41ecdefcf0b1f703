import json
import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from support.console import Console
from support.process import Server
from support.provider import Provider

BROWSERS = ("chromium", "chromium-browser", "google-chrome")
PATIENCE_MS = 30_000
APP = """
import tercet

@tercet.tool(durable=True)
async def order(context: tercet.ToolContext) -> str:
    await context.step("reserve", lambda: 1)
    return await context.wait_for("colour", request="Which colour?")

@tercet.tool(on_unknown="ask")
def pay(cents: int) -> str:
    raise TimeoutError("the bank is silent")

helper = tercet.Agent(name="helper", tools=tercet.builtin_tools)
agent = tercet.Agent(tools=[*tercet.builtin_tools, order, pay, helper.as_tool()])
"""


@pytest.fixture(scope="package")
def browser():
    path = next(filter(None, map(shutil.which, BROWSERS)), None)
    if path is None:
        required = os.environ.get("TERCET_TEST_BROWSER") == "required"
        (pytest.fail if required else pytest.skip)(f"the console's tests need one of {', '.join(BROWSERS)} on PATH")
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright:
        loopback_only = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        yield playwright.chromium.launch(executable_path=path, args=[loopback_only, "--disable-gpu"])


@pytest.fixture(scope="package")
def provider():
    with Provider() as provider:
        yield provider


@pytest.fixture(scope="package")
def server(browser, provider, tmp_path_factory):
    # The token has characters that neither a link nor a subprotocol can carry as they are.
    (folder := tmp_path_factory.mktemp("console")).joinpath("app.py").write_text(APP)
    with Server(folder, "--base-url", provider.url, "--app", f"{folder}/app.py:agent", token="a/b=(c)") as server:
        yield server


@pytest.fixture(scope="package")
def tab(browser, server):
    """One page for all tests, because opening a page takes longer than most of them do."""
    page = browser.new_page(reduced_motion="reduce")
    page.set_default_timeout(PATIENCE_MS)
    page.on("dialog", lambda dialog: dialog.accept())
    return page


@pytest.fixture
def console(tab, server, provider):
    """A blank tab that knows the token. A script error, a policy violation or an outside request fails the test."""
    if server.process.poll() is not None:
        server.start()
    console = Console(tab, server, provider)
    # A stream that an earlier test left open would stall, be retried, and take a reply meant for this test.
    for status in ("running", "waiting"):
        for session in console.rpc("session.list", status=status)["sessions"]:
            console.rpc("session.interrupt", session_id=session["id"])
    provider.script.clear()
    faults = []
    listeners = {
        "pageerror": lambda error: faults.append(error.stack),
        "console": lambda message: "Content Security Policy" in message.text and faults.append(message.text),
        "request": lambda request: request.url.startswith((server.http_url, "data:")) or faults.append(request.url),
    }
    tab.goto(f"{server.http_url}/healthz")
    tab.set_viewport_size({"width": 1280, "height": 720})
    keep = "token => { sessionStorage.clear(); sessionStorage.setItem('tercet:/:token', token) }"
    tab.evaluate(keep, json.dumps(server.token))
    for name, listener in listeners.items():
        tab.on(name, listener)
    yield console
    for name, listener in listeners.items():
        tab.remove_listener(name, listener)
    assert faults == []
