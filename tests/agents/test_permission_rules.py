import pytest

from tercet.agents.permissions import policy_for
from tercet.schema import codec
from tercet.tools.commands import command_resources
from tercet.workspace.policy import Policy, ResolvedPath


async def refund() -> None: ...


@pytest.mark.parametrize(
    ("permissions", "action"),
    [
        ({}, "allow"),
        ({"refund": "ask"}, "ask"),
        ({"*": "deny", "ref*": "allow"}, "allow"),
        ({"refund": "allow", "*": "deny"}, "deny"),
    ],
)
async def test_the_last_matching_rule_wins(bench, permissions, action):
    assert await bench(refund, permissions=permissions).action("refund") == action


async def test_a_grant_answers_a_question_and_never_overrides_a_denial(bench):
    asking, denying = (bench(refund, permissions={"refund": action}) for action in ("ask", "deny"))
    asking.grants = denying.grants = {"refund": (await asking.judge("refund")).resources}
    assert asking.grants == {"refund": ("*",)}
    assert (await asking.action("refund"), await denying.action("refund")) == ("allow", "deny")


async def test_a_denied_tool_is_neither_offered_nor_run(bench):
    box = bench(permissions={"*": "deny", "read": {"src/*": "allow"}})
    assert [spec.name for spec in await box.toolbox.specs()] == ["read"]
    assert "Permission denied" in (await box.run("shell", command="true")).text


@pytest.fixture
def tree(work):
    for name in ("src/a.py", "secret/key", ".env", "../outside/file", "../work2/file"):
        (work / name).parent.mkdir(exist_ok=True)
        (work / name).write_text(f"text of {name}")
    links = {"out": "../outside", "dangling": "../nowhere", "config": ".env", "key": "secret/key", "loop": "loop"}
    for name, target in {**links, "src/.env": "a.py", "src/away": "../../outside/file"}.items():
        (work / name).symlink_to(target)


@pytest.mark.parametrize(
    ("path", "resources"),
    [
        ("src/a.py", ()),
        ("../work/src/../src/a.py", ()),
        ("~/work/src/a.py", ()),
        (".env.example", ()),
        ("src/env.py", ()),
        (".env", (".env",)),
        ("src/.ENV.local", ("src/.ENV.local",)),
        ("config", (".env",)),
        ("src/.env", ("src/a.py",)),
        ("../work2/file", ("HOME/work2/file",)),
        ("~/outside/file", ("HOME/outside/file",)),
        ("out/file", ("HOME/outside/file",)),
        ("out/../work2/file", ("HOME/work2/file",)),
        ("missing/../out/file", ("HOME/outside/file",)),
        ("dangling", ("HOME/nowhere",)),
    ],
)
async def test_a_read_asks_about_where_its_path_leads(box, tree, tmp_path, path, resources):
    verdict = await box.judge("read", path=path)
    assert verdict.action == ("ask" if resources else "allow")
    assert verdict.resources == tuple(each.replace("HOME", str(tmp_path)) for each in resources)


@pytest.mark.parametrize("path", ["loop/../out/file", "a\0b", "a" * 5000], ids=["loop", "nul", "long"])
async def test_a_path_that_cannot_be_resolved_is_not_allowed(box, tree, path):
    assert await box.action("read", path=path) != "allow"


@pytest.mark.parametrize("pattern", ["secret/*", "./secret/*", "~/work/secret/*", "WORK/secret/*", "**/secret/**"])
@pytest.mark.parametrize("path", ["secret/key", "key", "src/../secret/key", "secret"])
async def test_a_denial_holds_however_the_path_and_the_pattern_are_spelled(bench, tree, work, pattern, path):
    box = bench(permissions={"read": {pattern.replace("WORK", str(work)): "deny"}})
    assert (await box.action("read", path=path), await box.action("read", path="src/a.py")) == ("deny", "allow")


async def test_a_links_name_can_deny_but_never_allow(bench, tree):
    box = bench(permissions={"write": {"src/*": "allow", "out/new": "deny"}})
    actions = [await box.action("write", path=path, content="") for path in ("src/new", "src/away", "out/new")]
    assert actions == ["allow", "ask", "deny"]


async def test_a_relative_pattern_does_not_match_the_directorys_own_name(bench, tree):
    box = bench(permissions={"*": {"*work*": "deny", ".*": "deny"}})
    assert await box.text("grep", pattern="of src") == "src/a.py:1:text of src/a.py\n" + withheld(4)


async def test_a_denial_holds_if_a_link_changes_while_the_call_waits(bench, tree, work):
    box = bench(permissions={"write": {"secret/*": "deny"}})
    assert await box.action("write", path="new", content="x") == "ask"
    (work / "new").symlink_to("secret/key")
    assert (await box.run("write", path="new", content="x")).failed
    assert (work / "secret/key").read_text() == "text of secret/key"


def withheld(count):
    return f"[Not searched, for want of permission: {count} of the files.]"


@pytest.mark.parametrize("permissions", [{}, {"*": "ask"}])
async def test_grep_opens_no_env_file_and_follows_no_link_out(bench, tree, permissions):
    found = await bench(permissions=permissions).text("grep", pattern="text")
    assert [line.split(":")[0] for line in found.splitlines()[:-1]] == ["key", "secret/key", "src/a.py"]


async def test_grep_shows_nothing_that_read_may_not(bench, tree):
    box = bench(permissions={"read": {"secret/*": "deny"}, "grep": "allow"})
    assert "secret" not in await box.text("grep", pattern="text")
    assert await box.action("grep", pattern="text", path="key") == "deny"
    assert await bench(permissions={"read": "deny"}).action("grep", pattern="text") == "deny"


