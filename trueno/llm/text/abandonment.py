"""Slow preparation in a thread, which ends early if the task that waits for it is cancelled."""

import asyncio
import threading
from collections.abc import Callable
from contextvars import ContextVar
from typing import TypeVar

from trueno.core.errors import StateError

T = TypeVar("T")

_abandoned: ContextVar[threading.Event] = ContextVar("abandoned")


async def in_thread(work: Callable[[], T]) -> T:
    abandoned = threading.Event()

    def run() -> T:
        _abandoned.set(abandoned)  # The thread has a copy of the context.
        return work()

    try:
        return await asyncio.to_thread(run)
    finally:
        abandoned.set()


def check_wanted() -> None:
    """Raises in work that nobody waits for any more."""
    abandoned = _abandoned.get(None)
    if abandoned and abandoned.is_set():
        raise StateError("the request was cancelled")
