"""Types and values as people and models write them."""

from datetime import UTC, date, datetime, time

import pydantic
import pytest

import tercet
from tercet.tools.arguments import coerced


def given(kind, value):
    def function(x: kind):
        """Takes it."""

    made = tercet.tool(function)
    return made.parse(coerced({"x": value}, made.spec.parameters))["x"]


@pytest.mark.parametrize(
    ("kind", "value", "meant"),
    [
        (time, "10:30", time(10, 30)),
        (time, "10:30:15", time(10, 30, 15)),
        (datetime, "2030-01-02 10:30", datetime(2030, 1, 2, 10, 30)),
        (list[datetime | None], ["2030-01-02T10:30Z"], [datetime(2030, 1, 2, 10, 30, tzinfo=UTC)]),
        (date | datetime, "2030-01-02T10:30", datetime(2030, 1, 2, 10, 30)),
        (pydantic.AwareDatetime, "2030-01-02T11:30+01:00", datetime(2030, 1, 2, 10, 30, tzinfo=UTC)),
        (pydantic.HttpUrl | None, "https://example.com/a", pydantic.HttpUrl("https://example.com/a")),
        (str, "10:30", "10:30"),
    ],
)
def test_a_value_arrives_as_it_was_meant(kind, value, meant):
    assert given(kind, value) == meant


@pytest.mark.parametrize(
    ("kind", "value", "why"), [(pydantic.HttpUrl, "home", "URL"), (pydantic.AwareDatetime, "2030-01-02T10:30", "zone")]
)
def test_pydantics_own_types_are_checked(kind, value, why):
    with pytest.raises(tercet.ToolError, match=why):
        given(kind, value)
