"""Every weight format in each product, and the fused forms."""

from collections.abc import Iterator
from functools import partial

from trueno.batch import BufferId
from trueno.check.case import Case
from trueno.check.random_batch import RandomBatch
from trueno.quant.formats import FORMATS

_ROWS, _COLUMNS = 67, 512


def cases() -> Iterator[Case]:
    yield Case("other ops", "matmul", lambda b: b.matmul(b.normal(2, 19, 65), b.normal(2, 65, 67)))
    yield from _formats()
    yield from _fused()
    yield from _networks()


def _formats() -> Iterator[Case]:
    def product(dtype: str, tokens: int, b: RandomBatch) -> BufferId:
        return b.mul_mat(b.activations(tokens, _COLUMNS), b.weights(dtype, _ROWS, _COLUMNS))

    def split(b: RandomBatch) -> BufferId:
        return b.mul_mat(b.activations(19, 1280), b.weights("q4_k", _ROWS, 1280))

    def lookup(dtype: str, b: RandomBatch) -> BufferId:
        return b.get_rows(b.weights(dtype, _ROWS, _COLUMNS), b.integers([_ROWS - 1, 0, 31, 31]))

    for dtype in FORMATS:
        yield Case("GEMV", dtype, partial(product, dtype, 1))
    yield Case("GEMV", "q4_k, 8 tokens", partial(product, "q4_k", 8))
    for dtype in FORMATS:
        yield Case("GEMM", dtype, partial(product, dtype, 19), tiles={"gemm_from": 9})
    yield Case("GEMM", "q4_k, split", split, tiles={"gemm_from": 9, "gemm_groups": 256})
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

    yield Case("fused", "norm, Q, K, V and biases", qkv)
    yield Case("fused", "norm, gate, up and SwiGLU", partial(gated, 1))
    yield Case("fused", "the same, as GEMM", partial(gated, 19), tiles={"gemm_from": 9})
    yield Case("fused", "product and residual", residual)


def _networks() -> Iterator[Case]:
    def conv(filters: int, groups: int, b: RandomBatch) -> BufferId:
        x, w = b.normal(2, 6, 11, 13), b.normal(filters, 6 // groups, 3, 3)
        return b.relu(b.conv(x, w, b.normal(filters), stride=2, padding=1, groups=groups))

    def mixture(tokens: int, b: RandomBatch) -> list[BufferId]:
        ids, weights = b.route(b.normal(tokens, 5), 2)
        gate, up, down = b.normal(5, 36, 64), b.normal(5, 36, 64), b.normal(5, 64, 36)
        return [ids, b.experts(b.normal(tokens, 64), ids, weights, gate, up, down)]

    yield Case("convolution", "3 x 3", partial(conv, _ROWS, 1))
    yield Case("convolution", "depthwise", partial(conv, 6, 6))
    yield Case("experts", "one token", partial(mixture, 1))
    yield Case("experts", "grouped", partial(mixture, 37))
