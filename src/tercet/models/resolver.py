"""Turns a model string, or the alias of one, into a model."""

import hashlib
import os
import re
from collections.abc import Mapping
from functools import lru_cache
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Literal
from urllib.parse import SplitResult, urlsplit

from attrs import field, frozen
from cachetools import LRUCache

from tercet.models import prices
from tercet.models.model import Model, Pace
from tercet.models.providers.endpoint import Endpoint, provider_at
from tercet.schema.arguments import check_integer
from tercet.schema.errors import InvalidParams
from tercet.schema.json import JsonObject, check_json
from tercet.schema.money import Price
from tercet.schema.times import check_seconds

if TYPE_CHECKING:
    from tercet.models.providers.connections import Connections

_CACHED_MODELS = 256
_MAX_HEADERS = 64
_PROTOCOL_PATH = re.compile(r"/(chat/completions|responses|messages)$")
_RESERVED_OPTIONS = ("model", "messages", "input", "system", "instructions", "tools", "stream")
_RESERVED_HEADERS = ("host", "content-length", "content-type", "transfer-encoding", "connection", "accept-encoding")
_CHAT_OPTIONS = {"response_format", "stop", "seed", "n", "frequency_penalty", "presence_penalty", "logit_bias"}
_CHAT_OPTIONS |= {"logprobs", "audio", "modalities", "prediction", "web_search_options", "stream_options"}
"""Responses has nothing like these, so a model that has one stays with Chat Completions."""


@frozen
class ModelSettings:
    """A provider's model with its own address, key, limits and price. `open_runtime(models=...)` gives it an alias.

    Attributes:
        model: `"demo"`, or `PROVIDER/NAME`, where the provider is `openai`, `openai-chat`, `openai-responses`,
            `anthropic`, `ollama` or `openrouter`.
        base_url: The provider's address, in place of its usual one. The provider's usual key is then sent only if
            `api_key_env` names it.
        api_key_env: The name of the environment variable that holds the key, in place of the provider's usual one.
        context_window: How many tokens the model can take. The history is summarised before it outgrows that.
        max_output_tokens: The most tokens in one answer.
        options: Extra fields for the body of each request, such as `temperature`.
        price: What its tokens cost. With the `prices` extra, well-known models have a price and a window already.
        headers: Extra headers for each request, such as `anthropic-beta`. They go only where the key would.
        max_concurrent: How many requests may run at once, on all nodes together.
        requests_per_minute: How many may start in a minute, on all nodes together. They are spaced evenly.
        retry_seconds: How long to keep retrying through an outage, in place of four retries.
    """

    model: str
    base_url: str | None = None
    api_key_env: str | None = None
    context_window: int | None = None
    max_output_tokens: int | None = None
    options: JsonObject = field(factory=dict)
    price: Price | None = None
    headers: dict[str, str] = field(factory=dict, repr=False)
    max_concurrent: int | None = None
    requests_per_minute: float | None = None
    retry_seconds: float | None = None


class AssumedKeys(dict[str, str]):
    """An environment with every key: one that is missing matters only once its model is used."""

    def get(self, name: str, default: Any = None) -> Any:
        return "assumed" if name.endswith("_API_KEY") else super().get(name, default)


@frozen
class _Provider:
    protocol: Literal["chat", "responses", "anthropic"]
    base_url: str
    base_url_env: str | None
    key_env: str | None


_PROVIDERS = {
    "openai": _Provider("chat", "https://api.openai.com/v1", "OPENAI_BASE_URL", "OPENAI_API_KEY"),
    "openai-chat": _Provider("chat", "https://api.openai.com/v1", "OPENAI_BASE_URL", "OPENAI_API_KEY"),
    "openai-responses": _Provider("responses", "https://api.openai.com/v1", "OPENAI_BASE_URL", "OPENAI_API_KEY"),
    "anthropic": _Provider("anthropic", "https://api.anthropic.com", "ANTHROPIC_BASE_URL", "ANTHROPIC_API_KEY"),
    "ollama": _Provider("chat", "http://127.0.0.1:11434/v1", "OLLAMA_HOST", None),
    "openrouter": _Provider("chat", "https://openrouter.ai/api/v1", None, "OPENROUTER_API_KEY"),
}


