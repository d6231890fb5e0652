"""One caller's sequence: its tokens, its place in the pool, and what becomes of its results."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from trueno.llm.engine.pages import extend_digests
from trueno.llm.engine.sampling import Sampler
from trueno.llm.engine.steps import Kind, Output
from trueno.llm.text.stopping import StopStrings
from trueno.llm.text.tokenizer import TextStream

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


class Request:
    """The scheduler owns all of it but `cancelled`."""

    kind: Kind
    output: Output

    def __init__(self, tokens: list[int], capacity: int) -> None:
        self.tokens = tokens
        #: The most positions that it will store.
        self.capacity = capacity
        #: Passes a result or an exception to the caller, from any thread.
        self.deliver: Callable[[Any], object] = lambda event: None
        self.prompt_length = len(tokens)
        self.pages: list[int] = []
        self.digests: list[bytes] = []
        #: How many of `tokens` are in the cache.
        self.stored = 0
        #: The most tokens in a step, if the caller chose.
        self.chunk: int | None = None
        self.finished = self.cancelled = False

    @property
    def is_over(self) -> bool:
        return self.finished or self.cancelled

    @property
    def is_decoding(self) -> bool:
        return self.stored >= self.prompt_length

    def shareable(self) -> list[bytes]:
        """The pages of the prompt that may come from another request."""
        return []

    def accept(self, rows: NDArray[Any]) -> None:
        """Take `output` for the tokens that were just stored."""
        raise NotImplementedError

    def fail(self, error: BaseException) -> None:
        if not self.is_over:
            self.finished = True
            self.deliver(error)


class Generation(Request):
    kind = "prompt"

    def __init__(
        self,
        prompt: list[int],
        max_tokens: int,
        sampler: Sampler,
        text: TextStream,
        stop: StopStrings,
        end_ids: frozenset[int],
    ) -> None:
        # The last token is sampled but never fed.
        super().__init__(prompt, len(prompt) + max_tokens - 1)
        self.output = "next" if sampler.sampling.is_greedy else "logits"
        self._sampler, self._text, self._stop, self._end_ids = sampler, text, stop, end_ids
        # The prompt's last token is always computed, for its logits.
        self._shareable: list[bytes] = []
        extend_digests(self._shareable, prompt[:-1])
        self.digests = self._shareable.copy()

    def shareable(self) -> list[bytes]:
        return self._shareable

    def accept(self, rows: NDArray[Any]) -> None:
        if not self.is_decoding:
            return
        token = int(rows[0]) if self.output == "next" else self._sampler.pick(rows[0])
        is_end = token in self._end_ids
        text = ""
        if not is_end:
            self.tokens.append(token)
            text = self._stop.push(self._text.push(token))
        reason: FinishReason | None = None
        if is_end or self._stop.stopped or len(self.tokens) > self.capacity:
            text += self._stop.push(self._text.flush()) + self._stop.flush()
            reason = "stop" if is_end or self._stop.stopped else "length"
        self.finished = reason is not None
        self.deliver(Piece(text, None if is_end else token, reason))


class Scoring(Request):
    """The logits of every token of a text."""

    kind = "score"
    output = "logits"

    def __init__(self, tokens: list[int], chunk: int, vocab_size: int) -> None:
        super().__init__(tokens, len(tokens))
        self.chunk = chunk
        self._logits = np.empty((len(tokens), vocab_size), np.float32)

    def accept(self, rows: NDArray[Any]) -> None:
        self._logits[self.stored - len(rows) : self.stored] = rows
        if self.stored == len(self.tokens):
            self.finished = True
            self.deliver(self._logits)
