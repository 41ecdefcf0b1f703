"""The options that commands share. Each is also read from a `TERCET_` variable."""

import re
from collections.abc import Callable
from datetime import timedelta
from typing import Any, ClassVar, TypeVar

import click

F = TypeVar("F", bound=Callable[..., Any])

DEFAULT_PORT = 7337


class _Seconds(click.ParamType[float]):
    name = "seconds"

    def __init__(self, least: float) -> None:
        self._least = least

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        try:
            number = float(value)
        except ValueError:
            number = -1
        if not self._least <= number <= 10**9:
            self.fail(f"{value!r:.40} is not a number of seconds of at least {self._least}.", param, ctx)
        return number


class Age(click.ParamType[timedelta]):
    name = "age"
    _UNITS: ClassVar = {"s": "seconds", "min": "minutes", "h": "hours", "d": "days", "w": "weeks"}

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> timedelta:
        found = re.fullmatch(r"([0-9]{1,4})(s|min|h|d|w)", value)
        if found is None:
            self.fail(f"{value!r:.40} is not an age: give up to 4 digits and s, min, h, d or w, as in 30d.", param, ctx)
        return timedelta(**{self._UNITS[found[2]]: int(found[1])})


class _Integer(click.IntRange):
    name = "integer"


class _Text(click.ParamType[str]):
    """An empty value is usually a shell variable that was not set, and must not mean the default."""

    name = "text"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> str:
        if not value.strip():
            self.fail("it is empty. Give a value, or leave the option out.", param, ctx)
        return str(value)


class _Option(click.Option):
    def get_help_extra(self, ctx: click.Context) -> click.types.OptionHelpExtra:
        extra = super().get_help_extra(ctx)
        extra.pop("range", None)
        return extra


def option(flag: str, metavar: str, help: str, name: str = "", **settings: Any) -> Callable[[F], F]:
    """An option with a value, and a variable named after it."""
    settings = {"type": _Text(), "show_default": True, "envvar": variable(flag), **settings}
    return click.option(flag, name or _name(flag), cls=_Option, metavar=metavar, help=help, **settings)


def switch(flag: str, help: str, name: str = "") -> Callable[[F], F]:
    return click.option(flag, name or _name(flag), is_flag=True, help=help, envvar=variable(flag))


def count(flag: str, help: str, default: int | None, least: int = 1, most: int = 2**31 - 1) -> Callable[[F], F]:
    return option(flag, "N", help, type=_Integer(least, most), default=default)


def seconds(flag: str, help: str, default: float, least: float) -> Callable[[F], F]:
    return option(flag, "SECONDS", help, f"{_name(flag)}_seconds", type=_Seconds(least), default=default)


def variable(flag: str) -> str:
    return f"TERCET_{_name(flag).upper()}"


def _name(flag: str) -> str:
    return flag.removeprefix("--").replace("-", "_")


def _together(*decorators: Callable[[Any], Any]) -> Callable[[F], F]:
    def decorate(command: F) -> F:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return decorate


def log_level(default: str) -> Callable[[F], F]:
    levels = click.Choice(["debug", "info", "warning", "error"], case_sensitive=False)
    return option("--log-level", "LEVEL", "One of debug, info, warning, error.", type=levels, default=default)


def store(command: F) -> F:
    return _together(
        option("--data", "DIR", "Where sessions are stored.  [default: your user data folder]"),
        option("--database", "URL", "Store sessions in PostgreSQL, which several servers can share."),
    )(command)


def tenant(command: F) -> F:
    return option("--tenant", "NAME", "Use this tenant of a server or store that has --tenants.")(command)


def store_or_server(command: F) -> F:
    return _together(
        store,
        option("--url", "URL", "Use the server at this address, in place of a store."),
        option("--token", "TOKEN", "That server's token."),
        tenant,
        log_level("error"),
    )(command)


