import pytest
import trio

import tercet


@tercet.tool(on_unknown="ask", timeout=0.01)
async def pay() -> None:
    """Never says whether it paid."""
    await trio.sleep_forever()


@pytest.mark.parametrize(
    ("output", "value"),
    [('{"paid": [12]}', {"paid": [12]}), ("12", 12), ('"12"', "12"), ("Paid.", "Paid."), ("1" * 30, "1" * 30)],
)
async def test_a_resolved_call_has_its_output_as_json_data_if_it_reads_as_that(tmp_path, output, value):
    async with tercet.open_runtime(tmp_path, [tercet.Agent(tools=[pay])]) as runtime:
        await runtime.create_feed("staff")
        session = await runtime.create_session()
        receipt = await session.call(pay)
        [notice] = await runtime.take_notices("staff", wait_seconds=10)
        await session.resolve_call(notice.wait.call_id, output=output)
        assert (await session.wait(receipt.id)).value == value
