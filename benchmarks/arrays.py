"""NumPy and CuPy on the float32 products, through the same rotation of weights."""

import os
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType

import numpy as np

from trueno import Device
from trueno.bench.kernels import product_figures, rotation_length
from trueno.bench.plan import Plan
from trueno.bench.report import Engine, Figure, Skipped
from trueno.bench.timing import steady_seconds


def measure(devices: Sequence[Device], plan: Plan) -> Iterator[Figure | Skipped]:
    if not plan.wants("gemv", "gemm"):
        return
    host = f"{np.__version__} on {os.cpu_count()} CPU cores (not a GPU)"
    yield from _products(Engine("NumPy", host), np, lambda: None, plan)
    for info in (device.info for device in devices if device.info.backend == "cuda"):
        import cupy

        try:
            with cupy.cuda.Device(info.index) as gpu:
                engine = Engine("CuPy", f"{cupy.__version__} with cuBLAS on {info.name}")
                yield from _products(engine, cupy, gpu.synchronize, plan)
                cupy.get_default_memory_pool().free_all_blocks()
        except (ImportError, RuntimeError, MemoryError, OSError) as error:
            # trueno's cuda extra leaves cuBLAS out.
            yield Skipped("CuPy", str(error).strip().partition("\n")[0])


def _products(
    engine: Engine, xp: ModuleType, wait: Callable[[], None], plan: Plan
) -> Iterator[Figure]:
    scale, rng = plan.scale, np.random.default_rng(0)
    matrix = xp.asarray(rng.standard_normal(scale.matrix, np.float32))

    def seconds(tokens: int) -> float:
        rotation = [matrix.copy() for _ in range(rotation_length(scale, "f32", tokens))]
        rotation *= scale.passes if tokens == 1 else 1
        x = xp.asarray(rng.standard_normal((tokens, scale.matrix[1]), np.float32))

        def start() -> Callable[[], None]:
            for weights in rotation:
                xp.matmul(x, weights.T)
            return wait

        return steady_seconds(start, scale.samples) / len(rotation)

    for section, tokens in (("gemv", 1), ("gemm", scale.gemm_tokens)):
        if plan.wants(section):
            yield from product_figures(engine, scale, "f32", tokens, seconds(tokens))
