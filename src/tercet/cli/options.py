"""The shared options, as a command received them."""

import os
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from attrs import evolve, field, frozen

from tercet.schema.errors import InvalidParams
from tercet.schema.money import Budget

DEMO_NOTICE = "Using the offline demo model. For a real one: --model ollama/NAME or openai/NAME"


@frozen(kw_only=True)
class Options:
    """`typed` maps each option given on the command line to its flag, and `inherited` each from a variable to that."""

    typed: Mapping[str, str]
    inherited: Mapping[str, str]
    data: str | None = None
    database: str | None = field(default=None, repr=False)
    url: str | None = None
    token: str | None = field(default=None, repr=False)
    tenant: str | None = None
    tenants: bool = False
    workspace: str | None = None
    log_level: str = "error"
    agent: str | None = None
    model: str | None = None
    base_url: str | None = None
    api_key_env: str | None = None
    app: str | None = None
    config: str | None = None
    schema: str | None = None
    budget_cost: str | None = None
    budget_tokens: int | None = None
    budget_steps: int | None = None
    directory: str | None = None
    sandbox: bool = False
    local_workspace: bool = False
    no_local_workspace: bool = False
    context_window: int | None = None
    loop: Literal["trio", "asyncio"] = "trio"
    max_recoveries: int = 5
    grace_seconds: float = 20
    lease_seconds: float = 10
    stall_timeout_seconds: float = 120
    max_prompt_bytes: int = 2**20
    max_pending_inputs: int = 1000
    max_json_depth: int = 64
    max_concurrent_steps: int = 1000

    @property
    def data_path(self) -> Path:
        """The directory of the store that the command is about."""
        from tercet.runtime.tenant_stores import tenant_directory

        return self.root_path if self.tenant is None else tenant_directory(self.root_path, self.tenant)

    @property
    def server_url(self) -> str:
        assert self.url is not None
        return self.url_of_tenant(self.url)

    @property
    def has_local_workspace(self) -> bool:
        """An option that was typed wins over a variable. Tenants have none unless it is asked for."""
        if {"local_workspace", "no_local_workspace"} <= self.typed.keys():
            raise InvalidParams("--local-workspace and --no-local-workspace contradict each other: leave one out")
        if self.no_local_workspace and "local_workspace" not in self.typed:
            return False
        return self.local_workspace or not (self.tenants or self.tenant)

    @property
    def root_path(self) -> Path:
        if self.data is not None:
            return Path(os.path.expanduser(self.data)).absolute()
        import platformdirs

        return platformdirs.user_data_path("tercet")

    def budget_over(self, earlier: Budget | None) -> Budget | None:
        """`earlier` with the limits that were given, or `None` if none was."""
        given: dict[str, Any] = {"cost": self.budget_cost, "tokens": self.budget_tokens, "steps": self.budget_steps}
        given = {name: limit for name, limit in given.items() if limit is not None}
        return evolve(earlier or Budget(), **given) if given else None

    def url_of_tenant(self, url: str) -> str:
        from tercet.runtime.tenant_stores import check_tenant_name

        if self.tenant is None:
            return url
        path = f"/t/{check_tenant_name(self.tenant)}"
        return url.partition("#")[0].rstrip("/").removesuffix(path) + path

    def command(self, *words: str, executes: bool = False) -> str:
        """A command to suggest, which reaches the same store and, if it `executes`, has the same agents."""
        values = {"data": self.data, "url": self.url, "tenant": self.tenant, "database": "URL", "token": "TOKEN"}
        if executes:
            values |= {"app": self.app, "config": self.config, "model": self.model, "base_url": self.base_url}
            values |= {"api_key_env": self.api_key_env, "schema": self.schema}
        for name, value in values.items():
            if name in self.typed and value is not None:
                words += (self.typed[name], value)
        if executes and self.sandbox and "sandbox" in self.typed:
            words += ("--sandbox",)
        return shlex.join(("tercet", *words))
