"""Arguments are read leniently, and judged as they will run."""

import dataclasses
from datetime import datetime
from typing import Annotated, Literal

import pydantic
import pytest

import tercet


async def typed(count: int = 0, sure: bool = False, tags: list[int] | None = None, name: str | int = "", id: str = ""):
    return repr((count, sure, tags, name, id))


@pytest.mark.parametrize(
    ("text", "stored"),
    [
        ('{"count": "2", "sure": "True", "id": 7}', {"count": 2, "sure": True, "id": "7"}),
        ('{"count": 2.0, "tags": "[1, \\"2\\"]", "name": "3"}', {"count": 2, "tags": [1, 2], "name": "3"}),
        ('{"count": null, "tags": null, "id": "a\n\tb"}', {"tags": None, "id": "a\n\tb"}),
        ('"{\\"count\\": 1}"', {"count": 1}),
    ],
)
async def test_a_value_with_one_meaning_is_taken_and_stored_as_that(bench, text, stored):
    judged = await bench(typed).judge("typed", text)
    assert (judged.action, judged.arguments) == ("allow", stored)


@pytest.mark.parametrize(
    "given", [{"count": "2.5"}, {"count": "1,000"}, {"count": True}, {"sure": 1}, {"tags": "1, 2"}]
)
async def test_a_value_with_no_sure_meaning_is_refused(bench, given):
    assert "Invalid arguments" in await bench(typed).error("typed", **given)


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]


@dataclasses.dataclass
class Visit:
    at: datetime | None


async def test_pydantics_unions_and_constraints_and_times_work(bench):
    async def book(
        pet: Cat | Dog,
        at: datetime,
        last: Visit,
        nights: Annotated[int, pydantic.Field(gt=0)],
        beds: int = pydantic.Field(2, le=3),
    ):
        return f"{type(pet).__name__} {at.year} {nights} {beds}"

    box, given = bench(book), {"pet": {"kind": "dog"}, "at": "2027-01-01T10:00:00", "last": {"at": None}}
    assert await box.text("book", **given, nights="1") == "Dog 2027 1 2"
    assert "greater than 0" in await box.error("book", **given, nights=0)
    assert "less than or equal to 3" in await box.error("book", **given, nights=1, beds=4)
    assert str(tercet.tool(book).spec.parameters).count("'format': 'date-time'") == 2
