"""What the web protocols share: a client's ids and messages, as a session and its prompts."""

import hashlib
import re
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import Any, TypeAlias, TypeVar

import msgspec
import orjson
from attrs import frozen

from tercet.gateway.front_ends.answers import Answers, decline_requests
from tercet.gateway.front_ends.following import Renderer, TurnEnd, TurnFollower
from tercet.gateway.front_ends.turns import Turn, find_turn, message_at
from tercet.schema.api import Sessions
from tercet.schema.attachments import attachment, check_files, check_images
from tercet.schema.errors import Conflict, InvalidParams, LimitExceeded, NotFound, RateExceeded
from tercet.schema.ids import IdType, MessageId, SessionId
from tercet.schema.json import Json, JsonObject
from tercet.schema.messages import Attachment, FilePart, ImagePart, Message
from tercet.schema.redaction import Redactor
from tercet.schema.session_handle import SessionHandle
from tercet.schema.values import PendingInput, Receipt, Session, User

T = TypeVar("T")
Send: TypeAlias = Callable[[JsonObject], Awaitable[None]]
Offer: TypeAlias = Callable[[JsonObject], bool]
"""Sends at once, or returns false."""

ONLY_ATTACHED = "(See what is attached.)"
PAGE_CONTEXT = "page-context.txt"
TITLE_CHARACTERS = 200
MAX_NEW_MESSAGES = 100
ATTEMPTS = 20
_AGAIN = ":again-"
"""A prompt's id stays taken after an edit, so the next version of its message has this and a number added."""
_MAX_STEM_CHARACTERS = 100


@frozen
class UserMessage:
    """`id` is the client's own."""

    id: str
    texts: Sequence[str]
    attached: Sequence[Attachment] = ()
    tools: Sequence[JsonObject] = ()
    metadata: JsonObject | None = None

    @property
    def text(self) -> str:
        return "\n\n".join(self.texts) or (ONLY_ATTACHED if self.attached else "")

    @property
    def images(self) -> list[ImagePart]:
        return [each for each in self.attached if isinstance(each, ImagePart)]

    @property
    def files(self) -> list[FilePart]:
        return [each for each in self.attached if isinstance(each, FilePart)]


Earlier: TypeAlias = tuple[str, Callable[[], UserMessage]]
"""The id of a message that has no answer on the page, and what parses it."""


