"""A session in this process. It holds an id and nothing else of the session, so it never goes stale."""

from collections.abc import AsyncIterator, Container, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from typing import Self

import trio
from attrs import evolve

from tercet.actors.hub import Subscription
from tercet.actors.request import Reply
from tercet.actors.session.binding import bind
from tercet.actors.session.history import History
from tercet.actors.session.machine import commands
from tercet.actors.session.machine.state import SessionState
from tercet.actors.storage import queries
from tercet.actors.storage.batch import DeleteSession
from tercet.models.model import ModelError
from tercet.runtime import outcomes
from tercet.runtime.core import Core
from tercet.schema import events
from tercet.schema.arguments import MAX_PAGE, check_choice, check_flag, check_images, check_integer, check_name
from tercet.schema.errors import Conflict, InvalidParams, NotFound, TercetError, Unavailable
from tercet.schema.events import Record
from tercet.schema.ids import CallId, MessageId, SessionId
from tercet.schema.json import check_text, valid_text
from tercet.schema.messages import Failure, ImagePart, Message
from tercet.schema.values import (
    Delivery,
    Delta,
    Event,
    EventPage,
    MessagePage,
    Outcome,
    OutputPage,
    PendingInput,
    Receipt,
    Session,
    Synced,
)

MAX_TITLE_BYTES = 4096
MAX_MODEL_BYTES = 256
MAX_OUTPUT_PAGE = 2**20
CLEANUP_TIMEOUT_SECONDS = 30


