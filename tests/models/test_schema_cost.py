"""A schema may come from any user, so its cost must follow its size. Work is counted in calls, never in seconds."""

import json
import random
import sys
import tracemalloc

import pytest

from tercet.models.schemas import Mended
from tercet.tools.arguments import coerced
from tercet.tools.declared import declared_tool


def nested(key, depth=22):
    schema = {"type": "string"}
    for _ in range(depth):
        schema = {"type": "array", key: [schema]}
    return {"properties": {"a": schema}}


def any_of(names):
    return {"anyOf": [{"$ref": f"#/$defs/{name}"} for name in names]}


def alternatives():
    leaves = {kind[0]: {"properties": {f"p{n}": {"type": kind} for n in range(300)}} for kind in ("string", "integer")}
    return {"$defs": {"a": any_of("b" * 16), "b": any_of("sisi"), **leaves}, **any_of("a" * 64)}


def one_large_part_referred_to_often():
    references = {f"p{n}": {"$ref": "#/large", "title": "x"} for n in range(600)}
    return {"large": {"enum": list(range(3000))}, "properties": references}


def choices_for_each_item():
    definitions = {"a": any_of("b" * 32), "b": any_of("c" * 32), "c": {"type": "integer"}}
    return {"$defs": definitions, "properties": {"a": {"type": "array", "items": {"$ref": "#/$defs/a"}}}}


def random_schema(seed):
    def reference():
        tail = choose(["", "/properties/a", "/anyOf/0", "/prefixItems/1", "/items"])
        return {"$ref": choose(["#", "", f"#/$defs/{choose('abcd')}{tail}"])} | choose([{}, {"title": "x"}])

    def part(depth):
        if not depth or choose(range(5)) == 0:
            return choose([reference(), reference(), {"type": "array"}, {"enum": [1] * 40}, True, None, [], "text"])
        key = choose(["properties", "anyOf", "oneOf", "allOf", "prefixItems", "items", "additionalProperties", "not"])
        members = [part(depth - 1) for _ in range(choose([1, 1, 2, 3]))]
        value = dict(zip(["a", "$b", "c"], members, strict=False)) if key == "properties" else members
        return {key: choose([value, value, members[0]])} | choose([{}, {"type": "array"}, {"required": ["$b", 1]}])

    choose = random.Random(seed).choice
    return {"$defs": {name: part(7) for name in "abcd"}, "properties": {"a": part(7)}, "anyOf": [part(3), reference()]}


def check_cost(schema, inlines):
    def count(*_):
        nonlocal calls_left
        calls_left -= 1
        assert calls_left, "the work outgrew the schema"

    size = len(json.dumps(schema))
    calls_left = 60 * size + 200_000
    tracemalloc.start()
    sys.setprofile(count)
    try:
        offered = declared_tool({"name": "t", "parameters": schema}).spec.parameters
        sent = Mended(offered, inlines=inlines).schema
        coerced({"a": ["1"] * 500}, offered)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        sys.setprofile(None)
        tracemalloc.stop()
    assert len(json.dumps(sent)) < 12 * size + 40_000 and peak < 200 * size + 2**20


@pytest.mark.parametrize("inlines", [False, True])
@pytest.mark.parametrize(
    "schema",
    [
        nested("prefixItems"),
        nested("items"),
        alternatives(),
        one_large_part_referred_to_often(),
        choices_for_each_item(),
    ],
)
def test_a_schema_that_multiplies_itself_costs_no_more_than_its_size(schema, inlines):
    check_cost(schema, inlines)


def test_nor_does_a_random_one():
    for seed in range(40):
        check_cost(random_schema(seed), inlines=seed % 2)
