"""What a command does once its arguments are parsed. Imports wait until then, so that `--help` is quick."""

from collections.abc import Coroutine
from typing import TYPE_CHECKING, Any, TypeVar

import click

from tercet.cli import flags

if TYPE_CHECKING:
    from tercet.cli.options import Options

T = TypeVar("T")


def run_on_trio(work: Coroutine[Any, Any, T]) -> T:
    import trio

    return trio.run(lambda: work)


def read_options(shared: dict[str, Any]) -> "Options":
    """Notes which were typed and which came from variables, and sets up logging."""
    from tercet.cli.options import Options
    from tercet.cli.process import log_to_standard_error

    context = click.get_current_context()
    typed, inherited = {}, {}
    for parameter in [each for each in context.command.params if each.name in shared]:
        source = context.get_parameter_source(parameter.name)
        if source is click.ParameterSource.COMMANDLINE:
            typed[parameter.name] = parameter.opts[0]
        elif source is click.ParameterSource.ENVIRONMENT:
            inherited[parameter.name] = flags.variable(parameter.opts[0])
    options = Options(typed=typed, inherited=inherited, **shared)
    log_to_standard_error(options.log_level)
    return options
