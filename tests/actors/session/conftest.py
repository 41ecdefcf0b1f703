import pytest


@pytest.fixture(autouse=True)
def _supervision_hides_no_crash(no_actor_crashes):
    pass
