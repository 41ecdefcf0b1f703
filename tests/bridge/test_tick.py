import statistics

import pytest
import trio

from tercet.bridge.tick import MAX_TICK_SECONDS, SECONDS_A_READ, STREAMS_A_TURN, Tick


async def read(times, reads):
    """Takes pieces that are sent at these times. Adds the time of each read, and its oldest piece's delay."""
    left = list(reversed(times))

    def take():
        if not left or left[-1] > (now := trio.current_time()):
            return False
        reads.append((now, now - left[-1]))
        while left and left[-1] <= now:
            left.pop()
        return True

    while left:
        await trio.sleep_until(left[-1])
        if take():
            await Tick.shared().repeat(take)


async def read_all(streams, gap, count):
    reads = []
    async with trio.open_nursery() as nursery:
        for stream in range(streams):
            nursery.start_soon(read, [1 + gap * (number + stream / streams) for number in range(count)], reads)
    return reads


@pytest.mark.parametrize(("streams", "gap"), [(1, 0.001), (1, 1), (20, 0.02)])
async def test_a_few_streams_are_read_at_once(autojump_clock, streams, gap):
    assert max(delay for _, delay in await read_all(streams, gap, 50)) == pytest.approx(0, abs=1e-9)


async def test_more_streams_share_the_reads_of_a_second(autojump_clock):
    reads = await read_all(100, 0.01, 100)
    assert len(reads) < 1.15 / SECONDS_A_READ
    assert statistics.median(delay for _, delay in reads) <= 100 * SECONDS_A_READ


async def test_the_tick_is_never_longer_than_its_limit(autojump_clock):
    reads = await read_all(400, 0.02, 25)
    assert len(reads) <= 400 * (0.5 / MAX_TICK_SECONDS + 3)
    assert max(delay for _, delay in reads) <= MAX_TICK_SECONDS + 1e-9


async def test_other_work_runs_in_the_middle_of_a_tick_and_nothing_after_the_last(autojump_clock):
    woken, began = [], trio.Event()

    async def stream():
        await Tick.shared().repeat(lambda: woken.append(began.set()))

    tasks = trio.lowlevel.current_statistics().tasks_living
    async with trio.open_nursery() as nursery:
        for _ in range(300):
            nursery.start_soon(stream)
        await began.wait()
        assert len(woken) <= 2 * STREAMS_A_TURN
    await trio.sleep(1)
    assert len(woken) > 280
    assert trio.lowlevel.current_statistics().tasks_living == tasks


async def test_a_stream_s_error_or_cancellation_is_its_own(autojump_clock):
    reads = []

    async def stream(number):
        def read():
            reads.append(number)
            return number != 50 or 1 / 0

        with trio.move_on_after(0.0001 if number == 60 else 1):
            try:
                await Tick.shared().repeat(read)
            except ZeroDivisionError:
                reads.append("error")

    async with trio.open_nursery() as nursery:
        for number in range(100):
            await trio.testing.wait_all_tasks_blocked()
            nursery.start_soon(stream, number)
    assert (reads.count(50), reads.count("error"), reads.count(60), reads.count(70) > 5) == (1, 1, 0, True)
