"""Typed answers, budgets, fallback and files, from the command line and `tercet.toml`."""

import base64
import json

import pytest

from support.files import GIF, PDF
from support.provider import call, refuse, say


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_schema_gives_the_value_and_nothing_else(cli, server, provider, scripted, encoding):
    (server.work / "schema.json").write_text('{\r\n"type": "array", "description": "é"}', encoding=encoding)
    provider.script = [say("Let me see."), call("final_answer", value=[1, "é"])]
    result = cli("run", "go", "--schema", "schema.json", *scripted)
    assert (result.status, result.out) == (0, '[1,"é"]\n')


@pytest.mark.parametrize(
    ("text", "cause"), [("{", "not JSON"), ("[]", "JSON object"), ('{"type": 1}', "no valid JSON Schema")]
)
def test_a_bad_schema_is_named(cli, server, text, cause):
    (server.work / "schema.json").write_text(text)
    assert cause in cli("run", "go", "--schema", "schema.json").refusal


def test_the_file_sets_a_price_a_fallback_and_a_budget_which_an_option_raises(cli, server, provider):
    (server.work / "t.toml").write_text("""
        budget = { steps = 2, cost = 9.5 }
        [models.dear]
        model = "openai/x"
        price = { input = 1000, output = "2000.5" }
        max_output_tokens = 100
        [models.spare]
        model = "openai/y"
        price = { input = 100, output = 200 }
        [agents.a]
        model = "dear"
        fallback = "spare"
    """)
    options = ("--config", "t.toml", "--base-url", provider.url)
    provider.script = [refuse(402)]
    assert cli("run", "one", "--session", "ses_a", *options).out == "done\n"
    assert "budget is used up" in cli("run", "two", "--session", "ses_a", *options).err
    assert cli("resume", "ses_a", "--budget-steps", "3", *options).out == "done\n"
    assert [request.json["model"] for request in provider.requests] == ["x", "y", "x"]
    assert "cost 0.0220025" in cli("show", "ses_a").out
    assert json.loads(cli("show", "ses_a", "--json").out)["session"]["budget"] == {"cost": "9.5", "steps": 3}
    assert "such as 2.50" in cli("run", "go", "--budget-cost", "2,5").refusal


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("budget = 5", "budget must be an object"),
        ("budget = { costs = 5 }", "costs"),
        ("[agents.a.budget]\nsteps = -1", "agents.a.budget: a budget's steps"),
        ('fallback = ["demo"]', "needs a `model`"),
        ('model = "demo"\nfallback = ["deom"]', "did you mean 'demo'"),
        ('[models.a]\nmodel = "demo"\nprice = { input = 1 }', "price.output is required"),
    ],
)
def test_a_mistake_in_the_file_is_named(cli, server, text, cause):
    (server.work / "t.toml").write_text(text)
    assert cause in cli("run", "go", "--config", "t.toml").refusal


def test_files_are_attached_and_read(cli, server, provider, scripted):
    for name, part in (("a.pdf", PDF), ("b.gif", GIF)):
        (server.work / name).write_bytes(base64.b64decode(part.data))
    (server.work / "c.zip").write_bytes(b"PK\3\4\0\xff")
    provider.script = [call("read", path="b.gif")]
    assert cli("run", "go", "--file", "a.pdf", *scripted).status == 0
    assert all(part.data in json.dumps(provider.requests[1].json) for part in (PDF, GIF))
    assert "c.zip" in cli("run", "go", "--file", "c.zip").refusal
