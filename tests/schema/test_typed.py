import datetime
import enum
import json
import uuid
from dataclasses import dataclass, field
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Generic, Literal, NamedTuple, NotRequired, TypedDict, TypeVar

import attrs
import jsonschema
import pydantic
import pytest
from pydantic.alias_generators import to_camel

from tercet import ToolError, tool
from tercet.agents.output import TypedOutput
from tercet.schema.json import check_json
from tercet.schema.typed import convert, to_json, to_json_text

T = TypeVar("T")


@dataclass
class Card:
    kind: Literal["card"]
    expires: datetime.date


@dataclass
class Voucher:
    kind: Literal["voucher"]
    code: str = ""


@attrs.frozen
class Cash:
    amount: Decimal


@dataclass
class Order:
    payments: list[Card | Voucher]
    tags: list[str] = field(default_factory=list)


@dataclass
class Sum:
    left: "Sum | Cash"
    right: "Sum | Cash | None" = None


@dataclass
class Box(Generic[T]):
    item: T


class Basket(TypedDict):
    pay: Card | Cash
    spare: NotRequired[Card | Cash]


class Pair(NamedTuple):
    pay: Card | Cash


class Address(pydantic.BaseModel, alias_generator=to_camel):
    post_code: str


@pydantic.dataclasses.dataclass(config={"alias_generator": to_camel})
class Street:
    house_number: int


class Colour(enum.Enum):
    RED = "red"


CARD, DAY = {"kind": "card", "expires": "2031-05-04"}, datetime.date(2031, 5, 4)
CASH = {"amount": "1.10"}
CASES = [
    (Card | Voucher, {"kind": "voucher", "code": "A"}, Voucher("voucher", "A")),
    (Card | Voucher | None, None, None),
    (Annotated[Card | Cash, "How to pay."], CASH, Cash(Decimal("1.10"))),
    (dict[str, Card | Cash], {"a": CARD}, {"a": Card("card", DAY)}),
    (tuple[Card | Cash, ...], [CASH], (Cash(Decimal("1.10")),)),
    (Order, {"payments": [CARD], "tags": []}, Order([Card("card", DAY)])),
    (Sum, {"left": {"left": CASH, "right": None}, "right": None}, Sum(Sum(Cash(Decimal("1.10"))))),
    (Box[Card | Cash], {"item": CARD}, Box(Card("card", DAY))),
    (Basket, {"pay": CARD}, {"pay": Card("card", DAY)}),
    (datetime.date | uuid.UUID, "2031-05-04", DAY),
    (Colour | str, "red", Colour.RED),
    (Path | int, "a", Path("a")),
    (list[int] | list[str], ["a"], ["a"]),
    (list[Address], [{"postCode": "N1"}], [Address(postCode="N1")]),
    (Street, {"houseNumber": 4}, Street(houseNumber=4)),
]


def tool_taking(kind):
    def take(it): ...

    take.__annotations__["it"] = kind
    return tool(take)


@pytest.mark.parametrize(("kind", "written", "value"), CASES, ids=lambda each: str(each)[:30])
def test_a_type_is_read_shown_and_described_in_one_form(kind, written, value):
    made, answer = tool_taking(kind), TypedOutput(kind)
    assert made.parse({"it": written}) == {"it": value}
    jsonschema.validate({"it": written}, made.spec.parameters)
    assert not jsonschema.Draft202012Validator(made.spec.parameters).is_valid({"it": 1.5})
    arguments = {"value": written} if answer.answers_with == "value" else written
    answer.check(arguments)
    jsonschema.validate(arguments, answer.spec.parameters)
    assert convert(written, kind) == value
    assert to_json(value) == json.loads(to_json_text(value)) == written


def test_a_named_tuple_may_hold_a_union():
    assert convert({"pay": CARD}, Pair) == Pair(Card("card", DAY))


def test_a_value_that_fits_no_member_is_refused_with_each_cause():
    with pytest.raises(ToolError, match=r"as Card: .*unknown field `cod`.*as Voucher: .*`cod`"):
        tool_taking(Card | Voucher).parse({"it": {"kind": "voucher", "cod": "A"}})


def test_whatever_a_tool_returns_has_a_form_that_can_be_stored():
    class Rude:
        def __repr__(self):
            raise RuntimeError

    loop, deep = [], []
    loop.append(loop)
    for _ in range(200):
        deep = [deep]
    assert to_json({"a": 2**70, "b": float("nan"), 3: "\ud800"}) == {"a": str(2**70), "b": None, "3": "\ufffd"}
    for value in (loop, deep, {(1, 2): 3}, Rude(), Address, 10**5000):
        check_json(to_json(value), "it")
        to_json_text(value).encode()
