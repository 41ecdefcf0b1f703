import json
import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from support.console import SCREENS, Console
from support.process import Server
from support.provider import Provider

BROWSERS = ("chromium", "chromium-browser", "google-chrome")
PATIENCE_MS = int(os.environ.get("TERCET_TEST_PATIENCE_MS", 30_000))
APP = """
import os

import tercet

@tercet.tool(durable=True)
async def order(context: tercet.ToolContext) -> str:
    await context.step("reserve", lambda: 1)
    return await context.wait_for("colour", request="Which colour?")

@tercet.tool(durable=True)
async def ask(question: str, context: tercet.ToolContext) -> str:
    return await context.wait_for("answer", request=question)

@tercet.tool(durable=True)
async def ship(context: tercet.ToolContext) -> str:
    await context.step("deployed" if os.path.exists("deployed") else "pack", lambda: 1)
    return await context.wait_for("collected")

@tercet.tool(durable=True, interruptible=False)
async def transfer(context: tercet.ToolContext) -> str:
    return await context.wait_for("cleared")

@tercet.tool(on_unknown="ask")
def pay(cents: int) -> str:
    raise TimeoutError("the bank is silent")

@tercet.tool(durable=True)
async def check(word: str, context: tercet.ToolContext) -> str:
    if word == "held":
        await context.wait_for("go")
    if not word.isalpha():
        raise tercet.ToolError(f"{word} is no word")
    return word

@tercet.tool(durable=True)
async def check_all(words: list[str], context: tercet.ToolContext) -> int:
    return len(await context.map(check, [{"word": word} for word in words], concurrency=4))

@tercet.tool(durable=True)
async def ask_all(tasks: list[str], context: tercet.ToolContext) -> int:
    return len(await context.map(helper, tasks))

@tercet.tool(background=True)
def refund(cents: int) -> str:
    return "refunded"

helper = tercet.Agent(name="helper", tools=tercet.builtin_tools)
confined = tercet.Agent(name="confined", tools=tercet.builtin_tools, sandbox=tercet.Sandbox())
tools = [order, ask, ship, transfer, pay, check, check_all, ask_all, refund, helper.as_tool(), confined.as_tool()]
agent = tercet.Agent(model="demo", tools=[*tercet.builtin_tools, *tools], permissions={"refund": "ask"})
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
def screen():
    """The tests of a module that sets `ON_BOTH_SCREENS` run at each width."""
    return "desktop"


def pytest_generate_tests(metafunc):
    if "console" in metafunc.fixturenames and getattr(metafunc.module, "ON_BOTH_SCREENS", False):
        metafunc.parametrize("screen", SCREENS)


def clear_away(console):
    """An open stream of an earlier test would take a reply meant for this one, and its needs would be counted."""
    for wait in console.rpc("wait.list")["waits"]:
        call = {"session_id": wait["session_id"], "call_id": wait["call_id"]}
        if wait["kind"] in ("unknown", "code"):
            console.rpc("session.interrupt", session_id=wait["session_id"])
            console.rpc("session.resolve_call", **call, error="over")
    for status in ("running", "waiting"):
        for session in console.rpc("session.list", status=status, limit=1000)["sessions"]:
            console.rpc("session.interrupt", session_id=session["id"])
    for need in console.rpc("need.list")["needs"]:
        console.rpc("need.dismiss", session_id=need["session"]["id"], id=need["id"])
    console.provider.script.clear()


@pytest.fixture
def console(tab, server, provider, screen):
    """A blank tab that knows the token. A script error, a policy violation or an outside request fails the test."""
    if server.process.poll() is not None:
        server.start()
    console = Console(tab, server, provider)
    clear_away(console)
    faults = []
    listeners = {
        "pageerror": lambda error: faults.append(error.stack),
        "console": lambda message: "Content Security Policy" in message.text and faults.append(message.text),
        "request": lambda request: request.url.startswith((server.http_url, "data:")) or faults.append(request.url),
    }
    tab.goto(f"{server.http_url}/healthz")
    tab.set_viewport_size(SCREENS[screen])
    tab.mouse.move(0, 0)
    keep = "token => { sessionStorage.clear(); sessionStorage.setItem('tercet:/:token', token) }"
    tab.evaluate(keep, json.dumps(server.token))
    for name, listener in listeners.items():
        tab.on(name, listener)
    yield console
    for name, listener in listeners.items():
        tab.remove_listener(name, listener)
    assert faults == []
