"""A session does not go on without an option that protected it, and no secret goes into a log."""

import json
import urllib.error
import urllib.request

import pytest

from support.process import Server
from support.provider import Provider
from tercet.cli.conversation import title_for


def run(cli, *options):
    return cli("run", "private", "--session", "ses_a", *options)


def test_a_session_stays_at_its_address_until_it_is_given_another(cli, provider, scripted, monkeypatch):
    with Provider() as hosted, Provider() as moved:
        monkeypatch.setenv("OPENAI_BASE_URL", hosted.url)
        assert run(cli, *scripted).status == 0
        assert cli("fork", "ses_a", "--id", "ses_fork").status == 0
        for forgetful in (run(cli), run(cli, "--model", "openai/x"), cli("resume", "ses_fork")):
            assert f"its model was at {provider.url.split('/')[2]}" in forgetful.refusal
        assert run(cli, "--base-url", moved.url).status == 0
        assert (len(hosted.requests), len(moved.requests)) == (0, 1)
        assert [run(cli, "--model", "openai/chosen").status, run(cli).status, len(hosted.requests)] == [0, 0, 2]


def test_a_session_keeps_its_rules_whatever_agent_is_named(cli, server, scripted):
    for name in ("rules.toml", "moved.toml"):
        (server.work / name).write_text('[permissions]\npay = "deny"')
    app = ("--app", "app.py:agent", *scripted)
    assert run(cli, *app, "--config", "rules.toml").status == 0
    for forgetful in (run(cli, *app), run(cli, *app, "--agent", "default")):
        assert "rules.toml: pass that --config" in forgetful.refusal
    assert run(cli, *app, "--config", "moved.toml").status == 0


def test_an_apps_agent_with_no_model_is_not_the_demo(cli):
    forgot = run(cli, "--app", "app.py:agent")
    assert forgot.status == 1 and "the agent has no model" in forgot.err
    assert run(cli, "--app", "app.py:agent", "--model", "demo").status == 0


def test_the_token_goes_to_no_log_and_metrics_have_one_of_their_own(cli, tmp_path):
    def status(path, token):
        body = json.dumps({"jsonrpc": "2.0", "id": 1, "method": "session.list"}).encode() if path == "/rpc" else None
        request = urllib.request.Request(server.http_url + path, body, {"Authorization": f"Bearer {token}"})
        try:
            with urllib.request.urlopen(request, timeout=30) as response:
                return response.status
        except urllib.error.HTTPError as error:
            error.close()
            return error.code

    with Server(tmp_path, token=None) as server:
        link, metrics = cli("token").out.strip(), cli("token", "--metrics").out.strip()
        assert link == f"{server.http_url}/#{server.token}" and server.token not in server.output
        assert [status(path, server.token) for path in ("/metrics", "/rpc")] == [200, 200]
        assert [status(path, metrics) for path in ("/metrics", "/rpc", "/ai-sdk/default/a/messages")] == [200, 401, 401]


@pytest.mark.parametrize("arguments", [(), ("--metrics",)])
def test_there_is_no_token_before_a_server_has_run(cli, arguments):
    assert "no server has run" in cli("token", *arguments).refusal


@pytest.mark.parametrize("secret", ["sk-" + "a1" * 20, "4242 4242 4242 4242 4242"])
def test_a_title_holds_no_first_half_of_a_value(secret):
    words = "Please try the order once more, and pay it with"
    assert title_for(f"{words} {secret}") == f"{words}…"
