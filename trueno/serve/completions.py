"""Runs the choices of a completion request, and answers at the end or as they go."""

import asyncio
import secrets
import time
from collections.abc import AsyncGenerator, Callable
from contextlib import AsyncExitStack

from trueno.core.errors import InvalidValueError
from trueno.llm.text.results import Piece
from trueno.llm.text.tokenizer import Tokenizer
from trueno.serve.choices import ChatChoice, Json, TextChoice
from trueno.serve.errors import Refusal
from trueno.serve.exchange import Exchange
from trueno.serve.orders import Order

_NOTHING = Piece("", None, "length")


class Completions:
    def __init__(
        self, name: str, tokenizer: Tokenizer, order: Order, form: type[ChatChoice | TextChoice]
    ) -> None:
        self._order = order
        self._choices = [form(tokenizer, echo) for echo in order.echoes]
        self._head = {
            "id": f"{form.prefix}-{secrets.token_hex(12)}",
            "object": form.chunk_kind if order.stream else form.kind,
            "created": int(time.time()),
            "model": name,
        }
        self._arrivals = asyncio.Queue[tuple[int, Piece] | Exception]()
        self._tokens = 0

    async def answer(self, exchange: Exchange, on_first_token: Callable[[], object]) -> None:
        """Every choice is in the model's queue, or none, before the response starts."""
        async with AsyncExitStack() as stack:
            for index, job in enumerate(self._order.jobs):
                pieces = job.stream()
                stack.push_async_callback(pieces.aclose)
                reading = asyncio.create_task(self._read(index, pieces, on_first_token))
                stack.push_async_callback(asyncio.wait, [reading])
                stack.callback(reading.cancel)
            await (self._stream if self._order.stream else self._reply)(exchange)

    async def _read(
        self, index: int, pieces: AsyncGenerator[Piece, None], on_first_token: Callable[[], object]
    ) -> None:
        try:
            self._arrivals.put_nowait((index, await anext(pieces, _NOTHING)))
            on_first_token()
            async for piece in pieces:
                self._arrivals.put_nowait((index, piece))
        except InvalidValueError as error:  # The request was checked, so this is the model's.
            self._arrivals.put_nowait(Refusal(500, str(error)))
        except Exception as error:
            self._arrivals.put_nowait(error)

    async def _pieces(self) -> AsyncGenerator[tuple[int, Piece], None]:
        unfinished = len(self._choices)
        while unfinished:
            if isinstance(arrival := await self._arrivals.get(), Exception):
                raise arrival
            unfinished -= arrival[1].finish_reason is not None
            self._tokens += arrival[1].token is not None
            yield arrival

    async def _reply(self, exchange: Exchange) -> None:
        gathered: list[list[Piece]] = [[] for _ in self._choices]
        async for index, piece in self._pieces():
            gathered[index].append(piece)

        def body() -> Json:
            choices = []
            for index, job in enumerate(self._order.jobs):
                done = job.completion(gathered[index])
                whole = self._choices[index].whole(done)
                choices.append({"index": index, **whole, "finish_reason": done.finish_reason})
            return self._head | {"choices": choices, "usage": self._usage()}

        await exchange.reply(body)

    async def _stream(self, exchange: Exchange) -> None:
        await exchange.start_events()
        for index, choice in enumerate(self._choices):
            if opening := choice.opening():
                await exchange.event(self._chunk(index, opening, None))
        async for index, piece in self._pieces():
            if (
                piece.text
                or piece.reasoning
                or piece.tool_calls
                or piece.logprob
                or piece.finish_reason
            ):
                part = self._choices[index].chunk(piece)
                await exchange.event(self._chunk(index, part, piece.finish_reason))
        if self._order.include_usage:
            await exchange.event(self._head | {"choices": [], "usage": self._usage()})
        await exchange.end_events()

    def _chunk(self, index: int, part: Json, reason: str | None) -> Json:
        chunk = self._head | {"choices": [{"index": index, **part, "finish_reason": reason}]}
        return chunk | {"usage": None} if self._order.include_usage else chunk

    def _usage(self) -> Json:
        firsts = self._order.jobs[:: self._order.n]
        prompt = sum(len(job.prompt) for job in firsts)
        cached = sum(job.request.shared_tokens for job in firsts if job.request)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": self._tokens,
            "total_tokens": prompt + self._tokens,
            "prompt_tokens_details": {"cached_tokens": cached},
        }
