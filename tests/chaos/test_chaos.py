import pytest

from chaos.run import run_chaos
from support.postgres import require_postgres


@pytest.mark.slow
async def test_three_nodes_lose_and_repeat_nothing_through_a_kill_a_pause_a_database_crash_and_a_failover(tmp_path):
    require_postgres()
    result = await run_chaos(tmp_path, 4)
    assert result.violations == []
    assert result.takeovers
    assert result.counts["results checked for a stale writer"] > 0
    assert result.counts["recovered steps"] + result.counts["idempotent reruns"] > 0
