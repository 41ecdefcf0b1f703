import base64
import json
import re
import shlex
import signal
import subprocess
import threading

import pytest

from support.process import until
from support.provider import DROP, Gate, call, delta, refuse, say

GIF = base64.b64decode("R0lGODlhAQABAIAAAAAAAP///yH5BAEAAAAALAAAAAABAAEAAAIBRAA7")


def prompts(request):
    return [message["content"] for message in request.json["messages"] if message["role"] == "user"]


def suggested(result, command):
    return shlex.split(re.search(rf"tercet ({command} .*)", result.err)[1])


def test_a_session_is_created_and_then_continued_with_its_model(cli, provider, scripted):
    provider.script = [say("first"), say("second")]
    first = cli("run", "one", "--session", "ses_a", *scripted)
    second = cli("run", "two", "--session", "ses_a", "--base-url", provider.url)
    assert [(first.status, first.out), (second.status, second.out)] == [(0, "first\n"), (0, "second\n")]
    assert prompts(provider.requests[1]) == ["one", "two"]


def test_a_model_given_when_continuing_applies(cli, provider, scripted):
    cli("run", "one", "--session", "ses_a", *scripted)
    cli("run", "two", "--session", "ses_a", *scripted, "--model", "openai/y")
    assert [request.json["model"] for request in provider.requests] == ["x", "y"]


def test_an_agents_own_model_wins_and_that_is_said(cli, provider, scripted):
    result = cli("run", "hi", "--app", "app.py:named", *scripted)
    assert (result.status, provider.requests) == (0, [])
    assert "--model is not used" in result.err


def test_the_demo_model_never_stands_in_for_a_sessions_real_one(cli, server, provider):
    (server.work / "t.toml").write_text('model = "openai/x"')
    assert cli("run", "one", "--session", "ses_a", "--config", "t.toml", "--base-url", provider.url).out == "done\n"
    (server.work / "t.toml").write_text('[permissions]\nshell = "deny"')
    again = cli("run", "two", "--session", "ses_a", "--config", "t.toml", "--base-url", provider.url)
    assert "--model openai/x" in again.refusal


def test_a_pipe_gets_the_answer_and_nothing_else(cli, provider, scripted):
    narrated = [delta(content="Let me look."), *call("glob", pattern="*")]
    provider.script = [narrated, [delta(content="half an ans"), DROP], say("the answer")]
    result = cli("run", "go", *scripted)
    assert (result.status, result.out) == (0, "the answer\n")
    assert all(note in result.err for note in ("Let me look.", "glob", "retry 1"))


def test_a_slow_attempt_that_fails_leaves_nothing_in_a_pipe(cli, provider, scripted):
    gate = Gate()
    provider.script = [[delta(content="half "), gate, DROP], say("whole")]
    threading.Timer(1.5, gate.open).start()
    assert cli("run", "go", *scripted).out == "whole\n"


def test_standard_input_takes_the_place_of_a_dash_or_of_no_prompt(cli, provider, scripted):
    cli("run", *scripted, input="\ufeffcafé\n".encode())
    cli("run", "Review", "this:", "-", *scripted, input=b"a diff\n")
    assert list(map(prompts, provider.requests)) == [["café"], ["Review this:\n\na diff"]]


def test_an_image_reaches_the_model(cli, server, provider, scripted):
    (server.work / "dot").write_bytes(GIF)
    assert cli("run", "look", "--image", "dot", *scripted).status == 0
    assert f"data:image/gif;base64,{base64.b64encode(GIF).decode()}" in json.dumps(prompts(provider.requests[0]))


def test_json_gives_every_event_and_the_exact_text(cli, provider, scripted):
    provider.script = [say("a\x1b\x9b\u202eb")]
    result = cli("run", "go", "--json", *scripted)
    events = list(map(json.loads, result.out.splitlines()))
    assert [event["seq"] for event in events] == list(range(1, len(events) + 1))
    assert events[-1]["data"] == {"status": "idle"}
    assert events[-2]["data"]["parts"][0]["text"] == "a\x1b\x9b\u202eb"
    assert not set("\x1b\x9b\u202e") & set(result.out)


def test_a_failure_is_explained_by_run_sessions_and_show(cli, provider, scripted):
    provider.script = [refuse(400, "no such \x1b[2Jthing")]
    result = cli("run", "go", "--session", "ses_a", *scripted)
    assert (result.status, result.out) == (1, "")
    for text in (result.err, cli("sessions").out, cli("show", "ses_a").out):
        assert "no such" in text and "\x1b" not in text


def test_a_script_can_approve_and_carry_on_with_the_commands_it_is_given(cli, server, provider, scripted):
    provider.script = [call("pay", to="ann\u200b"), say("sent")]
    asked = cli("run", "go", "--app", "app.py:agent", *scripted)
    assert (asked.status, asked.out) == (3, "")
    assert 'to: "ann\\u200b"' in asked.err
    assert "needs approval for pay" in cli("sessions").out
    assert cli(*suggested(asked, "approve")).status == 0
    assert not (server.work / "ledger").exists()
    resumed = cli(*suggested(asked, "resume"))
    assert (resumed.status, resumed.out) == (0, "sent\n")
    assert (server.work / "ledger").read_text() == "ann\u200b\n"
    assert "already been answered" in cli(*suggested(asked, "reject")).refusal


def test_a_rejections_message_reaches_the_model(cli, server, provider, scripted):
    provider.script = [call("pay", to="ann")]
    asked = cli("run", "go", "--app", "app.py:agent", *scripted)
    cli(*suggested(asked, "reject"), "--message", "pay bob")
    assert cli(*suggested(asked, "resume")).status == 0
    assert "pay bob" in provider.requests[1].json["messages"][-1]["content"]
    assert not (server.work / "ledger").exists()


