"""The verbs of one session. `api.py` has those that span sessions, and the implementation."""

from collections.abc import AsyncIterator, Sequence
from contextlib import AbstractAsyncContextManager
from datetime import datetime
from typing import Protocol, overload

from tercet.schema.history import Restoration
from tercet.schema.ids import MessageId, SessionId, SignalId
from tercet.schema.json import Json, JsonObject
from tercet.schema.messages import FilePart, ImagePart
from tercet.schema.money import Budget
from tercet.schema.updates import Delta, Update
from tercet.schema.values import (
    Delivery,
    Event,
    EventPage,
    MessagePage,
    Outcome,
    OutputPage,
    PendingInput,
    Receipt,
    Schedule,
    Session,
)
from tercet.schema.verbs import Named, verb


class SessionHandle(Protocol):
    """One conversation with an agent, as `create_session` and `session` give it.

    A handle holds only the session's id, so it never goes stale. Cancelling a call never stops the session's work, and
    a cancelled write is either saved whole or not at all.

    Any call may raise `NotFound` if there is no such session, `InvalidParams` for a wrong argument, and `Unavailable`
    while the store or the gateway cannot be reached.
    """

    @property
    def id(self) -> str:
        """The session's id."""

    @verb("session.get", "read")
    async def get(self) -> Session:
        """Returns the session's present status, settings and usage."""

    @verb("session.update", "write")
    async def update(
        self,
        *,
        title: str | None = None,
        agent: str | None = None,
        model: str | None = None,
        metadata: JsonObject | None = None,
        budget: Budget | None = None,
    ) -> Session:
        """Changes the session's settings, from its next request to the model. What is left out stays as it is.

        Args:
            title: A name for people to read, of up to 4,096 bytes.
            agent: The name of the agent that takes over.
            model: A model string, such as `openai/NAME`. The session keeps it whichever agent it has.
            metadata: A JSON object of up to 16 KiB, which replaces the earlier one whole.
            budget: Replaces the earlier budget whole. What has been spent still counts.

        Returns:
            The session after the change.
        """

    @verb("session.delete", "writes")
    async def delete(self) -> None:
        """Stops the session's work, and deletes it with its whole log. The sessions of its subagents go too.

        Raises:
            Conflict: The session keeps getting new work.
        """

    @verb("session.prompt", "prompt", new_id=MessageId)
    async def prompt(
        self,
        text: str,
        *,
        id: str | None = None,
        delivery: Delivery = "steer",
        resume: bool = True,
        images: Sequence[ImagePart] = (),
        metadata: JsonObject | None = None,
        at: datetime | None = None,
        files: Sequence[FilePart] = (),
        tools: Sequence[JsonObject] = (),
        replaces: str | None = None,
    ) -> Receipt:
        """Sends a message to the agent, and returns once it is saved. `wait` gives the answer.

        Args:
            text: The message. It must not be blank.
            id: `msg_` and up to 120 more characters. With one, sending the same prompt again is safe.
            delivery: `steer` joins the work under way before its next request to the model; `queue` waits until that
                work is done.
            resume: If false, the message is only saved, and goes along with the session's next work.
            images: Up to 20 images.
            metadata: A JSON object of up to 16 KiB, which is shown on the message and which tools can read.
            at: A time with its zone. The message is saved now, and joins the queue then.
            files: Up to 20 PDFs and text files.
            tools: Tools that the caller runs itself, until the next prompt: each a `name`, a `description` and
                `parameters`. A call of one waits for a signal with the call's id as its name.
            replaces: The id of a user message that this one is an edit of. The work is stopped. Then one transaction
                takes that message and all after it out of the conversation, as `revert` does, and saves this one.

        Returns:
            A receipt, whose `id` is what `wait` takes.

        Raises:
            Conflict: The id was used for another session, text, file, delivery, metadata or time.
            LimitExceeded: The prompt is too large, or too many are pending.
            NotFound: `replaces` is not in the history.
            Unavailable: The runtime does not have the session's agent.
        """

    @verb("session.call", "writes", new_id=MessageId)
    async def call(
        self,
        tool: Named | str,
        arguments: JsonObject | None = None,
        *,
        id: str | None = None,
        at: datetime | None = None,
    ) -> Receipt:
        """Queues one call of one of the agent's tools, with no model, and returns once that is saved.

        The call is judged, approved and recovered as a model's is. `wait` gives its result as `value`, or an error of
        the type `tool` or `unknown`.

        Args:
            tool: The tool, or its name.
            arguments: A JSON object of up to 4 MiB.
            id: `msg_` and up to 120 more characters. With one, sending the same call again is safe.
            at: A time with its zone. The call is saved now, and joins the queue then.

        Returns:
            A receipt, whose `id` is what `wait` takes.

        Raises:
            InvalidParams: The agent has no such tool, or the tool does not take these arguments.
            Conflict: The id was used for something else.
            LimitExceeded: The arguments are too large, or too many inputs are pending.
        """

    @verb("session.wait", "wait", repeatable=True)
    async def wait(self, input_id: str | None = None) -> Outcome:
        """Waits until the work on a prompt has ended, and returns how it ended.

        It waits through approvals and restarts, and gives the same answer if it is asked again later.

        Args:
            input_id: The `id` of the prompt's receipt. Without one, it waits until the session is idle or failed, and
                gives the latest outcome.

        Returns:
            The answer, or why there is none. Failed work is an outcome, and not an exception.

        Raises:
            NotFound: The session has no such prompt.
        """

    @verb("session.resume", "work")
    async def resume(self) -> Outcome:
        """Carries on after an interrupt or a failure, and waits until that work has ended.

        It runs the prompts that are held, and has the model answer a history that lacks an answer. If the session is
        already working, it only waits. With nothing to do, it calls no model.

        Returns:
            How the work ended or, if there was none, the latest outcome.
        """

    @verb("session.interrupt", "write", result_field="interrupted")
    async def interrupt(self, *, drop_pending: bool = False) -> bool:
        """Stops the session's work, and that of its subagents.

        The text that has been streamed is kept. Calls that run or wait fail, and requests for approval are withdrawn.
        Prompts that the model has not seen are held until the next prompt or `resume`. Schedules stay, and so do
        prompts for later.

        Args:
            drop_pending: Cancels the prompts that the model has not seen, those for later included.

        Returns:
            Whether there was work to stop. It is false for a session that does not exist, too.
        """

    @verb("session.compact", "work")
    async def compact(self) -> Outcome:
        """Has the model summarise the older history, and waits for that. `interrupt` stops it.

        From then on the model is sent the summary in place of those messages. `messages` still gives them all.

        Returns:
            An outcome whose `text` is the summary. It has none if there was too little to gain.

        Raises:
            Conflict: The session has been stopped, and some of its calls have yet to end.
        """

    @verb("session.fork", "writes", new_id=SessionId)
    async def fork(self, *, before: str | None = None, id: str | None = None) -> "SessionHandle":
        """Copies the conversation into a new, idle session.

        The copy has this session's owner and metadata, and draws on the same budget. Pending prompts, unfinished
        calls and schedules stay behind.

        Args:
            before: The id of a user message. It and all after it are left out.
            id: The new session's. With one, asking again gives the same fork.

        Returns:
            The new session.

        Raises:
            NotFound: `before` is not in the history.
            Conflict: Another session has the id, or this one was reverted meanwhile.
        """

    @verb("session.revert", "writes", repeatable=True)
    async def revert(self, *, before: str, files: bool = False) -> Restoration:
        """Takes a user message and all after it out of the conversation.

        The log keeps them, and their cost stays spent. The call can be repeated until the next prompt runs.

        Args:
            before: The id of that user message.
            files: Also puts back what `write` and `edit` have changed since, unless someone else has changed it too.

        Returns:
            With `files`, what was put back and what could not be.

        Raises:
            NotFound: `before` is not in the history.
            Conflict: The session is running or waiting.
        """

    @verb("session.regenerate", "writes")
    async def regenerate(self, message_id: str | None = None) -> Session:
        """Has a user message answered again, and returns once that is saved. `wait()` gives the new answer.

        The work is stopped, and the old answer and all after it leave the conversation. If that turn made calls whose
        effects may stand, they are kept, and only what followed the last of them is written again.

        Args:
            message_id: The id of that user message. The default is the latest.

        Returns:
            The session, whose events after `seq` are those of the new answer.

        Raises:
            NotFound: There is no such message in the history.
        """

    @verb("session.messages", "read")
    async def messages(self, *, after: int = 0, limit: int = 100) -> MessagePage:
        """Returns a page of the conversation, oldest first.

        Args:
            after: The `seq` of the last message that you have, or 0 for the start.
            limit: The most to return, up to 1,000. A page of large messages has fewer.
        """

    @verb("session.events", "read")
    async def events(self, *, after: int = 0, limit: int = 100) -> EventPage:
        """Returns a page of the session's log, which records all that has happened in it, oldest first.

        Args:
            after: The `seq` of the last event that you have, or 0 for the start.
            limit: The most to return, up to 1,000. A page of large events has fewer.
        """

    @overload
    def subscribe(self, *, after: int = 0) -> AbstractAsyncContextManager[AsyncIterator[Event | Delta]]: ...

    @overload
    def subscribe(self, *, after: int = 0, progress: bool) -> AbstractAsyncContextManager[AsyncIterator[Update]]: ...

    def subscribe(
        self, *, after: int = 0, progress: bool = False
    ) -> AbstractAsyncContextManager[AsyncIterator[Update]]:
        """Follows the session live: use it with `async with`, and iterate over what that gives.

        Each `Event` comes once and in order, the stored ones first. Between them, each `Delta` has text that the model
        is writing. Cancelling a read loses nothing.

        Args:
            after: The `seq` of the last event that you have, or 0 for the start.
            progress: Also gives tools' live output, as `Progress`.

        Raises:
            NotFound: There is no such session, or it has been deleted meanwhile.
        """

    @verb("input.list", "read", result_field="inputs")
    async def inputs(self) -> tuple[PendingInput, ...]:
        """Returns the prompts that are saved and that the model has not seen yet, oldest first."""

    @verb("input.cancel", "write", repeatable=True)
    async def cancel_input(self, id: str) -> None:
        """Withdraws a prompt that the model has not seen yet. Doing so again is harmless.

        Args:
            id: The prompt's id.

        Raises:
            NotFound: The session has no such prompt.
            Conflict: It is already part of the conversation.
        """

    @verb("session.output", "read")
    async def output(self, call_id: str, *, offset: int = 0, limit: int = 50_000) -> OutputPage:
        """Returns a page of a tool's whole output, where the model was sent only its head and tail.

        Args:
            call_id: The `id` of the call's `ToolPart`.
            offset: How many characters to skip.
            limit: The most characters to return, up to 1,048,576.

        Raises:
            NotFound: There is no such call, or its output was not cut and so is whole in its message.
        """

    @verb("session.signal", "write", new_id=SignalId, result_field="delivered")
    async def signal(self, name: str, value: Json = None, *, id: str | None = None, call_id: str | None = None) -> bool:
        """Sends a value to a tool that waits for it with `wait_for`. If none does yet, it is kept for the next.

        Args:
            name: What the tool waits for. Of several waits with this name, the oldest gets it.
            value: JSON of up to 4 MiB, which `wait_for` returns.
            id: Any text of up to 256 bytes, such as a webhook's own id. With one, sending it again is harmless.
            call_id: The call that it is for, as `waits` lists it. It then ends that call's wait and no other, and is
                never kept. Give it whenever you answer a question.

        Returns:
            Whether a wait has taken it.

        Raises:
            Conflict: The id was used for another name or value. Or the call does not wait for this signal. Or nothing
                waits for it, and it may be the late answer to a call that has ended without it.
            LimitExceeded: The value is too large, or 1,000 signals are kept.
        """

    @verb("session.resolve_call", "writes")
    async def resolve_call(
        self, call_id: str, *, output: str | None = None, error: str | None = None, retry: bool = False
    ) -> None:
        """Says what became of a tool call that waits because its outcome is unknown.

        Such calls are those of a tool with `on_unknown="ask"`. Give exactly one of `output`, `error` and `retry`.

        Args:
            call_id: The call, as `waits` lists it.
            output: It succeeded, and the model is told this. It is also the `value` of a call made with `call`:
                as JSON data if it reads as JSON, and otherwise as text.
            error: It failed, and the model is told this.
            retry: Runs it again, with the same idempotency key.

        Raises:
            NotFound: The session has no such call.
            Conflict: The call is not waiting for this. The first answer wins.
        """

    @verb("schedule.create", "write", repeatable=True)
    async def schedule(
        self,
        text: str | None = None,
        *,
        id: str,
        cron: str,
        timezone: str = "UTC",
        tool: Named | str | None = None,
        arguments: JsonObject | None = None,
    ) -> Schedule:
        """Queues a prompt, or a call, at each time that a cron expression names.

        Times that are missed while nothing runs become one prompt, and a time is skipped while the last prompt is still
        pending.

        Args:
            text: The prompt.
            id: A name of up to 256 bytes. A schedule that has the same one is replaced.
            cron: Minute, hour, day, month and weekday, as in `30 9 * * MON-FRI`, or a shorthand such as `@daily`.
            timezone: The zone of those times, such as `Europe/Paris`.
            tool: In place of `text`, a tool to call with no model, as `call` does.
            arguments: That call's arguments.

        Returns:
            The schedule, with its next time.

        Raises:
            LimitExceeded: The session has 100 schedules.
        """

    @verb("schedule.list", "read", result_field="schedules")
    async def schedules(self) -> tuple[Schedule, ...]:
        """Returns the session's schedules, oldest first."""

    @verb("schedule.delete", "write")
    async def unschedule(self, id: str) -> None:
        """Ends a schedule. A prompt that it has already queued stays.

        Args:
            id: The schedule's id.

        Raises:
            NotFound: The session has no such schedule.
        """
