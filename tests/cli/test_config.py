import re
from pathlib import Path

import pytest
from hypothesis import given, settings, strategies

from tercet.agents.agent import Agent
from tercet.agents.permissions import policy_for
from tercet.cli.config import load_config
from tercet.models.resolver import ModelSettings
from tercet.schema.errors import InvalidParams
from tercet.tools.builtin import builtin_tools
from tercet.workspace.policy import Resource

SAMPLE = re.search(r"```toml\n(.*?)```", (Path(__file__).parents[2] / "docs/configuration.md").read_text(), re.S)[1]


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TRACKER_TOKEN", "t0ken")
    monkeypatch.delenv("NOT_SET", raising=False)

    def load(content, app=()):
        Path("tercet.toml").write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_config("tercet.toml", app)

    return load


def refund(order: str) -> str:
    """Refund an order."""
    return order


def names(agent):
    return [tool.name for tool in agent.tools]


def decide(agent, tool, resource="*"):
    return policy_for(agent.permissions, tool).decide(Resource(name=resource, default="ask"))


def test_the_documented_file_gives_its_models_and_agents(load):
    config = load(SAMPLE)
    coder, reviewer = config.agents
    assert config.model == "local"
    assert config.models == {"local": ModelSettings("openai/qwen3", "http://127.0.0.1:8080/v1", context_window=32768)}
    assert (coder.name, coder.model, coder.max_steps) == ("coder", None, 50)
    assert (reviewer.model, names(reviewer), reviewer.max_steps) == ("demo", ["read", "glob", "grep"], 20)
    assert coder.tools[-1].headers == {"Authorization": "Bearer t0ken"}
    assert [decide(coder, "shell", command) for command in ("ls", "git status", "rm x")] == ["ask", "allow", "deny"]
    assert [decide(coder, tool) for tool in ("edit", "write", "tracker_find")] == ["allow", "ask", "allow"]


def test_a_model_takes_its_limits_and_its_secret_headers_from_the_environment(load):
    table = '[models.m]\nmodel = "demo"\nmax_concurrent = 4\nrequests_per_minute = 50\nretry_seconds = 600\n'
    model = load(table + 'headers = { api-key = "${TRACKER_TOKEN}" }').models["m"]
    assert (model.max_concurrent, model.requests_per_minute, model.retry_seconds) == (4, 50, 600)
    assert model.headers == {"api-key": "t0ken"} and "t0ken" not in repr(model)
    with pytest.raises(InvalidParams, match="looks like a secret"):
        load(table + 'headers = { api-key = "t0ken" }')
    with pytest.raises(InvalidParams, match="max_concurrent"):
        load(table.replace("= 4", "= 0"))


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("mark", "encoding"), [("", "utf-8"), *(("\ufeff", f"utf-{n}") for n in (8, "16-le", "16-be"))]
)
def test_a_byte_order_mark_and_line_ends_change_nothing(load, mark, encoding, line_end):
    config = load((mark + SAMPLE.replace("small", "smäll")).replace("\n", line_end).encode(encoding))
    assert config.model == "local"
    assert config.agents[0].instructions == "Make smäll changes.\nRun the tests before you finish.\n"


def test_with_no_agents_one_default_agent_gets_the_tools_servers_and_rules(load):
    [agent] = load('permissions = {shell = "deny"}\nmcp.notes.command = ["notes"]').agents
    assert names(agent) == ["read", "write", "edit", "glob", "grep", "shell", "notes"]
    assert decide(agent, "shell", "ls") == "deny"


def test_an_agent_s_own_rules_add_to_the_shared_ones_and_come_last(load):
    [agent] = load("""
        permissions.shell = {"git *" = "ask", "rm *" = "deny"}
        agents.a = {tools = ["shell"], permissions.shell."git *" = "allow"}
    """).agents
    assert [decide(agent, "shell", command) for command in ("git log", "rm x")] == ["allow", "deny"]


def test_an_agent_may_override_a_shared_rule_that_another_keeps(load, caplog):
    free, bound, reader = load("""
        permissions = {shell."rm *" = "deny", "n_*" = "deny"}
        mcp.n.command = ["n"]
        agents.free = {tools = ["shell"], mcp = ["n"], permissions = {shell."r*" = "allow", "n*" = "allow"}}
        agents.bound.tools = ["shell"]
        agents.reader.tools = ["read"]
    """).agents
    assert [decide(agent, "shell", "rm x") for agent in (free, bound)] == ["allow", "deny"]
    assert (decide(free, "n_add"), reader.permissions, caplog.messages) == ("allow", {}, [])


