"""`load`, and the `Model` that it returns."""

import asyncio
import os
from collections.abc import AsyncGenerator, Generator, Iterable, Sequence
from contextlib import aclosing, closing
from queue import SimpleQueue
from typing import Any, Self, SupportsIndex, TypedDict, Unpack

import numpy as np
from numpy.typing import NDArray

from trueno.backends.selection import given_or_default
from trueno.core.errors import InvalidTypeError, InvalidValueError, StateError
from trueno.graph.cache import PAGE_TOKENS, ROPE_POSITIONS
from trueno.graph.node import whole_number
from trueno.llm.engine.pages import PagePool
from trueno.llm.engine.requests import Completion, Generation, Piece, Request, Scoring
from trueno.llm.engine.sampling import Sampler, Sampling
from trueno.llm.engine.scheduler import ModelStats, Scheduler
from trueno.llm.engine.steps import Engine
from trueno.llm.files.gguf_file import GgufFile
from trueno.llm.files.reading import blaming
from trueno.llm.models.hyperparameters import read_hyperparameters
from trueno.llm.sources import resolve_model
from trueno.llm.text.stopping import StopStrings
from trueno.llm.text.tokenizer import Prompt, Tokenizer
from trueno.runtime.device import Device
from trueno.runtime.memory import ceil_div

DEFAULT_CONTEXT = 4096
DEFAULT_MAX_TOKENS = 256


class Options(TypedDict, total=False):
    """The keywords of `generate` and `stream`. Without any, decoding is greedy."""

    #: 256 unless given. None runs to the end of the context, and reserves pages for all of it.
    max_tokens: int | None
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    seed: int | None
    stop: str | Sequence[str] | None
    #: Go on past end tokens.
    ignore_eos: bool


def load(
    source: str | os.PathLike[str],
    device: Device | None = None,
    *,
    context: int | None = None,
    kv_dtype: str = "f16",
    quantize: str | None = None,
    cache_tokens: int | None = None,
    max_sequences: int = 8,
    max_queue: int = 1024,
    progress: bool = False,
) -> "Model":
    """Load a GGUF file, or a safetensors folder or hub model, which is converted once.

    `context` limits each sequence: 4,096 tokens by default, or the model's own limit if lower.
    `cache_tokens` sizes the KV pool that all sequences share. Up to `max_sequences` run at once,
    and up to `max_queue` more wait.
    """
    for name, value, least in (
        ("context", context, 1),
        ("cache_tokens", cache_tokens, 1),
        ("max_sequences", max_sequences, 1),
        ("max_queue", max_queue, 0),
    ):
        if value is not None and not least <= whole_number(name, value) <= ROPE_POSITIONS:
            raise InvalidValueError(f"{name} must be {least} to {ROPE_POSITIONS:,}, not {value}")
    if kv_dtype not in ("f16", "f32"):
        raise InvalidValueError(f"kv_dtype is {kv_dtype!r}; use 'f16' or 'f32'")
    file = GgufFile.open(resolve_model(source, quantize, progress))
    shape = read_hyperparameters(file)
    with blaming(file.path):
        tokenizer = Tokenizer.from_metadata(file.metadata)
        if tokenizer.vocab_size != shape.vocab_size:
            raise InvalidValueError(
                f"the tokenizer has {tokenizer.vocab_size} tokens "
                f"but the embedding has {shape.vocab_size} rows"
            )
    context = context or min(DEFAULT_CONTEXT, shape.trained_context)
    cache_tokens = cache_tokens or max(context, min(context * max_sequences, DEFAULT_CONTEXT))
    pool = PagePool(ceil_div(cache_tokens, PAGE_TOKENS))
    engine = Engine(
        given_or_default(device),
        file,
        shape,
        context=context,
        pool_pages=pool.size,
        kv_dtype=kv_dtype,
    )
    name = str(file.metadata.get("general.name") or file.path.stem)
    return Model(name, tokenizer, context, Scheduler(engine, pool, max_sequences, max_queue))