class Models:
    """The models of one runtime, which share their connections.

    `base_url` replaces the address of every model, and `api_key_env` names the key that is sent there.
    `context_window` is for those whose alias gives none.
    """

    def __init__(
        self,
        *,
        base_url: str | None = None,
        api_key_env: str | None = None,
        context_window: int | None = None,
        aliases: Mapping[str, ModelSettings] = MappingProxyType({}),
        environ: Mapping[str, str] = os.environ,
    ) -> None:
        _check_key_name(api_key_env, "api_key_env (--api-key-env)")
        self._base_url, self._api_key_env = base_url, api_key_env
        self._context_window = context_window
        self._aliases = dict(aliases)
        self._environ = environ
        self._connections: Connections | None = None
        self._cached = lru_cache(_CACHED_MODELS)(lambda name: self._build(name, self._aliases.get(name)))
        self._adopted = LRUCache[int, tuple[ModelSettings, Model]](_CACHED_MODELS)

    def resolve(self, name: str) -> Model:
        """The model that `name` stands for. Raises `InvalidParams` if it could not make a request."""
        return self._cached(name)

    def adopt(self, settings: ModelSettings) -> Model:
        """As `resolve`, for settings that have no alias."""
        if id(settings) not in self._adopted:
            self._adopted[id(settings)] = (settings, self._build(settings.model, settings))
        return self._adopted[id(settings)][1]

    async def aclose(self) -> None:
        """Closes the idle connections, even when cancelled."""
        if self._connections is not None:
            self._connections.close()

    def _build(self, name: str, settings: ModelSettings | None) -> Model:
        settings = settings or ModelSettings(name)
        _check_settings(name, settings)
        window = settings.context_window or self._context_window
        if settings.model == "demo":
            from tercet.models.demo import DemoModel

            demo = DemoModel(name, window, settings.price)
            demo._pace = _pace("demo", settings)
            return demo
        endpoint, provider = self._endpoint(name, settings), settings.model.partition("/")[0]

        from tercet.models.providers.connections import Connections, is_local
        from tercet.models.providers.http_model import HttpModel

        price, known_window = None, None
        if provider != "ollama" and not (settings.price and window):
            price, known_window = prices.look_up(
                provider.partition("-")[0],
                endpoint.model,
                endpoint.url,
                endpoint.options,
                is_local=is_local(urlsplit(endpoint.url).hostname or ""),
            )
        self._connections = self._connections or Connections(self._environ)
        model = HttpModel(endpoint, self._connections, window or known_window, settings.price or price)
        model._pace = _pace(_line_of(endpoint), settings)
        return model

    def _endpoint(self, name: str, settings: ModelSettings) -> Endpoint:
        prefix, _, model = settings.model.partition("/")
        provider = _PROVIDERS.get(prefix)
        if provider is None or not model or model != model.strip() or not model.isprintable() or len(model) > 512:
            choices = [*list(self._aliases)[:10], "demo", *(f"{known}/NAME" for known in _PROVIDERS)]
            raise InvalidParams(f"unknown model {settings.model!r:.80}: use one of {', '.join(choices)}")
        own = self._own_address(name, prefix, settings)
        base = own if self._base_url is None else _split_url(self._base_url, "the base URL")
        is_usual_host = bool(provider.key_env) and _origin(base) == _origin(urlsplit(provider.base_url))
        is_moved = _origin(base) != _origin(own) and not (is_usual_host and settings.base_url is None)
        is_diverted = is_moved and settings.base_url is not None
        key_env = self._key_variable(settings, provider, is_moved=is_moved)
        key = self._environ.get(key_env, "").strip() if key_env else ""
        if key_env:
            remedy = f"set {key_env}"
        elif is_moved:
            remedy = "name its variable with --api-key-env, or api_key_env= of open_runtime"
        else:
            remedy = "name its variable with api_key_env in the model's settings"
        is_named = key_env is not None and key_env in (settings.api_key_env, self._api_key_env)
        if not key and (is_usual_host or is_named):
            raise InvalidParams(f"model {name!r} needs a key: {remedy}")
        if key and not re.fullmatch(r"[!-~]{1,16384}", key):
            raise InvalidParams(f"{key_env} holds a space, a line break or a non-ASCII character: set it to the key")
        protocol, options = provider.protocol, settings.options
        is_at_openai = prefix == "openai" and f".{base.hostname}".endswith(".api.openai.com")
        if is_at_openai and not _CHAT_OPTIONS & {option for option, value in options.items() if value is not None}:
            protocol, options = "responses", _for_responses(options)
        return Endpoint(
            name=name,
            protocol=protocol,
            model=model,
            url=base._replace(path=_path(prefix, protocol, base.path.rstrip("/")), fragment="").geturl(),
            host=base.netloc.lower(),
            is_custom=_origin(base) != _origin(urlsplit(provider.base_url)),
            key=key or None,
            key_remedy=remedy,
            provider=provider_at(base.hostname or "") or prefix,
            headers={} if is_diverted else {header.lower(): value for header, value in settings.headers.items()},
            max_output_tokens=settings.max_output_tokens,
            options=options,
            is_ollama=prefix == "ollama" or base.port == 11434,
        )

    def _key_variable(self, settings: ModelSettings, provider: _Provider, *, is_moved: bool) -> str | None:
        """A key goes only where its user sent it: another address is often another company's."""
        if is_moved:
            return self._api_key_env or (None if settings.base_url else settings.api_key_env)
        if settings.api_key_env or settings.base_url:
            return settings.api_key_env or (self._api_key_env if self._base_url else None)
        return self._api_key_env or provider.key_env

    def _own_address(self, name: str, prefix: str, settings: ModelSettings) -> SplitResult:
        provider = _PROVIDERS[prefix]
        if settings.base_url is not None:
            return _split_url(settings.base_url, f"the base_url of model {name!r}")
        if provider.base_url_env and (url := self._environ.get(provider.base_url_env, "").strip()):
            return _split_url(_ollama_url(url) if prefix == "ollama" else url, provider.base_url_env)
        return urlsplit(provider.base_url)


