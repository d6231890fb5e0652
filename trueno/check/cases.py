"""What `trueno check` runs: every op, every weight format in each kernel, and the fused forms.

Sizes are odd where they may be, so that the last workgroup of each kernel is partly empty.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from trueno.batch import BufferId
from trueno.check.plain_read import PATTERNS
from trueno.check.random_batch import RandomBatch
from trueno.graph.cache import PADDING, PAGE_TOKENS
from trueno.graph.node import OpParams, TensorOp
from trueno.graph.table import OPS
from trueno.quant.formats import FORMATS

Build = Callable[[RandomBatch], BufferId | Sequence[BufferId]]

# Vulkan allows sin and cos an error of 2^-11, and an f16 cache rounds by as much.
EXACT, ROTATED = 2e-4, 4e-3
_ROWS, _COLUMNS = 67, 512
_HEADS, _KV_HEADS, _HEAD_DIM = 4, 2, 64
_SCALARS = OpParams(negative_slope=0.1, alpha=1.5, low=-0.5, high=1.0, factor=2.5)


@dataclass(frozen=True)
class Case:
    group: str
    name: str
    build: Build
    tolerance: float = EXACT
    #: Changes to the device's tiles, for a kernel that it would not choose at this size.
    tiles: Mapping[str, int] = field(default_factory=dict)


def all_cases() -> list[Case]:
    return [*_elementwise(), *_other_ops(), *_formats(), *_fused(), *_attention()]


def _elementwise() -> Iterator[Case]:
    def build(op: TensorOp, b: RandomBatch) -> BufferId:
        first = b.positive(3, 257) if op is TensorOp.SQRT else b.normal(3, 257)
        return b._add(op, [first, b.positive(257)][: OPS[op].inputs[0]], _SCALARS)

    for op, definition in OPS.items():
        if definition.is_elementwise:
            yield Case("elementwise", op.name.lower(), partial(build, op))


def _other_ops() -> Iterator[Case]:
    def reduced(name: str, b: RandomBatch) -> list[BufferId]:
        return [getattr(b, name)(b.normal(5, 4099), axis) for axis in (None, 0, 1)]

    def rope(style: str, b: RandomBatch) -> BufferId:
        return b.rope(b.normal(3, 128), b.integers([0, 7, 3001]), heads=2, style=style)

    groups: dict[str, dict[str, Build]] = {
        "reductions": {
            "dot": lambda b: b.dot(b.positive(10_001), b.positive(10_001)),
            **{name: partial(reduced, name) for name in ("sum", "mean", "max", "min", "argmax")},
        },
        "rows": {
            "softmax": lambda b: b.softmax(b.normal(3, 257)),
            "log_softmax": lambda b: b.log_softmax(b.normal(3, 257)),
            "rms_norm": lambda b: b.rms_norm(b.normal(3, 257), b.normal(257)),
            "layer_norm": lambda b: b.layer_norm(b.positive(3, 257), b.normal(257), b.normal(257)),
        },
        "layout": {
            "reshape": lambda b: b.copy(b.reshape(b.normal(6, 35), (10, 21))),
            "transpose": lambda b: b.transpose(b.normal(3, 5, 65), (2, 0, 1)),
            "slice": lambda b: b.slice(b.normal(3, 65), 2, 60, 3, axis=1),
            "concat": lambda b: b.concat([b.normal(3, 5), b.normal(3, 63)], axis=1),
            "copy": lambda b: b.copy(b.normal(257)),
        },
        "other ops": {
            "matmul": lambda b: b.matmul(b.normal(2, 19, 65), b.normal(2, 65, 67)),
            "custom": lambda b: b.apply(
                PATTERNS[0].op(b.device), b.integers(b.rng.integers(1000, size=2**15))
            ),
        },
    }
    for group, builds in groups.items():
        yield from (Case(group, name, build) for name, build in builds.items())
    for style in ("normal", "neox"):
        yield Case("other ops", f"rope, {style}", partial(rope, style), ROTATED)


def _formats() -> Iterator[Case]:
    def product(dtype: str, tokens: int, b: RandomBatch) -> BufferId:
        return b.mul_mat(b.activations(tokens, _COLUMNS), b.weights(dtype, _ROWS, _COLUMNS))

    def lookup(dtype: str, b: RandomBatch) -> BufferId:
        return b.get_rows(b.weights(dtype, _ROWS, _COLUMNS), b.integers([_ROWS - 1, 0, 31, 31]))

    for dtype in FORMATS:
        yield Case("GEMV", dtype, partial(product, dtype, 1))
    yield Case("GEMV", "q4_k, 8 tokens", partial(product, "q4_k", 8))
    for dtype in FORMATS:
        yield Case("GEMM", dtype, partial(product, dtype, 19), tiles={"gemm_from": 9})
    yield Case("GEMM", "q4_k, 67 tokens", partial(product, "q4_k", 67), tiles={"gemm_from": 9})
    for dtype in FORMATS:
        yield Case("get_rows", dtype, partial(lookup, dtype))


def _fused() -> Iterator[Case]:
    def qkv(b: RandomBatch) -> list[BufferId]:
        x = b.activations(1, _COLUMNS, normed=True)
        return [
            b.add(b.mul_mat(x, b.weights(dtype, rows, _COLUMNS)), b.normal(rows))
            for dtype, rows in (("q4_k", _ROWS), ("q4_k", 33), ("q6_k", 33))
        ]

    def gated(tokens: int, b: RandomBatch) -> BufferId:
        x = b.activations(tokens, _COLUMNS, normed=True)
        return b.swiglu(*(b.mul_mat(x, b.weights("q4_0", _ROWS, _COLUMNS)) for _ in range(2)))

    def residual(b: RandomBatch) -> BufferId:
        y = b.mul_mat(b.activations(1, _COLUMNS), b.weights("q8_0", _ROWS, _COLUMNS))
        return b.add(b.normal(1, _ROWS), y)

    def chain(b: RandomBatch) -> BufferId:
        return b.mul(b.tanh(b.add(b.scale(b.normal(3, 257), 0.5), b.normal(257))), b.normal(3, 1))

    yield Case("fused", "norm, Q, K, V and biases", qkv)
    yield Case("fused", "norm, gate, up and SwiGLU", partial(gated, 1))
    yield Case("fused", "the same, as GEMM", partial(gated, 19), tiles={"gemm_from": 9})
    yield Case("fused", "product and residual", residual)
    yield Case("fused", "elementwise chain", chain)


def _attention() -> Iterator[Case]:
    def projections(b: RandomBatch, tokens: int) -> list[BufferId]:
        return b.heads(tokens, (_HEADS, _KV_HEADS, _KV_HEADS), _HEAD_DIM)

    def plain(masked: bool, b: RandomBatch) -> BufferId:
        q, k, v = projections(b, 37)
        mask = b.normal(37, 37) if masked else None
        return b.attention(q, k, v, _HEADS, _KV_HEADS, causal=not masked, mask=mask)

    def prompt(b: RandomBatch) -> BufferId:
        q, k, v = projections(b, 20)
        positions, pages = b.integers([*range(21, 40), PADDING]), b.integers([3, 0, 1])
        view = b.used_cache(64, _KV_HEADS, _HEAD_DIM).at(positions, pages)
        return b.attention(q, k, v, _HEADS, _KV_HEADS, cache=view)

    def sequences(b: RandomBatch) -> BufferId:
        def head_norm(x: BufferId) -> BufferId:
            normed = b.rms_norm(b.reshape(x, (-1, _HEAD_DIM)), b.positive(_HEAD_DIM))
            return b.reshape(normed, x.shape)

        q, k, v = projections(b, 3)
        positions, pages = b.integers([17, 9, PADDING]), b.integers([[2, 1], [3, 0], [0, 0]])
        view = b.used_cache(64, _KV_HEADS, _HEAD_DIM, "f32", "neox").at(positions, pages)
        return b.attention(head_norm(q), head_norm(k), v, _HEADS, _KV_HEADS, cache=view)

    def decode(context: int, b: RandomBatch) -> BufferId:
        q, k, v = projections(b, 1)
        pages = b.integers(np.arange(context // PAGE_TOKENS)[::-1])
        view = b.used_cache(context, _KV_HEADS, _HEAD_DIM).at(b.integers([context - 3]), pages)
        return b.attention(q, k, v, _HEADS, _KV_HEADS, cache=view)

    yield Case("attention", "causal", partial(plain, False))
    yield Case("attention", "masked", partial(plain, True))
    yield Case("attention", "cached prompt", prompt, ROTATED)
    yield Case("attention", "cached decode", partial(decode, 64), ROTATED)
    yield Case("attention", "cached sequences, head norms, f32", sequences, ROTATED)
    yield Case("attention", "cached decode, long", partial(decode, 2048), ROTATED)
    split = {"attention_splits": 8}
    yield Case("attention", "cached decode, split", partial(decode, 2048), ROTATED, split)
