import json
import shutil
import signal
import socket
import subprocess
import sys

import pytest
import trio
from attrs import fields_dict

import tercet
from support.process import Server, until
from support.provider import call
from tercet.cli import access, commands
from tercet.cli.options import Options
from tercet.gateway.server import options
from tercet.runtime.settings import Settings


def start_holding(server, provider, scripted):
    async def prompt():
        async with tercet.connect(server.url, token=server.token) as client:
            await (await client.create_session("ses_a")).prompt("go")

    provider.script = [call("hold")]
    server.start("--app", "app.py:agent", *scripted)
    trio.run(prompt)
    until((server.work / "holding").exists)


def test_a_signal_hands_over_at_a_boundary(cli, server, provider, scripted):
    start_holding(server, provider, scripted)
    server.signal(signal.SIGINT)
    until(lambda: "handing over" in server.log)
    (server.work / "release").touch()
    assert server.wait() == 0
    assert "✓ hold  released" in cli("show", "ses_a").out
    assert server.token not in server.output + server.log
    assert not list(server.home.iterdir())


def test_a_second_signal_stops_at_once(server, provider, scripted):
    start_holding(server, provider, scripted)
    server.signal(signal.SIGTERM)
    until(lambda: "handing over" in server.log)
    assert server.stop() == 128 + signal.SIGTERM


def test_a_signal_during_start_up_is_a_clean_exit(server):
    (server.work / "slow.py").write_text("import time\nopen('importing', 'w').close()\ntime.sleep(60)")
    server.spawn("--app", "slow.py:agent")
    until((server.work / "importing").exists)
    assert (server.stop(), server.log) == (0, "")


def test_a_busy_port_or_a_bad_certificate_is_refused_before_the_store_is_touched(cli, server):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "is in use" in cli("serve", "--port", taken.getsockname()[1]).refusal
    assert "certificate" in cli("serve", "--port", 0, "--certificate", "app.py").refusal
    assert not server.data.exists()


def test_commands_go_through_the_server_that_owns_the_store(cli, tmp_path, provider, scripted, monkeypatch):
    with Server(tmp_path, *scripted, token=None) as server:
        (tmp_path / "elsewhere").mkdir()
        monkeypatch.chdir(tmp_path / "elsewhere")
        assert cli("run", "go", "--session", "ses_a", "--model", "openai/y").out == "done\n"
        assert provider.requests[0].json["model"] == "y"
        [session] = json.loads(cli("sessions", "--json", "--url", server.url, "--token", server.token).out)["sessions"]
        assert session["directory"] == str((tmp_path / "elsewhere").resolve())
        assert "refused the token" in cli("sessions", "--url", server.url, "--token", "wrong").refusal
        assert "--base-url cannot apply" in cli("run", "go", *scripted).refusal
        monkeypatch.setenv("TERCET_CONFIG", "tercet.toml")
        assert "Not using TERCET_CONFIG" in cli("run", "go").err
        assert "already has" in cli("import", "-", input=cli("export", "ses_a").out.encode()).out
        assert [cli(*command).status for command in (["check"], ["backup", "copy"])] == [0, 0]


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
def test_a_local_command_trusts_its_servers_own_certificate(cli, server):
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj /CN=agents.example"
    subprocess.run(["openssl", *request.split(), "-keyout", "key", "-out", "chain"], check=True, capture_output=True)
    assert server.start("--certificate", "chain", "--key", "key").url.startswith("wss://")
    assert cli("sessions").status == 0


async def test_a_stale_address_does_not_lead_to_another_store(cli, server, tmp_path, monkeypatch):
    monkeypatch.setattr(access, "OWNER_WAIT_SECONDS", 0)
    async with tercet.open_runtime(server.data) as owner, tercet.open_runtime(tmp_path / "other") as other:
        assert "serves no gateway" in (await trio.to_thread.run_sync(cli, "sessions")).refusal
        async with trio.open_nursery() as nursery:
            first = await nursery.start(lambda task_status: tercet.serve(owner, token="t", task_status=task_status))
            nursery.cancel_scope.cancel()
        async with trio.open_nursery() as nursery:
            port = int(first.url.rpartition(":")[2])
            await nursery.start(lambda task_status: tercet.serve(other, port=port, token="t", task_status=task_status))
            assert "in use" in (await trio.to_thread.run_sync(cli, "sessions")).refusal
            nursery.cancel_scope.cancel()


def test_the_defaults_in_the_help_are_the_librarys():
    defaults = {each.name: each.default for each in commands.serve.params if type(each.default) in (int, float)}
    del defaults["port"]
    for kind in (Options, Settings, options.GatewaySettings):
        shared = {name: field.default for name, field in fields_dict(kind).items() if name in defaults}
        assert len(shared) > 3 and shared == {name: defaults[name] for name in shared}


def test_help_loads_no_runtime(server):
    command = [sys.executable, "-X", "importtime", "-m", "tercet", "serve", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True, env=server.environment)
    loaded = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "click" in loaded and not loaded & {"trio", "rich", "prompt_toolkit", "sqlite3", "attrs"}


def test_a_directory_with_tenants_never_passes_for_an_empty_store(cli, server):
    assert cli("run", "hi", "--tenant", "acme").status == 0
    server.start()
    server.stop()
    assert "served only with --tenants" in server.log
    assert "has tenants" in cli("check").refusal
    assert "no tenant acmee" in cli("sessions", "--tenant", "acmee").refusal