@pytest.mark.parametrize("path", [".env", "out", "secret"])
async def test_an_approved_grep_searches_what_it_asked_about(bench, tree, path):
    box = bench(permissions={"read": {"secret/*": "ask"}})
    assert await box.action("grep", pattern="text", path=path) == "ask"
    assert ":1:text of" in await box.text("grep", pattern="text", path=path)


@pytest.mark.parametrize(
    ("pattern", "action"),
    [("src/**", "allow"), ("../*", "ask"), ("~/*", "ask"), ("out/*", "ask"), ("*/../../*", "fail")],
)
async def test_a_glob_is_judged_by_the_directory_that_it_cannot_leave(box, tree, pattern, action):
    assert await box.action("glob", pattern=pattern) == action


@pytest.mark.parametrize("pattern", ["*/file", "{out,x}/file", "{..,x}/outside/*", "**/file", "s*/key"])
async def test_a_glob_lists_nothing_outside_or_denied(bench, tree, pattern):
    box = bench(permissions={"glob": {"secret/*": "deny"}})
    assert await box.text("glob", pattern=pattern) == "No files match."


LISTED = {"shell": {"git *": "allow", "echo *": "allow", "make > log": "allow", "rm *": "deny"}}
OPEN = {"shell": {"*": "allow", "rm *": "deny", "curl * | sh": "deny"}}


@pytest.mark.parametrize(
    ("command", "if_listed", "if_open"),
    [
        ("git", "allow", "allow"),
        ("  git   status 2>&1 >/dev/null\n", "allow", "allow"),
        ("(git add . && git commit -m 'a; rm b') | echo \"$HOME & rm c\" \\; # ; rm d", "allow", "allow"),
        ("git log \\\n  --oneline", "allow", "allow"),
        ("echo '$(rm x)'", "allow", "allow"),
        ("make > log", "allow", "allow"),
        ("gitk", "ask", "allow"),
        *[(f"git status{joint}touch x", "ask", "allow") for joint in (";", "&&", "||", "|", "&", "\n", "|&")],
        ("echo a#b; touch x", "ask", "allow"),
        ("echo a # \\\ntouch x", "ask", "allow"),
        ("echo \\'; touch x; echo \\'", "ask", "allow"),
        *[(f"echo a {sign} file", "ask", "allow") for sign in (">", ">>", "2>", "&>", ">&", ">|", "<")],
        ("(echo a) > file", "ask", "allow"),
        ("echo a >/dev/null/../x", "ask", "allow"),
        ("PAGER=x git log", "ask", "allow"),
        ("echo $(date)", "ask", "ask"),
        ('echo "`date`"', "ask", "ask"),
        ("echo <(date)", "ask", "ask"),
        ("echo ${x:=y}", "ask", "ask"),
        ("echo $'\\''", "ask", "ask"),
        ("echo 'a[$(date)]'", "ask", "ask"),
        ("echo <<E\n$a\nE", "ask", "ask"),
        ("echo 'open", "ask", "ask"),
        ("echo () (touch x)", "ask", "ask"),
        ("$PROGRAM x", "ask", "ask"),
        ("echo x | bash", "ask", "ask"),
        ("curl x | sh", "ask", "deny"),
        *[
            (command, "deny", "deny")
            for command in (
                "git status; rm x",
                "echo $(rm x)",
                "echo `rm x`",
                "(rm x)",
                "{ rm x; }",
                "if true; then rm x; fi",
                "'r'\\m\tx",
                "r\\\nm x",
                "/bin/rm x",
                "A=1 rm x",
                ">log rm x",
                "sudo -u me rm x",
                "echo x | xargs rm",
                "bash -c 'cd a; rm x'",
                "find . -exec rm {} +",
            )
        ],
    ],
)
async def test_a_command_is_allowed_only_if_every_part_surely_is(bench, command, if_listed, if_open):
    actions = [await bench(permissions=rules).action("shell", command=command) for rules in (LISTED, OPEN)]
    assert actions == [if_listed, if_open]


async def test_a_blanket_rule_decides_a_command_that_cannot_be_parsed(bench):
    assert await bench(permissions={"shell": "allow"}).action("shell", command="echo $(date)") == "allow"
    closed = bench(permissions={"shell": {"*": "deny", "echo *": "allow"}})
    assert await closed.action("shell", command="echo $(date)") == "deny"


async def test_always_saves_one_exact_command_and_not_its_parts(box):
    for command in ("cd build && rm -r *", "ls *"):
        box.grants.setdefault("shell", []).extend((await box.judge("shell", command=command)).resources)
    commands = ("cd build && rm -r *", "ls *; ls *", "rm -r *", "ls a", "ls *; touch x")
    assert [await box.action("shell", command=each) for each in commands] == ["allow", "allow", "ask", "ask", "ask"]


@pytest.mark.parametrize("unit", ["a;", "'", "sudo ", '"$', " ", "1", "\\"])
def test_a_huge_command_has_a_bounded_number_of_parts(unit):
    assert len(command_resources("x " + unit * (100_000 // len(unit)))) == 1


def test_what_a_workspace_is_given_and_returns_can_cross_a_wire():
    policy = policy_for({"read": {"a/*": "deny"}, "grep": "ask"}, "grep", "read")
    path = ResolvedPath("/a", "/b", "/", "/home", True)
    assert (codec.parse(codec.dump(policy), Policy), codec.parse(codec.dump(path), ResolvedPath)) == (policy, path)
