"""Chooses the next token from a row of logits."""

import math
import numbers
import reprlib
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt

from trueno.core.errors import InvalidTypeError, InvalidValueError

# The k-th largest of every 16th logit is a cheap floor that only about 16 k logits reach.
_SAMPLE_STRIDE = 16


@dataclass(frozen=True)
class Sampling:
    """How a token is drawn. The settings apply in the order of the fields, as in transformers.

    The defaults switch the filters off, so `temperature=1` draws from the model's own
    distribution.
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

    def __post_init__(self) -> None:
        self._check("temperature", float)
        self._check("top_k", int)
        self._check("top_p", float, highest=1)
        self._check("min_p", float, highest=1)
        if self.seed is not None:
            self._check("seed", int)

    @property
    def is_greedy(self) -> bool:
        """Whether the likeliest token is always the one taken."""
        return self.temperature == 0 or self.top_k == 1 or self.top_p == 0

    def _check(self, name: str, kind: type[int] | type[float], highest: float = math.inf) -> None:
        value = getattr(self, name)
        noun = "an integer" if kind is int else "a number"
        limits = "of 0 or more" if highest == math.inf else f"from 0 to {highest}"
        problem = f"{name} must be {noun} {limits}, not {reprlib.repr(value)}"
        accepted: Any = numbers.Integral if kind is int else numbers.Real
        if isinstance(value, bool) or not isinstance(value, accepted):
            raise InvalidTypeError(problem)
        if not 0 <= value <= highest or value == math.inf:
            raise InvalidValueError(problem)
        object.__setattr__(self, name, kind(value))


class Sampler:
    """Draws tokens from a random stream of its own, one number per token."""

    def __init__(self, sampling: Sampling) -> None:
        self.sampling = sampling
        self._random = np.random.default_rng(sampling.seed)

    def pick(self, logits: npt.NDArray[np.float32]) -> int:
        """The id of the next token, given one logit per token of the vocabulary."""
        _check_logits(logits)
        sampling = self.sampling
        if sampling.is_greedy:
            return int(logits.argmax())

        ids = _top_k(logits, sampling.top_k)
        kept = logits[ids].astype(np.float64)
        with np.errstate(over="ignore", under="ignore"):  # A tiny temperature gives weights of 0.
            weights = np.exp((kept - kept.max()) / sampling.temperature)
        nucleus_weight = sampling.top_p * weights.sum()

        # Both filters keep a run of the likeliest, so min_p may go first and shorten the sort.
        likely = np.flatnonzero(weights >= sampling.min_p)
        if sampling.top_p < 1:
            likely = likely[np.argsort(-weights[likely], kind="stable")]
            likely = likely[: np.searchsorted(weights[likely].cumsum(), nucleus_weight) + 1]

        totals = weights[likely].cumsum()
        drawn = np.searchsorted(totals, self._random.random() * totals[-1], side="right")
        return int(ids[likely[drawn]])


def _check_logits(logits: npt.NDArray[np.float32]) -> None:
    if logits.ndim != 1 or logits.size == 0:
        raise InvalidValueError(f"logits must be one row of values, not of shape {logits.shape}")
    finite = np.isfinite(logits)
    if not finite.all():
        token_id = finite.argmin()
        raise InvalidValueError(
            f"the logit of token {token_id} is {logits[token_id]}: "
            "the model's weights are damaged, or a value overflowed"
        )


def _top_k(logits: npt.NDArray[np.float32], k: int) -> npt.NDArray[np.intp]:
    """The ids of the `k` largest logits, or all of them for 0. The lower id wins a tie."""
    if not 0 < k < logits.size:
        return np.arange(logits.size)
    sample = logits[::_SAMPLE_STRIDE] if k * _SAMPLE_STRIDE <= logits.size else logits
    ids = np.flatnonzero(logits >= np.partition(sample, -k)[-k])
    return ids[np.argsort(-logits[ids], kind="stable")[:k]]
