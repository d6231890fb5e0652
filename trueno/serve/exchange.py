"""One POST: a body read within limits, an answer sent whole or as events, and a client that may
leave or stall at any time."""

import asyncio
import json
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable
from contextlib import asynccontextmanager, suppress
from typing import Any, TypeAlias

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from trueno.serve.errors import Refusal
from trueno.serve.fields import MAX_BODY_BYTES, Json

#: A server-sent event. An object with a `type` is named after that, and a text is sent as it is.
Event: TypeAlias = Json | str

#: For a whole body to arrive, and for a client to take in one more event.
MAX_WAIT_SECONDS = 60.0
#: Clients and proxies give up on a silent stream, and a long prompt can take minutes.
HEARTBEAT_SECONDS = 15.0

_EVENT_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # Tells nginx to pass each event on at once.
]


def encoded(value: object) -> bytes:
    """As ASCII: some clients take U+2028 in an event for the end of a line."""
    return json.dumps(value, separators=(",", ":")).encode()


def json_response(value: object, status: int = 200, **more: Any) -> Response:
    return Response(encoded(value), status, media_type="application/json", **more)


def _framed(event: Event) -> bytes:
    if isinstance(event, str):
        return b"data: %s\n\n" % event.encode()
    name = f"event: {event['type']}\n" if "type" in event else ""
    return b"%sdata: %s\n\n" % (name.encode(), encoded(event))


class Exchange:
    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._request, self._send = Request(scope, receive), send
        self._was_silent = False

    async def body(self) -> bytes:
        headers = self._request.headers
        # A page can send a form or plain text anywhere, but JSON only where it is allowed.
        if headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
            raise Refusal(415, "send the header Content-Type: application/json")
        too_large = Refusal(413, f"the body is over the limit of {MAX_BODY_BYTES:,} bytes")
        if (declared := headers.get("content-length", "")).isdecimal() and (
            float(declared) > MAX_BODY_BYTES
        ):
            raise too_large
        body = bytearray()
        try:
            async with asyncio.timeout(MAX_WAIT_SECONDS):
                async for chunk in self._request.stream():
                    body += chunk
                    if len(body) > MAX_BODY_BYTES:
                        raise too_large
        except TimeoutError:
            raise Refusal(408, f"the body took over {MAX_WAIT_SECONDS:g} s to arrive") from None
        return bytes(body)

    async def while_connected(self, work: Coroutine[Any, Any, None]) -> None:
        """Cancels `work` if the client leaves."""
        working = asyncio.create_task(work)
        leaving = asyncio.ensure_future(self._request.receive())
        try:
            await asyncio.wait([working, leaving], return_when=asyncio.FIRST_COMPLETED)
        finally:
            leaving.cancel()
            working.cancel()
            await asyncio.wait([working])
        if working.cancelled():
            raise ClientDisconnect
        working.result()

    async def reply(self, make: Callable[[], object]) -> None:
        """The body is made in a thread, since logprobs or vectors can make it large."""
        response = await asyncio.to_thread(lambda: json_response(make()))
        await response(self._request.scope, self._request.receive, self._send)

    @asynccontextmanager
    async def events(self) -> AsyncIterator[None]:
        """A response of server-sent events, which ends with the block."""
        await self._send({"type": "http.response.start", "status": 200, "headers": _EVENT_HEADERS})
        heartbeat = asyncio.create_task(self._beat())
        try:
            yield
        finally:
            heartbeat.cancel()
        await self._write(b"", has_more=False)

    async def send_events(self, events: Iterable[Event]) -> None:
        if data := b"".join(map(_framed, events)):
            await self._write(data, has_more=True)

    async def _beat(self) -> None:
        """Send a comment, which clients skip, after each stretch of silence."""
        with suppress(ClientDisconnect):
            while True:
                self._was_silent = True
                await asyncio.sleep(HEARTBEAT_SECONDS)
                if self._was_silent:
                    await self._write(b":\n\n", has_more=True)

    async def _write(self, data: bytes, has_more: bool) -> None:
        message = {"type": "http.response.body", "body": data}
        self._was_silent = False
        try:
            async with asyncio.timeout(MAX_WAIT_SECONDS):
                await self._send(message | {"more_body": has_more})
        except OSError:  # A timeout, or how some servers say that the client has gone.
            raise ClientDisconnect from None
