"""How a request wants its tokens chosen, and the rows of the `sample` op that say so."""

import math
import numbers
import reprlib
import struct
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trueno.core.errors import InvalidTypeError, InvalidValueError
from trueno.graph.ops.sampling import COLDEST, EDIT, LARGEST, MOST_LOGPROBS, SETTINGS, UNSEEN

MOST_BIASES = 1024
_LARGEST_PENALTY = 10**6
_ROW = struct.Struct("".join(SETTINGS[name].char for name in SETTINGS.names or ()))


@dataclass(frozen=True)
class Sampling:
    """How a token is drawn: penalties, bias and mask, then the filters in the order of the fields.

    The defaults switch everything off, so `temperature=1` draws from the model's own distribution.
    """

    temperature: float = 0.0
    """Divides the logits. 0 always takes the likeliest token."""
    top_k: int = 0
    """Keep this many of the likeliest tokens."""
    top_p: float = 1.0
    """Keep the fewest tokens whose probabilities add up to this."""
    min_p: float = 0.0
    """Keep the tokens that are at least this likely, relative to the likeliest."""
    seed: int | None = None
    """The same seed and logits give the same tokens. `None` takes a new seed each time."""
    repetition_penalty: float = 1.0
    """Divides the positive logits, and multiplies the negative, of tokens in prompt or answer."""
    presence_penalty: float = 0.0
    """Comes off the logit of each token that is in the answer."""
    frequency_penalty: float = 0.0
    """Comes off a token's logit for each time that it is in the answer."""
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    """Added to the logits of these ids. Minus infinity bans a token."""
    logprobs: int | None = None
    """Report each token's logprob, and those of this many of the likeliest, before any setting."""

    def __post_init__(self) -> None:
        self._check("temperature", float)
        self._check("top_k", int)
        self._check("top_p", float, 0, 1)
        self._check("min_p", float, 0, 1)
        self._check("repetition_penalty", float, 1 / _LARGEST_PENALTY, _LARGEST_PENALTY)
        self._check("presence_penalty", float, -_LARGEST_PENALTY, _LARGEST_PENALTY)
        self._check("frequency_penalty", float, -_LARGEST_PENALTY, _LARGEST_PENALTY)
        if self.seed is not None:
            self._check("seed", int)
        if self.logprobs is not None:
            self._check("logprobs", int, 0, MOST_LOGPROBS)
        object.__setattr__(self, "logit_bias", _checked_bias(self.logit_bias))

    @property
    def is_greedy(self) -> bool:
        """Whether the likeliest token is always the one taken."""
        return self.temperature < COLDEST or self.top_k == 1 or self.top_p == 0

    @property
    def has_penalties(self) -> bool:
        return (self.repetition_penalty, self.presence_penalty, self.frequency_penalty) != (1, 0, 0)

    def _check(self, name: str, kind: type, lowest: float = 0, highest: float = math.inf) -> None:
        object.__setattr__(self, name, _number(name, getattr(self, name), kind, lowest, highest))


def _number(name: str, value: Any, kind: type, lowest: float, highest: float) -> Any:
    accepted: Any = numbers.Integral if kind is int else numbers.Real
    is_number = isinstance(value, accepted) and not isinstance(value, bool)
    if is_number and lowest <= value <= highest and value != math.inf:
        with suppress(OverflowError):  # An integer that no float holds.
            return kind(value)
    noun = "an integer" if kind is int else "a number"
    limits = f"of {lowest} or more" if highest == math.inf else f"from {lowest} to {highest}"
    error = InvalidValueError if is_number else InvalidTypeError
    raise error(f"{name} must be {noun} {limits}, not {reprlib.repr(value)}")


def _checked_bias(bias: object) -> dict[int, float]:
    if not isinstance(bias, Mapping):
        raise InvalidTypeError(f"logit_bias must be a dict by token id, not {reprlib.repr(bias)}")
    if len(bias) > MOST_BIASES:
        raise InvalidValueError(f"logit_bias has {len(bias):,} ids; the most is {MOST_BIASES:,}")
    return {
        _number("an id in logit_bias", token, int, 0, 2**31 - 1): _number(
            f"logit_bias[{token}]", value, float, -math.inf, LARGEST
        )
        for token, value in bias.items()
    }


class Sampler:
    """One request's side of the op: its random key, and a count of the tokens that it has seen."""

    def __init__(self, sampling: Sampling, prompt: Sequence[int] = ()) -> None:
        self.sampling = sampling
        self.key: list[int] = np.random.SeedSequence(sampling.seed).generate_state(2).tolist()
        self._filters = (
            0.0 if sampling.is_greedy else min(sampling.temperature, LARGEST),
            min(sampling.top_k, 2**31 - 1),
            sampling.top_p,
            sampling.min_p,
            sampling.repetition_penalty,
            sampling.presence_penalty,
            sampling.frequency_penalty,
            -1 if sampling.logprobs is None else sampling.logprobs,
        )
        # An edit for each token that has a bias or a penalty. A prompt's tokens have the count 0.
        counts = dict.fromkeys(sampling.logit_bias, UNSEEN)
        if sampling.repetition_penalty != 1:
            counts |= dict.fromkeys(prompt, 0)
        # A bias of minus infinity becomes one that float32 holds, and that bans the token too.
        biases = {token: max(bias, -2 * LARGEST) for token, bias in sampling.logit_bias.items()}
        rows = [(token, count, biases.get(token, 0)) for token, count in counts.items()]
        self._edits = np.array(rows, EDIT)
        self._places = {token: place for place, token in enumerate(counts)}

    @property
    def edits(self) -> NDArray[np.void]:
        return self._edits[: len(self._places)]

    def count(self, token: int) -> None:
        """Note a token of the answer."""
        if not self.sampling.has_penalties:
            return
        if token not in self._places:
            if len(self._places) == len(self._edits):
                self._edits = np.resize(self._edits, 2 * len(self._edits) + 64)
            self._edits[len(self._places)] = (token, UNSEEN, 0)
            self._places[token] = len(self._places)
        counts = self._edits["count"]
        counts[self._places[token]] = max(counts[self._places[token]], 0) + 1

    def settings(
        self, position: int, first_edit: int, uncounted: range, mask: int, forced: int
    ) -> bytes:
        """A row of `SETTINGS`. `uncounted` are the step's rows whose tokens `edits` lacks.

        `mask` is a row of the step's masks and `forced` a token. Each is -1 if there is none.
        """
        fed = (uncounted.start, uncounted.stop) if self.sampling.has_penalties else (0, 0)
        edits = first_edit, first_edit + len(self._places)
        is_used = 1
        return _ROW.pack(is_used, forced, mask, *self._filters, *self.key, position, *edits, *fed)
