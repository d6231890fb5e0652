"""A model's rotary embedding, with every kind of scaling worked into its frequencies."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trueno.core.errors import InvalidValueError
from trueno.graph.builder import ComputeGraph
from trueno.graph.cache import Rotary
from trueno.graph.handle import NodeId
from trueno.llm.files.reading import Settings, quoted
from trueno.llm.models.trace import Trace

DEFAULT_BASE = 10_000.0
#: YaRN keeps the pairs that turn this often within the original context, and fully slows those
#: that turn this seldom.
YARN_FAST_TURNS, YARN_SLOW_TURNS = 32, 1

#: Tensors that hold a divisor for each pair's frequency.
DIVISORS, SHORT_DIVISORS, LONG_DIVISORS = TABLES = (
    "rope_freqs.weight",
    "rope_factors_short.weight",
    "rope_factors_long.weight",
)

Doubles = NDArray[np.float64]


def plain_frequencies(base: float, size: int) -> Doubles:
    """Radians per position for each pair of `size` values, before any scaling."""
    return np.power(base, -np.arange(0, size, 2) / size)


def yarn_magnitude(factor: float, strength: float = 1) -> float:
    return 1 + 0.1 * strength * math.log(max(factor, 1))


def original_context(settings: Settings) -> int:
    return settings.count("rope.scaling.original_context_length", settings.count("context_length"))


def local_rope(settings: Settings, style: str, head_dim: int) -> Rotary:
    """That of windowed layers, in the families that scale only the others."""
    size = _turned_size(settings, "rope.dimension_count_swa", head_dim)
    base = settings.number("rope.freq_base_swa", DEFAULT_BASE, above=1)
    return Rotary(tuple(plain_frequencies(base, size).tolist()), style)


def scaled_rope(
    trace: Trace, style: str, head_dim: int, whole_pairs: bool, magnitude_given: float | None = None
) -> Rotary:
    """`whole_pairs` says if YaRN's ramp starts and ends on a pair, where the file does not.

    `magnitude_given` is for a family whose files state YaRN's magnitude in a way of their own.
    """
    settings = trace.model.settings
    size = _turned_size(settings, "rope.dimension_count", head_dim)
    base = settings.number("rope.freq_base", DEFAULT_BASE, above=1)
    frequencies = plain_frequencies(base, size) / _divisors(trace, size // 2)
    magnitude = settings.number("rope.scaling.attn_factor", 1.0)

    # Older files have only `scale_linear`. Zero stands for no scaling under either key.
    is_old = settings.get("rope.scaling.factor") is None
    key = "rope.scale_linear" if is_old else "rope.scaling.factor"
    factor = 1.0 if settings.get(key, 0) == 0 else settings.number(key, above=1e-6)
    match settings.get("rope.scaling.type", "linear"):
        case "none":
            pass
        case "linear":
            frequencies /= factor
        case "longrope":
            if not trace.model.has(LONG_DIVISORS):
                raise InvalidValueError(f"tensor {LONG_DIVISORS} is missing")
        case "yarn":
            # llama.cpp ignores these two, and the configs that they come from disagree on them.
            settings.insist("rope.scaling.yarn_ext_factor", 1, "a partly applied YaRN ramp")
            if magnitude_given is None:
                settings.insist("rope.scaling.yarn_attn_factor", 1, "an ambiguous YaRN magnitude")
            slowed = _yarn_ramp(settings, base, size, whole_pairs)
            frequencies *= 1 - slowed + slowed / factor
            damping = settings.number_or_none("rope.scaling.yarn_log_multiplier") or 0
            magnitude *= magnitude_given or yarn_magnitude(factor) / yarn_magnitude(factor, damping)
        case other:
            settings.refuse(
                f"the RoPE scaling {quoted(other)} is not supported; "
                "trueno has linear, yarn and longrope"
            )
    return Rotary(tuple(frequencies.tolist()), style, magnitude)


def _turned_size(settings: Settings, key: str, head_dim: int) -> int:
    size = settings.count(key, head_dim)
    if size % 2 or size > head_dim:
        raise InvalidValueError(f"RoPE turns pairs, so not {size} values of a head of {head_dim}")
    return size


def _divisors(trace: Trace, pairs: int) -> Doubles:
    """LongRoPE's choice goes by the context, since a cached key cannot be turned again."""
    is_long = trace.model.context > original_context(trace.model.settings)
    divisors = np.ones(pairs)
    for name in TABLES:
        values = trace.table(name, pairs)
        if values is not None and name != (SHORT_DIVISORS if is_long else LONG_DIVISORS):
            if (invalid := values[~(values > 0)]).size:
                raise InvalidValueError(f"{name} must be positive, but holds {invalid[0]}")
            divisors *= values
    return divisors


