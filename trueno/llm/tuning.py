"""Lets a GPU choose its tiles for a model, by timing the model's own matrices and heads.

That happens at the first `load(warm=True)`. Later loads of the same shapes find the result in the
device's tuning file.
"""

import hashlib
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from trueno.core.errors import FileAccessError, OutOfMemoryError
from trueno.graph.builder import ComputeGraph
from trueno.kernels.tiles import store_model_choices, stored_model_choices, tiles_of, use_tiles
from trueno.kernels.timing import Candidate, QuickSearch, replay_seconds
from trueno.llm.models.state import Kv
from trueno.quant.layout import GROUP
from trueno.runtime.buffer import Buffer
from trueno.runtime.device import Device
from trueno.runtime.kv_cache import KvCache

#: The most time that all the GPUs of a model take together.
SECONDS = 20.0

#: The parameters with their work and their values. What can gain the most comes first.
CANDIDATES = (
    ("int8_dot", "prompt", (0, 1)),
    ("dependent_launch", "token", (0, 1)),
    ("gemv_rows", "token", (1, 2, 4)),
    ("tensor_cores", "prompt", (0, 1)),
    ("gemv_threads", "token", (64, 128, 256)),
    ("attention_threads", "attention", (64, 128)),
    ("gemm_stages", "prompt", (2, 3)),
    ("inline_tokens", "token", (0, 1)),
    ("attention_splits", "attention", (8, 32, 64)),
    ("gemm_groups", "prompt", (64, 256, 1024)),
    ("gemm_tokens", "prompt", (2, 4)),
    ("gemv_lanes", "token", (16, 32, 64)),
)
# About eight layers outgrow a GPU's caches. A prompt waits for arithmetic, so one is enough.
_TOKEN_MATRICES, _PROMPT_MATRICES = 56, 7
_PROMPT_TOKENS = 128
# Q, K and V read one x, as a gate and its up projection do.
_MOST_SHARING = 3
_ATTENTION_LAYERS, _CONTEXT, _HEADS_PER_KV = 4, 2048, 4


def choose_tiles(
    weights: Iterable[Buffer], states: Iterable[object], may_time: bool, shown: bool
) -> None:
    """Gives each GPU that holds some of `weights` its tiles for this model."""
    by_device: dict[Device, list[Buffer]] = {}
    for weight in weights:
        if is_timed(weight.device) and _is_product_matrix(weight):
            by_device.setdefault(weight.device, []).append(weight)
    kv = next((state for state in states if isinstance(state, Kv) and not state.is_plain), None)

    for device, matrices in by_device.items():
        shapes = [(x.dtype, x.shape) for x in matrices], kv and (kv.kv_heads, kv.head_dim)
        model = hashlib.sha256(repr((shapes, device.config.activations)).encode()).hexdigest()[:16]
        choices = stored_model_choices(device, model)
        if choices is None and may_time and SECONDS:
            if shown:
                print(f"Timing kernels on {device.info.name}, once", file=sys.stderr, flush=True)
            # The model must load even if there is no room for the trials, or for their result.
            with suppress(OutOfMemoryError, FileAccessError):
                choices = _timed_choices(device, matrices, kv, SECONDS / len(by_device))
                store_model_choices(device, model, choices)
        if choices:
            use_tiles(device, replace(tiles_of(device), **choices))


def is_timed(device: Device) -> bool:
    """The CPU has no tiles, and a software adapter has its own."""
    return not device.info.is_software


def _is_product_matrix(weight: Buffer) -> bool:
    return len(weight.shape) == 2 and weight.shape[1] % GROUP == 0


def _timed_choices(
    device: Device, matrices: Sequence[Buffer], kv: Kv | None, seconds: float
) -> dict[str, int]:
    # The tallest are the embedding and the output matrix, which a prompt does not meet.
    most_rows = max(matrix.shape[0] for matrix in matrices)
    of_layers = [matrix for matrix in matrices if matrix.shape[0] < most_rows] or matrices
    work = {
        "token": _products(matrices[:_TOKEN_MATRICES], tokens=1),
        "prompt": _products(of_layers[:_PROMPT_MATRICES], _PROMPT_TOKENS),
    }
    if kv:
        work["attention"] = _decoding_attention(device, kv)
    candidates = [
        Candidate(parameter, value, work[kind])
        for parameter, kind, values in CANDIDATES
        for value in values
        if kind in work
    ]
    best = QuickSearch(device, seconds, replay_seconds).best_tiles(candidates)
    return {parameter: getattr(best, parameter) for parameter, _, _ in CANDIDATES}


def _products(matrices: Sequence[Buffer], tokens: int) -> ComputeGraph:
    """No product reads another's result, since rounding that would loosen the comparison."""
    g, rng = ComputeGraph(), np.random.default_rng(0)
    for number, sharing in enumerate(_by_shared_input(matrices)):
        columns = sharing[0].shape[1]
        # Each group reaches 127, so int8 holds these exactly, as the 16-bit floats do.
        levels = rng.integers(-127, 128, (tokens, columns)).astype(np.float32)
        levels[:, ::GROUP] = 127
        x = g.rms_norm(g.constant(levels), g.constant(np.ones(columns, np.float32)))
        for place, matrix in enumerate(sharing):
            g.output(f"{number}.{place}", g.mul_mat(x, g.constant(matrix)))
    return g


def _by_shared_input(matrices: Sequence[Buffer]) -> list[list[Buffer]]:
    runs: list[list[Buffer]] = []
    for matrix in matrices:
        if runs and len(runs[-1]) < _MOST_SHARING and runs[-1][0].shape[1] == matrix.shape[1]:
            runs[-1].append(matrix)
        else:
            runs.append([matrix])
    return runs


def _decoding_attention(device: Device, kv: Kv) -> ComputeGraph:
    """A token at the end of a context of zeros. Its share of the result shows every key counted."""
    g, rng = ComputeGraph(), np.random.default_rng(0)
    heads = _HEADS_PER_KV * kv.kv_heads
    q, k, v = (
        g.constant(rng.standard_normal((1, count * kv.head_dim), np.float32))
        for count in (heads, kv.kv_heads, kv.kv_heads)
    )
    for layer in range(_ATTENTION_LAYERS):
        cache = KvCache(device, _CONTEXT, kv_heads=kv.kv_heads, head_dim=kv.head_dim)
        view = cache.at(g.constant([_CONTEXT - 1], "i32"))
        g.output(str(layer), g.attention(q, k, v, heads, kv.kv_heads, cache=view))
    return g
