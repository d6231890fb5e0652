"""The optional paths of CUDA's kernels and launches, and the trials that prove them."""

from functools import partial
from typing import Any

import numpy as np

from trueno.graph.builder import ComputeGraph
from trueno.kernels.paths import OptionalPath
from trueno.quant.random import random_weights
from trueno.runtime.device import Device
from trueno.runtime.kv_cache import KvCache

# Ragged tiles, and rows that are long enough to be streamed.
_TOKENS, _ROWS, _COLUMNS = 19, 132, 1280


def _product(
    format: str, graph: ComputeGraph, device: Device, rng: np.random.Generator
) -> list[Any]:
    # Small integers, so that a path which rounds x to 16 bits changes nothing.
    x = rng.integers(-127, 128, (_TOKENS, _COLUMNS)).astype(np.float32)
    weights = random_weights(rng, format, (_ROWS, _COLUMNS))
    return [graph.mul_mat(graph.constant(x), graph.constant(weights))]


def _chain(graph: ComputeGraph, device: Device, rng: np.random.Generator) -> list[Any]:
    """Each launch reads what the last wrote, and overwrites what the last read."""
    x = graph.constant(rng.standard_normal((8, 4096), np.float32))
    gains = graph.constant(rng.standard_normal(4096, np.float32))
    for _ in range(8):
        x = graph.layer_norm(x, gains, gains)
    return [x]


def _float_products(graph: ComputeGraph, device: Device, rng: np.random.Generator) -> list[Any]:
    # Small integers, which TF32 holds exactly.
    x = graph.constant(rng.integers(-127, 128, (70, 100)).astype(np.float32))
    matrix = graph.constant(rng.integers(-127, 128, (100, 70)).astype(np.float32))
    return [graph.matmul(x, matrix)]


def _prompt(dtype: str, graph: ComputeGraph, device: Device, rng: np.random.Generator) -> list[Any]:
    """Several steps of keys, of which the last is ragged, in pages that are out of order."""
    tokens, pages, heads, head_dim = 75, 5, 4, 128
    cache = KvCache(device, 16 * pages, kv_heads=1, head_dim=head_dim, dtype=dtype)
    view = cache.at(
        graph.constant(np.arange(tokens), "i32"), graph.constant(rng.permutation(pages), "i32")
    )
    q, k, v = (
        graph.constant(rng.standard_normal((tokens, count * head_dim), np.float32))
        for count in (heads, 1, 1)
    )
    return [graph.attention(q, k, v, heads, kv_heads=1, cache=view)]


#: The GEMM on tensor cores, with its ring of `cp.async` from sm_80. The plain one uses dp4a.
INT8_TENSOR_CORES = OptionalPath("int8_tensor_cores", partial(_product, "q4_k"), tolerance=1e-4)
#: The same for weights of 16-bit floats, by their type. The plain path is `matmul`.
HALF_TENSOR_CORES = {
    name: OptionalPath(f"{name}_gemm", partial(_product, name), tolerance=1e-4)
    for name in ("f16", "bf16")
}
#: `matmul_tf32`, where the setting `tf32` allows it. The plain path is `matmul`.
TF32_TENSOR_CORES = OptionalPath("tf32_tensor_cores", _float_products, tolerance=1e-6)
#: `attention_mma`, by the cache's dtype. The plain path is `attention`, which rounds nothing.
ATTENTION_TENSOR_CORES = {
    name: OptionalPath(f"{name}_attention", partial(_prompt, name), tolerance=2e-3)
    for name in ("f16", "q8_0")
}
#: See include/dependent_launch.cu. It changes no arithmetic.
DEPENDENT_LAUNCH = OptionalPath("dependent_launch", _chain, tolerance=1e-6)
