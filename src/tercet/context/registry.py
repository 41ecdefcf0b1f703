"""Reads an agent's context sources, and works out what the model has yet to be told."""

import inspect
import logging
from collections.abc import Mapping, Sequence
from functools import partial

import trio
from attrs import frozen

from tercet.bridge.loops import on_host
from tercet.context.source import ContextScope, ContextSource, Unfit, default_removal
from tercet.schema.errors import InvalidParams, TercetError, Unavailable, sole_error
from tercet.schema.json import valid_text
from tercet.schema.redaction import Redactor
from tercet.user_code import raise_if_ending, run_abandonable

LOAD_TIMEOUT_SECONDS = 10
MAX_VALUE_CHARACTERS = 200_000
_MAX_THREADS_PER_SOURCE = 40

logger = logging.getLogger("tercet.location.context")


@frozen
class ContextChange:
    """Every source's value, with either the `baseline` of a new Context Epoch or the `text` that tells of a change."""

    values: dict[str, str]
    baseline: str | None = None
    text: str | None = None


class ContextRegistry:
    """Sources in the order in which the model reads them. It keeps nothing about any session."""

    def __init__(self, sources: Sequence[ContextSource], redactor: Redactor | None = None) -> None:
        self._redactor = redactor or Redactor()
        self._sources: dict[str, ContextSource] = {}
        for source in sources:
            if source.key in self._sources:
                raise InvalidParams(f"two context sources have the key {source.key!r}: give each its own")
            self._sources[source.key] = source
        # A loader that hangs keeps its thread. It must not use up those that storage and tools run in.
        self._threads = {key: trio.CapacityLimiter(_MAX_THREADS_PER_SOURCE) for key in self._sources}

    def __len__(self) -> int:
        return len(self._sources)

    async def observe(
        self, scope: ContextScope, previous: Mapping[str, str] | None, *, rebase: bool = False
    ) -> ContextChange | None:
        """Loads every source, and compares it with the `previous` values. Returns `None` if nothing changed.

        With no `previous` values, or with `rebase`, the change is a baseline. A source that cannot be loaded keeps its
        previous value; if there are no previous values, this raises `Unavailable`. Cancelling it changes nothing.
        """
        loaded: dict[str, str | Unavailable | None] = {}

        async def load(source: ContextSource) -> None:
            loaded[source.key] = await self._load(source, scope)

        async with trio.open_nursery() as nursery:
            for source in self._sources.values():
                nursery.start_soon(load, source)

        values: dict[str, str] = {}
        for key in self._sources:
            value = loaded[key]
            if isinstance(value, Unavailable):
                if previous is None or isinstance(value, Unfit):
                    raise value
                logger.warning(
                    "%s: keeps its last context: %s", scope.session_id, value, extra={"session_id": scope.session_id}
                )
                value = previous.get(key)
            if value is not None:
                values[key] = value

        if previous is None or rebase:
            return ContextChange(values, baseline=self._tell({}, values))
        if values == previous:
            return None
        return ContextChange(values, text=self._tell(previous, values))

    async def _load(self, source: ContextSource, scope: ContextScope) -> str | Unavailable | None:
        cause = f"it gave no answer in {LOAD_TIMEOUT_SECONDS} s"
        with trio.move_on_after(LOAD_TIMEOUT_SECONDS):
            try:
                name, call = f"the context source {source.key}", partial(self._call, source, scope)
                loaded = await run_abandonable(name, scope.session_id, call)
                return _as_value(self._redactor.result(loaded) if isinstance(loaded, str) else loaded)
            except BaseException as group:
                raise_if_ending(group)
                if isinstance(error := sole_error(group), Unfit):
                    return error
                cause = str(error) if isinstance(error, TercetError) else f"{type(error).__name__}: {error}"
        cause = " ".join(valid_text(cause[:500]).split())
        return Unavailable(f"the context source {source.key!r} is unavailable: {cause}")

    async def _call(self, source: ContextSource, scope: ContextScope) -> object:
        if inspect.iscoroutinefunction(source.load):
            load = partial(source.load, scope)
            is_built_in = getattr(source.load, "__module__", "").startswith("tercet.context.")
            return await (load() if is_built_in else on_host(load))
        # The list lets a lambda return a coroutine, which Trio would take for a mistake.
        [result] = await trio.to_thread.run_sync(
            lambda: [source.load(scope)], abandon_on_cancel=True, limiter=self._threads[source.key]
        )
        return await on_host(lambda: result) if inspect.isawaitable(result) else result

    def _tell(self, known: Mapping[str, str], values: Mapping[str, str]) -> str:
        told = [
            _word(source, known.get(key), values.get(key))
            for key, source in self._sources.items()
            if known.get(key) != values.get(key)
        ]
        told += [default_removal(key) for key in known if key not in self._sources]
        return "\n\n".join(map(self._redactor.result, told))


def _as_value(loaded: object) -> str | None:
    if loaded is None:
        return None
    if not isinstance(loaded, str):
        raise Unavailable(f"its loader must return a string or None, not {type(loaded).__name__}")
    return _cut(loaded, MAX_VALUE_CHARACTERS) if loaded.strip() else None


def _cut(text: str, limit: int) -> str:
    if len(text) > limit:
        text = f"{text[:limit]}\n[The rest is left out: this context is longer than {limit:,} characters.]"
    return valid_text(text)


def _word(source: ContextSource, old: str | None, new: str | None) -> str:
    """Words one source's change, in the default way if its own renderer fails: the model must still be told."""

    def render(source: ContextSource) -> str:
        if new is None:
            return source.removal()
        return source.baseline(new) if old is None else source.update(new)

    try:
        text = render(source)
        if isinstance(text, str) and text.strip():
            return _cut(text, 2 * MAX_VALUE_CHARACTERS)
        logger.error("A renderer of the context source %r returned no text", source.key)
    except BaseException as error:
        raise_if_ending(error)
        logger.exception("A renderer of the context source %r failed", source.key)
    return render(ContextSource(source.key, source.load))
