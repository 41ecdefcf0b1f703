"""What a session remembers of the options that it ran with, so that leaving one out cannot expose it.

A setup maps each option that protects a session to a word on where it came from. A process may give an option another
value, as a deploy does. One that lacks the option does not run the session.
"""

from collections.abc import Mapping, Sequence
from typing import Protocol, TypeAlias

from attrs import frozen

from tercet.models.model import Answer, BuiltInModel, Model, ModelError, ModelRequest
from tercet.schema.money import Price

Setup: TypeAlias = dict[str, str]

BASE_URL = "base_url"
_ADDRESS_OF = "address of "
_LACKS = {
    "app": "its agent came from {}: pass that --app, or open the store from that program",
    "config": "its rules came from {}: pass that --config",
    "sandbox": "it ran in a sandbox, or its parent did: pass --sandbox, or give its agent a `Sandbox`",
    "redact": "it ran with `redact`: open the store from the program that gives that",
    "no_local_workspace": "it ran with no local workspace: pass --no-local-workspace, or local_workspace=False",
}


class Remembering(Protocol):
    """A session's head."""

    agent: str
    model: str
    directory: str
    workspace: str | None
    model_pinned: bool
    setup: Setup | None

    @property
    def pinned_model(self) -> str | None: ...


@frozen
class Offer:
    """What this process would run one agent and its models with. A host is `None` at the provider's own address."""

    setup: Setup
    hosts: Mapping[str, str | None]

    @classmethod
    def of(cls, options: Mapping[str, str], has_base_url: bool, models: Sequence[Model]) -> "Offer":
        hosts = {model.name: model.custom_host for model in models if hasattr(model, "custom_host")}
        addresses = {BASE_URL if has_base_url else _ADDRESS_OF + name: host for name, host in hosts.items() if host}
        return cls({**options, **addresses}, hosts)

    def lack(self, remembered: Setup) -> str | None:
        for option, source in remembered.items():
            if option in self.setup:
                continue
            if not is_address(option):
                return _LACKS.get(option, f"it ran with {option}, which this release does not have").format(source)
            if BASE_URL not in self.setup and self._would_move(option, source):
                return (
                    f"its model was at {source}, and its history would now go elsewhere: "
                    "pass --base-url, or update the session's model"
                )
        return None

    def _would_move(self, option: str, host: str) -> bool:
        if option == BASE_URL:
            return any(other != host for other in self.hosts.values())
        return option.removeprefix(_ADDRESS_OF) in self.hosts


def is_address(option: str) -> bool:
    return option == BASE_URL or option.startswith(_ADDRESS_OF)


class NoModel(BuiltInModel):
    """Stands in where neither an agent nor its runtime names a model, so that a session can still choose its own."""

    name, context_window = "none", None
    price = Price(0, 0)  # Or a budget would ask for a price, when what is missing is a model.

    async def stream(self, request: ModelRequest) -> Answer:
        raise ModelError(
            "no_model",  # type: ignore[arg-type]
            'the agent has no model: give it one with Agent(model="PROVIDER/NAME") or --model. '
            'The model "demo" needs no key',
        )
