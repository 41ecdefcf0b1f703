import subprocess
import sys

import pytest
from attrs import evolve

from tercet.models import resolver
from tercet.models.resolver import Models, ModelSettings
from tercet.schema.codec import parse
from tercet.schema.errors import InvalidParams

KEYS = dict.fromkeys(["OPENAI_API_KEY", "ANTHROPIC_API_KEY", "OPENROUTER_API_KEY"], "secret")


@pytest.fixture(autouse=True)
def usual_addresses_on_loopback(monkeypatch):
    for prefix, provider in resolver._PROVIDERS.items():
        monkeypatch.setitem(resolver._PROVIDERS, prefix, evolve(provider, base_url="http://127.0.0.2/v1"))


@pytest.mark.parametrize(
    ("name", "environ", "url"),
    [
        ("openai/x", KEYS, "http://127.0.0.2/v1/chat/completions"),
        ("openai-responses/x", KEYS, "http://127.0.0.2/v1/responses"),
        ("anthropic/x", KEYS, "http://127.0.0.2/v1/messages"),
        ("openrouter/a/b", KEYS, "http://127.0.0.2/v1/chat/completions"),
        ("ollama/x:7b", {}, "http://127.0.0.2/v1/chat/completions"),
        ("ollama/x", {"OLLAMA_HOST": "127.0.0.1"}, "http://127.0.0.1:11434/v1/chat/completions"),
        ("ollama/x", {"OLLAMA_HOST": ":99"}, "http://127.0.0.1:99/v1/chat/completions"),
        ("ollama/x", {"OLLAMA_HOST": "https://127.0.0.1/"}, "https://127.0.0.1/v1/chat/completions"),
        ("openai/x", {"OPENAI_BASE_URL": "http://127.0.0.1/v1/?v=1"}, "http://127.0.0.1/v1/chat/completions?v=1"),
        ("anthropic/x", {"ANTHROPIC_BASE_URL": "http://127.0.0.1/api"}, "http://127.0.0.1/api/v1/messages"),
    ],
)
def test_a_model_string_gives_its_address(name, environ, url):
    model = Models(environ=environ).resolve(name)
    assert (model.name, model._endpoint.url, model.context_window) == (name, url, None)


@pytest.mark.parametrize(
    ("settings", "environ", "words"),
    [
        (ModelSettings("gpt-5"), {}, "unknown model 'gpt-5': use one of m, demo, openai/NAME"),
        (ModelSettings("openai/"), KEYS, "unknown model"),
        (ModelSettings("anthropic/x"), {}, "set ANTHROPIC_API_KEY"),
        (ModelSettings("openai/x", "http://127.0.0.1", "MINE"), KEYS, "set MINE"),
        (ModelSettings("openai/x"), {"OPENAI_API_KEY": "secret\nmore"}, "OPENAI_API_KEY holds"),
        (ModelSettings("openai/x", api_key_env="sk-secret"), {}, "must name an environment variable"),
        (ModelSettings("openai/x"), {"OPENAI_BASE_URL": "127.0.0.1:80"}, "OPENAI_BASE_URL is not an http"),
        (ModelSettings("openai/x", "http://127.0.0.1:port"), {}, "base_url of model 'm'"),
        (ModelSettings("openai/x", "http://127.0.0.999"), {}, "no valid host"),
        (ModelSettings("openai/x", "http://me:secret@127.0.0.1"), {}, "user name or password"),
        (ModelSettings("demo", context_window=0), {}, "positive number"),
        (ModelSettings("ollama/x", options={"stream": False}), {}, "sets itself"),
    ],
)
def test_a_model_that_could_not_work_is_refused_in_one_line(settings, environ, words):
    with pytest.raises(InvalidParams, match=words) as raised:
        Models(aliases={"m": settings}, environ=environ).resolve("m")
    assert str(raised.value).isprintable() and "secret" not in str(raised.value)


def test_an_alias_with_its_own_address_is_not_given_the_provider_s_key():
    settings = parse({"model": "openai/x", "base_url": "http://127.0.0.1", "options": {"top_p": 1}}, ModelSettings)
    assert Models(aliases={"m": settings}, environ=KEYS).resolve("m")._endpoint.key is None


def test_an_alias_s_window_comes_before_the_general_one():
    models = Models(context_window=10, aliases={"m": ModelSettings("demo", context_window=20)})
    assert (models.resolve("m").context_window, models.resolve("demo").context_window) == (20, 10)


def test_models_are_cached_up_to_a_bound():
    models = Models(environ={})
    first = models.resolve("ollama/first")
    assert models.resolve("ollama/first") is first
    for n in range(300):
        models.resolve(f"ollama/{n}")
    assert models.resolve("ollama/first") is not first


def test_the_demo_model_loads_no_http_client():
    code = "import sys, tercet.models.resolver as r; r.Models().resolve('demo'); print('httpx2' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "False\n"
