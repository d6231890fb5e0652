"""Carries a request's events from the engine's thread to a generator, blocking or async."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Callable, Generator
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any

from trueno.core.host import WAIT_SLICE
from trueno.llm.engine.requests import Event, Request

Submit = Callable[[Request, Callable[[Event], object]], None]


def stream_sync(submit: Submit, request: Request) -> Generator[Any, None, None]:
    """Submits at the call. Closing or dropping the result cancels the request."""
    events = SimpleQueue[Event]()

    def results() -> Generator[Any, None, None]:
        try:
            yield
            while not (event := _wait_for(events)).is_last:
                yield event.value
            yield _last_value(event)
        finally:
            request.cancelled = True

    submit(request, events.put)
    stream = results()
    next(stream)  # A generator that has not begun would not run its `finally`.
    return stream


def stream(submit: Submit, request: Request) -> AsyncGenerator[Any, None]:
    """Likewise. No loop need be running yet."""
    inbox = _Inbox(request)

    async def results() -> AsyncGenerator[Any, None]:
        try:
            yield
            while not (event := await inbox.get()).is_last:
                yield event.value
            yield _last_value(event)
        finally:
            request.cancelled = True

    submit(request, inbox.put)
    stream = results()
    with suppress(StopIteration):
        stream.asend(None).send(None)
    return stream


def _wait_for(events: SimpleQueue[Event]) -> Event:
    """In slices, since on Windows Ctrl-C cannot end a wait."""
    while True:
        with suppress(Empty):
            return events.get(timeout=WAIT_SLICE)


def _last_value(event: Event) -> Any:
    if isinstance(event.value, BaseException):
        raise event.value
    return event.value


class _Inbox:
    """A queue from any thread to whichever loop comes to read it."""

    def __init__(self, request: Request) -> None:
        self._request = request
        self._events: deque[Event] = deque()
        self._arrived = asyncio.Event()
        self._loop: asyncio.AbstractEventLoop | None = None

    def put(self, event: Event) -> None:
        self._events.append(event)
        try:
            if self._loop:
                self._loop.call_soon_threadsafe(self._arrived.set)
        except RuntimeError:  # The loop has closed, so nobody is listening.
            self._request.cancelled = True

    async def get(self) -> Event:
        self._loop = asyncio.get_running_loop()
        while not self._events:
            await self._arrived.wait()
            self._arrived.clear()
        return self._events.popleft()
