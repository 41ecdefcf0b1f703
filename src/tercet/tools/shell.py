"""The built-in `shell` tool. Its docstring is what a model reads."""

import re
from collections.abc import Sequence
from typing import Annotated, Any

from attrs import evolve
from msgspec import Meta

from tercet.schema.errors import EffectUnknown
from tercet.tools.commands import command_resources
from tercet.tools.output import STORED_PREFIX
from tercet.tools.terminal import as_shown
from tercet.tools.tool import Scope, ToolContext, ToolError
from tercet.workspace.policy import Resource
from tercet.workspace.sandbox.settings import Sandbox, summary
from tercet.workspace.threads import Threads
from tercet.workspace.workspace import Command, CommandResult

TIMEOUT_SECONDS = 120
MAX_TIMEOUT_SECONDS = 3600
BACKGROUND_SECONDS = 24 * 3600
MAX_COMMAND_BYTES = 100_000
STOP = "tercet-stop"

_stopping = re.compile(rf"\s*{STOP} +([\w.-]{{1,200}})\s*").fullmatch
_may_be_confinement = re.compile(
    r"read-only file system|permission denied|not permitted|no such file|not found|resource busy|network is unreachable"
    r"|name resolution|could not resolve|connection refused|\b(EROFS|EACCES|ENOTFOUND|EAI_AGAIN|ENETUNREACH)\b",
    re.IGNORECASE,
).search
_threads = Threads("tercet output", 4)


async def shell(
    scope: Scope,
    context: ToolContext,
    command: str,
    timeout: Annotated[float, Meta(gt=0, le=MAX_TIMEOUT_SECONDS)] = TIMEOUT_SECONDS,
    background: bool = False,
    outside: str = "",
) -> str:
    """Run a command in a new shell in the working directory, and return its output. It has no input and no terminal.

    Args:
        command: The command line. What it starts with `&` keeps running, but its later output is discarded.
        timeout: Seconds after which the command is killed, unless it is in the background.
        background: Return at once, for a server or a long job. Its output is kept, and you are told when it exits.
        outside: Only if you are in a sandbox that this command cannot work in: the reason, for a person to approve.
    """
    session = context._commands() if context._commands else None
    if stopping := _stopping(command):
        if session is None or not await session.stop(stopping[1]):
            raise ToolError(f"No background command of this session is running as {stopping[1]}.")
        return f"Stopped {stopping[1]}."
    sandbox = None if outside.strip() else scope.sandbox
    key = session.sandbox_in(scope.workspace) if session and sandbox else context.session_id
    wanted = Command(command, timeout, (), key, is_outside=bool(outside.strip()))
    if background:
        if session is None:
            raise ToolError("Only a session can run a command in the background.")
        await session.start(scope.workspace, evolve(wanted, timeout_seconds=BACKGROUND_SECONDS), sandbox)
        return (
            f"Running in the background. You will be told when it exits. For its output so far, read "
            f"{STORED_PREFIX}{context.call_id}. To end it, run the command `{STOP} {context.call_id}`."
        )
    watched = await context._files.edited() if context._files else ()
    result = await scope.workspace.run(evolve(wanted, watched=watched), context.progress, context._keep)
    shown = await _threads.run(lambda: as_shown(result.output))
    if not (last_words := ending(result, timeout, sandbox)):
        return shown
    text = f"{shown}{last_words}" if shown.endswith("\n") or not shown else f"{shown}\n{last_words}"
    if result.stopped:
        raise EffectUnknown(text)
    return text


def ending(result: CommandResult, timeout_seconds: float, sandbox: Sandbox | None) -> str:
    """What to say of a command that did not succeed."""
    if result.stopped == "timeout":
        return f"[The command timed out after {timeout_seconds:g} s, and was killed.]"
    if result.stopped == "output":
        return "[The command wrote too much output, and was killed.]"
    if result.status <= 0:
        return f"[Ended by signal {-result.status}.]" if result.status else ""
    status = f"[Exit status {result.status}.]"
    if sandbox and _may_be_confinement(result.output[-20_000:]):
        return f"[The sandbox may be the cause. It {summary(sandbox)}. To ask to leave it, give `outside`.]\n{status}"
    return status


async def shell_resources(arguments: dict[str, Any], scope: Scope) -> Sequence[Resource]:
    command = arguments["command"]
    if not command.strip() or "\0" in command:
        raise ToolError("The command is blank, or holds a NUL character.")
    if len(command.encode()) > MAX_COMMAND_BYTES:
        raise ToolError(f"The command has more than {MAX_COMMAND_BYTES:,} bytes: write it to a file and run that.")
    if _stopping(command):
        return []
    # Raises if there is no workspace, so that nobody is asked to approve what cannot run.
    await scope.workspace.resolve(".")
    parts = await _threads.run(lambda: command_resources(command))
    if scope.sandbox is None:
        return parts
    if arguments.get("outside", "").strip():
        return [evolve(part, always_asks=True) for part in parts]
    return [evolve(part, default="allow") for part in parts]
