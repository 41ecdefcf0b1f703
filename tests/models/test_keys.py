import pytest
from attrs import evolve

from tercet.models import resolver
from tercet.models.resolver import Models, ModelSettings
from tercet.schema.errors import InvalidParams

USUAL, OTHER, THIRD = "http://127.0.0.2/v1", "http://127.0.0.3/v1", "http://127.0.0.4/v1"
KEYS = {"OPENAI_API_KEY": "usual", "OWN": "own", "NAMED": "named"}


@pytest.fixture(autouse=True)
def usual_address_on_loopback(monkeypatch):
    monkeypatch.setitem(resolver._PROVIDERS, "openai", evolve(resolver._PROVIDERS["openai"], base_url=USUAL))


@pytest.mark.parametrize(
    ("alias", "runtime", "environ", "key"),
    [
        ({}, {}, {}, "usual"),
        ({}, {}, {"OPENAI_BASE_URL": OTHER}, "usual"),
        ({}, {"base_url": USUAL}, {"OPENAI_BASE_URL": OTHER}, "usual"),
        ({}, {"base_url": OTHER}, {"OPENAI_BASE_URL": OTHER}, "usual"),
        ({}, {"base_url": OTHER}, {}, None),
        ({}, {"base_url": "http://127.0.0.2:81/v1"}, {}, None),
        ({}, {"base_url": THIRD}, {"OPENAI_BASE_URL": OTHER}, None),
        ({}, {"base_url": OTHER, "api_key_env": "NAMED"}, {}, "named"),
        ({"api_key_env": "OWN"}, {"base_url": OTHER}, {}, "own"),
        ({"api_key_env": "OWN", "base_url": OTHER}, {"base_url": OTHER}, {}, "own"),
        ({"api_key_env": "OWN", "base_url": OTHER}, {"base_url": THIRD}, {}, None),
        ({"base_url": OTHER}, {"api_key_env": "NAMED"}, {}, None),
    ],
)
def test_a_key_goes_only_where_its_user_sent_it(alias, runtime, environ, key):
    models = Models(aliases={"m": ModelSettings("openai/x", **alias)}, environ=KEYS | environ, **runtime)
    assert models.resolve("m")._endpoint.key == key


def test_an_alias_s_headers_stay_with_its_address():
    aliases = {"m": ModelSettings("openai/x", OTHER, headers={"Api-Key": "secret"})}
    assert Models(aliases=aliases, environ={}).resolve("m")._headers["api-key"] == "secret"
    assert "api-key" not in Models(aliases=aliases, environ={}, base_url=THIRD).resolve("m")._headers


@pytest.mark.parametrize("headers", [{"a": "secret\r\nb: c"}, {"a b": "secret"}, {"Host": "secret"}, {"a": 1}, []])
def test_a_header_that_cannot_be_sent_is_refused_without_its_value(headers):
    with pytest.raises(InvalidParams, match="headers of model") as raised:
        Models(environ=KEYS).adopt(ModelSettings("openai/x", headers=headers))
    assert "secret" not in str(raised.value)
