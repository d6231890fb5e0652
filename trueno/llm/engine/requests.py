"""What a caller wants of a model, and what becomes of the results."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from trueno.llm.engine.pages import extend_digests
from trueno.llm.engine.pictures import PromptPictures
from trueno.llm.engine.sampling import Sampler, Sampling
from trueno.llm.vision.projector import PlacedPicture

#: A bit for each token of the vocabulary, set if it may come next. More bits may follow.
Mask: TypeAlias = NDArray[np.uint32]


class Pick(NamedTuple):
    """A token that was drawn."""

    token: int
    #: None and empty unless `Sampling.logprobs` asks for them.
    logprob: float | None
    top: dict[int, float]


class TokenConsumer(Protocol):
    """What makes sense of a generation's tokens. The engine calls it between steps."""

    @property
    def constrained(self) -> bool:
        """Whether draws may need a mask. While it is False, they are made a token ahead."""

    def masks(self, guesses: Sequence[int]) -> list[Mask | None]:
        """The mask for the next token, and for the token after each guess. None allows any.

        It changes nothing. A shorter list drops the guesses that it has no mask for.
        """

    def push(self, pick: Pick, is_last: bool) -> Any:
        """The event for the caller. A `finish_reason` other than None ends the request."""


class Event(NamedTuple):
    #: A result, or an exception.
    value: Any
    is_last: bool


class DraftRequest(NamedTuple):
    """Asks for guesses at the next `length` tokens of a request."""

    request: "Request"
    length: int


class WantedPicture(NamedTuple):
    request: "Request"
    placed: PlacedPicture


class Drafter(Protocol):
    def draft(self, wanted: Sequence[DraftRequest]) -> list[list[int]]:
        """Up to `length` tokens for each."""


class GuessSource(Protocol):
    """A drafter, and what one request has learned of how well it guesses."""

    @property
    def drafter(self) -> Drafter: ...

    @property
    def cost(self) -> float:
        """The time that one guess takes to make, as a share of a step."""

    def odds(self, tokens: Sequence[int]) -> list[float]:
        """For each guess after `tokens`, the chance that it is right if those before it are."""

    def note(self, guessed: int, right: int) -> None:
        """Called once its guesses have been checked."""


@dataclass(eq=False)
class Chunk:
    """The tokens that one request feeds in one step."""

    request: "Request"
    tokens: list[int]
    #: The position of the first token, and the row of the step that it takes.
    position: int
    row: int
    #: How many of the last tokens are followed by a draw, and the step's number for the first.
    draws: int
    draw_row: int
    #: The request's pages in each KV pool.
    pages: Sequence[NDArray[np.int32]]
    #: The slots that its recurrent state is read from, and written to.
    slots: tuple[int, int] = (0, 0)
    #: How many of the last tokens are guesses.
    guesses: int = 0
    #: If its one token has not been read yet: the draw of the step before that has it.
    follows: int | None = None

    @property
    def end(self) -> int:
        return self.position + len(self.tokens)

    @property
    def first_drawn(self) -> int:
        """The position of the token that the first draw follows."""
        return self.end - self.draws

    def row_of(self, position: int) -> int:
        return self.row + position - self.position

    @property
    def right_tokens(self) -> int:
        """Its tokens up to the first wrong guess. Ask once the request has accepted the step."""
        return min(len(self.tokens), len(self.request.tokens) - 1 - self.position)


class Outcome(Protocol):
    """What a step gave."""

    def pick(self, chunk: Chunk, index: int) -> Pick:
        """Raises if no token could be drawn."""

    def logits(self, chunk: Chunk) -> NDArray[np.float32]: ...


