"""The built-in tools. Their docstrings are what a model reads."""

import re
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import suppress
from typing import Annotated, Any

from msgspec import Meta

from tercet.schema.calls import ABSENT, FileChange
from tercet.schema.errors import TercetError
from tercet.schema.json import valid_text
from tercet.schema.redaction import Redactor
from tercet.tools.output import STORED_PREFIX, Output
from tercet.tools.parameters import Parameters
from tercet.tools.shell import MAX_TIMEOUT_SECONDS, shell, shell_resources
from tercet.tools.tool import Bounded, Scope, Tool, ToolContext, ToolError
from tercet.workspace.pages import LINE_CHARACTERS, MAX_LINES, page
from tercet.workspace.policy import Action, Resource, path_resource, relative_to
from tercet.workspace.threads import Threads
from tercet.workspace.versions import Expected, expected_of_edit, expected_of_write
from tercet.workspace.workspace import Workspace, WorkspaceError

MAX_PATH_CHARACTERS = 4096
FILE_TIMEOUT_SECONDS = 60
MAX_CONTEXT_LINES = 20

# No `max_length`: a server that turns schemas into grammars spells it out as that many repetitions.
_Text = Annotated[str, Meta(min_length=1)]
_Resources = Callable[[dict[str, Any], Scope], Awaitable[Sequence[Resource]]]
_threads = Threads("tercet output", 4)


async def read(
    scope: Scope,
    context: ToolContext,
    path: _Text,
    offset: Annotated[int, Meta(ge=0)] = 1,
    limit: Annotated[int, Meta(ge=1)] = MAX_LINES,
    column: Annotated[int, Meta(ge=1)] = 1,
) -> Output:
    """Read a text file, an image or a PDF, or list a directory.

    Each line of text is shown after its number and a tab, which are not in the file.

    Args:
        path: Absolute, or relative to the working directory.
        offset: The number of the first line to show.
        limit: How many lines to show at most.
        column: For a line that was cut, the character to start at.
    """
    if not path.startswith(STORED_PREFIX):
        found = await scope.workspace.read(path, offset, limit, column, context._keep)
        if not isinstance(found, str):
            return [found]
        return await _with_instructions(scope.redactor.page(found), path, scope, context)
    call_id = path.removeprefix(STORED_PREFIX)
    stored = await context._commands().output(call_id) if context._commands else None
    if stored is None:
        stored = await context._stored_output(call_id)
    if stored is None:
        raise ToolError(f"This session has no stored output at {path}.")
    return await _threads.run(lambda: page(_wrapped_lines(stored), offset, limit))


async def write(scope: Scope, context: ToolContext, path: _Text, content: str) -> str:
    """Create a file, with any missing directories, or replace one that you have read. To change a part, use edit.

    Args:
        path: Absolute, or relative to the working directory.
        content: The whole text of the file.
    """
    if scope.redactor.function is not None:
        file = await scope.workspace.content(path, with_text=True)
        if file.version != ABSENT and (problem := loss_to_redaction(file.text, content, scope.redactor)):
            raise ToolError(f"{path} was not written: {problem}")
    expected = await _expected(expected_of_write, path, scope, context)
    done = await scope.workspace.write(path, content, expected, context._keep)
    return await _with_instructions(done, path, scope, context)


async def edit(scope: Scope, context: ToolContext, path: _Text, old: _Text, new: str, replace_all: bool = False) -> str:
    """Replace exact text in a file. The file keeps its encoding and its line ends.

    Args:
        path: Absolute, or relative to the working directory.
        old: The text to replace, with its indentation and without line numbers. It must occur exactly once.
        new: The text to put in its place.
        replace_all: Replace every occurrence, however many there are.
    """
    expected = await _expected(expected_of_edit, path, scope, context)
    done = await scope.workspace.edit(path, old, new, replace_all, expected, context._keep)
    return await _with_instructions(done, path, scope, context)


async def glob(scope: Scope, pattern: _Text) -> str:
    """Find files by name. Wildcards skip what git ignores, links, node_modules and virtual environments.

    Args:
        pattern: Such as `src/**/*.{ts,tsx}`. `*` matches within one name, and `**` any number of directories.
    """
    return await scope.workspace.glob(*_split_glob(pattern), scope.policy)


async def grep(
    scope: Scope,
    pattern: _Text,
    path: str = ".",
    include: str = "*",
    context: Annotated[int, Meta(ge=0, le=MAX_CONTEXT_LINES)] = 0,
) -> str:
    """Search text files, and show each matching line as `path:number:text`.

    It skips what git ignores, links to directories, node_modules and virtual environments, unless `path` names them.

    Args:
        pattern: A Python regular expression, tried on each line. Start it with `(?i)` to ignore case.
        path: The file or directory to search.
        include: Search only the files below `path` that match this glob pattern, such as `*.{ts,tsx}` or `src/**`.
        context: How many lines to show before and after each match, as `path-number-text`.
    """
    return await scope.workspace.grep(path, pattern, scope.policy, _bounded(include) or "*", context)


