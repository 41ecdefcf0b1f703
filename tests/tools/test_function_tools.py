from __future__ import annotations

import dataclasses
import datetime
import enum
import functools
import json
import threading
from pathlib import Path
from typing import Annotated, Literal, NamedTuple, TypedDict

import attrs
import jsonschema
import msgspec
import pydantic
import pytest
import trio
import typing_extensions

from tercet import ToolError
from tercet.agents.agent import Agent
from tercet.schema.errors import InvalidParams
from tercet.tools.builtin import builtin_tools
from tercet.tools.function import tool
from tercet.tools.tool import ToolContext


@attrs.frozen
class Line:
    sku: str
    count: int = 1


class Speed(enum.Enum):
    SLOW = "slow"
    FAST = "fast"


@tool
async def order(lines: list[Line], context: ToolContext, speed: Speed = Speed.SLOW, note: str | None = None) -> str:
    """Place an order.

    It is sent at once.

    Args:
        lines: What to buy.
    """
    return f"{lines} {speed} {note} {context.call_id}"


def test_the_signature_and_docstring_make_the_schema():
    schema = order.spec.parameters
    jsonschema.Draft202012Validator.check_schema(schema)
    assert order.spec.description == "Place an order.\n\nIt is sent at once."
    assert (list(schema["properties"]), schema["required"]) == (["lines", "speed", "note"], ["lines"])
    assert schema["properties"]["lines"]["description"] == "What to buy."
    assert schema["properties"]["speed"]["default"] == "slow"
    jsonschema.validate({"lines": [{"sku": "a"}], "speed": "fast"}, schema)


class Level(enum.IntEnum):
    LOW = 1


@dataclasses.dataclass
class Awkward:
    enum: Literal["a"]
    properties: Literal["b"]


@pytest.mark.parametrize(
    ("kind", "types"),
    [
        (Literal["a", "b"], ["string"]),
        (Literal["a"] | None, ["string"]),
        (Speed, ["string"]),
        (Level, ["integer"]),
        (list[Literal[1, 2]], ["integer"]),
        (tuple[Literal["a"], int], ["string"]),
        (dict[Speed, Literal["a"]], ["string", "string"]),
        (Awkward, ["string", "string"]),
        (Literal["a", 1], [None]),
        (Literal["a", None], [None]),
    ],
)
def test_an_enum_of_one_type_names_it_at_any_depth(kind, types):
    def take(it): ...

    take.__annotations__["it"] = kind
    schema, objects = tool(take).spec.parameters, []
    jsonschema.Draft202012Validator.check_schema(schema)
    json.loads(json.dumps(schema), object_hook=lambda each: objects.append(each) or each)
    assert [each.get("type") for each in objects if isinstance(each.get("enum"), list)] == types


async def test_arguments_arrive_as_their_types_with_defaults_and_the_context(bench):
    assert await bench(order).text("order", lines=[{"sku": "a"}]) == "[Line(sku='a', count=1)] Speed.SLOW None call_1"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({}, "missing required field `lines`"),
        ({"lines": [{"sku": "a", "count": "two"}]}, "Expected `int`, got `str` - at `lines[0].count`"),
        ({"lines": [{"sku": "a", "count": True}]}, "Expected `int`, got `bool`"),
        ({"lines": [], "speed": "warp"}, "'warp'"),
        ({"lines": [], "context": {}}, "unknown field `context`"),
        ({"lines": [{"sku": "a"}, {"sku": "b", "cuont": 9}]}, "unknown field `lines[1].cuont`"),
    ],
)
async def test_wrong_arguments_are_named_before_anyone_is_asked(bench, arguments, cause):
    verdict = await bench(order, permissions={"order": "ask"}).judge("order", **arguments)
    assert (verdict.action, verdict.arguments) == ("fail", arguments)
    assert "order(lines, speed?, note?)" in verdict.error and cause in verdict.error


class Parcel(TypedDict):
    line: Line | None


class Pair(NamedTuple):
    line: Line


class Post(msgspec.Struct, tag=True):
    line: Line


class Fetch(msgspec.Struct, tag=True):
    shop: str