def test_a_shared_rule_for_a_built_in_tool_that_no_agent_has_is_logged(load, caplog):
    load('permissions.shell = "deny"\nagents.a.tools = ["read"]')
    assert caplog.messages == ["permissions.shell applies to no tool that an agent has"]


def test_a_shared_deny_on_reading_binds_an_agent_that_can_only_grep(load):
    [agent] = load('permissions.read."keys/*" = "deny"\nagents.a.tools = ["grep"]').agents
    assert decide(agent, "grep", "keys/a") == "deny"


def test_the_file_s_rules_and_servers_reach_agents_written_in_python(load):
    app = [Agent(name="a", tools=[refund], permissions={"refund": "allow", "*": "allow"}), Agent(name="b")]
    first, second = load('permissions = {refund = "deny", shell = "deny"}\nmcp.notes.command = ["notes"]', app).agents
    assert (decide(first, "refund"), names(first), names(second)) == ("deny", ["refund", "notes"], ["notes"])


def test_agents_written_in_python_come_first_and_may_not_share_a_name(load):
    assert [agent.name for agent in load("[agents.b]", [Agent(name="a")]).agents] == ["a", "b"]
    with pytest.raises(InvalidParams, match=r"agents\.a: --app has an agent of this name"):
        load("[agents.a]", [Agent(name="a")])


ACTIONS = strategies.sampled_from(["allow", "ask", "deny"])
PATTERNS = strategies.dictionaries(strategies.sampled_from(["*", "a*", "*b", "ab"]), ACTIONS, min_size=1)
NAMES = strategies.sampled_from(["*", "re*", "read", "shell"])


def is_accepted(rules):
    try:
        Agent(tools=[*builtin_tools, refund], permissions=rules)
    except InvalidParams:
        return False
    return True


RULES = strategies.dictionaries(NAMES, ACTIONS | PATTERNS).filter(is_accepted)


@settings(max_examples=40, deadline=None, database=None)
@given(RULES, RULES)
def test_the_last_match_wins_across_an_agent_s_rules_and_the_file_s(tmp_path_factory, own, shared):
    path = tmp_path_factory.getbasetemp() / "layers.toml"
    path.write_text(f"permissions = {shared!r}".replace(":", " ="))
    [agent] = load_config(path, [Agent(tools=[*builtin_tools, refund], permissions=own)]).agents
    for tool, resource in [("refund", "*"), *((t, r) for t in ("read", "shell") for r in ("a", "b", "ab", "c"))]:
        by_file = {
            policy_for(shared, tool).decide(Resource(name=resource, default=default)) for default in ("allow", "deny")
        }
        expected = policy_for(own, tool).decide(Resource(name=resource, default="ask"))
        assert decide(agent, tool, resource) == (by_file.pop() if len(by_file) == 1 else expected)


def test_a_program_s_settings_name_variables_and_start_from_the_file_s_directory(load, tmp_path):
    (tmp_path / "conf/data").mkdir(parents=True)
    (tmp_path / "conf/t.toml").write_text("""
        mcp.a = {command = ["a", "$${HOME} $1"], env.API_KEY = "${TRACKER_TOKEN}", timeout = 5}
        mcp.b = {command = ["b"], cwd = "data"}
    """)
    a, b = load_config("conf/t.toml").agents[0].tools[-2:]
    assert (a.command, a.env, a.timeout) == (["a", "${HOME} $1"], {"API_KEY": "t0ken"}, 5)
    assert (a.cwd, b.cwd) == (tmp_path / "conf", tmp_path / "conf/data")


def test_a_model_s_key_is_not_needed_to_read_the_file(load, monkeypatch):
    monkeypatch.delenv("ANTHROPIC_API_KEY", raising=False)
    config = load('model = "anthropic/x"\nmodels.other = {model = "openai/y", api_key_env = "NOT_SET"}')
    assert (config.model, config.models["other"].api_key_env) == ("anthropic/x", "NOT_SET")


