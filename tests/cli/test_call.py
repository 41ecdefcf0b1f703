"""`tercet call`, and the bar of a map."""

import json
from decimal import Decimal

import pytest
from attrs import evolve

import tercet
from tercet.cli.bar import Bar

APP = """
import trio, tercet

async def double(number: int) -> int:
    await trio.sleep(0.01)
    if number < 0:
        raise tercet.ToolError("negative")
    return 2 * number

@tercet.tool(durable=True)
async def double_all(count: int, context: tercet.ToolContext) -> list:
    return [each.value for each in await context.map(double, [{"number": n} for n in range(count)], concurrency=2)]

@tercet.tool(background=True)
def refund() -> str:
    return "refunded"

agent = tercet.Agent(model="demo", tools=[double, double_all, refund])
"""


@pytest.fixture
def run(cli, server):
    (server.work / "app.py").write_text(APP)
    return lambda command, *arguments, **options: cli(command, "--app", "app.py:agent", *arguments, **options)


def test_a_call_prints_its_result_and_a_log_gets_its_progress(run, monkeypatch):
    monkeypatch.setattr("tercet.cli.run.LOGGED_BAR_SECONDS", 0.005)
    done = run("call", "double_all", "-", input=b'{"count": 6}')
    assert (done.status, json.loads(done.out)) == (0, [0, 2, 4, 6, 8, 10])
    assert "░ 0/6" in done.err


def test_running_a_call_again_under_its_id_joins_it(run):
    results = [run("call", "double", '{"number": 2}', "--session", "ses_a", "--id", "msg_a") for _ in range(2)]
    assert [(each.status, each.out, "→ double" in each.err) for each in results] == [
        (0, "4\n", True),
        (0, "4\n", False),
    ]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("dubble",), "The available tools are: double"),
        (("double", "number=1"), "must be a JSON object"),
        (("double", '{"numbr": 1}'), "numbr"),
        (("double", '{"number": -1}'), "negative"),
    ],
)
def test_a_call_that_fails_says_why(run, arguments, cause):
    done = run("call", *arguments)
    assert (done.status != 0, done.out) == (True, "")
    assert cause in done.err.splitlines()[-1]


def test_a_run_lasts_until_the_model_has_heard_of_its_background_call(run, cli):
    done = run("run", "call refund {}")
    session_id = done.err.split()[0]
    log = [json.loads(line) for line in cli("export", session_id).out.splitlines()]
    answers = [each for each in log if each.get("session_id") == session_id and each["data"].get("final")]
    assert (done.status, len(answers), done.out.strip()) == (0, 2, answers[-1]["data"]["parts"][0]["text"].strip())


def test_the_bar_counts_the_present_map_with_its_cost():
    fields = dict.fromkeys(("id", "agent", "model", "directory", "created_at", "updated_at"), "")
    session, bar = tercet.Session(**fields, status="idle", seq=1, usage=tercet.Usage()), Bar()
    assert bar.of(evolve(session, children=tercet.Children(completed=7))) is None
    session = evolve(session, children=tercet.Children(700, 50, 254, 3), total_cost=Decimal("1.5"))
    assert bar.of(session) == "█████░░░░░░░░░░░░░░░ 250/1,000 · 3 failed · cost 1.50"