class Model:
    """A language model on a device. Calls from any tasks and threads share its decode steps."""

    def __init__(self, name: str, tokenizer: Tokenizer, context: int, scheduler: Scheduler) -> None:
        self.name, self.tokenizer, self.context = name, tokenizer, context
        self.device = scheduler.engine.device
        self._open_scheduler: Scheduler | None = scheduler

    @property
    def stats(self) -> ModelStats:
        return self._scheduler.stats

    async def generate(self, prompt: Prompt, **options: Unpack[Options]) -> Completion:
        """Continue text, token ids, or chat messages. Cancelling it frees its pages."""
        async with aclosing(self.stream(prompt, **options)) as pieces:
            return _joined([piece async for piece in pieces])

    def generate_sync(self, prompt: Prompt, **options: Unpack[Options]) -> Completion:
        with closing(self.stream_sync(prompt, **options)) as pieces:
            return _joined(list(pieces))

    def stream(self, prompt: Prompt, **options: Unpack[Options]) -> AsyncGenerator[Piece, None]:
        """A piece for each token. Closing or dropping the stream stops the generation."""
        return self._results(self._generation(prompt, options))

    def stream_sync(
        self, prompt: Prompt, **options: Unpack[Options]
    ) -> Generator[Piece, None, None]:
        return self._results_sync(self._generation(prompt, options))

    async def logits(self, ids: Iterable[SupportsIndex], chunk: int = 1) -> NDArray[np.float32]:
        """(len(ids), vocabulary) from an empty context, at most `chunk` tokens a step."""
        results = [result async for result in self._results(self._scoring(ids, chunk))]
        return results[0] if results else np.zeros((0, self.tokenizer.vocab_size), np.float32)

    def logits_sync(self, ids: Iterable[SupportsIndex], chunk: int = 1) -> NDArray[np.float32]:
        results = list(self._results_sync(self._scoring(ids, chunk)))
        return results[0] if results else np.zeros((0, self.tokenizer.vocab_size), np.float32)

    def close(self) -> None:
        """Fail the requests that are under way, and free the model's memory on the device."""
        scheduler, self._open_scheduler = self._open_scheduler, None
        if scheduler:
            scheduler.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Model({self.name!r}, context {self.context}, on {self.device.info})"

    @property
    def _scheduler(self) -> Scheduler:
        if self._open_scheduler is None:
            raise StateError("the model is closed")
        return self._open_scheduler

    def _room_after(self, ids: Sequence[int]) -> int:
        if len(ids) > self.context:
            raise InvalidValueError(
                f"the prompt has {len(ids)} tokens, but the context holds {self.context}; "
                "shorten it, or load the model with a larger context"
            )
        return self.context - len(ids)

    def _generation(self, prompt: Prompt, options: Options) -> Request | None:
        """None if there is no room for any token."""
        if unknown := sorted(options.keys() - Options.__annotations__.keys()):
            valid = ", ".join(Options.__annotations__)
            raise InvalidTypeError(f"unknown option {unknown[0]!r}; the valid ones are {valid}")
        given: dict[str, Any] = dict(options)
        max_tokens = given.pop("max_tokens", DEFAULT_MAX_TOKENS)
        if max_tokens is not None and whole_number("max_tokens", max_tokens) < 0:
            raise InvalidValueError(f"max_tokens must be 0 or more, not {max_tokens}")
        stop = StopStrings(given.pop("stop", None))
        end_ids = frozenset() if given.pop("ignore_eos", False) else self.tokenizer.end_ids
        sampler = Sampler(Sampling(**{key: v for key, v in given.items() if v is not None}))
        ids = self.tokenizer.encode_prompt(prompt)
        if not ids:
            raise InvalidValueError("the prompt is empty: it needs at least one token")
        count = min(self._room_after(ids), self.context if max_tokens is None else max_tokens)
        if not count:
            return None
        return Generation(ids, count, sampler, self.tokenizer.text_stream(), stop, end_ids)

    def _scoring(self, ids: Iterable[SupportsIndex], chunk: int) -> Request | None:
        if whole_number("chunk", chunk) < 1:
            raise InvalidValueError(f"chunk must be at least 1, not {chunk}")
        tokens = self.tokenizer.check_ids(ids)
        self._room_after(tokens)
        return Scoring(tokens, chunk, self.tokenizer.vocab_size) if tokens else None

    async def _results(self, request: Request | None) -> AsyncGenerator[Any, None]:
        if request is None:
            return
        loop, events = asyncio.get_running_loop(), asyncio.Queue[object]()

        def deliver(event: object) -> None:
            try:
                loop.call_soon_threadsafe(events.put_nowait, event)
            except RuntimeError:  # The loop has closed, so nobody is listening.
                request.cancelled = True

        try:
            self._scheduler.submit(request, deliver)
            while not _is_last(event := await events.get()):
                yield event
            yield event
        finally:
            request.cancelled = True

    def _results_sync(self, request: Request | None) -> Generator[Any, None, None]:
        if request is None:
            return
        events = SimpleQueue[object]()
        try:
            self._scheduler.submit(request, events.put)
            while not _is_last(event := events.get()):
                yield event
            yield event
        finally:
            request.cancelled = True


def _is_last(event: object) -> bool:
    if isinstance(event, BaseException):
        raise event
    return not isinstance(event, Piece) or event.finish_reason is not None


def _joined(pieces: Sequence[Piece]) -> Completion:
    tokens = [piece.token for piece in pieces if piece.token is not None]
    reason = pieces[-1].finish_reason if pieces else None
    return Completion("".join(piece.text for piece in pieces), tokens, reason or "length")