@pytest.mark.parametrize(
    ("kind", "wrap", "path"),
    [
        (Parcel, lambda line: {"line": line}, "it.line"),
        (dict[str, Line], lambda line: {"any": line}, "it.any"),
        (tuple[int, Line], lambda line: [1, line], "it[1]"),
        (Pair, lambda line: [line], "it[0]"),
        (Annotated[frozenset[Line], msgspec.Meta(description="Lines.")], lambda line: [line], "it[0]"),
        (Fetch | Post, lambda line: {"type": "Post", "line": line}, "it.line"),
    ],
)
async def test_an_unknown_name_is_refused_at_any_depth(bench, kind, wrap, path):
    def take(it): ...

    take.__annotations__["it"] = kind
    assert (await bench(take).judge("take", it=wrap({"sku": "a"}))).action == "allow"
    assert f"unknown field `{path}.cuont`" in (await bench(take).judge("take", it=wrap({"sku": "a", "cuont": 2}))).error


class Address(pydantic.BaseModel):
    code: str = pydantic.Field(pattern=r"^\d{4}$")


class Customer(pydantic.BaseModel):
    since: datetime.date
    address: Address
    referrer: Customer | None = None


async def test_a_pydantic_model_gives_its_own_schema_and_checks(bench):
    @tool
    def register(customers: list[Customer], line: Line, office: Address | None = None) -> str:
        return f"{customers[0].since.year} {customers[0].referrer.address.code} {office}"

    def given(code):
        referrer = {"since": "2020-01-01", "address": {"code": code}}
        customer = {"since": "2030-01-02", "address": {"code": "1000"}, "referrer": referrer}
        return {"customers": [customer], "line": {"sku": "a"}, "office": {"code": "3000"}}

    validator = jsonschema.Draft202012Validator(register.spec.parameters)
    assert validator.is_valid(given("2000")) and not validator.is_valid(given("x"))
    assert await bench(register).text("register", **given("2000")) == "2030 2000 code='3000'"
    error = (await bench(register).judge("register", **given("x"))).error
    assert "`referrer.address.code`: String should match pattern" in error and "at `customers[0]`" in error


async def test_a_postponed_annotation_may_name_a_local_class_or_a_missing_return_type(bench):
    @dataclasses.dataclass
    class Point:
        x: int

    @tool
    def move(context, to: Point, path: Path, mode: Literal["a", "b"] = "a") -> Missing:  # noqa: F821
        return [to, path.name, mode, context.epoch]

    assert json.loads(await bench(move).text("move", to={"x": 1}, path="a/b")) == [{"x": 1}, "b", "a", 3]


@pytest.mark.parametrize(
    ("result", "text"),
    [
        (None, ""),
        ({"é": [1, 2.5, None]}, '{"é":[1,2.5,null]}'),
        (Line("a"), '{"count":1,"sku":"a"}'),
        (datetime.date(2030, 1, 2), '"2030-01-02"'),
        ([Path("a")], '["a"]'),
        (["\ud83d"], '["\ufffd"]'),
        ("x\ud83d\0y", "x\ufffd\0y"),
    ],
    ids=ascii,
)
async def test_any_result_becomes_valid_text(bench, result, text):
    assert await bench(tool(lambda: result, name="give")).text("give") == text


async def test_a_tool_cannot_change_the_stored_arguments(bench):
    async def change(data: dict) -> None:
        data["inner"].append(2)

    data = {"inner": [1]}
    await bench(change).text("change", data=data)
    assert data == {"inner": [1]}


def test_a_tool_is_still_its_function():
    @tool(name="plus", timeout=3, idempotent=True)
    def add(a: int, b: int) -> int:
        """Add."""
        return a + b

    assert (add(1, b=2), add.name, add.timeout, add.idempotent, add.__doc__) == (3, "plus", 3, True, "Add.")


async def test_methods_partials_callable_objects_and_wrapped_functions_are_tools(bench):
    class Shop:
        async def price(self, sku: str, currency: str = "EUR") -> str:
            return f"{sku} {currency}"

        async def __call__(self, sku: str) -> str:
            return sku

    @functools.wraps(Shop().price)
    def wrapped(**arguments):
        return Shop().price(**arguments)

    dollars = tool(functools.partial(Shop().price, currency="USD"), name="dollars")
    box = bench(Shop().price, Shop(), dollars, tool(wrapped, name="wrapped"))
    texts = [await box.text(name, sku="a") for name in ("price", "Shop", "dollars", "wrapped")]
    assert texts == ["a EUR", "a", "a USD", "a EUR"]
    assert list(dollars.spec.parameters["properties"]) == ["sku"]


async def test_plain_functions_leave_trios_own_threads_free_and_are_abandoned_on_cancellation(bench):
    started, release = trio.Semaphore(0), threading.Event()

    def block() -> None:
        trio.from_thread.run_sync(started.release)
        release.wait(30)

    box = bench(block)
    try:
        async with trio.open_nursery() as nursery:
            for _ in range(45):
                nursery.start_soon(box.call, "block")
            for _ in range(45):
                await started.acquire()
            assert trio.to_thread.current_default_thread_limiter().borrowed_tokens == 0
            nursery.cancel_scope.cancel()
    finally:
        release.set()


