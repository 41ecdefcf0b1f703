"""Serves the basic verbs of one session. `schema/session_handle.py` declares them, and `handlers.py` binds them."""

from collections.abc import Awaitable, Sequence
from datetime import datetime
from functools import partial

from attrs import evolve

from tercet.actors.session.machine import commands
from tercet.actors.storage import queries
from tercet.runtime import outcomes
from tercet.runtime.core import Core
from tercet.schema.arguments import (
    MAX_PAGE,
    check_choice,
    check_flag,
    check_integer,
    check_metadata,
    check_name,
    check_prompt,
)
from tercet.schema.attachments import check_files, check_images
from tercet.schema.errors import InvalidParams, NotFound
from tercet.schema.events import PromptAdmitted, Record, Updated
from tercet.schema.ids import CallId, MessageId
from tercet.schema.json import JsonObject, check_text
from tercet.schema.messages import FilePart, ImagePart, Message
from tercet.schema.money import Budget, check_budget
from tercet.schema.times import read_time
from tercet.schema.values import Delivery, EventPage, MessagePage, Outcome, OutputPage, PendingInput, Receipt, Session
from tercet.tools.declared import check_declared

MAX_TITLE_BYTES = 4096
MAX_MODEL_BYTES = 256
MAX_OUTPUT_PAGE = 2**20


async def get(core: Core, session_id: str) -> Session:
    return (await core.store.head(session_id)).view()


async def update(
    core: Core,
    session_id: str,
    title: str | None,
    agent: str | None,
    model: str | None,
    metadata: JsonObject | None,
    budget: Budget | None,
) -> Session:
    name = None if agent is None and model is None else choose_model(core, agent, model)
    data = Updated(
        check_title(core, title), agent, name, model is not None, check_metadata(metadata), check_budget(budget)
    )
    renew = None
    if name is not None and core.store.user is None and core.settings.executes != "none":
        renew = partial(core.locations.setup_after, agent=agent, model=model)
    return (await core.store.write(commands.Update(session_id, data, core.locations.for_users, renew))).view()


def prompt(
    core: Core,
    session_id: str,
    text: str,
    id: str | None,
    delivery: Delivery,
    resume: bool,
    images: Sequence[ImagePart],
    metadata: JsonObject | None,
    at: datetime | None,
    files: Sequence[FilePart],
    tools: Sequence[JsonObject],
    replaces: str | None,
) -> Awaitable[Receipt]:
    data = PromptAdmitted(
        MessageId.create() if id is None else MessageId.check(id, "id"),
        storable_prompt(core, text),
        "steer" if delivery == "steer" else check_choice(delivery, "delivery", Delivery),
        () if images == () else check_images(images),
        not check_flag(resume, "resume"),
        metadata=check_metadata(metadata) or None,
        from_user=bool(metadata) and core.store.user is not None,
    )
    if files != ():
        data = evolve(data, files=tuple(map(core.redactor.file, check_files(files, data.images))))
    if tools != ():
        data = evolve(data, tools=check_declared(tools))
    if at is not None:
        if data.held:
            raise InvalidParams("at asks for work at that time, and resume=false for none: leave one of them out")
        data = evolve(data, delivery="queue", at=read_time(at, "at"))
    command = commands.Admit(session_id, data, id is not None, core.settings.max_pending_inputs, core.lack)
    if replaces is not None:
        from tercet.runtime import edits

        return edits.replace(core, command, MessageId.check(replaces, "replaces"))
    return core.sessions.admit(core.store, command).wait()


async def wait(core: Core, session_id: str, input_id: str | None) -> Outcome:
    if input_id is None:
        return await outcomes.at_rest(core.services, session_id)
    return await outcomes.of_input(core.services, session_id, MessageId.check(input_id, "input_id"))


async def resume(core: Core, session_id: str) -> Outcome:
    state = await core.store.write(commands.Resume(session_id, core.lack))
    if state.claim.stop_seq or state.stopping_through:
        # The work that it would join is being stopped, so it starts after that.
        await outcomes.of_work(core.services, state)
        state = await core.store.write(commands.Resume(session_id, core.lack))
    if not state.at_work:
        return await core.store.read(queries.latest_outcome, session_id, state.seq)
    return await outcomes.of_work(core.services, state)


async def compact(core: Core, session_id: str) -> Outcome:
    state = await core.store.write(commands.RequestCompaction(session_id, core.lack))
    return await outcomes.of_compaction(core.services, state)


async def messages(core: Core, session_id: str, after: int, limit: int) -> MessagePage:
    await _check_page(core, session_id, after, limit)
    found, more = await core.store.read(queries.messages, session_id, after, limit)
    return MessagePage(tuple(map(_without_provider_data, found)), more)


async def events(core: Core, session_id: str, after: int, limit: int) -> EventPage:
    records, more = await read_records(core, session_id, after, limit)
    return EventPage(tuple(record.event() for record in records), more)


async def read_records(core: Core, session_id: str, after: int, limit: int) -> tuple[list[Record], bool]:
    await _check_page(core, session_id, after, limit)
    return await core.store.read(queries.records, session_id, after, limit)


async def inputs(core: Core, session_id: str) -> tuple[PendingInput, ...]:
    head = await core.store.head(session_id)
    return await core.store.scan(queries.pending_inputs, session_id) if head.pending_from else ()


async def cancel_input(core: Core, session_id: str, id: str) -> None:
    await core.store.write(commands.CancelInput(session_id, MessageId.check(id, "id")))


async def output(core: Core, session_id: str, call_id: str, offset: int, limit: int) -> OutputPage:
    CallId.check(call_id, "call_id")
    end = check_integer(offset, "offset", 0) + check_integer(limit, "limit", 1, MAX_OUTPUT_PAGE)
    whole = await core.store.scan(queries.whole_output, session_id, call_id)
    if whole is None:
        await core.store.head(session_id)
        raise NotFound(f"{session_id} has no cut output for {call_id}: an output that fits is whole in its message")
    return OutputPage(whole[offset:end], offset, len(whole), end < len(whole))


def storable_prompt(core: Core, text: str) -> str:
    limit = core.settings.max_prompt_bytes
    check_prompt(text, "text", limit)
    if not core.redactor.function or (redacted := core.redactor.text(text)) is text:
        return text
    return check_prompt(redacted, "the text that redact left", 2 * limit)


def check_title(core: Core, title: str | None) -> str | None:
    return None if title is None else core.redactor.text(check_text(title, "title", MAX_TITLE_BYTES))


def choose_model(core: Core, agent: str | None, model: str | None) -> str:
    """The name of the model that a session would run. Raises `InvalidParams` for an agent or model that cannot run."""
    if core.store.user is not None and agent is not None and agent not in (choices := core.locations.for_users):
        raise InvalidParams(
            f"agent must be one of {', '.join(choices)}, not {agent!r:.60}: "
            "users reach the first agent, and those with for_users=True"
        )
    pinned = None if model is None else check_name(model, "model", MAX_MODEL_BYTES)
    return core.locations.model(core.locations.agent(agent), pinned).name


async def _check_page(core: Core, session_id: str, after: int, limit: int) -> None:
    check_integer(after, "after", 0)
    check_integer(limit, "limit", 1, MAX_PAGE)
    await core.store.head(session_id)


def _without_provider_data(message: Message) -> Message:
    parts = [part if isinstance(part, ImagePart) else evolve(part, opaque=None) for part in message.parts]
    return evolve(message, parts=tuple(parts))