def agents(command: F) -> F:
    return _together(
        option(
            "--model",
            "MODEL",
            "For agents that name none: openai/NAME, openai-responses/NAME, anthropic/NAME, ollama/NAME, "
            "openrouter/NAME or demo.",
        ),
        option("--base-url", "URL", "Send every model's requests to this address."),
        option("--api-key-env", "NAME", "The variable that holds the key for --base-url."),
        option("--app", "FILE.py:NAME", "An Agent, or a list of them. MODULE:NAME works too."),
        option("--config", "FILE", "A tercet.toml with agents, models, permissions and MCP servers."),
        option("--directory", "DIR", "Where new sessions work.  [default: the current one]"),
        switch("--sandbox", "Confine commands and file tools to the directory, where they need no approval."),
        switch("--no-local-workspace", "Keep file and shell tools off this machine."),
        switch("--local-workspace", "Let tenants' file and shell tools use this machine, which they then share."),
    )(command)


def loop(command: F) -> F:
    loops = click.Choice(["trio", "asyncio"])
    return option("--loop", "NAME", "What your async tools and models run on.", type=loops, default="trio")(command)


def tuning(command: F) -> F:
    return _together(
        option("--context-window", "TOKENS", "Compact history before it outgrows this.", type=_Integer(1, 2**31 - 1)),
        loop,
        count("--max-recoveries", "Crashes in a row that one session is recovered from.", 5, least=0),
        seconds("--grace", "How long running work may take to reach a boundary at exit.", 20, 0),
        seconds("--lease", "With --database, how long a silent server keeps its sessions.", 10, 0.5),
        seconds("--stall-timeout", "Retry a model that makes no progress for this long.", 120, 0.001),
        count("--max-prompt-bytes", "The most text in one prompt.", 2**20),
        count("--max-pending-inputs", "The most inputs that wait in one session.", 1000),
        count("--max-concurrent-steps", "The most requests to models at once.", 1000),
        count("--max-json-depth", "The deepest nesting of JSON.", 64, least=4, most=200),
    )(command)


def gateway(command: F) -> F:
    return _together(
        option("--host", "HOST", "The address to listen on.", default="127.0.0.1"),
        option("--port", "PORT", "0 picks a free one.", type=_Integer(0, 65535), default=DEFAULT_PORT),
        option("--token", "TOKEN", "What clients must present.  [default: one is generated]"),
        option(
            "--allowed-origin",
            "ORIGIN",
            "Let pages from this origin connect. May be repeated.",
            "allowed_origins",
            multiple=True,
        ),
        option("--certificate", "FILE", "Serve TLS with this PEM certificate chain."),
        option("--key", "FILE", "The certificate's private key."),
    )(command)


def gateway_limits(command: F) -> F:
    return _together(
        count("--max-frame-bytes", "The largest message from a client.", 16 * 2**20, least=1024),
        count("--max-connections", "The most open connections.", 10_000),
        count("--max-requests", "The most requests in flight on one connection.", 256),
        count("--max-waits", "The most waits on one connection.", 10_000),
        count("--max-subscriptions", "The most subscriptions on one connection.", 10_000),
        count("--max-queued-bytes", "The most that waits to be sent on one connection.", 64 * 2**20, least=1024),
    )(command)


def session_choice(command: F) -> F:
    return _together(
        option("--session", "ID", "Continue this session, or create it under this id."),
        option("--agent", "NAME", "Use this agent.  [default: the first]"),
        option("--workspace", "NAME", "Work in this remote workspace of the server."),
    )(command)


def budget(command: F) -> F:
    return _together(
        option("--budget-cost", "AMOUNT", "The most that the session may ever cost, in the currency of the prices."),
        count("--budget-tokens", "The most tokens that it may ever use.", None, least=0, most=2**40),
        count("--budget-steps", "The most requests that it may ever make.", None, least=0),
    )(command)


def schema(command: F) -> F:
    return option("--schema", "FILE", "Answer with a value that fits this JSON Schema, and print it.")(command)


def as_json(help: str = "Print JSON.") -> Callable[[F], F]:
    return switch("--json", help, "as_json")


def answering(command: F) -> F:
    """For a command that runs a session and prints its answer."""
    as_events = as_json("Print the session's events as JSON Lines, in place of the answer.")
    return _together(schema, budget, as_events, agents, store_or_server, tuning)(command)