def _pace(line: str, settings: ModelSettings) -> Pace:
    return Pace(line, settings.max_concurrent, settings.requests_per_minute, settings.retry_seconds)


def _line_of(endpoint: Endpoint) -> str:
    """Another key may have other limits. The name is a hash, because it is stored and an address may hold a secret."""
    address = _PROTOCOL_PATH.sub("", endpoint.url.partition("?")[0])
    key_variable = endpoint.key_remedy if endpoint.key else ""
    return hashlib.sha256(f"{endpoint.model} {address} {key_variable}".encode(errors="replace")).hexdigest()[:24]


def _check_pace(name: str, settings: ModelSettings) -> None:
    if settings.max_concurrent is not None:
        check_integer(settings.max_concurrent, f"the max_concurrent of model {name!r}", 1)
    if settings.retry_seconds is not None:
        check_seconds(settings.retry_seconds, f"the retry_seconds of model {name!r}")
    rate = settings.requests_per_minute
    if rate is not None and (type(rate) not in (int, float) or not 0 < rate < 2**31):
        raise InvalidParams(f"the requests_per_minute of model {name!r} must be a positive number, not {rate!r:.60}")


def _check_settings(name: str, settings: ModelSettings) -> None:
    _check_pace(name, settings)
    for setting in ("context_window", "max_output_tokens"):
        value = getattr(settings, setting)
        if value is not None and (type(value) is not int or not 0 < value < 2**31):
            raise InvalidParams(f"the {setting} of model {name!r} must be a positive number of tokens, not {value!r}")
    if not isinstance(settings.price, Price | None):
        raise InvalidParams(f"the price of model {name!r} must be a tercet.Price, not {settings.price!r:.60}")
    if not isinstance(settings.base_url, str | None) or not isinstance(settings.options, dict):
        raise InvalidParams(f"the base_url of model {name!r} must be a string, and its options a dict")
    _check_key_name(settings.api_key_env, f"the api_key_env of model {name!r}")
    _check_headers(settings.headers, f"the headers of model {name!r}")
    check_json(settings.options, f"the options of model {name!r}")
    for option in _RESERVED_OPTIONS:
        if option in settings.options:
            raise InvalidParams(f"the options of model {name!r} hold {option!r}, which Tercet sets itself: remove it")


