"""The commands' arguments and help. Each imports its work when it runs, so that the others start quickly."""

from typing import TYPE_CHECKING, Any, cast

import click

from tercet.cli import flags, upkeep_commands
from tercet.cli.invocation import read_options, run_on_trio

if TYPE_CHECKING:
    from tercet.schema.values import Status, WaitKind


class _InOrder(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)


@click.group(
    cls=_InOrder,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    epilog="Options follow the command, and can be set by variables: --base-url is TERCET_BASE_URL. "
    "While a server owns the store, the other commands go through it.",
)
@click.version_option(package_name="tercet", message="tercet %(version)s")
def tercet() -> None:
    """Durable LLM agent sessions. New here? `tercet demo` takes a few seconds and needs no key."""


@tercet.command(short_help="Watch a session survive its server being killed.")
def demo() -> int:
    """Kill a real server in the middle of a tool, restart it, and see what happens.

    It needs no key, uses a scratch store, and fails if the guarantees did not hold.
    """
    from tercet.cli.demo import demo

    return demo()


@tercet.command()
@flags.store
@flags.gateway
@flags.switch("--tenants", "Serve a store of its own for each tenant, at /t/NAME.")
@flags.count("--max-open-tenants", "The most tenants open at once, if the limit on open files allows.", 2000)
@flags.agents
@flags.log_level("info")
@flags.switch("--trace", "Send spans to the global OpenTelemetry tracer provider.")
@flags.tuning
@flags.gateway_limits
def serve(trace: bool, max_open_tenants: int, **given: Any) -> None:
    """Run the runtime, its gateway and the web console.

    Sessions that were cut off carry on by themselves. SIGTERM or Ctrl-C lets running work reach a boundary, and a
    second signal stops at once.
    """
    from tercet.cli.serve import run_server
    from tercet.gateway.server import options

    gateway = {name: given.pop(name) for name in options.GatewayOptions.__annotations__ if name in given}
    run_server(read_options(given), cast(options.GatewayOptions, gateway), trace, max_open_tenants)


@tercet.command(short_help="Offer a directory of this machine to a server's sessions.")
@flags.option("--url", "URL", "The server's address.", required=True)
@flags.option("--name", "NAME", "What sessions call this workspace.", required=True)
@flags.option("--token", "TOKEN", "The server's token, or a tenant's.", required=True)
@flags.option("--directory", "DIR", "Where their file and shell tools work.  [default: the current one]")
@flags.tenant
@flags.log_level("error")
def workspace(name: str, **shared: Any) -> None:
    """Dial in to a server, and run the file and shell tools of the sessions that name this workspace.

    It reconnects by itself, and prints each call. It is no sandbox: whoever has the token can run commands here.
    """
    from tercet.cli.workspace import run_workspace

    run_workspace(read_options(shared), name)


@tercet.command(short_help="Print the console's link, or a token for a tenant or for metrics.")
@click.argument("tenant", required=False)
@click.option("--metrics", is_flag=True, help="Print the token that reads /metrics, and can do nothing else.")
@flags.option("--token", "TOKEN", "The server's own token.  [default: the one in the store]")
@flags.store
def token(tenant: str | None, metrics: bool, **shared: Any) -> None:
    """Print the link to the console. What follows its # is the operator's token.

    With TENANT, print the token that reaches that tenant and nothing else. It lasts until the operator's token changes,
    and so does the one for metrics.
    """
    from tercet.cli.tokens import print_token

    run_on_trio(print_token(read_options(shared), tenant, metrics))


@tercet.command()
@click.argument("prompt", nargs=-1)
@flags.session_choice
@flags.option("--image", "FILE", "Attach an image. May be repeated.", "images", multiple=True, type=click.Path())
@flags.option(
    "--file", "FILE", "Attach a PDF or a text file. May be repeated.", "files", multiple=True, type=click.Path()
)
@flags.answering
def run(
    prompt: tuple[str, ...],
    session: str | None,
    images: tuple[str, ...],
    files: tuple[str, ...],
    as_json: bool,
    **shared: Any,
) -> int:
    """Run one prompt, and print the answer.

    Standard input is read if there is no PROMPT, or where it has a `-`. The answer goes to standard output and all
    else to standard error. Ctrl-C interrupts. The exit status is 0 only if the prompt completed, and 3 if a tool
    needs an answer that cannot be given here.

    \b
      tercet run "list files"
      git diff | tercet run --model ollama/NAME "Review this:" -
    """
    from tercet.cli.conversation import Wanted
    from tercet.cli.run import run

    return run(read_options(shared), Wanted(session), prompt, images, files, as_json)


