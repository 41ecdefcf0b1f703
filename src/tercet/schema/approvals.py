"""What an approval would allow, and how one is remembered."""

from attrs import frozen


@frozen
class Grant:
    """What a reply of `always` has allowed.

    Attributes:
        id: The grant's id, which `revoke_grant` takes.
        tool: The tool that it is for.
        resource: A path, a command, or `*` for any call.
        location: The directory in which it holds, or `workspace:directory` for a remote one.
        owner: The owner in whose sessions it holds, or `None` for sessions that have none.
        family: Whether `resource` is a pattern of commands.
    """

    id: str
    tool: str
    resource: str
    location: str
    owner: str | None = None
    family: bool = False


@frozen
class Preview:
    """What to show beside a request for approval.

    Attributes:
        covers: The paths or commands that a reply of `always` would allow.
        family: The patterns of commands that it would allow with `family=True`.
        path: The file that `write` or `edit` would change.
        replaces: Whether `write` would replace a file that may exist.
        old: The text that would go. It is absent if the file is too long to show, or may not be read.
        new: The text that would take its place.
        diff: A unified diff from `old` to `new`.
        problem: Why the call would fail if it were approved now.
    """

    covers: tuple[str, ...] = ()
    family: tuple[str, ...] = ()
    path: str | None = None
    replaces: bool = False
    old: str | None = None
    new: str | None = None
    diff: str | None = None
    problem: str | None = None
