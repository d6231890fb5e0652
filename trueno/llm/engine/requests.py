"""One caller's sequence: its tokens, its place in the pools, and what becomes of its results."""

import reprlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from trueno.core.errors import InvalidValueError
from trueno.llm.engine.pages import PageTable, extend_digests
from trueno.llm.engine.sampling import Sampler, Sampling
from trueno.llm.engine.speculation import Ask, Guesser, Lookup, Pace


class Pick(NamedTuple):
    token: int
    #: None and empty unless `Sampling.logprobs` asks for them.
    logprob: float | None
    top: dict[int, float]


class Reader(Protocol):
    """What makes sense of a generation's tokens. The engine calls it between steps."""

    @property
    def constrained(self) -> bool:
        """Whether `mask` is to be asked."""

    def mask(self) -> NDArray[np.uint32] | None:
        """A bit for each token of the vocabulary, set if it may come next. More may follow."""

    def push(self, pick: Pick, is_last: bool) -> Any:
        """The event for the caller. A `finish_reason` other than None ends the request."""


class Event(NamedTuple):
    #: A result, or an exception.
    value: Any
    is_last: bool


@dataclass(eq=False)
class Run:
    """The tokens that one request feeds in one step."""

    request: "Request"
    #: The position of the first, and the row of the step that it takes.
    position: int
    row: int
    tokens: list[int]
    #: How many of the last tokens are followed by a draw, and the step's row for the first.
    picks: int
    pick_row: int
    guesses: int = 0
    #: If its one token has not been read yet: the row of the last step's picks that has it.
    follows: int | None = None

    @property
    def end(self) -> int:
        return self.position + len(self.tokens)


class Outcome(Protocol):
    """What a step gave."""

    def pick(self, run: Run, index: int) -> Pick:
        """Raises if no token could be drawn."""

    def logits(self, run: Run) -> NDArray[np.float32]: ...


class Request:
    """Once it is submitted, the engine owns all of it but `cancelled`."""

    #: None for a request that reads logits instead of drawing tokens.
    sampler: Sampler | None = None
    mask: NDArray[np.uint32] | None = None
    guesser: Guesser | None = None
    #: The most tokens in a step, if the caller chose.
    chunk: int | None = None

    def __init__(self, tokens: Sequence[int], capacity: int, wanted: int) -> None:
        self.tokens, self.prompt_length = list(tokens), len(tokens)
        #: The most positions that it will store.
        self.capacity = capacity
        #: The first position whose result it still needs. Earlier ones may come from the pool.
        self.wanted = wanted
        self.digests: list[bytes] = []
        self.guesses: list[int] = []
        #: Tokens of the prompt that were found in the pool.
        self.shared_tokens = 0
        self.finished = self.cancelled = False
        #: Passes an event to the caller, from any thread.
        self.deliver: Callable[[Event], object] = lambda event: None

        self.tables: list[PageTable] = []
        #: Its place among the recurrent states, and in the line of prompts.
        self.slot = self.turn = 0
        #: The positions that are stored once the planned steps have run, and the pages offered.
        self.stored = self.published = 0
        #: Its latest run, until that has been read.
        self.unread: Run | None = None

    @property
    def is_over(self) -> bool:
        return self.finished or self.cancelled

    @property
    def is_decoding(self) -> bool:
        return False

    @property
    def must_be_read(self) -> bool:
        """Whether the host has to see its latest run before the next can be planned."""
        return False

    @property
    def known(self) -> int:
        """The positions that it is sure to store."""
        return min(len(self.tokens), self.capacity)

    def name_pages(self) -> list[bytes]:
        extend_digests(self.digests, self.tokens)
        return self.digests

    def forced(self, position: int) -> int:
        """The token that must follow `position`, or -1."""
        return -1

    def ask(self, most: int) -> Ask | None:
        """What it wants of its `guesser` now."""
        return None

    def accept(self, run: Run, outcome: Outcome) -> None:
        raise NotImplementedError

    def send(self, value: object, is_last: bool) -> None:
        if not self.is_over:
            self.finished = is_last
            self.deliver(Event(value, is_last))

    def fail(self, error: BaseException) -> None:
        self.send(error, True)


class Generation(Request):
    sampler: Sampler

    def __init__(
        self,
        prompt: Sequence[int],
        max_tokens: int,
        sampling: Sampling,
        reader: Reader,
        speculate: str | Guesser | None = None,
    ) -> None:
        # The last token is drawn but never fed.
        super().__init__(prompt, len(prompt) + max_tokens - 1, len(prompt) - 1)
        self.sampler, self._reader, self._pace = Sampler(sampling, prompt), reader, Pace()
        if isinstance(speculate, str) and speculate == "lookup":
            speculate = Lookup()
        if not isinstance(speculate, Guesser | None):
            raise InvalidValueError(
                f"speculate must be 'lookup' or a smaller model, not {reprlib.repr(speculate)}"
            )
        # A guess would need the mask that follows it.
        self.guesser = None if reader.constrained else speculate
        self.mask = reader.mask() if reader.constrained else None

    @property
    def is_decoding(self) -> bool:
        return self.stored >= max(self.prompt_length, len(self.tokens) - 1)

    @property
    def must_be_read(self) -> bool:
        if not (self.unread and self.unread.picks) or self.stored == self.capacity:
            return False
        will_guess = self.guesser is not None and self._pace.guesses > 0
        return self._reader.constrained or will_guess or self.unread.guesses > 0

    def ask(self, most: int) -> Ask | None:
        count = min(most, self._pace.guesses, self.capacity - len(self.tokens))
        if not self.guesser or count < 1 or self.unread or self.guesses or not self.is_decoding:
            return None
        return Ask(self.tokens, self.name_pages(), self.sampler, count)

    def accept(self, run: Run, outcome: Outcome) -> None:
        if not run.picks:
            return
        for index in range(run.picks):
            pick = outcome.pick(run, index)
            self.tokens.append(pick.token)
            self.sampler.count(pick.token)
            self.wanted += 1
            event = self._reader.push(pick, len(self.tokens) > self.capacity)
            self.send(event, event.finish_reason is not None)
            if self.is_over or index == run.guesses or pick.token != run.tokens[index + 1]:
                break
        self._pace.note(run.guesses, index)
        if self._reader.constrained and not self.is_over:
            self.mask = self._reader.mask()


class Scoring(Request):
    """The logprob of each token of a continuation."""

    def __init__(self, prompt: Sequence[int], continuation: Sequence[int]) -> None:
        tokens = [*prompt, *continuation]
        super().__init__(tokens, len(tokens) - 1, len(prompt) - 1)
        self.sampler = Sampler(Sampling(logprobs=0))
        self._logprobs: list[float | None] = []

    def forced(self, position: int) -> int:
        return self.tokens[position + 1]

    def accept(self, run: Run, outcome: Outcome) -> None:
        self._logprobs += [outcome.pick(run, index).logprob for index in range(run.picks)]
        self.wanted += run.picks
        if self.wanted == self.capacity:
            self.send(self._logprobs, True)


class Logits(Request):
    """The logits of every token of a text."""

    def __init__(self, tokens: Sequence[int], chunk: int, vocab_size: int) -> None:
        super().__init__(tokens, len(tokens), 0)
        self.chunk = chunk
        self._logits = np.empty((len(tokens), vocab_size), np.float32)

    def accept(self, run: Run, outcome: Outcome) -> None:
        self._logits[run.position : run.end] = outcome.logits(run)
        self.wanted = max(self.wanted, run.end)
        if self.wanted == self.capacity:
            self.send(self._logits, True)