@tercet.command(short_help="Call one of the agent's tools, with no model.")
@click.argument("tool")
@click.argument("arguments", default="{}")
@flags.session_choice
@click.option("--id", metavar="ID", help="The input's id. With it and --session, running again joins the same call.")
@flags.answering
def call(tool: str, arguments: str, session: str | None, id: str | None, as_json: bool, **shared: Any) -> int:
    """Call TOOL with no model, and print its result.

    ARGUMENTS is a JSON object, or `-` to read one from standard input. The call is approved and recovered as any
    other, and the exit status is as that of `tercet run`.

    \b
      tercet call --app app.py:agent audit '{"folder": "contracts"}'
    """
    from tercet.cli.conversation import Wanted
    from tercet.cli.run import call

    return call(read_options(shared), Wanted(session), tool, arguments, id, as_json)


@tercet.command()
@flags.session_choice
@flags.budget
@flags.agents
@flags.store_or_server
@flags.tuning
@click.option("--continue", "continues", is_flag=True, help="Go on with the latest session of this directory.")
def chat(session: str | None, continues: bool, **shared: Any) -> int:
    """Talk to an agent in the terminal.

    Typing while it works steers it, Ctrl-C interrupts, and approvals are asked inline. /help lists the rest.
    """
    from tercet.cli.chat import chat
    from tercet.cli.conversation import Wanted

    return chat(read_options(shared), Wanted(session), continues)


@tercet.command(short_help="Be an editor's agent, over the Agent Client Protocol.")
@flags.option("--agent", "NAME", "Use this agent.  [default: the first]")
@flags.option("--workspace", "NAME", "Work in this remote workspace of the server.")
@flags.budget
@flags.agents
@flags.store_or_server
@flags.tuning
def acp(**shared: Any) -> int:
    """Speak the Agent Client Protocol on standard input and output, for an editor such as Zed, JetBrains' or Neovim."""
    from tercet.cli.acp import acp

    return acp(read_options(shared))


@tercet.command()
@flags.option(
    "--status",
    "STATUS",
    "Only those that are idle, running, waiting or failed.",
    type=click.Choice(["idle", "running", "waiting", "failed"]),
)
@flags.count("--limit", "The most sessions to list.", 100)
@flags.as_json()
@flags.store_or_server
def sessions(status: "Status | None", limit: int, as_json: bool, **shared: Any) -> None:
    """List sessions, newest first, with why one waits or failed."""
    from tercet.cli.sessions import list_sessions

    run_on_trio(list_sessions(read_options(shared), status, limit, as_json))


@tercet.command()
@click.argument("id")
@flags.switch("--full", "Show reasoning, and tools' arguments and results in full.")
@flags.as_json()
@flags.store_or_server
def show(id: str, full: bool, as_json: bool, **shared: Any) -> None:
    """Print a session's transcript, and what it waits for."""
    from tercet.cli.sessions import show

    run_on_trio(show(read_options(shared), id, full, as_json))


@tercet.command()
@click.argument("id")
@click.option("--always", is_flag=True, help="Also allow calls like this one from now on, in this directory.")
@click.option("--arguments", metavar="JSON", help="Run it with these arguments, in place of the model's.")
@flags.option("--by", "NAME", "Who approves, for the log.")
@flags.store_or_server
def approve(id: str, always: bool, arguments: str | None, by: str | None, **shared: Any) -> None:
    """Allow a tool call that waits for approval.

    ID is the request's, which starts with per_. With no server running, `tercet resume` then runs the call.
    """
    from tercet.cli.sessions import reply

    run_on_trio(reply(read_options(shared), id, "always" if always else "once", None, arguments, by))


@tercet.command()
@click.argument("id")
@flags.option("--message", "TEXT", "Tell the model why, and let it go on.")
@flags.option("--by", "NAME", "Who rejects, for the log.")
@flags.store_or_server
def reject(id: str, message: str | None, by: str | None, **shared: Any) -> None:
    """Refuse a tool call that waits for approval.

    ID is the request's, which starts with per_. Without --message, the session stops as interrupted.
    """
    from tercet.cli.sessions import reply

    run_on_trio(reply(read_options(shared), id, "reject", message, by=by))


@tercet.command(short_help="List the tool calls that wait, and for what.")
@click.argument("id", required=False)
@flags.option(
    "--kind",
    "KIND",
    "Only waits for an approval, signal, time, child, unknown or code.",
    type=click.Choice(["approval", "signal", "time", "child", "unknown", "code"]),
)
@flags.count("--limit", "The most waits to list.", 100)
@flags.as_json()
@flags.store_or_server
def waits(id: str | None, kind: "WaitKind | None", limit: int, as_json: bool, **shared: Any) -> None:
    """List the tool calls that wait, in the session ID or in all, oldest first, and how to answer each."""
    from tercet.cli.waiting import list_waits

    run_on_trio(list_waits(read_options(shared), id, kind, limit, as_json))


