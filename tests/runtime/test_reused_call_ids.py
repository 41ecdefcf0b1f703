import pytest

import tercet


def double(number: int) -> int:
    """Double a number."""
    return 2 * number


async def test_an_id_that_is_reused_with_other_arguments_is_refused_for_that(tmp_path):
    async with tercet.open_runtime(tmp_path, [tercet.Agent(tools=[double])]) as runtime:
        session = await runtime.create_session()
        await session.call(double, {"number": 1}, id="msg_1")
        with pytest.raises(tercet.Conflict, match="arguments"):
            await session.call(double, {"number": 2}, id="msg_1")
