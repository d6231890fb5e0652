"""Runs a coroutine so that Ctrl-C ends it cleanly."""

import asyncio
import signal
import threading
from collections.abc import Awaitable
from typing import TypeVar

T = TypeVar("T")


def run_until_interrupted(work: Awaitable[T]) -> T:
    """Like `asyncio.run`. Ctrl-C cancels `work`, and raises `KeyboardInterrupt` once it has ended.

    asyncio's own handler cancels a task at whichever bytecode the signal finds. That can be in
    `Event.set`, just after it saw that a waiter is not cancelled, which ends in a traceback. So
    here the signal only asks the loop to cancel, between two of its callbacks.
    """
    before = signal.getsignal(signal.SIGINT)
    is_ours = before is signal.default_int_handler
    is_ours = is_ours and threading.current_thread() is threading.main_thread()

    async def guarded() -> T:
        task, loop = asyncio.ensure_future(work), asyncio.get_running_loop()

        def interrupt(number: int, frame: object) -> None:
            signal.signal(signal.SIGINT, before)  # A second Ctrl-C does not wait.
            loop.call_soon_threadsafe(task.cancel)

        if not is_ours:
            return await task
        signal.signal(signal.SIGINT, interrupt)
        try:
            return await task
        finally:
            signal.signal(signal.SIGINT, before)

    try:
        return asyncio.run(guarded())
    except asyncio.CancelledError:
        raise KeyboardInterrupt from None
