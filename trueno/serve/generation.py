"""What every protocol is translated to: one request, and one stream of pieces."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Iterable, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass
from typing import Any, Protocol

from starlette.requests import ClientDisconnect

from trueno.core.errors import InvalidValueError
from trueno.llm.model import Model, engine_of, prepare_choices
from trueno.llm.text.grammars import GrammarError
from trueno.llm.text.results import Piece
from trueno.serve.errors import Refusal, refusal_for
from trueno.serve.exchange import Event, Exchange
from trueno.serve.fields import Json

_NOTHING = Piece("", None, "length")


@dataclass(frozen=True)
class Request:
    #: Each is a chat, a text or token ids.
    prompts: Sequence[Any]
    #: Those of `generate`.
    options: dict[str, Any]
    stream: bool
    #: The choices for each prompt. They are numbered prompt by prompt.
    n: int = 1


@dataclass
class Usage:
    prompt: int
    #: The tokens of the prompt that were not computed again.
    cached: int = 0
    output: int = 0
    #: Those of the output up to the last that added to the reasoning, without any answer's.
    reasoning: int = 0


class Reply(Protocol):
    """Writes a response in one protocol: by `whole`, or else as the events of the other methods."""

    def whole(self, choices: Sequence[Sequence[Piece]], usage: Usage) -> Json: ...

    def opening(self, usage: Usage) -> Iterable[Event]: ...

    def add(self, choice: int, piece: Piece) -> Iterable[Event]: ...

    def closing(self, usage: Usage) -> Iterable[Event]: ...

    def failure(self, refusal: Refusal) -> Iterable[Event]: ...


class Generation:
    """Making one tokenizes and compiles, so that belongs in a thread."""

    def __init__(self, model: Model, request: Request) -> None:
        count, most = (
            len(request.prompts) * request.n,
            engine_of(model).most_requests,
        )
        if count > most:
            message = f"n and the prompts make {count} choices, but this model takes {most} at once"
            raise Refusal(400, message, "n")
        self._request = request
        self._jobs = [
            job
            for prompt in request.prompts
            for job in prepare_choices(model, prompt, request.options, request.n)
        ]
        self._firsts = self._jobs[:: request.n]
        self._usage = Usage(prompt=sum(len(job.prompt) for job in self._firsts))
        self._arrivals = asyncio.Queue[tuple[int, Piece] | Exception]()

    async def answer(
        self, exchange: Exchange, reply: Reply, on_first_token: Callable[[], object]
    ) -> None:
        """Every choice is in the model's queue, or none, before the response starts."""
        async with AsyncExitStack() as stack:
            for choice, job in enumerate(self._jobs):
                pieces = job.stream()
                stack.push_async_callback(pieces.aclose)
                reading = asyncio.create_task(self._read(choice, pieces, on_first_token))
                stack.push_async_callback(asyncio.wait, [reading])
                stack.callback(reading.cancel)
            await (self._stream if self._request.stream else self._reply)(exchange, reply)

    async def _read(
        self, choice: int, pieces: AsyncGenerator[Piece, None], on_first_token: Callable[[], object]
    ) -> None:
        try:
            self._arrivals.put_nowait((choice, await anext(pieces, _NOTHING)))
            on_first_token()
            async for piece in pieces:
                self._arrivals.put_nowait((choice, piece))
        except GrammarError as error:
            self._arrivals.put_nowait(error)
        except InvalidValueError as error:  # The rest of the request was checked.
            self._arrivals.put_nowait(Refusal(500, str(error)))
        except Exception as error:
            self._arrivals.put_nowait(error)

    async def _pieces(self) -> AsyncGenerator[tuple[int, Piece], None]:
        usage, unfinished = self._usage, len(self._jobs)
        silent = [0] * len(self._jobs)  # Tokens that have shown nothing yet, such as markers.
        while unfinished:
            if isinstance(arrival := await self._arrivals.get(), Exception):
                raise arrival
            choice, piece = arrival
            unfinished -= piece.finish_reason is not None
            if piece.token is not None:
                usage.output += 1
                silent[choice] += 1
            if piece.reasoning:
                usage.reasoning += silent[choice]
            if piece.reasoning or piece.text:
                silent[choice] = 0
            yield arrival
        usage.cached = sum(job.request.shared_tokens for job in self._firsts if job.request)

    async def _reply(self, exchange: Exchange, reply: Reply) -> None:
        choices: list[list[Piece]] = [[] for _ in self._jobs]
        async for choice, piece in self._pieces():
            choices[choice].append(piece)
        await exchange.reply(lambda: reply.whole(choices, self._usage))

    async def _stream(self, exchange: Exchange, reply: Reply) -> None:
        async with exchange.events():
            await self._send_events(exchange, reply)

    async def _send_events(self, exchange: Exchange, reply: Reply) -> None:
        try:
            await exchange.send_events(reply.opening(self._usage))
            async for choice, piece in self._pieces():
                await exchange.send_events(reply.add(choice, piece))
            await exchange.send_events(reply.closing(self._usage))
        except ClientDisconnect:
            raise
        except Exception as error:
            await exchange.send_events(reply.failure(refusal_for(error)))
