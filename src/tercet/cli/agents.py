"""From `--app`, `--config` and the other options to a runtime's settings."""

import importlib
import json
import os
import sys
import sysconfig
import traceback
from pathlib import Path
from types import ModuleType
from typing import Literal

from attrs import evolve

from tercet.agents.agent import Agent
from tercet.agents.rule_checks import tools_may_follow
from tercet.cli.options import Options
from tercet.models.fallback import Fallback
from tercet.models.resolver import ModelSettings
from tercet.runtime.settings import Settings
from tercet.schema.errors import InvalidParams, TercetError
from tercet.schema.json import valid_text
from tercet.tools.builtin import builtin_tools
from tercet.workspace.sandbox.settings import Sandbox

MAX_SCHEMA_BYTES = 2**20


def load_settings(options: Options, executes: Literal["all", "own", "none"]) -> Settings:
    token = tools_may_follow.set(options.config is not None)
    try:
        agents = () if options.app is None else load_app(options.app)
    finally:
        tools_may_follow.reset(token)
    model: str | Fallback | None = options.model
    models: dict[str, ModelSettings] = {}
    owner_limits = None
    if options.config is not None:
        from tercet.cli.config import load_config

        config = load_config(options.config, app=agents)
        agents, model, models = config.agents, model or config.model, dict(config.models)
        owner_limits = config.owner_limits
    agents = agents or (Agent(tools=builtin_tools),)
    if options.sandbox:
        agents = tuple(each if each.sandbox else evolve(each, sandbox=Sandbox()) for each in agents)
    if options.schema is not None:
        schema, name = _read_schema(options.schema), options.agent or agents[0].name
        agents = tuple(evolve(each, output=schema) if each.name == name else each for each in agents)
    return Settings(
        data=options.data_path,
        agents=agents,
        database=options.database,
        directory=options.directory,
        local_workspace=options.has_local_workspace,
        model=model,
        models=models,
        base_url=options.base_url,
        api_key_env=options.api_key_env,
        context_window=options.context_window,
        max_recoveries=options.max_recoveries,
        grace_seconds=options.grace_seconds,
        lease_seconds=options.lease_seconds,
        stall_timeout_seconds=options.stall_timeout_seconds,
        max_prompt_bytes=options.max_prompt_bytes,
        max_pending_inputs=options.max_pending_inputs,
        max_json_depth=options.max_json_depth,
        max_concurrent_steps=options.max_concurrent_steps,
        owner_limits=owner_limits,
        executes=executes,
        configuration=_files_of(options),
        sources=_sources_of(options),
        allows_demo=options.app is None and [each.name for each in agents] == [Agent().name],
    )


def _sources_of(options: Options) -> dict[str, str]:
    config = options.config and os.path.abspath(os.path.expanduser(options.config))
    return {name: valid_text(source) for name, source in (("app", options.app), ("config", config)) if source}


def _files_of(options: Options) -> tuple[str, ...]:
    source = (options.app or "").rpartition(":")[0]
    files = (options.config, getattr(sys.modules.get(source), "__file__", source))
    return tuple(os.path.abspath(os.path.expanduser(each)) for each in files if each)


def load_app(reference: str) -> tuple[Agent, ...]:
    """The agents that `FILE.py:NAME` or `MODULE:NAME` stands for."""
    source, _, name = reference.rpartition(":")
    if not source or not name.isidentifier():
        raise InvalidParams(f"--app must be FILE.py:NAME or MODULE:NAME, such as app.py:agent, not {reference!r}")
    module = _import(source)
    if not hasattr(module, name):
        names = [key for key, value in vars(module).items() if _agents_in(value)]
        remedy = f"use {' or '.join(names[:10])}" if names else f"define it, as {name} = tercet.Agent(...)"
        raise InvalidParams(f"--app: {source} has no {name!r}: {remedy}")
    value = getattr(module, name)
    if not (agents := _agents_in(value)):
        raise InvalidParams(f"--app: {reference} must be a tercet.Agent or a list of them, not {value!r:.80}")
    return agents


def _read_schema(path: str) -> object:
    try:
        with open(os.path.expanduser(path), "rb") as file:
            schema = json.loads(file.read(MAX_SCHEMA_BYTES))
    except OSError as error:
        raise InvalidParams(f"--schema: cannot read {path} ({error.strerror}): check the path") from None
    except (ValueError, RecursionError) as error:
        raise InvalidParams(f"--schema: {path} is not JSON of at most {MAX_SCHEMA_BYTES:,} bytes: {error}") from None
    if not isinstance(schema, dict):
        raise InvalidParams(f'--schema: {path} must hold a JSON object, such as {{"type": "integer"}}')
    return schema


def _agents_in(value: object) -> tuple[Agent, ...]:
    items = tuple(value) if isinstance(value, list | tuple) else (value,)
    return items if all(isinstance(item, Agent) for item in items) else ()


def _import(source: str) -> ModuleType:
    is_file = source.endswith(".py") or os.sep in source
    path = Path(os.path.expanduser(source)).absolute()
    if is_file and not os.path.isfile(path):
        raise InvalidParams(f"--app: there is no file {path}: check the path")
    sys.path.insert(0, str(path.parent if is_file else Path.cwd()))
    try:
        return _run_file(path) if is_file else importlib.import_module(source)
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and not is_file and f"{source}.".startswith(f"{error.name}."):
            raise InvalidParams(f"--app: there is no module {source!r}: install it, or give a FILE.py") from None
        raise InvalidParams(f"--app: {_explain(error, source)}") from None


def _run_file(path: Path) -> ModuleType:
    # Type hints are resolved through `sys.modules`, where a file's name must not displace a module in use.
    name = path.stem if path.stem.isidentifier() and path.stem not in sys.modules else "__tercet_app__"
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = str(path)
    exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
    return module


def _explain(error: BaseException, source: str) -> str:
    """The innermost place in the user's own code, and what went wrong there."""
    if isinstance(error, SyntaxError) and error.filename and error.lineno:
        return f"{error.filename}, line {error.lineno}: {type(error).__name__}: {error.msg}"
    tercet = str(Path(__file__).parents[1]) + os.sep
    libraries = tuple(sysconfig.get_path(kind) + os.sep for kind in ("stdlib", "purelib", "platlib"))
    frames = [each for each in traceback.extract_tb(error.__traceback__) if not each.filename.startswith(("<", tercet))]
    frames = [each for each in frames if not each.filename.startswith(libraries)] or frames
    place = f"{frames[-1].filename}, line {frames[-1].lineno}" if frames else source
    return f"{place}: {error}" if isinstance(error, TercetError) else f"{place}: {type(error).__name__}: {error}"
