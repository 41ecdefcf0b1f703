"""`tercet check --app` says before a deploy which calls it would park."""

import json

import pytest

from support.provider import call

APP = """
from pathlib import Path
import tercet

@tercet.tool(durable=True)
async def refund(context: tercet.ToolContext%s) -> str:
    "Pays, and waits."
    await context.step(%r, context.deps.pay if context.deps else lambda: Path("ledger").open("a").write("paid"))
    await context.wait_for("parcel")
    Path("went on").touch()

agent = tercet.Agent(tools=[refund], name=%r)
"""


@pytest.mark.parametrize(
    ("version", "why"),
    [
        ((", note: str = ''", "pay", "default"), None),
        (("", "refund", "default"), "its code asks for the step 'refund' where its log has the step 'pay'"),
        ((", reason: str", "pay", "default"), "refund no longer takes these arguments"),
        (("", "pay", "clerk"), "there is no agent named 'default'"),
    ],
)
@pytest.mark.parametrize("is_served", [False, True])
def test_it_names_the_calls_and_runs_no_step(cli, server, provider, scripted, version, why, is_served):
    (server.work / "app.py").write_text(APP % ("", "pay", "default"))
    (server.work / "next_app.py").write_text(APP % version)
    provider.script = [call("refund")]
    cli("run", "go", "--session", "ses_a", "--app", "app.py:agent", *scripted)
    if is_served:
        server.start("--app", "app.py:agent", *scripted)
    result = cli("check", "--app", "next_app.py:agent", "--loop", "asyncio" if is_served else "trio", "--json")
    report = json.loads(result.out)
    assert (result.status, report["calls"], report["fits"]) == (int(bool(why)), 1, not why)
    assert [(each["session_id"], each["why"][: len(why)]) for each in report["would_park"]] == [("ses_a", why)] * bool(
        why
    )
    assert ((server.work / "ledger").read_text(), (server.work / "went on").exists()) == ("paid", False)


def test_resume_with_the_earlier_code_frees_a_parked_call(cli, server, provider, scripted):
    (server.work / "app.py").write_text(APP % ("", "pay", "default"))
    (server.work / "next_app.py").write_text(APP % ("", "refund", "default"))
    provider.script = [call("refund")]
    cli("run", "go", "--session", "ses_a", "--app", "app.py:agent", *scripted)
    cli("signal", "ses_a", "parcel")
    statuses = [cli("resume", "ses_a", "--app", f"{app}.py:agent", *scripted).status for app in ("next_app", "app")]
    assert statuses == [3, 0]
    assert ((server.work / "ledger").read_text(), (server.work / "went on").exists()) == ("paid", True)
