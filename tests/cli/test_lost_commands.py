"""A background command ends with `tercet run`, and the next request to the model says so."""

import pytest

from support.provider import call, say


@pytest.mark.parametrize("command", [("resume", "ses_a"), ("run", "Is it up?", "--session", "ses_a")])
def test_the_model_is_told_at_once(cli, server, provider, scripted, command):
    (server.work / "rules.toml").write_text('[permissions]\nshell = "allow"\n')
    options = ("--config", "rules.toml", *scripted)
    provider.script = [call("shell", command="sleep 60", background=True), say("It runs."), say("It is down.")]
    assert cli("run", "Start it", "--session", "ses_a", *options).out == "It runs.\n"
    assert cli(*command, *options).out == "It is down.\n"
    assert len(provider.requests) == 3
    assert str(provider.requests[-1].json["messages"]).count("lost in a restart") == 1
