"""A title that a front end took from the first message follows that message when it is edited."""

from tercet.actors.session.machine.fold import Change
from tercet.schema import events

TITLE_CHARACTERS = 200
LEAST_EXCERPT = 40
"""A shorter title that only starts the message, such as "Refund", was more likely chosen."""


def is_taken_from(title: str | None, text: str) -> bool:
    excerpt, start = " ".join((title or "").removesuffix("…").split()), text.strip()[: 100 * TITLE_CHARACTERS]
    if not excerpt or not (words := " ".join(start.split())).startswith(excerpt):
        return False
    return len(title or "") >= LEAST_EXCERPT or excerpt in (words, " ".join(start.partition("\n")[0].split()))


def follow(change: Change, prompt: events.PromptAdmitted) -> None:
    if not (prompt.synthetic or prompt.at):
        change.emit(events.Updated(" ".join(prompt.text[: 100 * TITLE_CHARACTERS].split())[:TITLE_CHARACTERS]))