def _check_key_name(variable: object, source: str) -> None:
    """The value is not shown: the likely mistake is the key itself in its variable's place."""
    if variable is not None and not (isinstance(variable, str) and re.fullmatch(r"[A-Za-z_]\w{0,127}", variable)):
        raise InvalidParams(f"{source} must name an environment variable, not hold the key")


def _check_headers(headers: object, source: str) -> None:
    """No value is shown, since it may be a secret."""
    if not isinstance(headers, Mapping) or len(headers) > _MAX_HEADERS:
        raise InvalidParams(f"{source} must be a dict of at most {_MAX_HEADERS} names and values")
    for header, value in headers.items():
        if not (isinstance(header, str) and re.fullmatch(r"[A-Za-z0-9_.-]{1,128}", header)):
            raise InvalidParams(f"{source} have a name that is not made of letters, digits and hyphens")
        if header.lower() in _RESERVED_HEADERS:
            raise InvalidParams(f"{source} hold {header!r}, which Tercet sets itself: remove it")
        if not (isinstance(value, str) and re.fullmatch(r"[!-~]([ -~]{0,16382}[!-~])?", value)):
            raise InvalidParams(f"{source}: {header} must be one line of ASCII text, with no space at either end")


def _origin(url: SplitResult) -> tuple[str, str | None, int]:
    return url.scheme, url.hostname, url.port or (443 if url.scheme == "https" else 80)


def _split_url(url: str, source: str) -> SplitResult:
    """The errors do not show the URL, which may hold a secret."""
    url = url.strip()
    try:
        parts = urlsplit(url)
        sound = parts.scheme in ("http", "https") and parts.port != 0 and (parts.hostname or "").encode("idna")
    except ValueError:
        sound = False
    if not sound or not url.isprintable() or " " in url:
        raise InvalidParams(f"{source} is not an http:// or https:// address: write it like http://127.0.0.1:8080/v1")
    if "@" in parts.netloc:
        raise InvalidParams(f"{source} holds a user name or password: remove it, and pass the key in the environment")
    return parts


def _ollama_url(host: str) -> str:
    """Ollama's own variable may leave out the scheme, and then the host or the port."""
    if "://" in host:
        return host
    address, slash, path = host.partition("/")
    if re.fullmatch(r":\d+", address):
        address = f"127.0.0.1{address}"
    return f"http://{address}{'' if re.search(r':[0-9]+$', address) else ':11434'}{slash}{path}"


def _path(prefix: str, protocol: str, base: str) -> str:
    """People paste a whole endpoint as the base."""
    base = _PROTOCOL_PATH.sub("", base)
    if prefix == "anthropic":
        return f"{base.removesuffix('/v1')}/v1/messages"
    if prefix == "ollama":
        return f"{re.sub(r'/(v1|api|api/chat)$', '', base)}/v1/chat/completions"
    return f"{base}/responses" if protocol == "responses" else f"{base}/chat/completions"


def _for_responses(options: JsonObject) -> JsonObject:
    """Options that were written for Chat Completions."""
    options = dict(options)
    for old in ("max_tokens", "max_completion_tokens"):
        if limit := options.pop(old, None):
            options["max_output_tokens"] = limit
    for old, group, new in (("reasoning_effort", "reasoning", "effort"), ("verbosity", "text", "verbosity")):
        if value := options.pop(old, None):
            options.setdefault(group, {new: value})
    return options