def _yarn_ramp(settings: Settings, base: float, size: int, whole_pairs: bool) -> Doubles:
    """How much of the scaling each pair takes, from 0 for the fastest to 1 for the slowest."""

    def pair_that_turns(key: str, default: float) -> float:
        turns = settings.number_or_none(f"rope.scaling.yarn_{key}") or default
        return size / 2 * math.log(original_context(settings) / (turns * math.tau), base)

    first = pair_that_turns("beta_fast", YARN_FAST_TURNS)
    last = pair_that_turns("beta_slow", YARN_SLOW_TURNS)
    if settings.get("rope.scaling.yarn_truncate", whole_pairs):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, size - 1)
    ramp: Doubles = np.clip((np.arange(size // 2) - first) / max(last - first, 0.001), 0.0, 1.0)
    return ramp


def with_interleaved_axes(rope: Rotary, settings: Settings) -> Rotary:
    """Pairs take turns at a picture's time, row and column, while those two have any left."""
    sections = settings.get("rope.dimension_sections", [0, 0, 0])
    if not isinstance(sections, list) or [type(size) for size in sections[:3]] != [int] * 3:
        raise InvalidValueError(f"rope.dimension_sections is {quoted(sections)}, not three sizes")
    pairs = range(len(rope.frequencies))
    return replace(rope, axes=tuple(n % 3 if n // 3 < sections[n % 3] else 0 for n in pairs))


class Turning:
    """Turns each head of (..., tokens, heads * head_dim) by angles that are known beforehand.

    A cache turns its own keys and queries. This is for attention without one.
    """

    def __init__(
        self,
        g: ComputeGraph,
        angles: Doubles,
        halves: tuple[Any, Any],
        head_dim: int,
        magnitude: float = 1,
    ) -> None:
        """`angles` is (tokens, pairs). `halves` index the pairs' first and second values."""
        first, second = halves
        # Each value becomes `own` times itself, plus `other` times the other value of its pair.
        own, other = np.ones((len(angles), head_dim)), np.zeros((len(angles), head_dim))
        own[:, first] = own[:, second] = np.cos(angles) * magnitude
        other[:, second] = np.sin(angles) * magnitude
        other[:, first] = -other[:, second]
        self._own, self._other = (g.constant(x[:, None].astype(np.float32)) for x in (own, other))
        partners = np.arange(head_dim, dtype=np.int32)
        partners[first], partners[second] = partners[second].copy(), partners[first].copy()
        self._partners = partners

    def __call__(self, x: NodeId) -> NodeId:
        heads = x.reshape(*x.shape[:-1], -1, len(self._partners))
        turned = heads * self._own + np.take(heads, self._partners, -1) * self._other
        result: NodeId = turned.reshape(x.shape)
        return result


def turning(g: ComputeGraph, rope: Rotary, head_dim: int, positions: NDArray[np.intp]) -> Turning:
    return Turning(g, np.outer(positions, rope.frequencies), rope.halves, head_dim, rope.magnitude)
