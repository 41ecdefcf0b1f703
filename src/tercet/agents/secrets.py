"""The values of this process's environment that agents hand to their MCP servers, or models send as headers."""

import os
import re
from collections.abc import Iterable, Iterator

from tercet.agents.agent import Agent
from tercet.models.resolver import ModelSettings
from tercet.tools.tool import ToolSource

_SHORTEST = 8
_is_everyones = re.compile(r"PATH|HOME|USER|LOGNAME|SHELL|TERM|LANG|LC_\w+|TZ|HOSTNAME").fullmatch


def given_to_servers(agents: Iterable[Agent], models: Iterable[ModelSettings] = ()) -> set[str]:
    """A variable that a server is given is taken for a secret, whatever its name, unless it holds a path."""
    given = "\n".join(text for agent in agents for tool in agent.tools for text in _settings_of(tool))
    given += "".join(f"\n{value}" for model in models for value in model.headers.values())
    values = (value for name, value in os.environ.items() if not _is_everyones(name)) if given else ()
    return {value for value in values if len(value) >= _SHORTEST and value in given and not os.path.exists(value)}


def _settings_of(source: object) -> Iterator[str]:
    if isinstance(source, ToolSource) and source._is_server:
        yield from getattr(source, "env", {}).values()
        yield from getattr(source, "headers", {}).values()
        yield from (getattr(source, "command", None) or ())[1:]
        yield getattr(source, "url", None) or ""
