"""The `Model` that `load` returns."""

from collections.abc import AsyncGenerator, Generator, Iterable, Sequence
from contextlib import aclosing, closing
from dataclasses import dataclass
from typing import Any, Literal, Self, SupportsIndex, TypedDict, Unpack

import numpy as np
from numpy.typing import NDArray

from trueno.core.errors import InvalidTypeError, InvalidValueError, StateError
from trueno.graph.node import whole_number
from trueno.llm.engine.engine import Engine
from trueno.llm.engine.requests import Generation, Logits, Pick, Request
from trueno.llm.engine.sampling import Sampling
from trueno.llm.engine.scheduler import ModelStats
from trueno.llm.text.stopping import StopStrings
from trueno.llm.text.tokenizer import Prompt, TextStream, Tokenizer

DEFAULT_MAX_TOKENS = 256


#: "stop" for an end token or a stop string; "length" for `max_tokens` or the context's end.
FinishReason = Literal["stop", "length"]


@dataclass(frozen=True)
class Piece:
    """What one step adds to a stream. `text` is empty while a character is incomplete."""

    text: str
    #: None for the end token.
    token: int | None
    #: Set on the last piece only.
    finish_reason: FinishReason | None = None


@dataclass(frozen=True)
class Completion:
    text: str
    #: The generated ids, without the end token.
    tokens: list[int]
    finish_reason: FinishReason


class Options(TypedDict, total=False):
    """The keywords of `generate` and `stream`. Without any, decoding is greedy."""

    #: 256 unless given. None runs to the end of the context.
    max_tokens: int | None
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    seed: int | None
    stop: str | Sequence[str] | None
    #: Go on past end tokens.
    ignore_eos: bool


class Model:
    """A language model on a device. Calls from any tasks and threads share its decode steps."""

    def __init__(self, name: str, tokenizer: Tokenizer, context: int, engine: Engine) -> None:
        self.name, self.tokenizer, self.context = name, tokenizer, context
        self.device = engine.device
        self._open_engine: Engine | None = engine

    @property
    def stats(self) -> ModelStats:
        return self._engine.stats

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
        engine, self._open_engine = self._open_engine, None
        if engine:
            engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Model({self.name!r}, context {self.context}, on {self.device.info})"

    @property
    def _engine(self) -> Engine:
        if self._open_engine is None:
            raise StateError("the model is closed")
        return self._open_engine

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
        sampling = Sampling(**{key: v for key, v in given.items() if v is not None})
        ids = self.tokenizer.encode_prompt(prompt)
        if not ids:
            raise InvalidValueError("the prompt is empty: it needs at least one token")
        count = min(self._room_after(ids), self.context if max_tokens is None else max_tokens)
        if not count:
            return None
        return Generation(ids, count, sampling, _Text(self.tokenizer.text_stream(), stop, end_ids))

    def _scoring(self, ids: Iterable[SupportsIndex], chunk: int) -> Request | None:
        if whole_number("chunk", chunk) < 1:
            raise InvalidValueError(f"chunk must be at least 1, not {chunk}")
        tokens = self.tokenizer.check_ids(ids)
        self._room_after(tokens)
        return Logits(tokens, chunk, self.tokenizer.vocab_size) if tokens else None

    def _results(self, request: Request | None) -> AsyncGenerator[Any, None]:
        return self._engine.stream(request) if request else _nothing()

    def _results_sync(self, request: Request | None) -> Generator[Any, None, None]:
        return self._engine.stream_sync(request) if request else (_ for _ in range(0))


async def _nothing() -> AsyncGenerator[Any, None]:
    for nothing in range(0):
        yield nothing


class _Text:
    constrained = False

    def __init__(self, text: TextStream, stop: StopStrings, end_ids: frozenset[int]) -> None:
        self._text, self._stop, self._end_ids = text, stop, end_ids

    def mask(self) -> None:
        return None

    def push(self, pick: Pick, is_last: bool) -> Piece:
        is_end = pick.token in self._end_ids
        text = "" if is_end else self._stop.push(self._text.push(pick.token))
        reason: FinishReason | None = None
        if is_end or self._stop.stopped or is_last:
            text += self._stop.push(self._text.flush()) + self._stop.flush()
            reason = "stop" if is_end or self._stop.stopped else "length"
        return Piece(text, None if is_end else pick.token, reason)


def _joined(pieces: Sequence[Piece]) -> Completion:
    tokens = [piece.token for piece in pieces if piece.token is not None]
    reason = pieces[-1].finish_reason if pieces else None
    return Completion("".join(piece.text for piece in pieces), tokens, reason or "length")
