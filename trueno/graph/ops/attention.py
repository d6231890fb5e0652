"""Rotary embeddings, and attention with and without a KV cache."""

import math
from typing import Any

import numpy as np

from trueno.graph.cache import PADDING, PAGE_TOKENS, ROPE_POSITIONS, CacheSettings, Rotary
from trueno.graph.op import Array, Op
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
from trueno.quant.host import Shape

#: A head's values and a tile of keys must fit in the shared memory of a workgroup.
MAX_HEAD_DIM = 512
_F16_MAX = float(np.finfo(np.float16).max)


class Rope(Op):
    heads: int = 1
    theta: float = 10000.0
    style: str = "normal"
    arity = (2, 2)
    method = "rope"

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
        rotary = Rotary.from_theta(x.shape[-1] // self.heads, self.theta, self.style)
        return _rotate(x, positions, rotary)


class Attention(Op):
    """Takes q, k and v, then nothing, a mask, or a cache's keys, values, positions and pages."""

    heads: int = 1
    kv_heads: int | None = None
    causal: bool = True
    cache: CacheSettings | None = None
    arity = (3, 7)
    method = "attention"

    @property
    def writes(self) -> tuple[int, ...]:
        return (3, 4) if self.cache else ()

    def rule(self, q: Spec, k: Spec, v: Spec, *extra: Spec) -> Result:
        floats(q, k, v)
        heads = self.heads
        kv_heads = heads if self.kv_heads is None else self.kv_heads
        head_dim, key_dim = _head_dim("q", q, heads), _head_dim("k", k, kv_heads)
        require(heads % kv_heads == 0, f"{heads} heads cannot share {kv_heads} kv_heads evenly")
        require(
            head_dim == key_dim, f"a head of q has {head_dim} values but one of k has {key_dim}"
        )
        require(
            head_dim <= MAX_HEAD_DIM, f"heads have {head_dim} values; the limit is {MAX_HEAD_DIM}"
        )
        require(k.shape == v.shape, f"k has shape {k.shape} but v has {v.shape}")
        require(q.shape[:-2] == k.shape[:-2], f"q {q.shape} and k {k.shape} differ in batch axes")
        if self.cache:
            require(self.causal, "a cache is always causal")
            require(
                len(extra) == 4, "a cache brings keys, values, positions and pages, and no mask"
            )
            _cached_rows(q, k, (kv_heads, head_dim), *extra)
        elif extra:
            require(len(extra) == 1, f"takes q, k, v and a mask, not {3 + len(extra)} inputs")
            common_dtype(extra)
            scores = (*q.shape[:-2], heads, q.shape[-2], k.shape[-2])
            require(
                broadcast(extra[0].shape, scores) == scores,
                f"mask {extra[0].shape} does not broadcast to (..., heads, queries, keys) {scores}",
            )
        return Result(q.shape)

    def numpy(self, q: Array, k: Array, v: Array, *extra: Array) -> Any:
        if self.cache:
            return _cached_attention(self.heads, self.cache, q, k, v, *extra)
        queries, keys = q.shape[-2], k.shape[-2]
        bias = _hide(np.tri(queries, keys, keys - queries if self.causal else keys, bool), q)
        for mask in extra:
            bias = bias + (_hide(mask != 0, q) if mask.dtype.kind != "f" else mask)
        return _attend(self.heads, q, k, v, bias)


def _head_dim(name: str, x: Spec, heads: int) -> int:
    has_axes(name, x, 2)
    require(
        heads > 0 and x.shape[-1] % heads == 0,
        f"{name} has {x.shape[-1]} columns, which do not divide into {heads} heads",
    )
    return x.shape[-1] // heads


def _cached_rows(q: Spec, k: Spec, heads: Shape, *cache: Spec) -> None:
    keys, _, positions, pages = cache
    integers("positions", positions)
    integers("pages", pages)
    require(
        len(q.shape) == 2 and q.shape[:1] == k.shape[:1] == positions.shape,
        f"with a cache, q {q.shape}, k {k.shape} and positions {positions.shape} "
        "need one row for each token",
    )
    held = keys.shape[1::2]
    require(held == heads, f"the cache holds (kv_heads, head_dim) {held} but k has {heads}")
    require(
        pages.shape and pages.shape[:-1] in ((), positions.shape),
        f"pages has shape {pages.shape}, not (pages,) or ({q.shape[0]}, pages)",
    )


def _rotate(x: Array, positions: Array, rotary: Rotary) -> Array:
    pairs = len(rotary.frequencies)
    heads = x.reshape(*x.shape[:-1], -1, 2 * pairs)
    angles = positions[..., None, None] * np.array(rotary.frequencies)
    cos, sin = np.cos(angles) * rotary.magnitude, np.sin(angles) * rotary.magnitude
    if rotary.style == "neox":
        first, second = slice(pairs), slice(pairs, None)
    else:
        first, second = slice(0, None, 2), slice(1, None, 2)
    turned = np.empty_like(heads)
    turned[..., first] = heads[..., first] * cos - heads[..., second] * sin
    turned[..., second] = heads[..., first] * sin + heads[..., second] * cos
    return turned.reshape(x.shape)


def _attend(heads: int, q: Array, k: Array, v: Array, bias: Array) -> Any:
    head_dim = q.shape[-1] // heads

    def by_head(x: Array) -> Array:
        count = x.shape[-1] // head_dim
        return x.reshape(*x.shape[:-1], count, head_dim).swapaxes(-2, -3).repeat(heads // count, -3)

    scores = by_head(q) @ by_head(k).swapaxes(-1, -2) / math.sqrt(head_dim) + bias
    # A query that may see no key gives zeros.
    peak = scores.max(-1, keepdims=True, initial=np.finfo(scores.dtype).min)
    weights = np.exp(scores - peak)
    weights /= np.maximum(weights.sum(-1, keepdims=True), 1)
    return (weights @ by_head(v)).swapaxes(-2, -3).reshape(q.shape)


def _hide(visible: Array, like: Array) -> Array:
    return np.where(visible, 0, -np.inf).astype(like.dtype)


def _cached_attention(heads: int, settings: CacheSettings, *tensors: Array) -> Array:
    q, k, v, keys, values, positions, pages = tensors
    rows = np.flatnonzero(positions != PADDING)
    check_range("attention: position", positions[rows], pages.shape[-1] * PAGE_TOKENS)
    q, k = _rotate(q, positions, settings.rotary), _rotate(k, positions, settings.rotary)
    if settings.dtype == "f16":
        k, v = (x.clip(-_F16_MAX, _F16_MAX).astype(np.float16) for x in (k, v))
    out = np.zeros_like(q)
    for sequence in rows[:, None] if pages.ndim == 2 else [rows] * bool(rows.size):
        at = positions[sequence]
        past = np.arange(at.max() + 1)
        page = (pages[sequence[0]] if pages.ndim == 2 else pages)[past // PAGE_TOKENS]
        check_range("attention: page", page, len(keys))
        seen = []
        for store, new in ((keys, k), (values, v)):
            store[page[at], :, at % PAGE_TOKENS] = new[sequence].reshape(
                len(at), store.shape[1], -1
            )
            seen.append(store[page, :, past % PAGE_TOKENS].reshape(len(past), -1))
        out[sequence] = _attend(heads, q[sequence], seen[0], seen[1], _hide(past <= at[:, None], q))
    return out
