"""What the web protocols share: a client's ids and messages, as a session and its prompts."""

import hashlib
import re
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import Any, TypeAlias, TypeVar

import msgspec
import orjson
from attrs import frozen

from tercet.gateway.front_ends.turns import Pause, Teller, Turn, TurnFollower, transcript
from tercet.schema.api import SessionHandle, Sessions
from tercet.schema.attachments import attachment
from tercet.schema.errors import Conflict, Forbidden, InvalidParams, LimitExceeded, NotFound
from tercet.schema.ids import IdType, MessageId, SessionId
from tercet.schema.json import Json, JsonObject
from tercet.schema.messages import Attachment, FilePart, ImagePart, Message
from tercet.schema.values import Outcome, Receipt, User

T = TypeVar("T")
Send: TypeAlias = Callable[[JsonObject], Awaitable[None]]

DENIED = "The user declined this."
ONLY_ATTACHED = "(See what is attached.)"
OVERTAKEN = "The user sent a new message instead of an answer."
TITLE_CHARACTERS = 200
_AGAIN = ":again-"
"""A prompt's id stays taken after a revert, so the next one of its message has this and a number added."""


@frozen
class Said:
    """A user's message. `id` is the client's own."""

    id: str
    texts: Sequence[str]
    attached: Sequence[Attachment] = ()
    tools: Sequence[JsonObject] = ()
    metadata: JsonObject | None = None

    @property
    def text(self) -> str:
        return "\n\n".join(self.texts) or (ONLY_ATTACHED if self.attached else "")


class Chat:
    """One conversation of one caller with one agent."""

    def __init__(
        self, sessions: Sessions, user: User | None, agent: str, id: str, redact: Callable[[str], str]
    ) -> None:
        self._redact = redact
        self.sessions, self.may_approve, self._agent = sessions, user is None or user.may_approve, agent
        self.session: SessionHandle = sessions.session(_our_id(SessionId, id, user and user.id))

    async def exists(self) -> bool:
        with suppress(NotFound):
            return bool(await self.session.get())
        return False

    async def say(self, said: Said, is_redo: Callable[[Message, Sequence[Message]], bool]) -> Turn:
        """Prompts, unless this message is there already. One that is there with other words is an edit.

        `is_redo` is given the stored message and those after it, and says whether to answer it anew.
        """
        session, id = self.session, _our_id(MessageId, said.id, self.session.id).partition(_AGAIN)[0]
        is_new, is_same = not await self.exists(), False
        await self.sessions.create_session(
            session.id, agent=self._agent, title=self._redact(said.text).strip()[:TITLE_CHARACTERS] or None
        )
        try:
            if not (is_same := (receipt := await self._prompt(said, id)).duplicate):
                return await self._taken(receipt)
        except Conflict:
            pass
        except (InvalidParams, LimitExceeded):
            if is_new and (await session.get()).seq == 1:
                await session.delete()
            raise
        seq = (await session.get()).seq
        if waiting := [each.id for each in await session.inputs() if each.id.partition(_AGAIN)[0] == id]:
            return Turn(waiting[0], seq)
        messages = await transcript(session)
        if (
            index := next((n for n, each in enumerate(messages) if each.id.partition(_AGAIN)[0] == id), None)
        ) is not None:
            stored = messages[index]
            is_same = (is_same and stored.id == id) or self._has_same_words(stored, said)
            if is_same and not is_redo(stored, messages[index + 1 :]):
                return Turn(stored.id, stored.seq, True)
            await session.interrupt()
            await session.revert(before=stored.id)
        return await self._taken(await self._prompt(said, f"{id}{_AGAIN}{seq}"))

    async def approve(
        self, id: str, is_approved: bool, reason: str | None, arguments: JsonObject | None = None
    ) -> None:
        """Answers a request for approval, if it is still open. So repeating an answer is harmless."""
        if any(each.id == id for each in await self.sessions.permission_requests(self.session.id)):
            if not self.may_approve:
                raise Forbidden("only a user who may approve can answer this request")
            with suppress(Conflict):
                if is_approved:
                    await self.sessions.reply_permission(id, "once", arguments=arguments)
                else:
                    await self.sessions.reply_permission(id, "reject", message=(reason or "").strip() or DENIED)

    async def answer(self, values: dict[str, Json]) -> None:
        """Gives each call that waits for the user its value, by the call's id."""
        for wait in await self.sessions.waits(self.session.id, kind="signal") if values else ():
            if wait.from_user and wait.name and wait.call_id in values:
                with suppress(Forbidden):  # Another request was quicker.
                    await self.session.signal(wait.name, values[wait.call_id])

    async def tell(self, turn: Turn, teller: Teller) -> Outcome | Pause:
        return await TurnFollower(self.sessions, self.session.id, turn, teller, may_approve=self.may_approve).run()

    async def _prompt(self, said: Said, id: str) -> Receipt:
        if (await self.session.get()).agent != self._agent:
            await self.session.update(agent=self._agent)
        images = [each for each in said.attached if isinstance(each, ImagePart)]
        files = [each for each in said.attached if isinstance(each, FilePart)]
        return await self.session.prompt(
            said.text, id=id, images=images, files=files, tools=said.tools, metadata=said.metadata
        )

    async def _taken(self, receipt: Receipt) -> Turn:
        """A new message must not wait behind a request that its sender has passed over."""
        for request in await self.sessions.permission_requests(self.session.id) if self.may_approve else ():
            await self.approve(request.id, False, OVERTAKEN)
        return Turn(receipt.id, receipt.admitted_seq)

    def _has_same_words(self, stored: Message, said: Said) -> bool:
        images = [each for each in said.attached if isinstance(each, ImagePart)]
        return stored.text == self._redact(said.text) and list(stored.parts[1:]) == images


def parse(body: bytes | Json, kind: type[T], place: str = "$") -> T:
    """Raises `InvalidParams`, which names the field."""
    try:
        return msgspec.json.decode(body, type=kind) if place == "$" else msgspec.convert(body, kind)
    except (msgspec.MsgspecError, RecursionError, UnicodeError) as error:
        text = str(error).replace("`$", f"`{place}")
        raise InvalidParams(
            f"the body is not valid: {text}{'' if place in text or place == '$' else f' - at `{place}`'}"
        ) from None


def from_data_url(url: str, name: str, place: str, media_type: str | None = None) -> Attachment:
    if not (found := re.match(r"data:([^;,]{0,200})[^,]{0,200};base64,", url)):
        raise InvalidParams(f"{place} must be a data: URL in base64, because Tercet fetches nothing")
    return attachment((media_type or found[1]).lower(), url[found.end() :], name)


def _our_id(kind: IdType, given: str, whose: Any) -> str:
    """One of ours is kept. Any other stands for a different one for each user, or in each session."""
    with suppress(InvalidParams):
        return kind.check(given, "id")
    return f"{kind.prefix}chat-{hashlib.blake2b(orjson.dumps([whose, given]), digest_size=16).hexdigest()}"
