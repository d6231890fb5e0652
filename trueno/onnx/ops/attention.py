"""ONNX Runtime's attentions and its rotary embedding, on trueno's one attention op.

Between them, a tensor is (batch, heads, tokens, head_dim), as their caches are.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from trueno.core.errors import UnsupportedError
from trueno.graph.op import Tensor
from trueno.graph.ops.rows import RmsNorm
from trueno.graph.rules import require
from trueno.onnx.elements import Typed
from trueno.onnx.ops.fused import plus
from trueno.onnx.ops.layout import pieces
from trueno.onnx.ops.products import product
from trueno.onnx.ops.table import Call, Int, apply, op, take
from trueno.onnx.patterns import recognized

#: What ONNX Runtime adds to the score of a hidden key, unless the node names another number.
_HIDDEN = -10_000.0


def _by_head(x: Tensor, heads: int) -> Tensor:
    """From (batch, tokens, heads * head_dim)."""
    require(x.ndim == 3, f"it takes (batch, tokens, width), not shape {x.shape}")
    batch, tokens, width = x.shape
    return x.reshape(batch, tokens, heads, width // heads).swapaxes(1, 2)


def _by_token(x: Tensor) -> Tensor:
    batch, heads, tokens, head_dim = x.shape
    return recognized(x.swapaxes(1, 2).reshape(batch, tokens, heads * head_dim))


def _attend(call: Call, q: Tensor, k: Tensor, v: Tensor, mask: Tensor, **options: Any) -> Tensor:
    """Gives (batch, tokens, width). `options` are those of the op."""
    q, k, v = map(call.handle, (q, k, v))
    mask = None if mask is None else call.handle(mask)
    heads = q.shape[1], k.shape[1]
    return _by_token(q).attention(_by_token(k), _by_token(v), *heads, mask=mask, **options)


def _padding_bias(call: Call, mask: Tensor, batch: int, keys: int, hidden: float) -> Tensor:
    """What a mask of integers adds to the scores. A vector has each sequence's end, or its end and
    then its start. Otherwise 0 hides a key."""
    if mask is None:
        return None
    if mask.shape in ((batch,), (2 * batch,)):
        places = call.count_to(keys)
        is_seen = places < mask[:batch, None]
        if mask.shape != (batch,):
            is_seen = is_seen & (places >= mask[batch:, None])
        is_seen = is_seen[:, None, None]
    elif mask.ndim in (2, 3):
        is_seen = mask[:, None, None] > 0 if mask.ndim == 2 else mask[:, None] > 0
    else:
        raise UnsupportedError(f"trueno lacks attention masks of shape {mask.shape}")
    return np.where(is_seen, np.float32(0), np.float32(hidden))


def _both(first: Tensor, second: Tensor) -> Tensor:
    return second if first is None else plus(first, second)


def _after(past: Tensor, new: Tensor) -> Tensor:
    return new if past is None or not past.size else np.concatenate([past, new], 2)


def attend_to_projections(
    call: Call,
    projections: Sequence[Tensor],
    mask: Tensor,
    past: Tensor,
    bias: Tensor,
    *,
    num_heads: int,
    unidirectional: int = 0,
    scale: float = 0.0,
    mask_filter_value: float = _HIDDEN,
) -> list[Tensor]:
    """`past` and the second output are (2, batch, heads, tokens, head_dim): keys and values."""
    q, k, v = (_by_head(x, num_heads) for x in projections)
    if past is not None:
        k, v = _after(past[0], k), _after(past[1], v)
    mask = _both(_padding_bias(call, mask, q.shape[0], k.shape[2], mask_filter_value), bias)
    y = _attend(call, q, k, v, mask, causal=bool(unidirectional), scale=scale or None)
    return [y, np.stack([k, v])] if call.outputs > 1 else [y]


ATTENTION_SETTINGS = ("unidirectional", "scale", "mask_filter_value")


@op("com.microsoft.Attention", settings=ATTENTION_SETTINGS)
def attention(
    call: Call,
    x: Tensor,
    weights: Tensor,
    bias: Tensor = None,
    mask: Tensor = None,
    past: Tensor = None,
    attention_bias: Tensor = None,
    *,
    num_heads: int,
    qkv_hidden_sizes: Sequence[int] = (),
    **settings: Any,
) -> list[Tensor]:
    """Q, K and V are products of their own, which share a launch and need no slices afterwards."""
    sizes = list(qkv_hidden_sizes) or [weights.shape[1] // 3] * 3
    biases = [None] * 3 if bias is None else pieces(bias, sizes, 0)
    parts = zip(pieces(weights, sizes, 1), biases, strict=True)
    projections = [plus(product(x, matrix), vector) for matrix, vector in parts]
    return attend_to_projections(
        call, projections, mask, past, attention_bias, num_heads=num_heads, **settings
    )


@op("com.microsoft.MultiHeadAttention")
def multi_head_attention(
    call: Call,
    q: Tensor,
    k: Tensor = None,
    v: Tensor = None,
    bias: Tensor = None,
    mask: Tensor = None,
    attention_bias: Tensor = None,
    past_k: Tensor = None,
    past_v: Tensor = None,
    *,
    num_heads: int,
    unidirectional: int = 0,
    scale: float = 0.0,
    mask_filter_value: float = _HIDDEN,
) -> list[Tensor]:
    if q.ndim == 5:
        q, k, v = _unpacked(q)
    elif k is not None and k.ndim == 5:
        k, v = _unpacked(k)
    require(k is not None and v is not None, "it needs keys and values")
    width = q.shape[-1]
    q_bias, k_bias, v_bias = (None,) * 3 if bias is None else np.split(bias, [width, 2 * width])
    q = _by_head(plus(q, q_bias), num_heads)
    # Keys and values of four axes come from an earlier step, and have their biases already.
    if k.ndim == 3:
        k, v = _by_head(plus(k, k_bias), num_heads), _by_head(plus(v, v_bias), num_heads)
    k, v = _after(past_k, k), _after(past_v, v)
    padding = _padding_bias(call, mask, q.shape[0], k.shape[2], mask_filter_value)
    mask = _both(padding, attention_bias)
    return [_attend(call, q, k, v, mask, causal=bool(unidirectional), scale=scale or None), k, v]


def _unpacked(x: Tensor) -> list[Tensor]:
    """From (batch, tokens, heads, parts, head_dim)."""
    batch, tokens, heads, parts, head_dim = x.shape
    return [x[:, :, :, n].reshape(batch, tokens, heads * head_dim) for n in range(parts)]


def _rotated(x: Tensor, positions: Tensor, cos: Tensor, sin: Tensor, interleaved: int) -> Tensor:
    """`positions` is (batch, tokens), and the tables are (positions, pairs)."""
    pairs = cos.shape[-1]
    require(2 * pairs <= x.shape[-1], f"a head of {x.shape[-1]} values has no {pairs} pairs")
    c, s = take(cos, positions)[:, None], take(sin, positions)[:, None]
    if interleaved:
        a, b = x[..., 0 : 2 * pairs : 2], x[..., 1 : 2 * pairs : 2]
        turned = np.stack([a * c - b * s, a * s + b * c], -1).reshape(*x.shape[:-1], 2 * pairs)
    else:
        a, b = x[..., :pairs], x[..., pairs : 2 * pairs]
        turned = np.concatenate([a * c - b * s, a * s + b * c], -1)
    return turned if 2 * pairs == x.shape[-1] else np.concatenate([turned, x[..., 2 * pairs :]], -1)


@op("com.microsoft.RotaryEmbedding")
def rotary_embedding(
    call: Call,
    x: Tensor,
    positions: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Tensor:
    if scale != 1:
        raise UnsupportedError("trueno lacks a rotary embedding with a scale")
    if rotary_embedding_dim:
        cos, sin = cos[:, : rotary_embedding_dim // 2], sin[:, : rotary_embedding_dim // 2]
    x = call.handle(x)
    heads = x if x.ndim == 4 else _by_head(x, num_heads or x.shape[-1] // (2 * cos.shape[-1]))
    if positions.ndim < 2:  # It is that of the first token.
        positions = positions.reshape(1, 1) + call.count_to(heads.shape[2])
    turned = _rotated(heads, positions, cos, sin, interleaved)
    return turned if x.ndim == 4 else _by_token(turned)


@op("com.microsoft.GroupQueryAttention")
def group_query_attention(
    call: Call,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    past_k: Tensor,
    past_v: Tensor,
    last_positions: Tensor,
    total_length: Int,
    cos: Tensor = None,
    sin: Tensor = None,
    rotary_positions: Tensor = None,
    attention_bias: Tensor = None,
    sinks: Tensor = None,
    k_scale: Typed | None = None,
    v_scale: Typed | None = None,
    q_gamma: Tensor = None,
    k_gamma: Tensor = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0.0,
    softcap: float = 0.0,
    local_window_size: int = -1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    smooth_softmax: int = 0,
    qk_norm_epsilon: float = 1e-6,
) -> list[Tensor]:
    """Each sequence's new tokens go into its cache so that they end at its last position."""
    if k_scale or v_scale:
        raise UnsupportedError("trueno lacks a quantized cache")
    if k is None:
        head_dim = q.shape[-1] // (num_heads + 2 * kv_num_heads)
        q, k, v = pieces(q, [n * head_dim for n in (num_heads, kv_num_heads, kv_num_heads)], -1)
    q, k, v = _by_head(q, num_heads), _by_head(k, kv_num_heads), _by_head(v, kv_num_heads)
    batch, _, tokens, _ = q.shape
    if q_gamma is not None:
        norm = RmsNorm(qk_norm_epsilon)
        q, k = apply(norm, q, q_gamma), apply(norm, k, k_gamma)

    # A first prompt starts at 0 in every sequence, and is padded at its end.
    last_positions = call.handle(last_positions).reshape(batch, 1)
    is_first = tokens == total_length
    starts = np.zeros_like(last_positions) if is_first else last_positions - call.number(tokens - 1)
    positions = starts + call.count_to(tokens)
    if do_rotary:
        angles = positions if rotary_positions is None else rotary_positions
        if is_first and rotary_positions is not None:
            angles = rotary_positions[:1, :1] + positions
        q, k = (_rotated(x, angles, cos, sin, rotary_interleaved) for x in (q, k))
    k = _cache_with(call, past_k, k, starts, total_length)
    v = _cache_with(call, past_v, v, starts, total_length)

    age = positions[:, None, :, None] - call.count_to(total_length)
    is_seen = (age >= 0) & (age < local_window_size) if local_window_size > 0 else age >= 0
    mask = is_seen if attention_bias is None else np.where(is_seen, attention_bias, -np.inf)
    if sinks is None and smooth_softmax == 1:
        sinks = np.zeros(num_heads, np.float32)
    y = _attend(
        call,
        q,
        k[:, :, :total_length],
        v[:, :, :total_length],
        mask,
        causal=True,  # No query stands further on than in the longest sequence.
        scale=scale or None,
        soft_cap=softcap or None,
        sinks=None if sinks is None else call.handle(sinks),
    )
    return [y, k, v]


def _cache_with(call: Call, past: Tensor, new: Tensor, starts: Tensor, length: int) -> Tensor:
    """`past` up to each sequence's start, then `new`, and zeros up to `length` or past's own."""
    tokens, new = new.shape[2], call.handle(new)
    past_length = 0 if past is None else past.shape[2]
    places = call.count_to(max(length, past_length))[None, None, :, None]
    offsets = places - starts[:, None, :, None]
    last = call.number(tokens - 1)
    from_new = np.take_along_axis(new, np.minimum(np.maximum(offsets, 0), last), 2)
    cache = np.where((offsets >= 0) & (offsets <= last), from_new, np.float32(0))
    if not past_length:
        return cache
    from_past = np.take_along_axis(past, np.minimum(places, call.number(past_length - 1)), 2)
    return np.where(offsets < 0, from_past, cache)