def loss_to_redaction(text: str | None, content: str, redactor: Redactor) -> str | None:
    """Why `content` must not replace a file's `text`: the model has seen a marker in place of some of it."""
    if text is None:
        return "parts of it may be hidden from you, and it is too large or not text, so that cannot be checked."
    hidden = set(text.splitlines()) - set(redactor.result(text).splitlines())
    if hidden - set(content.splitlines()):
        return "parts of it are hidden from you by redaction, and this would destroy them. Use edit on the other parts."
    return None


async def _expected(
    rule: Callable[[Sequence[FileChange]], Expected], path: str, scope: Scope, context: ToolContext
) -> Expected:
    if context._files is None:
        return Expected()
    return rule(await context._files.versions(valid_text((await scope.workspace.resolve(path)).real)))


async def _with_instructions(result: str, path: str, scope: Scope, context: ToolContext) -> str:
    """A folder's instructions come once, and again when they have changed or left the model's sight."""
    notes = ""
    # The call has had its effect, which must be reported even if the workspace has gone since.
    with suppress(WorkspaceError, TercetError):
        for file in await scope.workspace.instructions(below=path):
            note = valid_text(f"\n\n[Instructions for this folder, from {file.path}:]\n{file.text.strip()}")
            if not (context._has_shown and context._has_shown(scope.redactor.result(note))):
                notes += note
    return Bounded(result + notes) if notes else result


async def _at_path(workspace: Workspace, path: str, inside: Action, *, changes: bool = False) -> list[Resource]:
    found = await workspace.resolve(_bounded(path))
    return [
        path_resource(found, "ask" if relative_to(found.real, found.directory) is None else inside, changes=changes)
    ]


async def _read_resources(arguments: dict[str, Any], scope: Scope) -> list[Resource]:
    path = arguments["path"]
    return [] if path.startswith(STORED_PREFIX) else await _at_path(scope.workspace, path, "allow")


async def _write_resources(arguments: dict[str, Any], scope: Scope) -> list[Resource]:
    return await _at_path(scope.workspace, arguments["path"], "ask", changes=True)


async def _version_shown(arguments: dict[str, Any], workspace: Workspace) -> FileChange:
    file = await workspace.content(arguments["path"], with_text=False)
    return FileChange(valid_text(file.path), file.version, file.version, by="request")


async def _glob_resources(arguments: dict[str, Any], scope: Scope) -> list[Resource]:
    return await _at_path(scope.workspace, _split_glob(_bounded(arguments["pattern"]))[0], "allow")


async def _grep_resources(arguments: dict[str, Any], scope: Scope) -> list[Resource]:
    return await _at_path(scope.workspace, arguments.get("path", "."), "allow")


def _bounded(path: str) -> str:
    if len(path) > MAX_PATH_CHARACTERS:
        raise ToolError(f"A path or pattern can have at most {MAX_PATH_CHARACTERS:,} characters.")
    return path


def _split_glob(pattern: str) -> tuple[str, str]:
    """The directory that a pattern cannot leave, and the rest of the pattern."""
    literal = re.split(r"[*?\[{]", pattern, maxsplit=1)[0]
    root = literal[: literal.rfind("/") + 1]
    rest = pattern[len(root) :]
    if ".." in rest.split("/"):
        raise ToolError("A glob pattern can have `..` only before its first wildcard, as in `../*`.")
    return root or ".", rest or "*"


def _wrapped_lines(text: str) -> Iterator[str]:
    """Long lines come in pieces, so that paging reaches every character."""
    return (piece[1] for piece in re.finditer(rf"(?!\Z)([^\n]{{0,{LINE_CHARACTERS}}})\n?", text))


def _builtin(
    function: Callable[..., Awaitable[Output]],
    resources: _Resources,
    *,
    idempotent: bool = False,
    timeout: float = FILE_TIMEOUT_SECONDS,
    limited_by: str | None = None,
) -> Tool:
    parameters = Parameters(function, function.__name__)
    return Tool(
        spec=parameters.spec,
        # Many models send null for an argument that they mean to leave out.
        parse=lambda given: parameters.parse({name: value for name, value in given.items() if value is not None}),
        run=lambda parsed, context, scope: function(**parameters.complete(parsed, context, scope)),
        resources=resources,
        idempotent=idempotent,
        sequential=not idempotent,
        timeout=timeout,
        limited_by=limited_by,
        shown=_version_shown if resources is _write_resources else None,
        is_builtin=True,
    )


builtin_tools: tuple[Tool, ...] = (
    _builtin(read, _read_resources, idempotent=True),
    _builtin(write, _write_resources),
    _builtin(edit, _write_resources),
    _builtin(glob, _glob_resources, idempotent=True, limited_by="read"),
    _builtin(grep, _grep_resources, idempotent=True, limited_by="read"),
    _builtin(shell, shell_resources, timeout=MAX_TIMEOUT_SECONDS + FILE_TIMEOUT_SECONDS),
)
"""The tools of a coding agent: `read`, `write`, `edit`, `glob`, `grep` and `shell`, for `Agent(tools=...)`.

They work in the session's directory, with the rights of the process unless the agent has a `Sandbox`.
By default, reading and searching inside that
directory is allowed, except credentials, and everything else asks for approval.
"""
