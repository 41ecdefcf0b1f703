import json
import re


def test_a_person_finds_a_prompt_forks_there_and_reverts(cli, server):
    for text in ("plums first", "then pears"):
        assert cli("run", text, "--session", "ses_a").status == 0
    [*_, match] = json.loads(cli("search", "PEARS", "--json").out)["matches"]
    prompt = match["message_id"]
    assert prompt in cli("show", "ses_a").out and "then pears" in cli("search", "pears", "then").out
    assert cli("fork", "ses_a", "--before", prompt, "--id", "ses_b").out == "ses_b\n"
    assert cli("revert", "ses_a", "--before", prompt, "--files").out.startswith("Reverted")
    for id in ("ses_a", "ses_b"):
        assert re.findall("> (.*)", cli("show", id).out) == ["plums first"]
    assert "Nothing was found" in cli("search", "pears").err
    assert "no message msg_x" in cli("revert", "ses_a", "--before", "msg_x").refusal


def test_a_revert_that_leaves_something_undone_exits_with_1(cli, tmp_path):
    (tmp_path / "rules.toml").write_text('[permissions]\nshell = "allow"\n')
    options = ("--session", "ses_a", "--model", "demo", "--config", str(tmp_path / "rules.toml"))
    assert cli("run", 'call shell {"command": "true"}', *options).status == 0
    prompt = re.search(r"msg_\w+", cli("show", "ses_a").out)[0]
    done = cli("revert", "ses_a", "--before", prompt, "--files")
    assert (done.status, "skipped   shell" in done.out) == (1, True)
