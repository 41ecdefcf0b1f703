"""`tercet.model`: a provider's model as an object."""

from collections.abc import Callable
from functools import partial
from typing import TypedDict, Unpack

import trio

from tercet.bridge.loops import run_on
from tercet.models.model import Answer, Model, ModelError, ModelRequest
from tercet.models.resolver import AssumedKeys, Models, ModelSettings
from tercet.schema.errors import InvalidParams
from tercet.schema.json import JsonObject
from tercet.schema.money import Price


class ModelOptions(TypedDict, total=False):
    base_url: str | None
    api_key_env: str | None
    context_window: int | None
    max_output_tokens: int | None
    options: JsonObject
    price: Price | None
    headers: dict[str, str]
    max_concurrent: int | None
    requests_per_minute: float | None
    retry_seconds: float | None


class ProvidedModel:
    """Each runtime makes the real model from the settings, with its own connections."""

    def __init__(self, settings: ModelSettings) -> None:
        self.settings, self.name = settings, settings.model
        keys = AssumedKeys({settings.api_key_env: "assumed"} if settings.api_key_env else {})
        checked = Models(environ=keys).adopt(settings)
        self.context_window, self.max_output_tokens, self.price = (
            getattr(checked, name, None) for name in ("context_window", "max_output_tokens", "price")
        )
        self.max_concurrent, self.requests_per_minute = settings.max_concurrent, settings.requests_per_minute
        self.retry_seconds = settings.retry_seconds

    def __repr__(self) -> str:
        return f"<model {self.name}>"

    async def stream(self, request: ModelRequest) -> Answer:
        if request._home is not None:
            loop, adopt = request._home
            return await run_on(loop, partial(self._stream, adopt, request))
        if trio.lowlevel.in_trio_task():
            return await self._stream_alone(request)
        import asyncio

        return await asyncio.to_thread(trio.run, self._stream_alone, request)

    async def _stream(self, adopt: Callable[[ModelSettings], Model], request: ModelRequest) -> Answer:
        try:
            model = adopt(self.settings)
        except InvalidParams as error:
            raise ModelError("authentication", str(error)) from None
        return await model.stream(request)

    async def _stream_alone(self, request: ModelRequest) -> Answer:
        models = Models()
        try:
            return await self._stream(models.adopt, request)
        finally:
            await models.aclose()


def model(name: str, **settings: Unpack[ModelOptions]) -> Model:
    """Get a provider's model as an object, which a program can wrap or put in a `Fallback`.

    It works on any event loop. Its key is read when a runtime opens.

    Args:
        name: `"demo"`, or `PROVIDER/NAME`, where the provider is `openai`, `openai-chat`, `openai-responses`,
            `anthropic`, `ollama` or `openrouter`.

    Keyword Args:
        base_url (str | None): The provider's address, in place of its usual one. The provider's usual key is then sent
            only if `api_key_env` names it.
        api_key_env (str | None): The name of the environment variable that holds the key, in place of the provider's
            usual one.
        context_window (int | None): How many tokens the model can take. The history is summarised before it outgrows
            that.
        max_output_tokens (int | None): The most tokens in one answer.
        options (dict): Extra fields for the body of each request, such as `temperature`.
        price (Price | None): What its tokens cost. With the `prices` extra, well-known models have a price and a window
            already.
        headers (dict): Extra headers for each request, such as `anthropic-beta`.
        max_concurrent (int | None): How many requests may run at once, on all nodes together.
        requests_per_minute (float | None): How many may start in a minute, on all nodes together.
        retry_seconds (float | None): How long to keep retrying through an outage, in place of four retries.

    Returns:
        The model.

    Raises:
        InvalidParams: The name or a setting is wrong.
    """
    if unknown := settings.keys() - ModelOptions.__annotations__.keys():
        raise InvalidParams(f"unknown setting {min(unknown)!r} (known: {', '.join(ModelOptions.__annotations__)})")
    if not isinstance(name, str):
        raise InvalidParams(f"a model's name must be a string such as 'openai/NAME', not {name!r:.60}")
    return ProvidedModel(ModelSettings(name, **settings))
