"""What the ops should give, in float64, written without the library."""

import math

import gguf
import numpy as np


def wide(x):
    return np.asarray(x, np.float64)


def sigmoid(x):
    return 0.5 + 0.5 * np.tanh(wide(x) / 2)


def silu(x):
    return x * sigmoid(x)


def gelu(x):
    return x * (0.5 + 0.5 * np.vectorize(math.erf, otypes=[float])(wide(x) / math.sqrt(2)))


def gelu_tanh(x):
    return x * (0.5 + 0.5 * np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * wide(x) ** 3)))


def log_softmax(x):
    return x - np.logaddexp.reduce(wide(x), axis=-1, keepdims=True)


def rms_norm(x, gamma, eps):
    return x * gamma / np.sqrt((wide(x) ** 2).mean(-1, keepdims=True) + eps)


def layer_norm(x, gamma, beta, eps):
    x = wide(x)
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + eps) * gamma + beta


def weights(packed):
    """The `gguf` package's reading of a QuantizedArray's bytes."""
    kind = gguf.GGMLQuantizationType[packed.dtype.upper()]
    return wide(gguf.quants.dequantize(packed.data, kind)).reshape(packed.shape)


def as_int8(x):
    """x as int8 blocks of 32 hold it, and the error of values that may round either way."""
    blocks = wide(x).reshape(-1, 32)
    step = np.abs(blocks).max(1, keepdims=True) / 127
    exact = blocks / np.where(step > 0, step, 1)
    near_tie = np.abs(np.abs(exact - np.round(exact)) - 0.5) < 1e-4
    return (np.round(exact) * step).reshape(x.shape), (near_tie * step).reshape(x.shape)


def rounded(x, bits):
    """x with so many significant bits."""
    fractions, exponents = np.frexp(wide(x))
    return np.ldexp(np.round(fractions * 2**bits), exponents - bits)


def rope(x, positions, heads, theta, style):
    split = wide(x).reshape(*x.shape[:-1], heads, -1)
    half = split.shape[-1] // 2
    turn = np.exp(1j * np.asarray(positions)[..., None, None] * theta ** (-np.arange(half) / half))
    if style == "neox":
        turned = (split[..., :half] + 1j * split[..., half:]) * turn
        return np.concatenate([turned.real, turned.imag], -1).reshape(x.shape)
    turned = (split[..., 0::2] + 1j * split[..., 1::2]) * turn
    return np.stack([turned.real, turned.imag], -1).reshape(x.shape)


def attention(
    q,
    k,
    v,
    heads,
    kv_heads,
    causal=True,
    bias=0.0,
    window=None,
    scale=None,
    soft_cap=None,
    sinks=None,
):
    size, (queries, keys) = q.shape[-1] // heads, (q.shape[-2], k.shape[-2])
    bias = np.broadcast_to(bias, (*q.shape[:-2], heads, queries, keys))
    hidden = ~np.tri(queries, keys, keys - queries, bool)
    if window:
        hidden |= np.tri(queries, keys, keys - queries - window, bool)
    out = []
    for head in range(heads):
        mine = slice(head * size, (head + 1) * size)
        key, value = (np.split(x, kv_heads, -1)[head * kv_heads // heads] for x in (k, v))
        scores = np.einsum("...qd,...kd->...qk", wide(q[..., mine]), wide(key))
        scores *= 1 / math.sqrt(size) if scale is None else scale
        scores = np.tanh(scores / soft_cap) * soft_cap if soft_cap else scores
        scores = np.where(causal & hidden, -np.inf, scores + bias[..., head, :, :])
        scores = np.insert(scores, keys, -np.inf if sinks is None else sinks[head], -1)
        with np.errstate(invalid="ignore"):
            out.append(np.nan_to_num(np.exp(log_softmax(scores)))[..., :-1] @ wide(value))
    return np.concatenate(out, -1)
