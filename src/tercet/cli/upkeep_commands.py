"""The arguments and help of the commands that look after a store. Each imports its work when it runs."""

from datetime import timedelta
from typing import Any, Literal

import click

from tercet.cli import flags
from tercet.cli.invocation import read_options, run_on_trio


@click.command(short_help="Verify the store, or that new code fits its open calls.")
@flags.option("--app", "FILE.py:NAME", "List the open calls that this code would park. It runs no step.", envvar=None)
@flags.loop
@flags.as_json()
@flags.store_or_server
def check(app: str | None, loop: Literal["trio", "asyncio"], as_json: bool, **shared: Any) -> int:
    """Verify the store, and that its projections equal a replay of its logs. The exit status is 0 if it is sound.

    With --app, try that code on each open call instead, as before a deploy. The exit status is 0 if it fits them all.
    """
    if app is not None:
        from tercet.cli.deploys import check_app

        return check_app(read_options(shared), app, loop, as_json)
    from tercet.cli.upkeep import check

    return run_on_trio(check(read_options(shared), as_json))


@click.command()
@click.argument("id")
@flags.store_or_server
def rebuild(id: str, **shared: Any) -> None:
    """Make a damaged session's rows again from its log."""
    from tercet.cli.upkeep import rebuild

    run_on_trio(rebuild(read_options(shared), id))


@click.command()
@click.argument("file")
@flags.store
@flags.tenant
def backup(file: str, **shared: Any) -> None:
    """Copy the store to a new file, even while a server runs."""
    from tercet.cli.upkeep import back_up

    back_up(read_options(shared), file)


@click.command()
@flags.option("--older-than", "AGE", "Such as 30d, 12h or 2w.", type=flags.Age(), required=True)
@flags.switch("--dry-run", "List them, and delete nothing.")
@flags.as_json()
@flags.store_or_server
def prune(older_than: timedelta, dry_run: bool, as_json: bool, **shared: Any) -> None:
    """Delete sessions that have not changed for a while.

    A session and its subagents' sessions go together. They are kept if any has changed since, has work left, or has a
    pending input, a kept signal or a schedule.
    """
    from tercet.cli.upkeep import prune

    run_on_trio(prune(read_options(shared), older_than, dry_run, as_json))


@click.command()
@click.argument("id")
@flags.store_or_server
def export(id: str, **shared: Any) -> None:
    """Write the logs of a session and its descendants to standard output, as JSON Lines."""
    from tercet.cli.upkeep import export

    run_on_trio(export(read_options(shared), id))


@click.command("import")
@click.argument("file")
@flags.as_json()
@flags.store_or_server
def import_log(file: str, as_json: bool, **shared: Any) -> None:
    """Replay an exported log into the store.

    FILE may be `-`, for standard input. An import is all or nothing, can be repeated, and starts no work.
    """
    from tercet.cli.upkeep import import_log

    run_on_trio(import_log(read_options(shared), file, as_json))


@click.command()
@flags.option("--owner", "NAME", "Only this owner's.", envvar=None)
@flags.option("--since", "DAY", "The first day, in UTC, such as 2026-01-01.", envvar=None)
@flags.option("--until", "DAY", "The last day, which is included.", envvar=None)
@flags.switch("--csv", "Print CSV.", "as_csv")
@flags.as_json()
@flags.store_or_server
def usage(owner: str | None, since: str | None, until: str | None, as_csv: bool, as_json: bool, **shared: Any) -> None:
    """Print tokens and cost, by day, owner and model."""
    from tercet.cli.usage import show

    if as_csv and as_json:
        raise click.UsageError("give --csv or --json, not both")
    run_on_trio(show(read_options(shared), owner, since, until, as_csv, as_json))


COMMANDS = (usage, check, rebuild, backup, prune, export, import_log)
