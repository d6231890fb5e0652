"""What the ops compute, in NumPy, at the precision of their inputs."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trueno.core.errors import OutOfRangeError
from trueno.graph.cache import PADDING, PAGE_TOKENS, ROPE_POSITIONS, CacheSettings, Rotary
from trueno.graph.node import OpParams
from trueno.graph.shapes import slice_range

Array = NDArray[Any]

_erfc = np.vectorize(math.erfc, otypes=[np.float64])
_F16_MAX = float(np.finfo(np.float16).max)


def out_of_range(what: str, value: int, limit: int) -> OutOfRangeError:
    return OutOfRangeError(f"{what} {value} is out of range: it must be 0 to {limit - 1}")


def _check_range(what: str, values: Array, limit: int) -> None:
    if (wrong := values[(values < 0) | (values >= limit)]).size:
        raise out_of_range(what, int(wrong[0]), limit)


def sigmoid(x: Array) -> Any:
    decay = np.exp(-np.abs(x))
    return np.where(x < 0, decay, 1) / (1 + decay)


def gelu(params: OpParams, x: Array) -> Any:
    return 0.5 * x * _erfc(-x / math.sqrt(2))


def gelu_tanh(params: OpParams, x: Array) -> Any:
    return x * sigmoid(2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))


def total(params: OpParams, x: Array) -> Any:
    # NumPy's pairwise sum covers only the contiguous axis; a wide accumulator covers them all.
    return x.sum(params.axis, np.float64)


def mean(params: OpParams, x: Array) -> Any:
    return total(params, x) / (x.size if params.axis is None else x.shape[params.axis])


def log_softmax(params: OpParams, x: Array) -> Any:
    shifted = x - x.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def rms_norm(params: OpParams, x: Array, gamma: Array) -> Any:
    return x / np.sqrt(np.square(x).mean(-1, keepdims=True) + params.eps) * gamma


def layer_norm(params: OpParams, x: Array, gamma: Array, beta: Array) -> Any:
    return rms_norm(params, x - x.mean(-1, keepdims=True), gamma) + beta


def get_rows(params: OpParams, w: Array, ids: Array) -> Any:
    _check_range("get_rows: id", ids, len(w))
    return w[ids]


def sliced(params: OpParams, x: Array) -> Any:
    axis, kept = slice_range(params, x.shape)
    return x.take(np.array(kept, np.intp), axis)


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


def rope(params: OpParams, x: Array, positions: Array) -> Any:
    _check_range("rope: position", positions, ROPE_POSITIONS)
    rotary = Rotary.from_theta(x.shape[-1] // params.heads, params.theta, params.style)
    return _rotate(x, positions, rotary)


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


def attention(params: OpParams, q: Array, k: Array, v: Array, *extra: Array) -> Any:
    if params.cache:
        return _cached_attention(params.heads, params.cache, q, k, v, *extra)
    queries, keys = q.shape[-2], k.shape[-2]
    bias = _hide(np.tri(queries, keys, keys - queries if params.causal else keys, bool), q)
    for mask in extra:
        bias = bias + (_hide(mask != 0, q) if mask.dtype == np.int32 else mask)
    return _attend(params.heads, q, k, v, bias)


def _cached_attention(heads: int, settings: CacheSettings, *tensors: Array) -> Array:
    q, k, v, keys, values, positions, pages = tensors
    rows = np.flatnonzero(positions != PADDING)
    _check_range("attention: position", positions[rows], pages.shape[-1] * PAGE_TOKENS)
    q, k = _rotate(q, positions, settings.rotary), _rotate(k, positions, settings.rotary)
    if settings.dtype == "f16":
        k, v = (x.clip(-_F16_MAX, _F16_MAX).astype(np.float16) for x in (k, v))
    out = np.zeros_like(q)
    for sequence in rows[:, None] if pages.ndim == 2 else [rows] * bool(rows.size):
        at = positions[sequence]
        past = np.arange(at.max() + 1)
        page = (pages[sequence[0]] if pages.ndim == 2 else pages)[past // PAGE_TOKENS]
        _check_range("attention: page", page, len(keys))
        seen = []
        for store, new in ((keys, k), (values, v)):
            store[page[at], :, at % PAGE_TOKENS] = new[sequence].reshape(
                len(at), store.shape[1], -1
            )
            seen.append(store[page, :, past % PAGE_TOKENS].reshape(len(past), -1))
        out[sequence] = _attend(heads, q[sequence], seen[0], seen[1], _hide(past <= at[:, None], q))
    return out