MISTAKES = {
    'modle = "demo"': "modle: unknown key 'modle' (did you mean 'model'?)",
    "[agent.a]": "agent: unknown key 'agent' (did you mean 'agents'?)",
    "agents.a.max_step = 1": "agents.a.max_step: unknown key 'max_step' (did you mean 'max_steps'?)",
    '"a\\n\\u001b" = 1': "'a\\n\\x1b': unknown key",
    'agents.a.max_steps = "5"': "agents.a.max_steps must be an integer, not '5'",
    "agents.a.max_steps = 0": "agents.a: agent a: max_steps must be an integer of at least 1",
    'agents.a.tools = "read"': "agents.a.tools must be an array",
    'agents.a.tools = ["Shell"]': "agents.a.tools: unknown tool 'Shell' (did you mean 'shell'?)",
    'agents.a.mcp = ["notes"]': "agents.a.mcp: unknown MCP server 'notes' (known: none)",
    'agents.a.model = "opnai/x"': "agents.a.model: unknown model 'opnai/x'",
    'agents.a.permissions.shell = "deny"': "agents.a.permissions.shell names 'shell', which is not",
    'agents.model = "demo"': "agents.model must be a table, such as [agents.NAME]",
    "[agents]": "agents is empty",
    "[[agents]]": "agents must be a table",
    'mcp.n.headers = "Bearer hidden"': "mcp.n.headers must be a table",
    " \n": "is empty",
    'model = "fats"\nmodels.fast.model = "demo"': "model: unknown model 'fats' (did you mean 'fast'?)",
    "[models.a]": "models.a.model is required",
    'models.a = {model = "openai/x", base_url = "localhost"}': "models.a: the base_url of model 'a' is not an http",
    'models.a = {model = "openai/x", api_key = "hidden"}': "models.a.api_key: unknown key 'api_key' (did you mean",
    'models.a = {model = "openai/x", api_key_env = "sk-hidden"}': "models.a: the api_key_env of model 'a' must name",
    'models.a = {model = "openai/x", options.day = 2024-01-01}': "models.a: the options of model 'a' holds a date",
    'permissions.shel = "deny"': "permissions.shel names 'shel', which is not one of its tools (read, ",
    'permissions."x*" = "deny"': "permissions.'x*' names 'x*', which is not",
    'permissions.read."keys " = "deny"': "permissions.read.'keys ' starts or ends with white space",
    'permissions = {shell = "deny", "*" = "allow"}': "permissions.shell is overridden by the later rule for '*'",
    "permissions.shell = false": "permissions.shell must be 'allow', 'ask' or 'deny', not False",
    'permissions.read.a.txt = "deny"': "permissions.read.a is a table: put quotes around",
    'permissions.notes = "deny"\nmcp.notes.command = ["n"]': "permissions.notes names 'notes', which is not",
    'permissions.n_add.x = "deny"\nmcp.n.command = ["n"]': "permissions.n_add has no path or command",
    'mcp.n.command = ["n"]\n[agents.a]': "mcp.n: no agent uses it",
    'mcp.n.command = "n"': "mcp.n.command must be an array",
    "[mcp.n]": "mcp.n: the MCP server 'n' needs either a command or a url",
    'mcp.n = {command = ["n"], cwd = "/no/such"}': "mcp.n.cwd: /no/such is not a directory",
    'mcp.n = {command = ["n"], env.A = "${NOT_SET}"}': "mcp.n.env.A: the environment variable NOT_SET is not set",
    'mcp.n = {command = ["n"], env.A = "${env:A}"}': "mcp.n.env.A: write a variable as ${NAME}",
    'mcp.n = {command = ["n"], env.GH_TOKEN = "hidden"}': "mcp.n.env.GH_TOKEN looks like a secret",
    'model = "demo"\n\nmodels = = 1': "is not valid TOML: Invalid value (at line 3,",
    'model = "demo"\nmodels = [': "is not valid TOML: Invalid value (at line 2, where the file ends)",
    "# Привет мир, как дела".encode("cp1251"): "Is not valid UTF-8, UTF-16, UTF-32 or Windows-1252 text",
    'model = "demo"'.encode("utf-16-le"): "Is a binary file",
}


@pytest.mark.parametrize("content", MISTAKES)
def test_a_mistake_is_one_line_with_the_file_and_the_key(load, content):
    with pytest.raises(InvalidParams) as raised:
        load(content)
    message = str(raised.value)
    assert message.startswith(f"tercet.toml: {MISTAKES[content]}")
    assert message.isprintable() and "hidden" not in message


@pytest.mark.parametrize(("name", "cause"), [("missing.toml", "No such file"), (".", "Is a directory")])
def test_a_file_that_cannot_be_read_is_an_error(load, name, cause):
    with pytest.raises(InvalidParams, match=f"^{name}: cannot be read \\({cause}"):
        load_config(name)


def test_a_home_directory_is_understood_in_every_path(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "a.toml").write_text('[mcp.a]\ncommand = ["~/run", "~/data", "a~"]\ncwd = "~"\nenv = { DIR = "~/x" }')
    server = load_config("~/a.toml").agents[0].tools[-1]
    assert (server.command, server.env) == ([f"{tmp_path}/run", f"{tmp_path}/data", "a~"], {"DIR": f"{tmp_path}/x"})
