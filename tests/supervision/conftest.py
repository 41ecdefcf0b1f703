import pytest

from support.actors import Journal


@pytest.fixture
def journal():
    return Journal()
