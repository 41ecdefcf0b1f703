from dataclasses import dataclass
from typing import Literal

import pytest
import trio

import tercet
from support.calling import Live, message, request
from tercet.models.demo import DemoModel
from tercet.models.model import Answer, Call, ToolSpec
from tercet.schema.messages import TextPart, ToolPart
from tercet.testing.scripted import ScriptedModel

TOOLS = tuple(ToolSpec(name, "", {}) for name in ("read", "write", "edit", "glob", "grep", "shell", "refund"))
CONTINUE = message("user", "continue", synthetic=True)


async def demo(*messages, tools=TOOLS, **fields):
    answer = await DemoModel().stream(request(*messages, tools=tools, **fields))
    return answer.parts[0].text, list(answer.parts[1:])


async def test_the_demo_streams_words_and_says_what_it_is(autojump_clock):
    live = Live()
    text, calls = await demo(message("user", "hello"), live=live)
    assert ("".join(live.texts), calls) == (text, []) and len(live.texts) > 20
    assert "no language model" in text and "`run COMMAND`" in text


@pytest.mark.parametrize(
    ("prompt", "calls"),
    [
        ("List files", [Call("glob", {"pattern": "*"})]),
        ("please read a.txt", [Call("read", {"path": "a.txt"})]),
        ("write a.txt two\nlines", [Call("write", {"path": "a.txt", "content": "two\nlines"})]),
        ("search for a b\nrun ls -l", [Call("grep", {"pattern": "a b"}), Call("shell", {"command": "ls -l"})]),
        ('call refund {"cents": 5}', [Call("refund", '{"cents": 5}')]),
        ("call missing {}", []),
    ],
)
async def test_the_demo_calls_the_offered_tools_that_a_prompt_asks_for(prompt, calls, autojump_clock):
    assert (await demo(message("user", prompt)))[1] == calls
    assert (await demo(message("user", prompt), tool_choice="none"))[1] == []


async def test_the_demo_reports_a_result_as_text(autojump_clock):
    made = message("assistant", ToolPart("call_1", "read", {}, "succeeded", "```x"))
    assert await demo(message("user", "read a"), made) == ("`read` returned:\n\n````\n```x\n````", [])


async def test_the_demo_does_not_repeat_an_interrupted_call(autojump_clock):
    made = message("assistant", ToolPart("call_1", "shell", {}, "failed", error="Tool execution interrupted"))
    text, calls = await demo(message("user", "run x"), made, CONTINUE)
    assert "outcome is unknown" in text and calls == []


async def test_the_demo_answers_a_prompt_whose_step_was_interrupted(autojump_clock):
    _, calls = await demo(message("user", "run x"), message("assistant", "Call"), CONTINUE)
    assert calls == [Call("shell", {"command": "x"})]


async def test_the_demo_gives_a_short_summary(autojump_clock):
    text, _ = await demo(*[message("user", "word " * 1000)] * 50, tools=(), reminder="Summarize the conversation.")
    assert "Prompts: 50" in text and len(text) < 400


@dataclass
class Step:
    kind: Literal["call", "mail"]
    then: "Step | None"


@dataclass
class Plan:
    first: Step
    hours: float
    urgent: bool
    tags: list[str]
    note: str = "none"


@pytest.mark.parametrize(
    ("output", "value"),
    [
        (Plan, {"first": {"kind": "call", "then": None}, "hours": 0, "urgent": False, "tags": []}),
        (str, "`echo` returned:\n\n```\nhi\n```"),
        ({"type": "integer", "minimum": 3}, 3),
    ],
)
async def test_the_demo_makes_up_a_typed_answer_after_its_calls(output, value, tmp_path):
    @tercet.tool
    def echo() -> str:
        """Says hi."""
        return "hi"

    async with tercet.open_runtime(
        tmp_path, agents=[tercet.Agent(model="demo", tools=[echo], output=output)]
    ) as runtime:
        session = await runtime.create_session()
        outcome = await session.wait((await session.prompt("call echo")).id)
    assert (outcome.status, outcome.value) == ("completed", value)


async def test_a_script_s_text_and_calls_become_an_answer():
    async def script(asked):
        await trio.lowlevel.checkpoint()
        return [asked.messages[0].text, Call("add")]

    live = Live()
    answer = await ScriptedModel(script).stream(request(live=live))
    assert (answer, live.texts) == (Answer((TextPart("go"), Call("add")), "tool_calls"), ["go"])


async def test_a_script_that_returns_something_else_is_told_so():
    with pytest.raises(TypeError, match="not NoneType"):
        await ScriptedModel(lambda asked: None).stream(request())