def untyped(a): ...
def variadic(*names: str): ...
def positional(a: int, /): ...
def opaque(lock: threading.Thread): ...
def unresolved(a: Missing): ...  # noqa: F821
def method(self, a: int): ...
def generator():
    yield


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: tool(untyped), "'a' has no type"),
        (lambda: tool(variadic), "'names' is variadic"),
        (lambda: tool(positional), "'a' is positional-only"),
        (lambda: tool(opaque), "'lock' has a type that JSON cannot carry"),
        (lambda: tool(unresolved), "name 'Missing' is not defined"),
        (lambda: tool(method), "pass the bound one"),
        (lambda: tool(generator), "is a generator"),
        (lambda: tool(Line), "must be a function"),
        (lambda: tool("name"), "options go by name"),
        (lambda: tool(lambda: 1), "give it another with name="),
        (lambda: tool(order, timeout=0), "positive number of seconds"),
        (lambda: tool(order, timeout=float("inf")), "positive number of seconds"),
        (lambda: Agent(tools=[order, order]), "2 tools have the name 'order'"),
        (lambda: Agent(tools=order), "must be a list"),
        (lambda: Agent(tools=[builtin_tools]), "unpack it"),
        (lambda: Agent(tools=[order], permissions={"ordr": "ask"}), "'ordr', which is not one of its tools (order)"),
        (lambda: Agent(tools=[order], permissions={"order": "yes"}), "must be 'allow', 'ask' or 'deny', not 'yes'"),
        (lambda: Agent(tools=[order], permissions={"order": {"a*": "deny"}}), "no path or command"),
        (lambda: Agent(permissions={"*": {"a": True}}), "permissions['*']['a'] must be"),
        (lambda: Agent(permissions=["order"]), "must map tool names"),
        (lambda: Agent(max_steps=0), "max_steps"),
        (lambda: Agent(max_steps=True), "max_steps"),
        (lambda: Agent(name=""), "name must be"),
        (lambda: Agent(model=7), "model must be"),
        (lambda: Agent(instructions=None), "instructions must be a string"),
        (lambda: Agent(context=["date"]), "ContextSource"),
    ],
)
def test_what_cannot_work_is_refused_with_its_cause(make, cause):
    with pytest.raises(InvalidParams) as refusal:
        make()
    assert cause in str(refusal.value)


def test_an_agent_uses_the_workspace_if_it_has_a_built_in_tool():
    assert not Agent(tools=[tool(order, name="read")]).uses_workspace
    assert Agent(tools=[order, builtin_tools[0]]).uses_workspace


def test_an_agent_keeps_its_own_copy_of_the_rules_and_can_be_evolved():
    rules = {"shell": {"ls": "allow"}}
    agent = Agent(tools=builtin_tools, permissions=rules)
    rules["shell"]["rm *"] = "allow"
    assert attrs.evolve(agent, name="other").permissions == {"shell": {"ls": "allow"}}


@pydantic.dataclasses.dataclass
class Validated:
    cents: int


class Bounded(typing_extensions.TypedDict):
    cents: pydantic.PositiveInt


@pytest.mark.parametrize(
    ("kind", "wrong"),
    [
        (pydantic.PositiveInt, 0),
        (Annotated[int, pydantic.Field(le=9)] | None, 10),
        (list[Validated], [{}]),
        (dict[str, Bounded], {"a": {"cents": 0}}),
    ],
)
def test_a_pydantic_constraint_is_checked_wherever_it_stands(kind, wrong):
    def take(it): ...

    take.__annotations__["it"] = kind
    with pytest.raises(ToolError, match="Invalid arguments"):
        tool(take).parse({"it": wrong})


def test_an_annotated_string_describes():
    def described(count: Annotated[int, "How many."]) -> str: ...

    assert tool(described).spec.parameters["properties"]["count"]["description"] == "How many."


def test_a_tool_made_from_another_keeps_the_options_that_are_not_given():
    first = tool(name="first", timeout=5, idempotent=True, sequential=True)(lambda: None)
    second, third = tool(first, name="second"), tool(idempotent=False)(first)
    options = [(each.name, each.timeout, each.idempotent, each.sequential) for each in (second, third)]
    assert options == [("second", 5, True, True), ("first", 5, False, True)]
