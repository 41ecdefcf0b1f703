import pytest
import trio

from tercet.models.providers.pace import FRAME_SECONDS, Pace


async def read(times):
    """When each chunk is taken, for chunks that are sent at these times."""
    pace, taken = Pace(), []
    for time in times:
        await trio.sleep_until(time)
        pace.arrived()
        taken.append(trio.current_time())
        await pace.before_asking()
    return taken


@pytest.mark.parametrize("gap", [0, FRAME_SECONDS, 1])
async def test_a_slow_stream_and_a_whole_one_are_not_delayed(autojump_clock, gap):
    times = [1 + gap * number for number in range(50)]
    assert await read(times) == pytest.approx(times)


async def test_a_fast_stream_is_read_in_few_wakes_and_at_most_a_frame_late(autojump_clock):
    times = [1 + number / 1000 for number in range(1000)]
    taken = await read(times)
    assert len(set(taken)) <= 2 / FRAME_SECONDS + 2
    assert max(when - sent for when, sent in zip(taken, times, strict=True)) <= FRAME_SECONDS
