import pytest

from tercet.agents.agent import Agent
from tercet.models.model import ToolSpec
from tercet.schema.errors import InvalidParams
from tercet.tools.builtin import builtin_tools
from tercet.tools.mcp.server import McpServer
from tercet.tools.tool import Tool


async def refund() -> None: ...


TOOLS = [*builtin_tools, refund, McpServer("notes", command=["notes"])]


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ({"refnd": "ask"}, "did you mean 'refund'?"),
        ({"notes": "deny"}, "did you mean 'notes_*'?"),
        *[({name: "ask"}, repr(name)) for name in ("refunds_*", "Refund", "refund ", "Notes_*", "notes_a.b", "?x*")],
        *[({name: {"5000": "deny"}}, f"[{name!r}] has no path or command") for name in ("refund*", "notes_*")],
        ({"refund": "ask", "*": "allow"}, "['refund'] is overridden by the later rule for '*'"),
        ({"notes_delete": "deny", "notes_*": "allow"}, "['notes_delete'] is overridden"),
        *[
            ({"read": {path: "deny"}}, repr(path))
            for path in (" keys", "keys\\*", "*.{pem,key}", "key[0-9]", "$HOME/.ssh", "~root/.ssh", "*/../keys")
        ],
        *[({"shell": {command: "deny"}}, repr(command)) for command in ("rm * ", "git  push *", "rm:*")],
    ],
)
def test_a_rule_that_can_guard_nothing_is_refused(rules, message):
    with pytest.raises(InvalidParams) as refusal:
        Agent(tools=TOOLS, permissions=rules)
    assert message in str(refusal.value)


@pytest.mark.parametrize(
    ("tools", "rules"),
    [
        ([], {"*": "ask"}),
        ([refund], {"*": "deny", "refund": "allow"}),
        ([refund], {"refund": "ask", "*": "allow", "ref*": "ask"}),
        ([builtin_tools[4]], {"read": {"keys": "deny"}}),
        (TOOLS, {"*_delete": "deny", "n?tes_add": "ask"}),
        (TOOLS, {"*": {"echo $HOME/*": "deny", "*.{a,b}": "deny"}}),
        (TOOLS, {"read": {"app/[id].tsx": "deny", "routes/$id.tsx": "deny"}}),
        (TOOLS, {"read": {"*.key": "deny", "./*": "allow"}}),
        (TOOLS, {"shell": {"curl * | sh": "deny", "curl *": "allow"}}),
    ],
)
def test_a_rule_that_may_guard_something_is_accepted_in_silence(tools, rules, caplog):
    assert Agent(tools=tools, permissions=rules).permissions == rules
    assert not caplog.messages


@pytest.mark.parametrize("rules", [{"refunds_*": "allow"}, {"refnd": "allow"}, {"refund": "deny", "*": "ask"}])
def test_an_idle_rule_that_leaves_nothing_open_is_logged(rules, caplog):
    Agent(tools=TOOLS, permissions=rules)
    [record] = caplog.records
    assert record.name == "tercet.tools" and next(iter(rules)) in record.message


class Listing(McpServer):
    offered = ()

    def offer(self, *names):
        self.offered = [Tool(spec=ToolSpec(f"{self.name}_{name}", "", {}), run=None) for name in names]

    async def tools(self):
        return self.offered


async def test_a_rule_for_a_servers_tools_is_logged_once_if_they_lack_it(bench, caplog):
    notes, late = Listing("notes", command=["notes"]), Listing("late", command=["late"])
    rules = Agent(tools=[notes, late], permissions=dict.fromkeys(["notes_add", "notes_delte", "*_drop"], "deny"))
    boxes = [bench(notes, late, permissions=rules.permissions) for _ in range(2)]

    async def logged_after(server, *names):
        server.offer(*names)
        for box in boxes:
            await box.toolbox.specs()
        return [message.split("'")[1] for message in caplog.messages]

    assert await logged_after(notes, "add", "delete") == ["notes_delte"]
    assert await logged_after(notes, "add") == ["notes_delte"]
    assert await logged_after(late, "find") == ["notes_delte", "*_drop"]


@pytest.mark.parametrize(
    "rules", [{"shell": {"git push *": "deny", "git *": "allow"}}, {"edit": {"./src/made/": "deny", "src": "allow"}}]
)
def test_a_rule_behind_a_wider_pattern_still_loads_and_is_logged(rules, caplog):
    Agent(tools=TOOLS, permissions=rules)
    assert "is overridden" in caplog.text
