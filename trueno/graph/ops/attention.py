"""Rotary embeddings, and attention with and without a KV cache."""

from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np

from trueno.graph.cache import (
    FIRST_ANGLE,
    PADDING,
    PAGE_TOKENS,
    POSITION,
    ROPE_POSITIONS,
    SPAN_FIRST,
    SPAN_LAST,
    CacheSettings,
    Rotary,
)
from trueno.graph.op import Array, Op
from trueno.graph.ops.sequences import check_sequences, runs_of
from trueno.graph.rules import (
    broadcast,
    check_range,
    common_dtype,
    floats,
    has_axes,
    integers,
    require,
)
from trueno.graph.value import Result, Spec
from trueno.quant.formats import FORMATS

#: A head's values and a tile of keys must fit in the shared memory of a workgroup.
MAX_HEAD_DIM = 576
_NO_WINDOW = 2**31 - 1
_F16_MAX, _F32_MAX = (float(np.finfo(dtype).max) for dtype in (np.float16, np.float32))
_Q8_0_BLOCK = np.dtype([("step", np.float16), ("levels", np.int8, 32)])

T = TypeVar("T")


class Rope(Op):
    heads: int = 1
    theta: float = 10000.0
    style: str = "normal"
    arity = (2, 2)

    def rule(self, x: Spec, positions: Spec) -> Result:
        floats(x)
        integers("positions", positions)
        Rotary.from_theta(_head_dim("x", x, self.heads), self.theta, self.style)
        require(
            positions.shape in (x.shape[:-1], x.shape[-2:-1]),
            f"x {x.shape} has {x.shape[-2]} tokens but positions has shape {positions.shape}",
        )
        return Result(x.shape)

    def numpy(self, x: Array, positions: Array) -> Any:
        check_range("rope: position", positions, ROPE_POSITIONS)
        head_dim = x.shape[-1] // self.heads
        rotary = Rotary.from_theta(head_dim, self.theta, self.style)
        return _rotate(x, positions[..., None], rotary, head_dim)


