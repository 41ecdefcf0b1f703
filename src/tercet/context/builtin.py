"""The sources that come with Tercet. Their values hold nothing that a restart would change."""

import platform
from datetime import UTC, datetime

from tercet.context.source import ContextScope, ContextSource, Unfit
from tercet.workspace.sandbox.settings import Sandbox, summary
from tercet.workspace.workspace import UnavailableWorkspace, WorkspaceError


def _has_no_workspace(scope: ContextScope) -> bool:
    """A named workspace that is offline is another matter: it will be back."""
    return scope.workspace is None and isinstance(scope._files, UnavailableWorkspace)


async def _environment(scope: ContextScope) -> str:
    if _has_no_workspace(scope):
        return "This session has no workspace, so file and shell tools will fail."
    if scope.workspace is not None:
        from tercet.workspace.remote import RemoteWorkspace

        place = f"Working directory: {scope.directory}"
        if isinstance(scope._files, RemoteWorkspace):
            directory, system = await scope._files.describe()
            place = f"Working directory: {directory}\nOperating system: {system}"
        return f"{place}\nFiles and commands are in the remote workspace {scope.workspace}."
    return f"Working directory: {scope.directory}\nOperating system: {platform.system().replace('Darwin', 'macOS')}"


async def _date(scope: ContextScope) -> str:
    return datetime.now(UTC).date().isoformat()


async def _instructions(scope: ContextScope) -> str | None:
    if _has_no_workspace(scope):
        return None
    texts = ((file.path, file.text.replace("\r\n", "\n").strip()) for file in await scope._files.instructions())
    return "\n\n".join(f"Instructions from {path}:\n{text}" for path, text in texts if text)


def of_sandbox(sandbox: Sandbox) -> ContextSource:
    """It also fails the session where commands cannot be confined."""

    async def load(scope: ContextScope) -> str | None:
        if _has_no_workspace(scope):
            return None
        try:
            await scope._files.check_sandbox()
        except WorkspaceError as error:
            raise Unfit(str(error)) from None
        return (
            f"Your commands and file tools are in a sandbox, which {summary(sandbox)}. "
            "Credentials are hidden, and .git is read-only unless it is named here. Commands share a private /tmp, "
            "home and loopback, which are emptied by a restart or a long pause. Work inside it needs no approval."
        )

    return ContextSource("tercet/sandbox", load)


builtin_context = (
    ContextSource(
        "tercet/environment",
        _environment,
        baseline=lambda value: f"<environment>\n{value}\n</environment>",
        update=lambda value: f"The environment has changed:\n<environment>\n{value}\n</environment>",
    ),
    ContextSource(
        "tercet/date",
        _date,
        baseline=lambda value: f"Today's date is {value} (UTC).",
        update=lambda value: f"The date is now {value} (UTC).",
    ),
    ContextSource(
        "tercet/instructions",
        _instructions,
        baseline=lambda value: value,
        update=lambda value: f"The AGENTS.md instructions have changed. These replace all earlier ones.\n\n{value}",
        removal=lambda: "The AGENTS.md instructions have been removed, and no longer apply.",
    ),
)
"""Tells the model its working directory and operating system, today's date, and the `AGENTS.md` instructions.

It is the default for an agent that has a built-in tool. To add to it, write `Agent(context=[*builtin_context, mine])`.
"""
