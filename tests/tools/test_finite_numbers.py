from dataclasses import dataclass
from decimal import Decimal

import pytest

import tercet
from tercet.testing import Call, ScriptedModel


@dataclass
class Line:
    amount: Decimal


@pytest.mark.parametrize(
    ("kind", "given"),
    [
        (Decimal, "NaN"),
        (Decimal, "sNaN"),
        (Decimal | None, "-Infinity"),
        (list[Decimal], ["1", "inf"]),
        (dict[Decimal, int], {"nan": 1}),
        (list[Line], [{"amount": "NaN"}]),
    ],
)
def test_a_decimal_parameter_takes_only_finite_numbers(kind, given):
    def pay(value: kind) -> None: ...

    with pytest.raises(tercet.ToolError, match=r"Expected a finite number.* at `value"):
        tercet.tool(pay).parse({"value": given})


def test_a_union_passes_what_is_no_number_to_its_next_type():
    def pay(value: Decimal | str) -> None: ...

    parse = tercet.tool(pay).parse
    assert [parse({"value": each})["value"] for each in ("1.10", "Nan")] == [Decimal("1.10"), "Nan"]


async def test_a_typed_answer_takes_only_finite_numbers(tmp_path):
    agent = tercet.Agent(model=ScriptedModel(lambda request: Call("final_answer", {"amount": "NaN"})), output=Line)
    async with tercet.open_runtime(tmp_path, [agent]) as runtime:
        session = await runtime.create_session()
        outcome = await session.wait((await session.prompt("How much?")).id)
    assert outcome.error.type == "invalid_output"
