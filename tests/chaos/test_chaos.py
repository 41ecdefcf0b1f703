import pytest

from chaos.run import run_chaos


@pytest.mark.slow
async def test_three_nodes_lose_and_repeat_nothing_through_a_kill_a_pause_and_a_database_crash(postgres, tmp_path):
    result = await run_chaos(postgres, tmp_path, 3)
    assert result.violations == []
    assert result.takeovers
    assert result.counts["results checked for a stale writer"] > 0
    assert result.counts["recovered steps"] + result.counts["idempotent reruns"] > 0
