"""The public surface is pinned. Run this file as a script to rewrite the pin after a deliberate addition."""

import ast
import importlib
import inspect
import re
import subprocess
import sys
import types
import typing
from pathlib import Path

import attrs
import click

from tercet.cli.commands import tercet as command_line
from tercet.gateway.server.methods import METHODS
from tercet.schema.events import EVENT_TYPES

TESTS = Path(__file__).parent
PIN = TESTS / "public_surface.txt"
DOCS = TESTS.parent / "docs"
METHOD_TYPES = (types.FunctionType, property, classmethod, staticmethod)
MODULES = [
    importlib.import_module(f"tercet{name}") for name in ("", ".blocking", ".testing", ".actors", ".supervision")
]


def parameters(function):
    """Names, order and whether each is optional. Defaults and annotations are left out: their text varies by Python."""
    words = []
    for parameter in inspect.signature(function).parameters.values():
        if parameter.kind is parameter.KEYWORD_ONLY and "*" not in words:
            words.append("*")
        if parameter.kind is parameter.VAR_KEYWORD and typing.get_origin(parameter.annotation) is typing.Unpack:
            words += [f"{name}=" for name in typing.get_args(parameter.annotation)[0].__annotations__]
        elif parameter.name != "self" and not parameter.name.startswith("_"):
            words.append(parameter.name + ("" if parameter.default is parameter.empty else "="))
    return f"({', '.join(words)})"


def describe(name, value):
    if inspect.isfunction(value):
        yield f"{'async ' * inspect.iscoroutinefunction(value)}{name}{parameters(value)}"
    elif not inspect.isclass(value):
        yield name
    else:
        made_by_users = inspect.isfunction(value.__init__) and not getattr(value, "_is_protocol", False)
        is_opened = name in ("tercet.Runtime", "tercet.Client") or name.startswith("tercet.blocking.")
        yield f"class {name}{parameters(value.__init__) if made_by_users and not is_opened else ''}"
        for member in members(value):
            yield from describe(f"{name}.{member}", inspect.getattr_static(value, member))


def members(kind):
    return [name for name in sorted(dir(kind)) if not name.startswith("_") and not hasattr(Exception, name)]


def exported():
    return [(f"{module.__name__}.{name}", getattr(module, name)) for module in MODULES for name in module.__all__]


def fields(kind):
    return ", ".join(field.name + ("" if field.default is attrs.NOTHING else "=") for field in attrs.fields(kind))


def surface():
    for name, value in exported():
        yield from describe(name, value)
    for name, command in sorted(command_line.commands.items()):
        options = (max(each.opts, key=len) for each in command.params if isinstance(each, click.Option))
        yield f"command {name} {' '.join(sorted(options))}"
    for name, method in sorted(METHODS.items()):
        yield f"method {name}({fields(method.params)})"
    for (tag, version), kind in sorted(EVENT_TYPES.items()):
        yield f"event session.{tag} {version} ({fields(kind)})"


def test_the_surface_is_the_pinned_one():
    assert list(surface()) == PIN.read_text().splitlines()


def test_type_checkers_and_the_reference_see_the_names_that_load():
    stub = ast.parse(Path(MODULES[0].__file__).with_suffix(".pyi").read_text())
    assert sorted(ast.literal_eval(stub.body[-1].value)) == MODULES[0].__all__


def undocumented(name, value):
    """A method may inherit its docstring. A class may not, since its base's would describe something else."""
    if inspect.isfunction(value) and not inspect.getdoc(value):
        yield name
    elif inspect.isclass(value):
        if not value.__doc__:
            yield name
        for member in members(value):
            is_method = isinstance(inspect.getattr_static(value, member), METHOD_TYPES)
            if is_method and not any(getattr(base, member).__doc__ for base in value.__mro__ if member in vars(base)):
                yield f"{name}.{member}"


def test_every_public_class_function_and_method_has_a_docstring():
    assert [each for name, value in exported() for each in undocumented(name, value)] == []


def test_the_docs_name_every_event_type_and_field():
    pages = "\n".join(page.read_text() for page in DOCS.rglob("*.md"))
    named = {name.removeprefix("session.") for name in re.findall(r"`([\w.]+)\??`", pages)}
    wanted = {name for (tag, _), kind in EVENT_TYPES.items() for name in (tag, *attrs.fields_dict(kind))}
    assert wanted - named == set()


def loaded_after(code):
    script = f"import sys, tercet; {code}; print(*sys.modules)"
    return set(
        subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    )


def test_the_client_loads_no_store():
    assert not {"sqlite3", "lmdb"} & loaded_after("tercet.connect")


def test_the_embedded_runtime_loads_nothing_that_it_may_not_need():
    heavy = {"httpx2", "mcp", "psycopg", "rich", "click", "prometheus_client", "trio_websocket", "opentelemetry"}
    own = ("tools.builtin", "tools.mcp.server", "workspace.wire", "runtime.forks", "actors.storage.upkeep.check")
    heavy |= {f"tercet.{name}" for name in own}
    assert not heavy & loaded_after("tercet.open_runtime, tercet.Agent, tercet.tool")


if __name__ == "__main__":
    PIN.write_text("".join(f"{line}\n" for line in surface()))