class LocalSession:
    """Implements `SessionHandle`, which documents its methods."""

    def __init__(self, core: Core, id: str) -> None:
        self._id = SessionId.check(id, "session_id")
        self._core, self._services, self._store = core, core.services, core.services.store

    @property
    def id(self) -> str:
        return self._id

    def __repr__(self) -> str:
        return f"<session {self._id}>"

    async def get(self) -> Session:
        return (await self._store.head(self._id)).view()

    async def update(self, *, title: str | None = None, agent: str | None = None, model: str | None = None) -> Session:
        if title is not None:
            check_text(title, "title", MAX_TITLE_BYTES)
        name = None if agent is None and model is None else choose_model(self._core, agent, model)
        data = events.Updated(title, agent, name, model is not None)
        return (await self._store.write(commands.Update(self._id, data))).view()

    async def delete(self) -> None:
        for _ in range(5):
            await self.interrupt()
            if await self._store.write(DeleteSession(self._id)):
                return
        raise Conflict(f"{self._id} keeps getting new work: stop prompting it, and delete it again")

    async def prompt(
        self,
        text: str,
        *,
        id: str | None = None,
        delivery: Delivery = "steer",
        resume: bool = True,
        images: Sequence[ImagePart] = (),
    ) -> Receipt:
        if self._id in self._services.drains:
            # A drain that has just answered ends in this very tick. After it, the admission can carry the next claim.
            await trio.lowlevel.cancel_shielded_checkpoint()
        await trio.lowlevel.checkpoint_if_cancelled()
        return await self._prompt_nowait(text, id, delivery, resume, images).wait()

    async def wait(self, input_id: str | None = None) -> Outcome:
        if input_id is None:
            return await outcomes.at_rest(self._services, self._id)
        return await outcomes.of_input(self._services, self._id, MessageId.check(input_id, "input_id"))

    async def resume(self) -> Outcome:
        state = await self._store.write(commands.Resume(self._id, self._all_agents()))
        if state.stop_seq:
            # The work that it would join is being stopped on another node, so it starts after that.
            await outcomes.of_work(self._services, state)
            state = await self._store.write(commands.Resume(self._id, self._all_agents()))
        if state.status in ("idle", "failed"):
            return await self._store.read(queries.latest_outcome, self._id, state.seq)
        return await outcomes.of_work(self._services, state)

    async def interrupt(self, *, drop_pending: bool = False) -> bool:
        check_flag(drop_pending, "drop_pending")
        try:
            with self._services.hub.frozen_text(self._id) as partial:
                state = await self._store.write(commands.Interrupt(self._id, partial, drop_pending))
        except NotFound:
            return False
        with trio.move_on_after(CLEANUP_TIMEOUT_SECONDS):
            await await_stop(self._core, self._id, state)
        return state is not None

    async def compact(self) -> Outcome:
        services, state = self._services, await self._store.head(self._id)
        location = services.locations.get(state.directory, state.workspace)
        if (bound := location.agent(state.agent)) is None:
            raise Unavailable(f"this process has no agent named {state.agent!r}, which {self._id} uses")
        binding = bind(services, location, bound, state, History())
        await binding.history.refresh(self._store, state)
        try:
            compaction = await binding.compact(state, binding.sizes(state, ()), "demand")
        except ModelError as error:
            return Outcome("failed", error=Failure(error.type, valid_text(str(error))))
        except TercetError:
            raise
        except Exception as error:
            return Outcome("failed", error=Failure("internal", valid_text(f"{type(error).__name__}: {error}")))
        if compaction is None:
            return Outcome("completed")
        await self._store.write(commands.Compact(self._id, state.log_id, compaction))
        return Outcome("completed", compaction.data.summary, compaction.data.message_id)

    async def messages(self, *, after: int = 0, limit: int = 100) -> MessagePage:
        await self._check_page(after, limit)
        messages, more = await self._store.read(queries.messages, self._id, after, limit)
        return MessagePage(tuple(map(_without_provider_data, messages)), more)

    async def events(self, *, after: int = 0, limit: int = 100) -> EventPage:
        records, more = await self._records(after, limit)
        return EventPage(tuple(record.event() for record in records), more)

    @asynccontextmanager
    async def subscribe(self, *, after: int = 0) -> AsyncIterator[AsyncIterator[Event | Delta]]:
        with self._subscription(after) as subscription:
            await self._store.head(self._id)
            yield _Stream(subscription)

    async def inputs(self) -> tuple[PendingInput, ...]:
        state = await self._store.head(self._id)
        return await self._store.scan(queries.pending_inputs, self._id) if state.pending_from else ()

    async def cancel_input(self, id: str) -> None:
        if await self._store.write(commands.CancelInput(self._id, MessageId.check(id, "id"))):
            return
        if (await self._store.read(queries.input_outcome, self._id, id))[0] == "promoted":
            raise Conflict(f"{id} has already been promoted: interrupt the session to stop its work")

    async def output(self, call_id: str, *, offset: int = 0, limit: int = 50_000) -> OutputPage:
        CallId.check(call_id, "call_id")
        end = check_integer(offset, "offset", 0) + check_integer(limit, "limit", 1, MAX_OUTPUT_PAGE)
        whole = await self._store.scan(queries.whole_output, self._id, call_id)
        if whole is None:
            await self._store.head(self._id)
            raise NotFound(f"{self._id} has no cut output for {call_id}: an output that fits is whole in its message")
        return OutputPage(whole[offset:end], offset, len(whole), end < len(whole))

    # For the gateway, which keeps the order of prompts and sends events without decoding them.

    def _prompt_nowait(
        self, text: str, id: str | None, delivery: Delivery, resume: bool, images: Sequence[ImagePart]
    ) -> Reply[Receipt]:
        return self._core.directory.admit(self._admission(text, id, delivery, resume, images))

    async def _records(self, after: int, limit: int) -> tuple[list[Record], bool]:
        await self._check_page(after, limit)
        return await self._store.read(queries.records, self._id, after, limit)

    @contextmanager
    def _subscription(self, after: int) -> Iterator[Subscription]:
        hub = self._services.hub
        subscription = Subscription(hub, self._store, self._id, check_integer(after, "after", 0))
        with hub.following(subscription):
            yield subscription

    def _admission(
        self, text: str, id: str | None, delivery: Delivery, resume: bool, images: Sequence[ImagePart]
    ) -> commands.Admit:
        settings = self._core.settings
        check_text(text, "text", settings.max_prompt_bytes)
        if not text or text.isspace():
            raise InvalidParams("text must not be blank")
        data = events.PromptAdmitted(
            MessageId.create() if id is None else MessageId.check(id, "id"),
            text,
            "steer" if delivery == "steer" else check_choice(delivery, "delivery", Delivery),
            () if images == () else check_images(images),
            not check_flag(resume, "resume"),
        )
        return commands.Admit(self._id, data, id is not None, settings.max_pending_inputs, self._all_agents())

    def _all_agents(self) -> Container[str] | None:
        """With several nodes, another may have an agent that this one lacks."""
        return None if self._store.shared or self._core.settings.executes == "none" else self._core.locations.agents

    async def _check_page(self, after: int, limit: int) -> None:
        check_integer(after, "after", 0)
        check_integer(limit, "limit", 1, MAX_PAGE)
        await self._store.head(self._id)


class _Stream:
    def __init__(self, subscription: Subscription) -> None:
        self._subscription = subscription
        self._ready: list[Record | Delta] = []

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event | Delta:
        await trio.lowlevel.checkpoint()
        while not self._ready:
            self._ready = [
                item for item in reversed(await self._subscription.receive()) if not isinstance(item, Synced)
            ]
        item = self._ready.pop()
        return item.event() if isinstance(item, Record) else item


def choose_model(core: Core, agent: str | None, model: str | None) -> str:
    """The name of the model that a session would run. Raises `InvalidParams` for an agent or model that cannot run."""
    pinned = None if model is None else check_name(model, "model", MAX_MODEL_BYTES)
    return core.locations.model(core.locations.agent(agent), pinned).name


async def await_stop(core: Core, session_id: str, state: SessionState | None) -> None:
    """Waits until a drain that was stopped in `state` has cleaned up, or another node has stopped it."""
    if state is not None and state.stop_seq:
        await outcomes.of_work(core.services, state)
    await core.directory.await_cleanup(session_id)


def _without_provider_data(message: Message) -> Message:
    parts = [part if isinstance(part, ImagePart) else evolve(part, opaque=None) for part in message.parts]
    return evolve(message, parts=tuple(parts))
