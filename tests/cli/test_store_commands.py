import contextlib
import json
import sqlite3

import pytest


@pytest.fixture
def stored(cli, scripted):
    for name in "ab":
        assert cli("run", f"prompt {name}", "--session", f"ses_{name}", *scripted).status == 0


def listed(cli, *options):
    return [session["id"] for session in json.loads(cli("sessions", "--json", *options).out)["sessions"]]


def test_commands_that_read_create_no_store(cli, server):
    assert listed(cli) == []
    for command in ("show ses_a", "check", "export ses_a", "backup copy", "prune --older-than 1d", "resume ses_a"):
        assert "no store" in cli(*command.split()).refusal
    assert not server.data.exists()


def test_reading_needs_no_key_and_no_agent(cli, stored, monkeypatch):
    monkeypatch.setenv("TERCET_MODEL", "anthropic/x")
    monkeypatch.setenv("TERCET_APP", "gone.py:agent")
    assert listed(cli) == ["ses_b", "ses_a"]
    assert "> prompt a\n\ndone\n" in cli("show", "ses_a").out


def test_sessions_can_be_limited_and_filtered(cli, stored):
    assert (listed(cli, "--limit", 1), listed(cli, "--status", "failed")) == (["ses_b"], [])
    assert "raise --limit" in cli("sessions", "--limit", 1).err


def test_check_fails_when_a_log_has_lost_an_event(cli, server, stored):
    assert cli("check").status == 0
    with contextlib.closing(sqlite3.connect(server.data / "tercet.sqlite3")) as store, store:
        store.execute("DELETE FROM event WHERE seq = 2")
    result = cli("check")
    assert result.status == 1 and "ses_a" in result.out


def test_a_backup_is_a_store_and_replaces_no_file(cli, tmp_path, stored):
    (tmp_path / "copy").mkdir()
    assert cli("backup", tmp_path / "copy/tercet.sqlite3").status == 0
    assert "exists" in cli("backup", tmp_path / "copy/tercet.sqlite3").refusal
    assert listed(cli, "--data", tmp_path / "copy") == ["ses_b", "ses_a"]


def test_prune_deletes_only_when_it_is_given_an_age_and_means_it(cli, stored):
    assert "--older-than" in cli("prune").refusal
    assert "30d" in cli("prune", "--older-than", "30").refusal
    assert cli("prune", "--older-than", "1d").out == "Deleted 0 sessions.\n"
    assert cli("prune", "--older-than", "0s", "--dry-run").out == "ses_a\nses_b\nWould delete 2 sessions.\n"
    assert len(listed(cli)) == 2
    assert cli("prune", "--older-than", "0s").status == 0
    assert listed(cli) == []


def test_an_export_can_be_imported_twice(cli, tmp_path, scripted):
    cli("run", "go \u202e\x9b\u2028", "--session", "ses_a", *scripted)
    log, other = cli("export", "ses_a").out.encode(), ("--data", tmp_path / "other")
    assert "Imported" in cli("import", "-", *other, input=log).out
    assert "already has" in cli("import", "-", *other, input=log).out
    assert cli("show", "ses_a", "--json", *other).out == cli("show", "ses_a", "--json").out


def test_a_bad_import_names_its_line_and_creates_no_store(cli, server):
    assert "line 2" in cli("import", "-", input=b"\nnonsense\n").refusal
    assert not server.data.exists()


def test_commands_reach_postgresql_without_the_data_directory(cli, server, scripted, postgres_url):
    assert cli("run", "go", "--session", "ses_a", "--database", postgres_url, *scripted).out == "done\n"
    assert listed(cli, "--database", postgres_url) == ["ses_a"]
    assert not server.data.exists()


def test_a_command_that_only_reads_leaves_an_empty_database_empty(cli, postgres, postgres_url):
    for command in (["check"], ["show", "ses_a"], ["export", "ses_a"], ["resume", "ses_a"]):
        assert "the database is empty" in cli(*command, "--database", postgres_url).refusal
    assert "There are no sessions" in cli("sessions", "--database", postgres_url).err
    assert postgres.execute("SELECT tablename FROM pg_tables WHERE schemaname = 'public'", postgres_url) == []
    assert [cli(*command, "--database", postgres_url).status for command in (["run", "hello"], ["check"])] == [0, 0]


def test_a_damaged_session_is_listed_with_its_remedy_and_rebuilt(cli, server):
    cli("run", "--session", "ses_bad", "hello")
    with contextlib.closing(sqlite3.connect(server.data / "tercet.sqlite3")) as store, store:
        store.execute("UPDATE session SET state = ''")
    assert "tercet rebuild ses_bad" in cli("sessions").out
    assert [cli(*words).status for words in (["check"], ["rebuild", "ses_bad"], ["check"])] == [1, 0, 0]
