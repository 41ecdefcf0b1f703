"""Tells a failure of a user's tool, model or context source from the end of the task that runs it.

Such code may raise anything, as a wrapped SDK does with asyncio's `CancelledError`. None of that may end the runtime.
"""

import trio

ENDINGS = (trio.Cancelled, KeyboardInterrupt, GeneratorExit)


def holds(error: BaseException, kinds: type[BaseException] | tuple[type[BaseException], ...]) -> bool:
    return error.subgroup(kinds) is not None if isinstance(error, BaseExceptionGroup) else isinstance(error, kinds)


def raise_if_ending(error: BaseException) -> None:
    """Passes cancellation and the like on, without what the code's own tasks raised as they were cancelled."""
    if holds(error, ENDINGS):
        raise ((error.subgroup(ENDINGS) or error) if isinstance(error, BaseExceptionGroup) else error) from None
