"""Guesses at the next tokens, which one pass checks together.

A guess is right if it is the token that the model draws at its position anyway, so guessing
changes how many passes an answer takes, and never the answer.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol, runtime_checkable

from trueno.llm.engine.sampling import Sampler

#: With the token before them, guesses fill the eight rows that cost one pass over the weights.
MOST_GUESSES = 7
_FIRST_GUESSES = 3
_LONGEST_REST = 64
_MATCH_LENGTHS = (4, 3, 2)


class Ask(NamedTuple):
    """A wish for the `wanted` tokens that follow `tokens`."""

    tokens: list[int]
    digests: list[bytes]
    sampler: Sampler
    wanted: int


@runtime_checkable
class Guesser(Protocol):
    def guess(self, asks: Sequence[Ask]) -> list[list[int]]:
        """Up to `wanted` tokens for each ask."""


class Lookup:
    """Guesses that one sequence goes on as it did when it last ended this way."""

    def __init__(self) -> None:
        #: Where each short run of tokens last ended.
        self._ends: dict[tuple[int, ...], int] = {}
        self._indexed = 0

    def guess(self, asks: Sequence[Ask]) -> list[list[int]]:
        return [self._continuation(ask.tokens, ask.wanted) for ask in asks]

    def _continuation(self, tokens: list[int], count: int) -> list[int]:
        for length in _MATCH_LENGTHS:
            for end in range(max(self._indexed, length), len(tokens)):
                self._ends[tuple(tokens[end - length : end])] = end
        self._indexed = len(tokens)
        for length in _MATCH_LENGTHS:
            if found := self._ends.get(tuple(tokens[-length:])):
                # Where the match is close behind, the text is a cycle that may go round again.
                return (tokens[found : found + count] * count)[:count]
        return []


class Pace:
    """How much to guess: more after hits, less after misses, and for a while nothing at all."""

    def __init__(self) -> None:
        self._length, self._rest, self._next_rest = _FIRST_GUESSES, 0, 0

    @property
    def guesses(self) -> int:
        return 0 if self._rest else self._length

    def note(self, guessed: int, right: int) -> None:
        """Call it after every pass."""
        if not guessed:
            self._rest = max(self._rest - 1, 0)
        elif right:
            longer = 2 * self._length + 1 if right == guessed else right + 2
            self._length, self._next_rest = min(longer, MOST_GUESSES), self._next_rest // 2
        else:
            self._length = min(self._length, _FIRST_GUESSES)
            self._rest = self._next_rest
            self._next_rest = min(2 * self._next_rest + 1, _LONGEST_REST)
