"""What tools and steps return reaches the model as data, never as an object's address."""

import collections
import itertools
import json
import sqlite3
import types

import pytest

import tercet
from support.agents import ask, call, tool_parts
from tercet.schema.typed import MAX_ITEMS, drained, to_json


def cursor():
    """It works only in the thread that made it."""
    database = sqlite3.connect(":memory:")
    database.row_factory = sqlite3.Row
    return database.execute("SELECT 17 AS id, 'lamp' AS item")


@pytest.mark.parametrize(
    ("value", "written"),
    [
        (cursor().fetchall(), [{"id": 17, "item": "lamp"}]),
        ({"a": 1}.keys(), ["a"]),
        ({"a": 1}.values(), [1]),
        ({"a": 1}.items(), [["a", 1]]),
        (collections.deque([range(2)]), [[0, 1]]),
        (types.MappingProxyType({"a": types.SimpleNamespace(b=1)}), {"a": {"b": 1}}),
        (collections.UserString("text"), "text"),
    ],
)
def test_rows_and_collections_are_json(value, written):
    assert to_json(value) == written


def test_an_endless_result_is_cut_and_says_so():
    *items, note = drained(itertools.count())
    assert (items[-1], "left out" in note) == (MAX_ITEMS - 1, True)


async def test_a_cursor_or_a_generator_is_read_where_it_was_made(host, stage):
    async def lazy():
        return (dict(row) for row in cursor())

    @tercet.tool(durable=True)
    async def stepping(context: tercet.ToolContext):
        return await context.step("query", cursor)

    stage.script = [call("cursor"), call("lazy"), call("stepping")]
    async with host.open([stage.agent(tools=[cursor, lazy, stepping], permissions={})]) as session:
        await ask(session)
        assert [json.loads(part.output) for part in await tool_parts(session)] == [[{"id": 17, "item": "lamp"}]] * 3