def test_an_approved_call_is_not_spent_on_an_agent_that_lacks_its_tool(cli, server, provider, scripted):
    provider.script = [call("pay", to="ann")]
    asked = cli("run", "go", "--session", "ses_a", "--app", "app.py:agent", *scripted)
    cli(*suggested(asked, "approve"))
    assert "its agent came from app.py:agent" in cli("resume", "ses_a", *scripted).refusal
    (server.work / "other.py").write_text("import tercet\nagent = tercet.Agent()")
    assert "no such tool" in cli("resume", "ses_a", "--app", "other.py:agent", *scripted).refusal


def test_interrupt_withdraws_a_request(cli, provider, scripted):
    provider.script = [call("pay", to="ann")]
    cli("run", "go", "--session", "ses_a", "--app", "app.py:agent", *scripted)
    assert "Interrupted" in cli("interrupt", "ses_a").err
    shown = json.loads(cli("show", "ses_a", "--json").out)
    assert (shown["session"]["status"], shown["requests"]) == ("idle", [])


def test_a_session_whose_agent_is_not_here_is_refused_unchanged(cli):
    cli("run", "hi", "--session", "ses_a", "--app", "app.py:named")
    before = cli("export", "ses_a").out
    assert "'teller'" in cli("run", "again", "--session", "ses_a").refusal
    assert cli("export", "ses_a").out == before


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ((" ",), "blank"),
        ((), "blank"),
        (("hi", "--session", "abc"), "--session must be 'ses_'"),
        (("hi", "--model", "gpt"), "unknown model"),
        (("hi", "--model", "anthropic/x"), "ANTHROPIC_API_KEY"),
        (("hi", "--data", ""), "empty"),
        (("hi", "--data", "app.py"), "it is a file"),
        (("hi", "--directory", "nowhere"), "not a directory"),
        (("hi", "--grace", "nan"), "--grace"),
        (("hi", "--image", "app.py"), "not a whole PNG"),
        (("hi", "--config", "none.toml"), "none.toml"),
        (("hi", "--app", "app.py"), "FILE.py:NAME"),
        (("hi", "--app", "app.py:agnet"), "use agent or named"),
        (("hi", "--app", "app.py:pay"), "must be a tercet.Agent"),
        (("hi", "--app", "no_such.module:agent"), "no module"),
        (("hi", "--agent", "nobody"), "one of default"),
        (("hello", "--max-prompt-bytes", "2"), "limit"),
        (("hi", "--modle", "x"), "--model"),
    ],
)
def test_bad_input_gets_one_line_and_stores_nothing(cli, server, arguments, cause):
    assert cause in cli("run", *arguments).refusal
    assert not server.data.exists()


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("import json\njson.loads('{')", "JSONDecodeError"),
        ("\ndef f(:", "SyntaxError"),
        ("\nimport no_such_module", "no_such_module"),
        ("import tercet\ntercet.Agent(max_steps=0)", "max_steps"),
        ("\nraise SystemExit('set KEY\\nfirst')", "set KEY first"),
    ],
)
def test_an_app_that_fails_to_import_is_named_with_its_line(cli, server, source, cause):
    (server.work / "app.py").write_text(source)
    line = cli("run", "hi", "--app", "app.py:agent").refusal
    assert "app.py, line 2: " in line and cause in line


def test_a_killed_run_is_resumed_without_repeating_its_tool(cli, server, provider, scripted):
    provider.script = [call("hold")]
    options = "--app", "app.py:agent", *scripted
    with server.popen("run", "go", "--session", "ses_a", "--data", server.data, *options) as process:
        try:
            until((server.work / "holding").exists)
        finally:
            process.kill()
    assert "has work left" in cli("sessions").out
    result = cli("resume", "ses_a", *options)
    assert (result.status, result.out) == (0, "done\n")
    assert "hold  Tool execution interrupted" in result.err


def test_ctrl_c_interrupts_the_session(cli, server, provider, scripted):
    provider.script = [call("hold")]
    with server.popen(
        "run", "go", "--session", "ses_a", "--data", server.data, "--app", "app.py:agent", *scripted
    ) as run:
        until((server.work / "holding").exists)
        run.send_signal(signal.SIGINT)
    assert run.returncode == 130
    assert "■ interrupted" in cli("show", "ses_a").out


def test_a_closed_pipe_is_quiet(server, scripted):
    with server.popen(
        "run", "go", "--data", server.data, *scripted, stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as run:
        run.stdout.close()
        assert len(run.stderr.read().splitlines()) == 1
    assert run.returncode == 141


@pytest.mark.parametrize(("rule", "status"), [("notes_*", 0), ("noets_*", 1)])
def test_an_apps_rule_may_be_for_a_server_that_the_file_adds(cli, server, rule, status):
    (server.work / "own.py").write_text(f"import tercet\nagent = tercet.Agent(permissions={{{rule!r}: 'ask'}})")
    (server.work / "tercet.toml").write_text('[mcp.notes]\ncommand = ["false"]')
    result = cli("run", "--app", "own.py:agent", "--config", "tercet.toml", "--model", "demo", "hello")
    assert (result.status, "noets_*" in result.err) == (status, bool(status))


def test_work_that_ends_with_no_answer_exits_with_an_error(cli, server):
    (server.work / "busy.py").write_text(
        "import tercet\n"
        "async def look() -> None: ...\n"
        "model = tercet.testing.ScriptedModel(lambda request: tercet.Call('look'))\n"
        "agent = tercet.Agent(model=model, tools=[look], max_steps=2)"
    )
    result = cli("run", "--app", "busy.py:agent", "hello")
    assert (result.status, result.out) == (1, "")
    assert "there is no answer: the agent reached its limit of steps" in result.err