class Attention(Op):
    """`named` says which inputs it takes."""

    heads: int = 1
    kv_heads: int | None = None
    causal: bool = True
    cache: CacheSettings | None = None
    window: int | None = None
    scale: float | None = None
    soft_cap: float | None = None
    #: Without k and v, it reads what another op has stored in the cache.
    has_keys: bool = True
    has_sinks: bool = False
    arity = (3, 8)

    @property
    def _names(self) -> list[str]:
        rest = ["cache", "positions", "pages", "starts"] if self.cache else ["mask"]
        return ["q", *self.new_heads, *["sinks"] * self.has_sinks, *rest]

    @property
    def new_heads(self) -> str:
        """Which of "k" and "v" it is given."""
        if not self.has_keys:
            return ""
        return "k" if self.cache and self.cache.latent else "kv"

    def named(self, inputs: Sequence[T]) -> dict[str, T]:
        """The last input that it may have, `starts` or `mask`, is optional."""
        names = self._names
        require(
            len(names) - len(inputs) in (0, 1),
            f"takes {', '.join(names[:-1])} and perhaps {names[-1]}, not {len(inputs)} inputs",
        )
        return dict(zip(names, inputs, strict=False))

    @property
    def writes(self) -> tuple[int, ...]:
        return (self._names.index("cache"),) if self.cache and self.has_keys else ()

    @property
    def key_heads(self) -> int:
        return self.heads if self.kv_heads is None else self.kv_heads

    def scale_for(self, head_dim: int) -> float:
        return max(head_dim, 1) ** -0.5 if self.scale is None else self.scale

    def rule(self, *inputs: Spec) -> Result:
        given = self.named(inputs)
        q, heads, kv_heads = given["q"], self.heads, self.key_heads
        floats(*(given[name] for name in ("q", "k", "v", "sinks") if name in given))
        head_dim = _head_dim("q", q, heads)
        require(
            head_dim <= MAX_HEAD_DIM, f"heads have {head_dim} values; the limit is {MAX_HEAD_DIM}"
        )
        self._check_options(given.get("sinks"))
        if self.has_keys:
            self._check_keys(q, given["k"])
        value_dim = self._value_dim(given)
        require(
            kv_heads > 0 and heads % kv_heads == 0,
            f"{heads} heads cannot share {kv_heads} kv_heads evenly",
        )
        if self.cache:
            held = self.cache.kv_heads, self.cache.head_dim
            require(self.causal, "a cache is always causal")
            require(
                held == (kv_heads, head_dim),
                f"the cache holds (kv_heads, head_dim) {held} but k has {kv_heads, head_dim}",
            )
            integers("pages", pages := given["pages"])
            require(pages.shape and pages.shape[-1], f"pages has shape {pages.shape}: no pages")
            by = f"pages of shape {pages.shape}"
            positions, starts = given["positions"], given.get("starts")
            check_sequences(q, positions, pages.shape[:-1], starts, by, self.cache.place_size)
        elif "mask" in given:
            common_dtype([mask := given["mask"]])
            scores = (*q.shape[:-2], heads, q.shape[-2], given["k"].shape[-2])
            require(
                broadcast(mask.shape, scores) == scores,
                f"mask {mask.shape} does not broadcast to (..., heads, queries, keys) {scores}",
            )
        return Result((*q.shape[:-1], heads * value_dim))

    def _value_dim(self, given: dict[str, Spec]) -> int:
        if self.cache and "v" not in given:
            return self.cache.value_dim
        k, v = given["k"], given["v"]
        require(k.shape[:-1] == v.shape[:-1], f"k has shape {k.shape} but v has {v.shape}")
        size = _head_dim("v", v, self.key_heads)
        if self.cache:
            held = self.cache.value_dim
            require(size == held, f"the cache's value_dim is {held} but a head of v has {size}")
        else:
            require(v.shape[-1] <= k.shape[-1], f"v {v.shape} is wider than k {k.shape}")
        return size

    def _check_options(self, sinks: Spec | None) -> None:
        if self.window is not None:
            require(self.window >= 1, f"window must be at least 1, not {self.window}")
            require(self.causal, "a window looks back, so it needs causal=True")
        if self.scale is not None:
            require(abs(self.scale) <= _F32_MAX, f"scale must be finite, not {self.scale}")
        if (cap := self.soft_cap) is not None:
            require(0 < cap <= _F32_MAX, f"soft_cap must be positive and finite, not {cap}")
        if sinks is not None:
            require(sinks.shape == (self.heads,), f"sinks is {sinks.shape}, not ({self.heads},)")

    def _check_keys(self, q: Spec, k: Spec) -> None:
        head_dim, key_dim = q.shape[-1] // self.heads, _head_dim("k", k, self.key_heads)
        require(
            head_dim == key_dim, f"a head of q has {head_dim} values but one of k has {key_dim}"
        )
        require(q.shape[:-2] == k.shape[:-2], f"q {q.shape} and k {k.shape} differ in batch axes")
        require(
            not self.cache or q.shape[-2] == k.shape[-2],
            f"with a cache, q {q.shape} and k {k.shape} need one row for each token",
        )

    def numpy(self, *inputs: Array) -> Any:
        given = self.named(inputs)
        q, sinks = given["q"], given.get("sinks")
        value_dim = self.cache.value_dim if self.cache else given["v"].shape[-1] // self.key_heads
        if not q.size or not value_dim:
            return np.zeros((*q.shape[:-1], self.heads * value_dim), q.dtype)
        if self.cache:
            return self._cached(self.cache, given)
        keys = np.arange(given["k"].shape[-2])
        last_seen = len(keys) - 1 - self.causal * np.arange(q.shape[-2])[::-1]
        bias = _hide(keys, self._window_start(last_seen), last_seen)
        if (mask := given.get("mask")) is not None:
            bias = bias + (mask if mask.dtype.kind == "f" else np.where(mask, 0, -np.inf))
        return self._attend(q, given["k"], given["v"], bias, sinks)

    def _window_start(self, positions: Array) -> Any:
        return np.maximum(positions + 1 - min(self.window or _NO_WINDOW, _NO_WINDOW), 0)

    def _attend(self, q: Array, k: Array, v: Array, bias: Array, sinks: Array | None) -> Any:
        head_dim, sharing = q.shape[-1] // self.heads, self.heads // self.key_heads

        def by_head(x: Array, heads: int) -> Array:
            return x.reshape(*x.shape[:-1], heads, x.shape[-1] // heads).swapaxes(-2, -3)

        k, v = (by_head(x, self.key_heads).repeat(sharing, -3) for x in (k, v))
        scores = by_head(q, self.heads) @ k.swapaxes(-1, -2) * self.scale_for(head_dim)
        if self.soft_cap:
            scores = self.soft_cap * np.tanh(scores / self.soft_cap)
        scores += bias
        sink = q.dtype.type(-np.inf) if sinks is None else sinks[:, None, None]
        peak = np.maximum(scores.max(-1, keepdims=True, initial=np.finfo(q.dtype).min), sink)
        weights = np.exp(scores - peak)
        # The largest weight is 1, so only a query that sees no key has a smaller sum: it gives 0.
        weights /= np.maximum(weights.sum(-1, keepdims=True) + np.exp(sink - peak), 1)
        return (weights @ v).swapaxes(-2, -3).reshape(*q.shape[:-1], -1)

    def _cached(self, cache: CacheSettings, given: dict[str, Array]) -> Array:
        row_places = given["positions"].reshape(-1, cache.place_size)
        positions, tables = row_places[:, POSITION], np.atleast_2d(given["pages"])
        angles = row_places
        if cache.place_size > 1:
            angles = row_places[:, FIRST_ANGLE:][:, list(cache.rotary.axis_of_pairs)]
        runs = runs_of("attention", len(positions), len(tables), given.get("starts"))
        runs = [run[positions[run] != PADDING] for run in runs]
        used = [(run, table) for run, table in zip(runs, tables, strict=True) if run.size]
        records = (
            given["cache"].view(np.uint8).reshape(cache.kv_heads, cache.pages * PAGE_TOKENS, -1)
        )
        # A record has a token's key and then its value, which in a latent cache overlap.
        stored = cache.head_dim if cache.latent else cache.head_dim + cache.value_dim
        records = records[..., : FORMATS[cache.dtype].nbytes((stored,))]

        def slots(table: Array, at: Array) -> Any:
            check_range("attention: position", at, len(table) * PAGE_TOKENS)
            check_range("attention: page", pages := table[at // PAGE_TOKENS], cache.pages)
            return pages * PAGE_TOKENS + at % PAGE_TOKENS

        def rotated(name: str, run: Array) -> Array:
            return _rotate(given[name][run], angles[run], cache.rotary, cache.head_dim)

        for run, table in used:
            where = slots(table, positions[run])
            if self.has_keys:
                new = [rotated("k", run)] + ([] if cache.latent else [given["v"][run]])
                heads = np.concatenate([x.reshape(len(run), cache.kv_heads, -1) for x in new], -1)
                records[:, where] = _encode(heads.swapaxes(0, 1), cache.dtype)
        out = np.zeros((len(positions), self.heads * cache.value_dim), given["q"].dtype)
        for run, table in used:
            first, last = self._window_start(positions[run]), positions[run]
            if cache.sees_span:
                first = np.minimum(first, row_places[run, SPAN_FIRST])
                last = row_places[run, SPAN_LAST]
            past = np.arange(first.min(), last.max() + 1)
            seen = _decode(records[:, slots(table, past)], cache.dtype).swapaxes(0, 1)
            k = seen[..., : cache.head_dim].reshape(len(past), -1)
            v = seen[..., -cache.value_dim :].reshape(len(past), -1)
            out[run] = self._attend(
                rotated("q", run), k, v, _hide(past, first, last), given.get("sinks")
            )
        return out


def _head_dim(name: str, x: Spec, heads: int) -> int:
    has_axes(name, x, 2)
    require(
        heads > 0 and x.shape[-1] % heads == 0,
        f"{name} has {x.shape[-1]} columns, which do not divide into {heads} heads",
    )
    return x.shape[-1] // heads


def _hide(keys: Array, first_seen: Array, last_seen: Array) -> Array:
    """What to add to each query's scores."""
    return np.where((first_seen[:, None] <= keys) & (keys <= last_seen[:, None]), 0, -np.inf)


def _rotate(x: Array, positions: Array, rotary: Rotary, head_dim: int) -> Array:
    """The last axis of `positions` has one for each pair, or one for all."""
    heads = x.reshape(*x.shape[:-1], x.shape[-1] // max(head_dim, 1), head_dim)
    angles = positions[..., None, :] * np.array(rotary.frequencies)
    cos, sin = np.cos(angles) * rotary.magnitude, np.sin(angles) * rotary.magnitude
    first, second = rotary.halves
    turned = heads.copy()
    turned[..., first] = heads[..., first] * cos - heads[..., second] * sin
    turned[..., second] = heads[..., first] * sin + heads[..., second] * cos
    return turned.reshape(x.shape)


def _encode(values: Array, dtype: str) -> Array:
    """Rows as the bytes of a cache. What f16 cannot hold becomes its largest value."""
    if dtype == "q8_0":
        blocks = values.reshape(*values.shape[:-1], -1, 32)
        steps = np.abs(blocks).max(-1) / 127
        stored = np.empty(steps.shape, _Q8_0_BLOCK)
        stored["step"] = np.minimum(steps, _F16_MAX)
        stored["levels"] = np.rint(blocks / np.maximum(steps, 1e-32)[..., None])
    elif dtype == "f16":
        stored = values.clip(-_F16_MAX, _F16_MAX).astype(np.float16, "C")
    else:
        stored = values.astype(np.float32, "C")
    return stored.view(np.uint8)


def _decode(raw: Array, dtype: str) -> Any:
    if dtype != "q8_0":
        return raw.view(np.float16 if dtype == "f16" else np.float32).astype(np.float32)
    blocks = raw.view(_Q8_0_BLOCK)
    values = blocks["levels"] * blocks["step"].astype(np.float32)[..., None]
    return values.reshape(*raw.shape[:-1], -1)
