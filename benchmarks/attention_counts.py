"""How often attention for a prompt requests the keys and values that it needs."""

from collections.abc import Iterator, Sequence

import numpy as np

import trueno
from benchmarks.simulation import bench_engine, is_simulated, simulator
from trueno.bench.report import Figure
from trueno.check.compare import tiled
from trueno.check.random_batch import RandomBatch
from trueno.core.numbers import ceil_div
from trueno.graph.cache import token_bytes
from trueno.kernels.lowering.attention import AttentionLowering, Heads
from trueno.kernels.tiles import Tiles
from trueno.runtime.buffer import memory_of
from trueno.runtime.executor import executor_of
from trueno.runtime.recorder import Recorder

#: The heads of q for each kv head.
SHARING = {"llama-3-8b": 4, "qwen2.5-1.5b": 6}
_HEAD_DIM, _CONTEXT = 128, 256


def measure(devices: Sequence[trueno.Device]) -> Iterator[Figure]:
    for device in devices:
        for model, sharing in SHARING.items():
            for tokens in (4, 16, 64):
                if is_simulated(device):
                    name, ratio = "requested", requested(device, sharing, tokens)
                elif device.info.backend == "wgpu":
                    name, ratio = "planned for a GPU", planned(device, sharing, tokens)
                else:
                    continue
                subject = f"{model} attention, prompt of {tokens}"
                yield bench_engine(device).figure(
                    "counts", subject, f"KV bytes {name} / KV size", ratio, "x"
                )


def requested(device: trueno.Device, sharing: int, tokens: int) -> float:
    """As the simulator counts them, for one kv head and the last tokens of a context."""
    batch = RandomBatch(device)
    cache = trueno.KvCache(device, _CONTEXT, kv_heads=1, head_dim=_HEAD_DIM)
    view = cache.at(batch.integers(np.arange(_CONTEXT - tokens, _CONTEXT)))
    batch.attention(*batch.heads(tokens, (sharing, 1, 1), _HEAD_DIM), sharing, 1, cache=view)
    with simulator().count(memory=True) as traffic:
        batch.execute_sync()
    size = _CONTEXT * token_bytes(1, _HEAD_DIM, "f16")
    return traffic.bytes_read(memory_of(view.words).handle.address) / size


def planned(device: trueno.Device, sharing: int, tokens: int) -> float:
    """Nothing counts loads on wgpu. Each tile of queries loads a key and its value at most once."""
    with tiled(device, Tiles()):
        lowering = AttentionLowering(Recorder(executor_of(device)))
        tile = lowering.tile(Heads(_HEAD_DIM, 1, sharing, "f16", _CONTEXT), tokens * sharing)
    return ceil_div(tokens * sharing, tile.queries)
