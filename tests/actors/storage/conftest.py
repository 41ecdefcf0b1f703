import pytest

from support.stores import Place


@pytest.fixture
def place(tmp_path):
    return Place(tmp_path / "data")


@pytest.fixture
def elsewhere(tmp_path):
    return Place(tmp_path / "elsewhere")


@pytest.fixture(params=["sqlite", "postgres"])
def either(request, tmp_path):
    """A place on each engine in turn."""
    return Place(tmp_path / "either", request.getfixturevalue("postgres_url") if request.param == "postgres" else None)
