"""The optional paths of CUDA's products and launches, and the trials that prove them."""

from functools import partial
from typing import Any

import numpy as np

from trueno.graph.builder import ComputeGraph
from trueno.kernels.paths import OptionalPath
from trueno.quant.random import random_weights
from trueno.runtime.device import Device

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


#: The GEMM on tensor cores, with its ring of `cp.async` from sm_80. The plain one uses dp4a.
INT8_TENSOR_CORES = OptionalPath("int8_tensor_cores", partial(_product, "q4_k"), tolerance=1e-4)
#: The same for weights of 16-bit floats, by their type. The plain path is `matmul`.
HALF_TENSOR_CORES = {
    name: OptionalPath(f"{name}_gemm", partial(_product, name), tolerance=1e-4)
    for name in ("f16", "bf16")
}
#: See include/dependent_launch.cu. It changes no arithmetic.
DEPENDENT_LAUNCH = OptionalPath("dependent_launch", _chain, tolerance=1e-6)
