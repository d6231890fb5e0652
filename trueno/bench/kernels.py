"""Matrix products, against the rate at which the device can read memory at all."""

from collections.abc import Iterator

import numpy as np

from trueno.bench.plan import Plan, Scale
from trueno.bench.report import Engine, Figure, Skipped, or_skipped
from trueno.bench.timing import replay_seconds
from trueno.check.plain_read import PATTERNS
from trueno.check.random_batch import RandomBatch, clones
from trueno.core.numbers import ceil_div
from trueno.quant.formats import FORMATS
from trueno.runtime.device import Device
from trueno.runtime.executor import executor_of

SECTIONS = ("bandwidth", "gemv", "gemm")
_READ_BYTES = 128 << 20


def measure(device: Device, plan: Plan) -> Iterator[Figure | Skipped]:
    return or_skipped(f"products on {device.info}", _figures(device, plan))


def product_figures(
    engine: Engine, scale: Scale, dtype: str, tokens: int, seconds: float
) -> list[Figure]:
    """The rate of weights for one product of `seconds`, and for a GEMM that of arithmetic too."""
    gb_per_s = FORMATS[dtype].nbytes(scale.matrix) / seconds / 1e9
    if tokens == 1:
        return [engine.figure("gemv", _subject(scale), f"GEMV {dtype}", gb_per_s, "GB/s")]
    name, gflops = f"GEMM {dtype}, {tokens} tokens", 2 * tokens * np.prod(scale.matrix) / 1e9
    return [
        engine.figure("gemm", _subject(scale), name, gb_per_s, "GB/s"),
        engine.figure("gemm", _subject(scale), name, float(gflops / seconds), "GFLOP/s"),
    ]


def rotation_length(scale: Scale, dtype: str, tokens: int) -> int:
    count = ceil_div(scale.rotation_bytes, FORMATS[dtype].nbytes(scale.matrix))
    return count if tokens == 1 else min(count, scale.gemm_matrices)


def _figures(device: Device, plan: Plan) -> Iterator[Figure]:
    engine, scale = Engine.of(device), plan.scale
    limit = _read_rate(device, scale) / 1e9
    yield engine.figure("bandwidth", _subject(scale), "plain read", limit, "GB/s")
    for section, formats, tokens in (
        ("gemv", scale.gemv_formats, 1),
        ("gemm", scale.gemm_formats, scale.gemm_tokens),
    ):
        for dtype in formats if plan.wants(section) else ():
            seconds = _product_seconds(device, scale, dtype, tokens)
            weights, *arithmetic = product_figures(engine, scale, dtype, tokens, seconds)
            yield from (weights.against(limit, "read"), *arithmetic)


def _read_rate(device: Device, scale: Scale) -> float:
    """Bytes a second, in the pattern that suits the device best."""
    nbytes = min(_READ_BYTES, scale.rotation_bytes, executor_of(device).driver.limits.binding_bytes)
    # Random, since a GPU may compress memory that is uniform.
    words = np.random.default_rng(0).integers(2**31, size=nbytes // 4, dtype=np.int32)
    buffers = clones(device.upload(words, "i32"), scale.rotation_bytes // nbytes) * scale.passes
    times = []
    for pattern in PATTERNS:
        batch, op = RandomBatch(device), pattern.op(device)
        sums = [batch.apply(op, batch.import_buffer(buffer)) for buffer in buffers]
        times.append(replay_seconds(batch, sums, scale.samples))
    return nbytes * len(buffers) / min(times)


def _product_seconds(device: Device, scale: Scale, dtype: str, tokens: int) -> float:
    batch, (rows, columns) = RandomBatch(device), scale.matrix
    rotation = batch.rotation(dtype, rows, columns, rotation_length(scale, dtype, tokens))
    # Each has activations of its own, or they would be merged and share one quantization.
    products = [
        batch.mul_mat(batch.normal(tokens, columns), batch.import_buffer(weights))
        for weights in rotation * (scale.passes if tokens == 1 else 1)
    ]
    return replay_seconds(batch, products, scale.samples) / len(products)


def _subject(scale: Scale) -> str:
    return "{:,} x {:,} weights".format(*scale.matrix)
