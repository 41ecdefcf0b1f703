"""Turns a model string, or the alias of one, into a model."""

import os
import re
from collections.abc import Mapping
from functools import lru_cache
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Literal
from urllib.parse import SplitResult, urlsplit

from attrs import field, frozen

from tercet.models import prices
from tercet.models.model import Model
from tercet.models.providers.endpoint import Endpoint
from tercet.schema.errors import InvalidParams
from tercet.schema.json import JsonObject, check_json
from tercet.schema.money import Price

if TYPE_CHECKING:
    from tercet.models.providers.connections import Connections

_CACHED_MODELS = 256
_RESERVED_OPTIONS = ("model", "messages", "input", "system", "instructions", "tools", "stream")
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
    """

    model: str
    base_url: str | None = None
    api_key_env: str | None = None
    context_window: int | None = None
    max_output_tokens: int | None = None
    options: JsonObject = field(factory=dict)
    price: Price | None = None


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

    `base_url` replaces the address of every model. `context_window` is for those whose alias gives none.
    """

    def __init__(
        self,
        *,
        base_url: str | None = None,
        context_window: int | None = None,
        aliases: Mapping[str, ModelSettings] = MappingProxyType({}),
        environ: Mapping[str, str] = os.environ,
    ) -> None:
        self._base_url = base_url
        self._context_window = context_window
        self._aliases = dict(aliases)
        self._environ = environ
        self._connections: Connections | None = None
        self._cached = lru_cache(_CACHED_MODELS)(lambda name: self._build(name, self._aliases.get(name)))
        self._adopted: dict[int, tuple[ModelSettings, Model]] = {}

    def resolve(self, name: str) -> Model:
        """The model that `name` stands for. Raises `InvalidParams` if it could not make a request."""
        return self._cached(name)

    def adopt(self, settings: ModelSettings) -> Model:
        """As `resolve`, for settings that have no alias."""
        if id(settings) not in self._adopted:
            self._adopted[id(settings)] = (settings, self._build(settings.model, settings))
            if len(self._adopted) > _CACHED_MODELS:
                del self._adopted[next(iter(self._adopted))]
        return self._adopted[id(settings)][1]

    async def aclose(self) -> None:
        """Closes the idle connections, even when cancelled."""
        if self._connections is not None:
            await self._connections.aclose()

    def _build(self, name: str, settings: ModelSettings | None) -> Model:
        settings = settings or ModelSettings(name)
        _check_settings(name, settings)
        window = settings.context_window or self._context_window
        if settings.model == "demo":
            from tercet.models.demo import DemoModel

            return DemoModel(name, window, settings.price)
        endpoint, provider = self._endpoint(name, settings), settings.model.partition("/")[0]
        price, known_window = None, None
        if provider != "ollama" and not (settings.price and window):
            price, known_window = prices.look_up(provider.partition("-")[0], endpoint.model)

        from tercet.models.providers.connections import Connections
        from tercet.models.providers.http_model import HttpModel

        self._connections = self._connections or Connections(self._environ)
        return HttpModel(endpoint, self._connections, window or known_window, settings.price or price)

    def _endpoint(self, name: str, settings: ModelSettings) -> Endpoint:
        prefix, _, model = settings.model.partition("/")
        provider = _PROVIDERS.get(prefix)
        if provider is None or not model or model != model.strip() or not model.isprintable() or len(model) > 512:
            choices = [*list(self._aliases)[:10], "demo", *(f"{known}/NAME" for known in _PROVIDERS)]
            raise InvalidParams(f"unknown model {settings.model!r:.80}: use one of {', '.join(choices)}")
        base = self._base(name, prefix, settings)
        # An alias with its own address is often another company's, which must not get this provider's key unasked.
        key_env = settings.api_key_env or (None if settings.base_url else provider.key_env)
        remedy = f"set {key_env}" if key_env else "name the key's variable with api_key_env in the model's settings"
        key = self._environ.get(key_env, "").strip() if key_env else ""
        usual_host = provider.key_env and base.hostname == urlsplit(provider.base_url).hostname
        if not key and (settings.api_key_env or usual_host):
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
            key=key or None,
            key_remedy=remedy,
            max_output_tokens=settings.max_output_tokens,
            options=options,
            is_ollama=prefix == "ollama" or base.port == 11434,
        )

    def _base(self, name: str, prefix: str, settings: ModelSettings) -> SplitResult:
        provider = _PROVIDERS[prefix]
        if self._base_url is not None:
            return _split_url(self._base_url, "the base URL")
        if settings.base_url is not None:
            return _split_url(settings.base_url, f"the base_url of model {name!r}")
        if provider.base_url_env and (url := self._environ.get(provider.base_url_env, "").strip()):
            return _split_url(_ollama_url(url) if prefix == "ollama" else url, provider.base_url_env)
        return urlsplit(provider.base_url)


def _check_settings(name: str, settings: ModelSettings) -> None:
    for setting in ("context_window", "max_output_tokens"):
        value = getattr(settings, setting)
        if value is not None and (type(value) is not int or not 0 < value < 2**31):
            raise InvalidParams(f"the {setting} of model {name!r} must be a positive number of tokens, not {value!r}")
    if not isinstance(settings.price, Price | None):
        raise InvalidParams(f"the price of model {name!r} must be a tercet.Price, not {settings.price!r:.60}")
    if not isinstance(settings.base_url, str | None) or not isinstance(settings.options, dict):
        raise InvalidParams(f"the base_url of model {name!r} must be a string, and its options a dict")
    # The value is not shown: the likely mistake is the key itself in its variable's place.
    if settings.api_key_env is not None and not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]{0,127}", settings.api_key_env):
        raise InvalidParams(f"the api_key_env of model {name!r} must name an environment variable, not hold the key")
    check_json(settings.options, f"the options of model {name!r}")
    for option in _RESERVED_OPTIONS:
        if option in settings.options:
            raise InvalidParams(f"the options of model {name!r} hold {option!r}, which Tercet sets itself: remove it")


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
    base = re.sub(r"/(chat/completions|responses|messages)$", "", base)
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
