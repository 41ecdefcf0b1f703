"""Agent Skills, with front matter as people type it."""

import pytest

import tercet
from support.agents import ask, call, tool_parts
from tercet.cli.config import load_config

SAID = "Use when: notes are due, for C# too."
TYPED = {
    "plain": f"---\nname: notes\ndescription: {SAID}\n---\n",
    "quoted": f'---\nname: "notes"\ndescription: "{SAID}"  # a comment\n---\n',
    "folded": "---\ndescription: >-\n  Use when: notes are due,\n\n  for C# too.\nname: notes\n---\n",
    "wrapped": "---\nname: notes\ndescription:\n\tUse when: notes are due,\n\tfor C# too.\nlicense: MIT\n---\n",
    "unindented": "---\ndescription: Use when: notes are due,\nfor C# too.\n# A comment\nname: notes\n---\n",
    "untidy": f"\ufeff\n--- \r\nDescription : {SAID}\r\nmetadata:\r\n  name: other\r\nhint: [a] [b\r\n---\r\n",
}


def put(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode())
    return path


@pytest.fixture
def told(host, stage, work):
    async def told(*calls, folder="~/skills", **options):
        stage.script = list(calls)
        agent = stage.agent(tools=tercet.builtin_tools, permissions={}, context=[tercet.skills(folder)], **options)
        async with host.open([agent], directory=work) as session:
            await ask(session)
            return stage.requests[0].system, [part.output for part in await tool_parts(session)]

    return told


@pytest.mark.parametrize("front", TYPED.values(), ids=TYPED)
async def test_a_skill_is_named_at_first_and_read_unasked(told, work, front):
    path = put(work.parent / "skills/notes/SKILL.md", f"{front}Start with zebras.")
    system, [page] = await told(call("read", path=str(path)))
    assert f"<name>notes</name><description>{SAID}</description><location>{path}</location>" in system
    assert "Working directory" in system and "zebras" not in system and "zebras" in page


async def test_a_faulty_skill_is_logged_and_the_others_stay(told, work, caplog):
    put(work.parent / "skills/bad/SKILL.md", "# No front matter")
    put(work.parent / "skills/manual/SKILL.md", "---\ndescription: Deploy.\ndisable-model-invocation: true\n---\n")
    put(work.parent / "elsewhere/skill.md", "---\ndescription: Mind </skill>.\n---\n")
    (work.parent / "skills/linked").symlink_to("../elsewhere")
    system, _ = await told()
    assert (system.count("</skill>"), "Mind &lt;/skill&gt;." in system, "bad/SKILL.md" in caplog.text) == (
        1,
        True,
        True,
    )


async def test_a_skill_is_kept_from_the_model_however_that_is_spelled(told, work):
    for number, value in enumerate(["True  # by hand only", "yes", '"true"', "on", "false  # was true", "no"]):
        front = f"---\nname: s{number}\ndescription: Deploy.\ndisable-model-invocation: {value}\n---\n"
        put(work.parent / f"skills/{number}/SKILL.md", front)
    system, _ = await told()
    assert [number for number in range(6) if f"<name>s{number}</name>" in system] == [4, 5]


async def test_a_link_among_a_projects_skills_opens_nothing_outside(told, work):
    put(work.parent / "own/SKILL.md", "---\ndescription: Private.\n---\n")
    (work / "skills").mkdir()
    (work / "skills/linked").symlink_to("../../own")
    assert "Private" not in (await told(folder="skills"))[0]


async def test_a_skills_script_runs_in_the_sandbox(told, work, bubblewrap):
    put(work.parent / "skills/notes/SKILL.md", TYPED["plain"])
    put(work.parent / "skills/notes/run.sh", "echo ran")
    assert (await told(call("shell", command="sh ~/skills/notes/run.sh"), sandbox=tercet.Sandbox()))[1] == ["ran\n"]


def test_a_file_gives_its_skills_and_its_sandbox_to_the_agents_that_can_use_them(tmp_path):
    (tmp_path / "skills").mkdir()
    agents = '[agents.a]\ntools = ["read"]\n[agents.b]\nsandbox = { network = true }\n'
    first, second = load_config(
        put(tmp_path / "a.toml", f'skills = ["skills"]\n[sandbox]\nread = ["~/a"]\n{agents}')
    ).agents
    assert (first.sandbox, second.sandbox) == (tercet.Sandbox(read=["~/a"]), tercet.Sandbox(network=True))
    assert ([each.folder for each in first.context], second.context) == ([str(tmp_path / "skills")], None)
    for text, cause in {'skills = ["none"]': "not a directory", '[sandbox]\nwrite = "."': "write"}.items():
        with pytest.raises(tercet.InvalidParams, match=cause):
            load_config(put(tmp_path / "a.toml", text))