@tercet.command(short_help="Send a signal to a session.", context_settings={"ignore_unknown_options": True})
@click.argument("id")
@click.argument("name")
@click.argument("value", required=False)
@click.option("--id", "signal_id", metavar="TEXT", help="With an id, sending the signal again is harmless.")
@click.option("--call", "call_id", metavar="ID", help="End only this call's wait, and fail if it no longer waits.")
@flags.store_or_server
def signal(id: str, name: str, value: str | None, signal_id: str | None, call_id: str | None, **shared: Any) -> None:
    """End the oldest wait for NAME in the session ID, or keep the signal for the next.

    VALUE is JSON, or `-` for standard input.
    """
    from tercet.cli.waiting import signal

    run_on_trio(signal(read_options(shared), id, name, value, signal_id, call_id))


@tercet.command(short_help="Settle a tool call that is unknown, or waits for code.")
@click.argument("id")
@click.argument("call_id")
@click.option("--output", metavar="TEXT", help="It succeeded, and gave this.")
@click.option("--error", metavar="TEXT", help="It failed, and had no effect.")
@click.option("--retry", is_flag=True, help="Run it again with this code, under the same idempotency key.")
@flags.store_or_server
def resolve(id: str, call_id: str, output: str | None, error: str | None, retry: bool, **shared: Any) -> None:
    """Say what became of a call that waits as unknown, or for code, in the session ID. `tercet waits` lists those."""
    from tercet.cli.waiting import resolve

    run_on_trio(resolve(read_options(shared), id, call_id, output, error, retry))


@tercet.command()
@click.argument("id")
@flags.as_json()
@flags.store_or_server
def schedules(id: str, as_json: bool, **shared: Any) -> None:
    """List a session's schedules."""
    from tercet.cli.waiting import list_schedules

    run_on_trio(list_schedules(read_options(shared), id, as_json))


@tercet.command(short_help="Copy a session's history into a new session.")
@click.argument("id")
@click.option("--before", metavar="MESSAGE", help="Leave out this prompt, and all after it. `show` prints its id.")
@click.option("--id", "new_id", metavar="ID", help="The new session's id. With one, forking again is harmless.")
@flags.store_or_server
def fork(id: str, before: str | None, new_id: str | None, **shared: Any) -> None:
    """Make an idle session with the history of the session ID, and print its id."""
    from tercet.cli.history import fork

    run_on_trio(fork(read_options(shared), id, before, new_id))


@tercet.command(short_help="Take a prompt, and all after it, out of a session's history.")
@click.argument("id")
@click.option("--before", metavar="MESSAGE", required=True, help="The prompt's id, which `show` prints.")
@click.option("--files", is_flag=True, help="Also put back the files that write and edit have changed since.")
@flags.as_json()
@flags.store_or_server
def revert(id: str, before: str, files: bool, as_json: bool, **shared: Any) -> None:
    """Go back to before a prompt of the session ID. A file that someone else has changed too is left alone."""
    from tercet.cli.history import revert

    run_on_trio(revert(read_options(shared), id, before, files, as_json))


@tercet.command(short_help="Find titles, prompts and answers by their words.")
@click.argument("words", nargs=-1, required=True)
@flags.option("--owner", "NAME", "Only in this owner's sessions.")
@flags.count("--limit", "The most matches to list.", 20, most=1000)
@flags.as_json()
@flags.store_or_server
def search(words: tuple[str, ...], owner: str | None, limit: int, as_json: bool, **shared: Any) -> None:
    """List the titles, prompts and answers that have all of the WORDS, newest first."""
    from tercet.cli.history import search

    run_on_trio(search(read_options(shared), " ".join(words), owner, limit, as_json))


@tercet.command(short_help="Carry on with a session, and print its answer.")
@click.argument("id")
@flags.option("--agent", "NAME", "Change to this agent.")
@flags.answering
def resume(id: str, as_json: bool, **shared: Any) -> int:
    """Carry on with a session after an approval, an interrupt, a failure or a crash, as `run` would."""
    from tercet.cli.conversation import Wanted
    from tercet.cli.run import resume

    return resume(read_options(shared), Wanted(id, must_exist=True), as_json)


@tercet.command()
@click.argument("id")
@flags.switch("--drop-pending", "Cancel the pending inputs, which are otherwise held.")
@flags.store_or_server
def interrupt(id: str, drop_pending: bool, **shared: Any) -> None:
    """Stop a session's work."""
    from tercet.cli.sessions import interrupt

    run_on_trio(interrupt(read_options(shared), id, drop_pending))


for _command in upkeep_commands.COMMANDS:
    tercet.add_command(_command)
