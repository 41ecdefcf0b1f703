"""What a revert and a search answer with."""

from attrs import field, frozen

from tercet.schema.codec import ALWAYS


@frozen
class Skipped:
    """A file that a revert left as it is, or a call whose effects it cannot undo.

    Attributes:
        reason: Why, for people.
        path: The file.
        call_id: The call.
        tool: The name of that call's tool.
    """

    reason: str
    path: str | None = None
    call_id: str | None = None
    tool: str | None = None


@frozen
class Restoration:
    """What a revert did to files.

    Attributes:
        restored: The paths that are now as they were before.
        skipped: What was not undone.
    """

    restored: tuple[str, ...] = field(default=(), metadata=ALWAYS)
    skipped: tuple[Skipped, ...] = field(default=(), metadata=ALWAYS)


@frozen
class Match:
    """A prompt, an answer or a title in which a search found all of its words.

    Attributes:
        session_id: The session that has it.
        snippet: One line of the text, from a little before the first word found.
        message_id: The message, or `None` if the match is in the title.
        title: The session's title.
    """

    session_id: str
    snippet: str
    message_id: str | None = None
    title: str | None = None
