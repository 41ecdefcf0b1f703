import json
import re
import shlex

import pytest

from support.provider import call, say

APP = """
import tercet

@tercet.tool(durable=True)
async def order(context: tercet.ToolContext) -> str:
    "Waits."
    return str(await context.wait_for("it's here", request={"which": "door?"}))

@tercet.tool(on_unknown="ask")
def pay(to: str) -> str:
    "Loses its answer."
    raise TimeoutError(to)

agent = tercet.Agent(tools=[order, pay], permissions={"pay": "ask"})
"""


@pytest.fixture
def app(server, scripted):
    (server.work / "app.py").write_text(APP)
    return "--app", "app.py:agent", *scripted[2:]


def suggested(result, command):
    return shlex.split(re.search(rf"tercet ({command} .*)", result.err)[1])


def told(provider):
    return provider.requests[-1].json["messages"][-1]["content"]


def test_a_run_that_waits_for_a_signal_says_how_to_send_it(cli, provider, scripted, app):
    provider.script = [call("order"), say("arrived")]
    first = cli("run", "go", "--session", "ses_a", *app, *scripted)
    [wait] = json.loads(cli("waits", "--json").out)["waits"]
    assert (first.status, wait["name"], wait["request"]) == (3, "it's here", {"which": "door?"})
    assert "not JSON" in cli(*suggested(first, "signal")).refusal
    assert "Delivered" in cli(*['{"a": 1}' if word == "VALUE" else word for word in suggested(first, "signal")]).err
    assert (cli("resume", "ses_a", *app).out, told(provider)) == ("arrived\n", "{'a': 1}")
    assert "Nothing waits" in cli("waits").err
    assert "is not waiting" in cli(*["1" if word == "VALUE" else word for word in suggested(first, "signal")]).refusal
    assert "no schedules" in cli("schedules", "ses_a").err


def test_a_call_that_waits_for_code_says_what_differs_and_how_to_go_on(cli, server, provider, scripted, app):
    def deploy(step):
        (server.work / "app.py").write_text(
            APP.replace("    return", f"    await context.step({step!r}, int)\n    return")
        )

    deploy("old")
    provider.script = [call("order"), say("arrived")]
    first = cli("run", "go", "--session", "ses_a", *app, *scripted)
    cli(*["1" if word == "VALUE" else word for word in suggested(first, "signal")])
    deploy("renamed")
    second = cli("resume", "ses_a", *app)
    assert second.status == 3 and "What differs" in second.err
    assert "--retry" in cli("waits", "--kind", "code").out
    assert cli(*suggested(second, "resolve")).status == 0
    assert cli("resume", "ses_a", *app).out == "arrived\n"


def test_a_call_is_corrected_and_then_resolved(cli, provider, scripted, app):
    provider.script = [call("pay", to="all"), say("settled")]
    first = cli("run", "go", "--session", "ses_a", *app, *scripted)
    assert cli(*suggested(first, "approve"), "--arguments", '{"to": "one"}', "--by", "support").status == 0
    second = cli("resume", "ses_a", *app)
    assert second.status == 3 and "TimeoutError: one" in second.err
    assert "exactly one" in cli(*suggested(second, "resolve"), "--retry").refusal
    assert cli(*suggested(second, "resolve")).status == 0
    assert cli("resume", "ses_a", *app).out == "settled\n" and told(provider).startswith("TEXT\n")


def test_an_agent_in_the_file_hands_a_task_to_another(cli, server, provider, scripted):
    text = '[agents.lead]\nsubagents = ["reader"]\n[agents.reader]\ndescription = "Reads."\n'
    (server.work / "t.toml").write_text(text)
    provider.script = [call("reader", task="read it"), say("it says so"), say("so")]
    assert cli("run", "go", "--config", "t.toml", *scripted).out == "so\n"
    [offered] = provider.requests[0].json["tools"]
    assert (offered["function"]["description"], told(provider)) == ("Reads.", "it says so")
    (server.work / "t.toml").write_text(text.replace('["reader"]', '["reeder"]'))
    assert "agents.lead.subagents" in cli("run", "go", "--config", "t.toml", *scripted).refusal
