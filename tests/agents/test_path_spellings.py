import pytest
import trio
from hypothesis import HealthCheck, given, seed, settings, strategies

from tercet.agents.permissions import following_links, policy_for
from tercet.workspace.policy import path_resource


@pytest.fixture(autouse=True)
def tree(work):
    for name in ("private/deep/diary", "private2/open", "a/open", "../other/diary"):
        (work / name).parent.mkdir(parents=True, exist_ok=True)
        (work / name).write_text("text")
    for name, target in {"door": "private", "loop": "loop", "../alias": "work"}.items():
        (work / name).symlink_to(target)


def calls(path):
    edit = {"path": path, "old": "text", "new": ""}
    read, write, grep = {"path": path}, {"path": path, "content": ""}, {"path": path, "pattern": "text"}
    return {"read": read, "write": write, "edit": edit, "grep": grep, "glob": {"pattern": f"{path}/*"}}


@pytest.mark.parametrize(
    "pattern", ["private", "private/", "./private", "**/private", "priv?te", "../work/private", "door"]
)
async def test_a_folders_rule_covers_its_contents_and_no_more(bench, pattern):
    box = bench(permissions={"*": {"*": "allow", pattern: "deny"}})
    for path, action in {"private/deep/diary": "deny", "private2/open": "allow"}.items():
        assert {await box.action(name, **arguments) for name, arguments in calls(path).items()} == {action}


@pytest.mark.parametrize("pattern", ["private", "door", "door/deep/*", "~/alias/private"])
async def test_a_search_passes_over_a_denied_folder(bench, pattern):
    box = bench(permissions={"*": {pattern: "deny"}})
    for found in (await box.text("grep", pattern="text"), await box.text("glob", pattern="**")):
        assert "private2/open" in found and "diary" not in found


async def test_an_approved_search_of_a_folder_opens_its_files(bench):
    box = bench(permissions={"read": {"private": "ask"}})
    assert await box.action("grep", pattern="text", path="private/deep") == "ask"
    assert "diary" in await box.text("grep", pattern="text", path="private/deep")


async def test_an_allowed_folder_covers_its_contents_but_a_kind_of_file_does_not(bench):
    box = bench(permissions={"write": {"a": "allow", "*.md": "allow", "../other": "allow"}})
    paths = ("a/b/c", "../other/new", "b.md", "b.md/run.sh", "ab")
    assert [await box.action("write", path=path, content="") for path in paths] == [*["allow"] * 3, "ask", "ask"]


async def test_a_denied_path_in_another_letter_case_is_not_allowed(bench):
    assert await bench(permissions={"read": {"private": "deny"}}).action("read", path="PRIVATE/deep/diary") != "allow"


@pytest.mark.parametrize(("action", "result"), [("deny", "deny"), ("allow", "ask")])
async def test_a_links_rule_can_guard_its_target_but_never_allow_it(workspace, action, result):
    resource = path_resource(await workspace.resolve("private/deep/diary"), "ask")
    policy = policy_for({"read": {"loop/a": "deny", "door": action}}, "read")
    assert (await following_links(policy, [resource], workspace)).decide(resource) == result


def joined(*choices):
    return strategies.tuples(*map(strategies.sampled_from, choices)).map("".join)


STARTS = ["", "./", ".//", "~/work/", "WORK/", "/WORK//", "../work/", "~/other/../work/"]
DETOURS = ["", "./", "a/../", "missing//../"]


@seed(1)
@settings(max_examples=100, deadline=None, database=None, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    joined(
        [*STARTS, "~/alias/"], DETOURS, ["private", "door"], ["", "/", "//", "/.", "/*", "/**", "/**/*", "/deep/.."]
    ),
    joined([*STARTS, "~/alias/"], DETOURS, ["private", "door"], ["/", "//", "/./"], ["deep", "deep/diary", "new"]),
    strategies.sampled_from(["read", "write", "edit", "glob", "grep"]),
)
def test_no_spelling_of_a_denied_path_is_allowed(bench, work, pattern, path, tool):
    box = bench(permissions={tool: {"*": "allow", pattern.replace("WORK", str(work)): "deny"}})
    assert trio.run(lambda: box.action(tool, **calls(path.replace("WORK", str(work)))[tool])) == "deny"
