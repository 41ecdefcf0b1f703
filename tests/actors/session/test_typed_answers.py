import dataclasses
import enum

import attrs
import jsonschema
import pydantic
import pytest

import tercet
from support.agents import ask, call, tool_parts, until


@attrs.frozen
class Ticket:
    topic: str
    urgent: bool = False


@dataclasses.dataclass
class Tree:
    leaves: int
    branches: "list[Tree]"


class Colour(enum.Enum):
    RED = "red"


class Line(pydantic.BaseModel):
    count: int = pydantic.Field(gt=0)


class Order(pydantic.BaseModel):
    lines: list[Line]


OBJECT = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
PAIR = {"prefixItems": [{"$ref": "#/$defs/n"}, {"type": "string"}], "$defs": {"n": {"type": "integer"}}}


def answer(**arguments):
    return call("final_answer", **arguments)


@pytest.mark.parametrize(
    ("output", "wrong", "cause", "right", "expected"),
    [
        (Ticket, {"topic": "a", "urgnt": True}, "urgnt", {"topic": "a"}, Ticket("a")),
        (Tree, {"leaves": 1, "branches": [{}]}, "branches[0]", {"leaves": 1, "branches": []}, Tree(1, [])),
        (Order, {"lines": [{"count": 0}]}, "lines.0.count", {"lines": [{"count": 2}]}, Order(lines=[Line(count=2)])),
        (list[int], {"value": ["one"]}, "int", {"value": [1]}, [1]),
        (Colour, {"colour": "red"}, "`value`", {"value": "red"}, Colour.RED),
        (Ticket | None, {"value": 1}, "null", {"value": None}, None),
        (OBJECT, {"n": "one"}, "$.n", {"n": 1}, {"n": 1}),
        (PAIR, {"value": ["a", "b"]}, "$[0]", {"value": [1, "b"]}, [1, "b"]),
    ],
)
async def test_a_wrong_answer_is_explained_and_a_right_one_ends_the_work(
    host, stage, output, wrong, cause, right, expected
):
    stage.script = [answer(**wrong), answer(**right)]
    async with host.open([stage.agent(output=output)]) as session:
        outcome = await ask(session, id="msg_go")
        assert cause in (await tool_parts(session))[0].error
    assert (outcome.value if isinstance(output, dict) else outcome.value_as(output)) == expected
    assert [request.forced_tool for request in stage.requests] == [None, "final_answer"]
    schema = stage.requests[0].tools[-1].parameters
    assert schema["type"] == "object" and jsonschema.Draft202012Validator(schema).is_valid(right)
    async with host.open() as session:
        assert await session.wait("msg_go") == await session.wait() == outcome


async def test_the_third_miss_fails_the_input_and_the_next_starts_afresh(host, stage):
    stage.script = ["chat", call("effect", label="a"), answer(), "chat", "chat", answer(topic="a")]
    async with host.open([stage.agent(output=Ticket)]) as session:
        failed = await ask(session)
        assert (failed.error.type, len(stage.requests)) == ("invalid_output", 4)
        assert "final_answer" in stage.requests[1].reminder
        with pytest.raises(tercet.InvalidParams, match="missed 3 times"):
            failed.value_as(Ticket)
        assert (await ask(session)).value == {"topic": "a"}


async def test_an_answer_waits_for_the_calls_beside_it_and_falls_with_them(host, stage):
    stage.script = [[answer(topic="early"), call("broken")], [answer(topic="paid"), call("guarded", label="pay")]]
    async with host.open([stage.agent(output=Ticket)]) as session:
        await session.prompt("go", id="msg_go")
        id = (await until(session, "permission.asked")).data["id"]
    async with host.open([stage.agent(output=Ticket)]) as session:
        await host.runtime.reply_permission(id, "once")
        assert (await session.wait("msg_go")).value == {"topic": "paid"}
        assert [part.status for part in await tool_parts(session)] == ["failed", "failed", "succeeded", "succeeded"]
    assert (stage.effects, len(stage.requests)) == (["pay"], 2)


@pytest.mark.parametrize(
    ("last", "status"),
    [
        (answer(topic="a"), "completed"),
        ([answer(topic="a"), call("effect", label="a")], "failed"),
        (tercet.Answer((answer(topic="a"),), "length"), "failed"),
    ],
)
async def test_the_last_step_may_only_answer(host, stage, last, status):
    stage.script = [last]
    async with host.open([stage.agent(output=Ticket, max_steps=1)]) as session:
        assert (await ask(session)).status == status
    assert ([(each.tool_choice, each.forced_tool) for each in stage.requests], stage.effects) == (
        [("auto", "final_answer")],
        [],
    )


async def test_a_parent_gets_its_childs_value(host, stage):
    stage.script = [call("triage", task="sort"), answer(topic="refund"), "done"]
    async with host.open(
        [tercet.Agent(model=stage, tools=[stage.agent(name="triage", output=Ticket).as_tool()])]
    ) as session:
        await ask(session)
        assert (await tool_parts(session))[0].output == '{"topic":"refund"}'


@pytest.mark.parametrize(
    ("output", "cause"),
    [
        (object, "JSON cannot carry"),
        ("Ticket", "must be a type"),
        ({"type": "strnig"}, "no valid JSON Schema"),
        ({"$ref": "other.json"}, "never fetched"),
    ],
)
def test_an_output_that_cannot_work_is_refused(output, cause):
    with pytest.raises(tercet.InvalidParams, match=cause):
        tercet.Agent(output=output)


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"properties": {"a": {"$ref": "#/$defs/nope"}}}, "nope.*which it lacks"),
        ({"name": "string"}, "'name' would go"),
    ],
)
def test_a_schema_that_could_never_check_an_answer_is_refused(schema, cause):
    with pytest.raises(tercet.InvalidParams, match=cause):
        tercet.Agent(output=schema)
