"""A user who floods the gateway gives way to others."""

import pytest
import trio

from tercet.gateway.server.heavy_users import COMPANY_SECONDS, HEAVY_REQUESTS, LONGEST_WAIT_SECONDS, HeavyUsers


async def seconds_for(users, user, count, *, size=0, is_busy=True):
    began = trio.current_time()
    for _ in range(count):
        await users.admit(user, size, lambda: is_busy)
    return trio.current_time() - began


async def test_a_heavy_user_waits_only_while_another_is_about_and_the_server_is_behind(autojump_clock):
    users = HeavyUsers(cpu_seconds=lambda: 0)
    assert await seconds_for(users, "noisy", 10 * HEAVY_REQUESTS) == 0
    assert await seconds_for(users, "quiet", 5) == 0
    assert await seconds_for(users, "noisy", 10) == pytest.approx(10 * LONGEST_WAIT_SECONDS)
    assert await seconds_for(users, "noisy", 10, is_busy=False) < LONGEST_WAIT_SECONDS
    await trio.sleep(COMPANY_SECONDS)
    assert await seconds_for(users, "noisy", 10 * HEAVY_REQUESTS) == 0


async def test_a_few_large_requests_are_heavy_and_one_is_not(autojump_clock):
    users = HeavyUsers()
    await seconds_for(users, "quiet", 1)
    assert await seconds_for(users, "noisy", 1, size=2**24) == 0
    assert await seconds_for(users, "noisy", 10, size=2**20) > 0


async def test_on_a_server_that_is_never_idle_a_flood_stays_held_and_a_modest_user_is_let_go(autojump_clock):
    users = HeavyUsers(cpu_seconds=trio.current_time)
    await seconds_for(users, "quiet", 1)
    await seconds_for(users, "noisy", HEAVY_REQUESTS)
    assert await seconds_for(users, "noisy", 500, is_busy=False) == pytest.approx(500 * LONGEST_WAIT_SECONDS)
    for _ in range(10):
        await trio.sleep(0.5)
        waited = await seconds_for(users, "noisy", 1)
    assert waited == 0