class Request:
    """Tokens to compute. Once it is submitted, its caller may only set `cancelled`."""

    #: Whether the tokens that are drawn are fed in turn.
    generates = False
    #: None for a request that reads logits instead of drawing tokens.
    sampler: Sampler | None = None
    guess_sources: Sequence[GuessSource] = ()
    #: Positions at which a later prompt is likely to part from this one.
    branch_points: Sequence[int] = ()
    #: The most tokens in a step, if the caller chose.
    chunk: int | None = None

    def __init__(self, tokens: Sequence[int], capacity: int, wanted: int) -> None:
        self.tokens, self.prompt_length = list(tokens), len(tokens)
        #: The most positions that it will store.
        self.capacity = capacity
        #: The first position whose result it still needs. Earlier ones may come from the pool.
        self.wanted = wanted
        #: Tokens of the prompt that were found in the pool.
        self.shared_tokens = 0
        self.finished = self.cancelled = False
        #: Passes an event to the caller, from any thread.
        self.deliver: Callable[[Event], object] = lambda event: None
        #: Their rows take the place of some of the tokens. Set it before anything else is called.
        self.pictures = PromptPictures()
        self._digests: list[bytes] = []

    @property
    def is_over(self) -> bool:
        return self.finished or self.cancelled

    @property
    def is_constrained(self) -> bool:
        return False

    @property
    def known(self) -> int:
        """The positions that it is sure to store."""
        return min(len(self.tokens), self.capacity)

    def page_digests(self) -> list[bytes]:
        """One for each full page of its tokens."""
        extend_digests(self._digests, self.tokens, self.pictures.digests_by_page)
        return self._digests

    def take_digests_from(self, other: "Request") -> None:
        """Save the hashing, where `other` has the same tokens."""
        if not other.pictures.placed:
            self._digests = other.page_digests().copy()

    def forced_after(self, position: int) -> int | None:
        """The token that must follow `position`, if any."""
        return None

    def mask_after(self, position: int) -> Mask | None:
        return None

    def allowed_guesses(self, guesses: list[int]) -> list[int]:
        """Those that its constraint lets pass. `mask_after` then covers them."""
        return guesses

    def accept(self, chunk: Chunk, outcome: Outcome) -> None:
        raise NotImplementedError

    def send(self, value: object, is_last: bool) -> None:
        if not self.is_over:
            self.finished = is_last
            self.deliver(Event(value, is_last))

    def fail(self, error: BaseException) -> None:
        self.send(error, is_last=True)


class Generation(Request):
    generates = True
    sampler: Sampler

    def __init__(
        self,
        prompt: Sequence[int],
        max_tokens: int,
        sampling: Sampling,
        consumer: TokenConsumer,
        guess_sources: Sequence[GuessSource] = (),
        branch_points: Sequence[int] = (),
    ) -> None:
        # The last token is drawn but never fed.
        super().__init__(prompt, capacity=len(prompt) + max_tokens - 1, wanted=len(prompt) - 1)
        self.sampler, self._consumer = Sampler(sampling, prompt), consumer
        self.guess_sources, self.branch_points = guess_sources, branch_points
        #: For the draws from the position `wanted` on.
        self._masks = self._next_masks()

    @property
    def is_constrained(self) -> bool:
        return self._consumer.constrained

    def mask_after(self, position: int) -> Mask | None:
        index = position - self.wanted
        return self._masks[index] if index < len(self._masks) else None

    def allowed_guesses(self, guesses: list[int]) -> list[int]:
        self._masks = self._consumer.masks(guesses)
        return guesses[: len(self._masks) - 1]

    def accept(self, chunk: Chunk, outcome: Outcome) -> None:
        """Take the draws up to the first that differs from the guess at its place."""
        for index in range(chunk.draws):
            pick = outcome.pick(chunk, index)
            self.tokens.append(pick.token)
            self.sampler.count(pick.token)
            self.wanted += 1
            event = self._consumer.push(pick, is_last=len(self.tokens) > self.capacity)
            self.send(event, is_last=event.finish_reason is not None)
            if self.is_over:
                return
            if index == chunk.guesses or pick.token != chunk.tokens[index + 1]:
                self._masks = self._next_masks()
                return

    def _next_masks(self) -> list[Mask | None]:
        return self._consumer.masks(()) if self._consumer.constrained else []


class Scoring(Request):
    """The logprob of each token of a continuation."""

    def __init__(self, prompt: Sequence[int], continuation: Sequence[int]) -> None:
        tokens = [*prompt, *continuation]
        super().__init__(tokens, capacity=len(tokens) - 1, wanted=len(prompt) - 1)
        self.sampler = Sampler(Sampling(logprobs=0))
        self._logprobs: list[float | None] = []

    def forced_after(self, position: int) -> int:
        return self.tokens[position + 1]

    def accept(self, chunk: Chunk, outcome: Outcome) -> None:
        self._logprobs += [outcome.pick(chunk, index).logprob for index in range(chunk.draws)]
        self.wanted += chunk.draws
        if self.wanted == self.capacity:
            self.send(self._logprobs, is_last=True)


class Logits(Request):
    """The logits of every token of a text."""

    def __init__(self, tokens: Sequence[int], chunk: int, vocab_size: int) -> None:
        super().__init__(tokens, capacity=len(tokens), wanted=0)
        self.chunk = chunk
        self._logits = np.empty((len(tokens), vocab_size), np.float32)

    def accept(self, chunk: Chunk, outcome: Outcome) -> None:
        self._logits[chunk.position : chunk.end] = outcome.logits(chunk)
        self.wanted = max(self.wanted, chunk.end)
        if self.wanted == self.capacity:
            self.send(self._logits, is_last=True)
