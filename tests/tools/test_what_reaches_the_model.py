"""All that comes from the disk or the environment is judged as `read` is, and a broad rule keeps to the directory."""

import os

import pytest

import tercet
from support.agents import ask, call, tool_parts
from tercet.agents.permissions import policy_for
from tercet.agents.secrets import given_to_servers
from tercet.workspace.local import LocalWorkspace
from tercet.workspace.workspace import Access

CREDENTIALS = [".ssh/id_ed25519", ".aws/credentials", ".netrc", ".npmrc", ".config/gh/hosts.yml", "a/tls.key", ".env"]


def put(folder, name, text="private"):
    (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


async def told(workspace, permissions=None, below=None):
    files = await workspace.under(Access(policy_for(permissions or {}, "read"))).instructions(below)
    return "".join(file.text for file in files)


@pytest.mark.parametrize("permissions", [{}, {"*": "allow"}, {"read": {".": "allow", "*.*": "allow"}}])
async def test_credentials_ask_under_any_broad_rule(bench, work, permissions):
    box = bench(permissions=permissions)
    for name in [*CREDENTIALS, "notes", ".env.example"]:
        put(work, name)
    assert {await box.action("read", path=name) for name in CREDENTIALS} == {"ask"}
    assert (await box.text("grep", pattern="private")).splitlines() == [
        ".env.example:1:private",
        "notes:1:private",
        f"[Not searched, for want of permission: {len(CREDENTIALS)} of the files.]",
    ]


async def test_a_rule_that_names_credentials_allows_them_and_so_does_an_approval(bench, work):
    put(work, ".aws/credentials")
    box = bench(permissions={"read": {"*.env": "allow", "~/.aws": "allow"}})
    assert {await box.action("read", path=name) for name in ("prod.env", "~/.aws/credentials")} == {"allow"}
    assert await box.action("grep", pattern="private", path=".aws") == "ask"
    assert await box.text("grep", pattern="private", path=".aws") == ".aws/credentials:1:private"


@pytest.mark.parametrize("below", [None, "a/b"])
@pytest.mark.parametrize("target", ["../.netrc", "../diary", ".env", "denied/notes"])
async def test_instructions_that_link_to_what_read_would_not_give_are_not_sent(workspace, work, target, below):
    put(work, "a/b")
    (work / ("a/AGENTS.md" if below else "AGENTS.md")).symlink_to(put(work, target))
    assert "private" not in await told(workspace, {"read": {"denied": "deny"}}, below)


async def test_instructions_may_link_within_the_project_or_where_a_rule_allows(workspace, work):
    (work / "AGENTS.md").symlink_to(put(work, "docs/rules.md", "Be brief."))
    assert await told(workspace) == "Be brief."
    (work / "AGENTS.md").unlink()
    (work / "AGENTS.md").symlink_to(put(work, "../shared/rules.md", "Be kind."))
    assert "needs approval" in await told(workspace)
    assert await told(workspace, {"read": {"~/shared": "allow"}}) == "Be kind."


async def test_an_agents_own_rules_judge_its_instructions(host, stage, work):
    put(work, "AGENTS.md")
    agent = stage.agent(tools=tercet.builtin_tools, permissions={"read": {"AGENTS.md": "deny"}})
    async with host.open([agent], directory=work) as session:
        await ask(session)
    assert "private" not in stage.requests[0].system


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
async def test_another_users_instructions_are_not_read(workspace, work):
    os.chown(put(work.parent, "AGENTS.md"), 4321, -1)
    for path in (work, put(work, "AGENTS.md", "The project's own.")):
        os.chown(path, 1234, -1)
    assert await told(workspace) == "The project's own."


async def test_a_long_nested_file_of_instructions_comes_whole_beside_a_full_page(box, work):
    put(work, "a/AGENTS.md", rules := "A rule.\n" * 7000 + "The last rule.")
    put(work, "a/b", "a line of code, of the usual length\n" * 3000)
    text = await box.text("read", path="a/b")
    assert text.endswith(rules) and "[More follows" in text


async def test_no_listing_or_hint_names_what_read_denies(bench, work):
    put(work, "secrets/merger.txt")
    put(work, "open.txt")
    box = bench(permissions={"read": {"secrets": "deny"}})
    assert (await box.text("glob", pattern="**"), await box.text("read", path=".")) == ("open.txt", "1\topen.txt")
    assert await box.action("glob", pattern="secrets/*") == "deny"
    assert "Did you mean" not in await box.error("read", path="secret/merger.txt")


@pytest.mark.parametrize("rule", ["allow", {".": "allow"}, {"*.*": "allow"}, lambda arguments, context: "allow"])
async def test_a_broad_allow_of_edits_keeps_to_the_projects_own_files(bench, work, rule):
    (work / "alias.txt").symlink_to(".git/config")
    files = LocalWorkspace(str(work), store=str(work / "data"), configuration=[str(work / "rules.toml")])
    box = bench(permissions={"write": rule}, workspace=files)
    expected = dict.fromkeys(
        ["~/a.txt", ".git/config", "a/.git/hooks/a", "alias.txt", "tercet.toml", "rules.toml"], "ask"
    )
    expected |= {"data/hot/data.mdb": "deny", "other/tercet.sqlite3-wal": "deny"}
    expected |= {} if callable(rule) else {"src/a.py": "allow", ".gitignore": "allow"}
    assert {path: await box.action("write", path=path, content="") for path in expected} == expected


async def test_a_rule_that_names_a_place_allows_changes_there_but_never_in_the_store(bench, work):
    rules = dict.fromkeys(("~/notes", ".git/info", "tercet.toml", "data"), "allow")
    box = bench(permissions={"*": rules}, workspace=LocalWorkspace(str(work), store=str(work / "data")))
    paths = ("~/notes/a", ".git/info/exclude", "tercet.toml")
    assert {await box.action("write", path=path, content="") for path in paths} == {"allow"}
    assert "Tercet's store" in await box.error("read", path=str(put(work, "data/a")))
    assert "private" not in await box.text("grep", pattern="private")


async def test_a_store_that_is_the_working_directory_takes_only_its_own_files(bench, work):
    box = bench(workspace=LocalWorkspace(str(work), store=str(work)))
    assert [await box.action("read", path=path) for path in ("a", "hot/data.mdb")] == ["allow", "deny"]


async def test_a_command_gets_only_the_secrets_that_its_agent_names(host, stage, work, monkeypatch):
    names = ["GEMINI_API_KEY", "AWS_SECRET_ACCESS_KEY", "PGPASSWORD", "DB_PASS", "npm_config__authToken", "SENTRY_DSN"]
    hidden = dict.fromkeys(names, "private") | {
        "DATABASE_URL": "postgres://me:private@db/a",
        "ID": "ghp_" + "private" * 5,
    }
    kept = dict.fromkeys(["GH_TOKEN", "SSH_AUTH_SOCK", "MAX_TOKENS", "GIT_AUTHOR_NAME", "KEYBOARD", "KEY_FILE"], "kept")
    for name, value in (hidden | kept).items():
        monkeypatch.setenv(name, value)
    stage.script = [call("shell", command="echo " + " ".join(f"${name}" for name in hidden | kept))]
    agent = stage.agent(tools=tercet.builtin_tools, permissions={"shell": "allow"}, env=["GH_TOKEN"])
    async with host.open([agent], directory=work) as session:
        await ask(session)
        assert (await tool_parts(session))[0].output.split() == ["kept"] * len(kept)


def test_whatever_an_mcp_server_is_given_counts_as_a_secret(monkeypatch, tmp_path):
    for name, value in {"TRACKER": "first-value", "WIKI": "second-value", "NOTES": str(tmp_path)}.items():
        monkeypatch.setenv(name, value)
    tracker = tercet.McpServer("tracker", url="http://127.0.0.1:9/", headers={"X-Who": "Key first-value"})
    wiki = tercet.McpServer("wiki", command=["wiki", str(tmp_path)], env={"WHO": "second-value"})
    assert given_to_servers([tercet.Agent(tools=[tracker]), tercet.Agent(tools=[wiki])]) == {
        "first-value",
        "second-value",
    }
