"""Guesses at the next tokens, which one step checks together.

A guess is right if it is the token that the model draws at its position anyway, so guessing
changes how many steps an answer takes, and never the answer.

Each source of guesses knows its odds, and each number of guesses makes a step dearer by a known
factor. A request guesses only as far as the tokens that it can expect outweigh that.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

from trueno.llm.engine.requests import Drafter, DraftRequest, GuessSource

#: With the token before them, guesses fill the eight rows that cost one pass over the weights.
MOST_GUESSES = 7
#: The odds are estimates, so a smaller gain than this is not worth the risk.
_LEAST_GAIN = 1.05
#: How much of its weight an observation keeps with each later one.
_MEMORY = 0.9
#: The chance that a match of so many tokens goes on, before the text at hand has shown better.
#: Longer matches count as the longest here.
_MATCH_ODDS = {2: 0.15, 3: 0.3, 4: 0.5, 5: 0.6, 6: 0.7, 7: 0.75, 8: 0.85}
_SEARCHED_LENGTHS = (2, 3, 4, 8)
#: A drafter that does not pay is tried again after a rest, which doubles up to this many tokens.
_LONGEST_REST = 64


class Guessing(NamedTuple):
    source: GuessSource
    length: int


def best_guessing(
    sources: Sequence[GuessSource], tokens: Sequence[int], step_costs: Sequence[float]
) -> Guessing | None:
    """What gives the most tokens for the time. `step_costs[n]` is that of checking n + 1 guesses.

    A step without guesses gives one token, and costs 1.
    """
    best, best_gain = None, _LEAST_GAIN
    for source in sources if step_costs else ():
        expected_tokens = all_right = 1.0
        for length, (odds, cost) in enumerate(
            zip(source.odds(tokens), step_costs, strict=False), 1
        ):
            all_right *= odds
            expected_tokens += all_right
            gain = expected_tokens / (cost + length * source.cost)
            if gain > best_gain:
                best, best_gain = Guessing(source, length), gain
    return best


class _HitRate:
    """The share of recent guesses that were right. It starts as if `weight` had shown `odds`."""

    def __init__(self, odds: float, weight: float) -> None:
        self._hits, self._tries = odds * weight, weight

    @property
    def value(self) -> float:
        return self._hits / self._tries

    def note(self, is_hit: bool) -> None:
        self._hits = self._hits * _MEMORY + is_hit
        self._tries = self._tries * _MEMORY + 1


class Lookup:
    """Guesses that one sequence goes on as it did when it last ended this way.

    It scores its guess at every token, also when no step checks it. So it learns its odds for
    free, and costs nothing on a text that does not repeat itself.
    """

    cost = 0.0

    def __init__(self) -> None:
        #: A character for each token, so that the search is `str.rfind`.
        self._text = ""
        #: The text ends with the same `_matched` tokens that stand before the place `_next`.
        self._matched = self._next = 0
        self._rates = {length: _HitRate(odds, weight=4) for length, odds in _MATCH_ODDS.items()}

    @property
    def drafter(self) -> Self:
        return self

    def odds(self, tokens: Sequence[int]) -> list[float]:
        self._read(tokens)
        if not self._matched:
            return []
        return [self._rate(self._matched + ahead).value for ahead in range(MOST_GUESSES)]

    def note(self, guessed: int, right: int) -> None:
        """`_read` sees the same."""

    def draft(self, wanted: Sequence[DraftRequest]) -> list[list[int]]:
        ((request, length),) = wanted
        self._read(request.tokens)
        if not self._matched:
            return [[]]
        # Where the match is close behind, the text is a cycle that may go round again.
        repeated = request.tokens[self._next : self._next + length] * length
        return [repeated[:length]]

    def _rate(self, matched: int) -> _HitRate:
        return self._rates[min(matched, max(_MATCH_ODDS))]

    def _read(self, tokens: Sequence[int]) -> None:
        new = "".join(map(chr, tokens[len(self._text) :]))
        self._text += new
        for character in new:
            if not self._matched:
                break
            is_hit = character == self._text[self._next]
            self._rate(self._matched).note(is_hit)
            self._matched = self._matched + 1 if is_hit else 0
            self._next += 1
        if new and not self._matched:
            self._search()

    def _search(self) -> None:
        """Find the latest of the longest earlier matches of the text's end."""
        end = len(self._text) - 1
        for length in _SEARCHED_LENGTHS:
            start = self._text.rfind(self._text[-length:], 0, end)
            if start < 0:
                return
            self._matched, self._next = length, start + length
            end = self._next


class Prediction:
    """Guesses by a network: the model's own draft head, or a smaller model."""

    cost = 0.1

    def __init__(self, drafter: Drafter) -> None:
        self.drafter = drafter
        self._rate = _HitRate(0.7, weight=2)
        #: The length of the text when it last saw it, and when its rest ends.
        self._length = self._rested_at = 0
        self._rest = 0

    def odds(self, tokens: Sequence[int]) -> list[float]:
        self._length = len(tokens)
        odds = [self._rate.value] * MOST_GUESSES
        # Only a guess can show the odds, so one is worth it at the start and after each rest.
        if self._length >= self._rested_at:
            odds[0] = 1.0
        return odds

    def note(self, guessed: int, right: int) -> None:
        for _ in range(right):
            self._rate.note(is_hit=True)
        if right < guessed:
            self._rate.note(is_hit=False)
        self._rest = 2 if right else min(2 * self._rest + 2, _LONGEST_REST)
        self._rested_at = self._length + right + 1 + self._rest
