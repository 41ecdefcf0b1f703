import pytest

from crashes.kills import kill_under_load


@pytest.mark.slow
async def test_a_server_killed_under_load_loses_and_repeats_nothing(tmp_path):
    violations, counts = await kill_under_load(tmp_path, 2)
    assert violations == []
    assert counts["recovered steps"] + counts["idempotent reruns"] > 0