class Chat:
    """One conversation of one caller with one agent."""

    def __init__(self, sessions: Sessions, user: User | None, agent: str, id: str, redactor: Redactor) -> None:
        self._redactor = redactor
        self.sessions, self.may_approve, self._agent = sessions, user is None or user.may_approve, agent
        self.session: SessionHandle = sessions.session(_our_id(SessionId, id, user and user.id))
        self.answers = Answers(sessions, self.session.id, self.may_approve)

    async def exists(self) -> bool:
        return await self._get() is not None

    async def say(
        self, said: UserMessage, earlier: Sequence[Earlier], is_redo: Callable[[Turn, Message], bool]
    ) -> Turn:
        """Prompts, unless this message is there already. One that is there with other words is an edit.

        `is_redo` is given the stored turn and message, and says whether to answer it anew.
        """
        if len(earlier) >= MAX_NEW_MESSAGES:
            raise LimitExceeded(f"more than {MAX_NEW_MESSAGES} messages of the user's follow the last answer")
        session, id = self.session, _our_id(MessageId, said.id, self.session.id)
        found = await self._get()
        if (now := found) is None:
            title = self._redactor.text(said.text).strip()[:TITLE_CHARACTERS]
            now = await (await self.sessions.create_session(session.id, agent=self._agent, title=title or None)).get()
        if now.agent != self._agent:
            await session.update(agent=self._agent)
        for each in earlier:
            await self._hold(*each)
        try:
            if not (receipt := await self._prompt(said, id)).duplicate:
                return await self._taken(receipt, may_be_asking=now.status in ("running", "waiting"))
        except Conflict:
            pass
        except (InvalidParams, LimitExceeded):
            if found is None and (await session.get()).seq == 1:
                await session.delete()
            raise
        for _ in range(ATTEMPTS):
            if turn := await self._say_again(said, _stem(id), is_redo):
                return turn
        raise Conflict("this message keeps being changed from elsewhere: send it again")

    async def follow(self, turn: Turn, renderer: Renderer) -> TurnEnd:
        return await TurnFollower(self.sessions, self.session.id, turn, renderer, may_approve=self.may_approve).run()

    async def _get(self) -> Session | None:
        try:
            return await self.session.get()
        except NotFound:
            return None

    async def _say_again(self, said: UserMessage, stem: str, is_redo: Callable[[Turn, Message], bool]) -> Turn | None:
        """For a message whose id is taken. Gives `None` if another request has changed that message meanwhile."""
        session = self.session
        seq = (await session.get()).seq
        if pending := next((each for each in await session.inputs() if _stem(each.id) == stem), None):
            if self._has_same_text(pending, said) and not pending.held:
                return Turn(pending.id, seq)
            with suppress(Conflict):
                await session.cancel_input(pending.id)
            return None
        if (turn := await find_turn(session, lambda id: _stem(id) == stem)) is None:
            is_unchanged = (await session.get()).seq == seq
            return await self._prompt_version(said, f"{stem}{_AGAIN}{seq}") if is_unchanged else None
        if (stored := await message_at(session, turn.after)) is None:
            return None
        if not self._has_same_content(stored, said):
            # Two copies of one edit get one id, so the second does not stop the first.
            return await self._prompt_version(said, f"{stem}{_AGAIN}{stored.seq}", replaces=stored.id)
        if not is_redo(turn, stored):
            return turn
        with suppress(NotFound):
            await session.regenerate(stored.id)
            return await find_turn(session, lambda id: id == stored.id)
        return None

    async def _prompt_version(self, said: UserMessage, id: str, replaces: str | None = None) -> Turn | None:
        seq = (await self.session.get()).seq
        try:
            receipt = await self._prompt(said, id, replaces=replaces)
        except NotFound:
            return None
        except Conflict:
            is_replaced = replaces is not None and not await find_turn(self.session, lambda id: id == replaces)
            if is_replaced or (replaces is None and (await self.session.get()).seq > seq):
                return None
            raise
        return await self._taken(receipt)

    async def _hold(self, given_id: str, read: Callable[[], UserMessage]) -> None:
        """A page keeps a message that was refused, so refusing it again would end the chat. The model is told."""
        id = _our_id(MessageId, given_id, self.session.id)
        with suppress(Conflict):
            try:
                await self._prompt(read(), id, resume=False)
            except RateExceeded:
                raise
            except (InvalidParams, LimitExceeded) as error:
                await self.session.prompt(f"(A message of mine was refused here: {error})", id=id, resume=False)

    async def _prompt(self, said: UserMessage, id: str, *, resume: bool = True, replaces: str | None = None) -> Receipt:
        return await self.session.prompt(
            said.text,
            id=id,
            resume=resume,
            images=said.images,
            files=said.files,
            tools=said.tools,
            metadata=said.metadata,
            replaces=replaces,
        )

    async def _taken(self, receipt: Receipt, *, may_be_asking: bool = True) -> Turn:
        if may_be_asking and self.may_approve and not receipt.duplicate:
            await decline_requests(self.sessions, receipt)
        return Turn(receipt.id, receipt.admitted_seq)

    def _has_same_text(self, pending: PendingInput, said: UserMessage) -> bool:
        text = self._redactor.text(said.text)
        return text.startswith(pending.text) if pending.cut else text == pending.text

    def _has_same_content(self, stored: Message, said: UserMessage) -> bool:
        """What the page was showing at the time is no part of what its user said."""
        files = [self._redactor.file(each) for each in check_files(said.files) if each.name != PAGE_CONTEXT]
        return (
            stored.text == self._redactor.text(said.text)
            and stored.parts[1:] == check_images(said.images)
            and [each for each in stored.files if each.name != PAGE_CONTEXT] == files
        )


def parse(body: Json, kind: type[T], place: str = "$") -> T:
    """Raises `InvalidParams`, which names the field."""
    try:
        return msgspec.convert(body, kind)
    except msgspec.MsgspecError as error:
        text = str(error).replace("`$", f"`{place}")
        raise InvalidParams(
            f"the body is not valid: {text}{'' if place in text or place == '$' else f' - at `{place}`'}"
        ) from None


def from_data_url(url: str, name: str, place: str, media_type: str | None = None) -> Attachment:
    if not (found := re.match(r"data:([^;,]{0,200})[^,]{0,200};base64,", url)):
        raise InvalidParams(f"{place} must be a data: URL in base64, because Tercet fetches nothing")
    return attachment((media_type or found[1]).lower(), url[found.end() :], name)


def _stem(id: str) -> str:
    """What the ids of all versions of a message have in common. It leaves room for a version's number."""
    stem = id.partition(_AGAIN)[0]
    return stem if len(stem) <= _MAX_STEM_CHARACTERS else _hashed(MessageId, stem, None)


def _our_id(kind: IdType, given: str, whose: Any) -> str:
    """One of ours is kept. Any other stands for a different one for each user, or in each session."""
    with suppress(InvalidParams):
        return kind.check(given, "id")
    return _hashed(kind, given, whose)


def _hashed(kind: IdType, given: str, whose: Any) -> str:
    return f"{kind.prefix}chat-{hashlib.blake2b(orjson.dumps([whose, given]), digest_size=16).hexdigest()}"
