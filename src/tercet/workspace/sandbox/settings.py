"""What a user says of a sandbox."""

import os
from collections.abc import Sequence

from attrs import field, frozen

from tercet.schema.arguments import check_flag
from tercet.schema.errors import InvalidParams
from tercet.workspace.environment import variable_names

MAX_PATHS = 100


def _paths(given: Sequence[str | os.PathLike[str]]) -> tuple[str, ...]:
    if not isinstance(given, list | tuple) or not all(isinstance(each, str | os.PathLike) for each in given):
        raise InvalidParams(f'a sandbox takes lists of paths, such as ["."], not {given!r:.80}')
    if len(given) > MAX_PATHS:
        raise InvalidParams(f"a sandbox takes up to {MAX_PATHS} paths in a list: name the folders that hold them")
    for path in (paths := tuple(map(os.fspath, given))):
        if not path.strip() or any(sign in path for sign in "\0*?"):
            raise InvalidParams(f"a sandbox takes files and folders, with no wildcards, not {path!r:.80}")
    return paths


@frozen(kw_only=True)
class Sandbox:
    """Confines an agent's commands and file tools, which then need no approval. It needs Linux and bubblewrap.

    Paths are absolute, start with `~`, or are relative to the session's directory.

    Attributes:
        write: What may be changed. That leaves out `.git` unless it is named, and always the store and configuration.
        read: What else may be read, besides the directory, the system and the toolchains on `PATH`.
        env: The names of the variables to pass in, besides a few basic ones such as `PATH`.
        network: Whether commands share this machine's network. Without it they have only a loopback of their own.

    Raises:
        InvalidParams: A value is wrong.
    """

    write: tuple[str, ...] = field(default=(".",), converter=_paths)
    read: tuple[str, ...] = field(default=(), converter=_paths)
    env: tuple[str, ...] = field(default=(), converter=variable_names)
    network: bool = False

    def __attrs_post_init__(self) -> None:
        check_flag(self.network, "a sandbox's network")


def summary(sandbox: Sandbox) -> str:
    changed = ["the directory" if path == "." else path for path in sandbox.write]
    return (
        f"may change {', '.join(changed) or 'nothing'}; "
        f"may read {', '.join(['the directory', *sandbox.read])} and the system's programs; "
        f"{'has the' if sandbox.network else 'has no'} network"
    )
