"""How often attention for a prompt requests the keys and values that it needs, and what
NVIDIA's compiler makes of attention. The tests' tools are imported late, since only a checkout
with the dev extra has them.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

import trueno
from benchmarks.simulation import bench_engine, is_simulated, simulator
from trueno.bench.report import Figure
from trueno.check.random_batch import RandomBatch
from trueno.core.numbers import ceil_div, round_up
from trueno.graph.cache import token_bytes
from trueno.kernels.lowering.attention import AttentionLowering, Heads
from trueno.kernels.tiles import Tiles, tiled
from trueno.runtime.buffer import memory_of
from trueno.runtime.executor import executor_of
from trueno.runtime.recorder import Recorder

#: The heads of q for each kv head.
SHARING = {"llama-3-8b": 4, "qwen2.5-1.5b": 6}
_HEAD_DIM, _CONTEXT = 128, 256
_ARCHITECTURES = (75, 80, 86, 90, 120)
_REGISTERS_OF_AN_SM = 2**16


class Occupancy(NamedTuple):
    registers: int
    spilled_bytes: int
    blocks_on_an_sm: int


def measure(devices: Sequence[trueno.Device]) -> Iterator[Figure]:
    for device in devices:
        if device.info.backend == "cuda":
            for subject, name, value, unit in _machine_code(device):
                yield bench_engine(device).figure("counts", subject, name, value, unit)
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
        tile = lowering.tile(
            Heads(_HEAD_DIM, 1, sharing, "f16", _CONTEXT, _HEAD_DIM), tokens * sharing
        )
    return ceil_div(tokens * sharing, tile.queries)


def _machine_code(device: trueno.Device) -> Iterator[tuple[str, str, float, str]]:
    for architecture in _ARCHITECTURES:
        subject = f"llama-3-8b attention on sm_{architecture}"
        decoding = decoding_kernel(device, architecture, heads=32, kv_heads=8, rows=1)
        yield subject, "decoding: registers", decoding.registers, "count"
        yield subject, "decoding: blocks on an SM", decoding.blocks_on_an_sm, "count"
        yield subject, "decoding: spilled", decoding.spilled_bytes, "bytes"
        loop = prompt_loop(device, architecture)
        ratio = len(loop) / sum(opcode.startswith("HMMA") for opcode in loop)
        yield subject, "prompt: instructions / HMMA", ratio, "x"


def decoding_kernel(
    device: trueno.Device, architecture: int, heads: int, kv_heads: int, rows: int
) -> Occupancy:
    from tests.backends.cuda.binaries import compiled
    from tests.backends.cuda.plans import SHARED_KIB, planned
    from tests.support.plans import attention

    build = attention(device, heads, kv_heads, _HEAD_DIM, "f16", rows, (rows,))
    kernel = planned(device, build, architecture)[0].kernel
    resources = compiled(kernel, architecture).resources
    # A thread gets its registers in eights.
    by_registers = _REGISTERS_OF_AN_SM // (round_up(resources["REG"], 8) * kernel.threads)
    by_shared_memory = (SHARED_KIB[architecture] << 10) // resources["SHARED"]
    return Occupancy(resources["REG"], resources["STACK"], min(by_registers, by_shared_memory))


def prompt_loop(device: trueno.Device, architecture: int) -> list[str]:
    """The instructions of one step of keys, for Llama 3 8B's heads."""
    from tests.backends.cuda.binaries import compiled
    from tests.backends.cuda.plans import planned
    from tests.support.plans import attention

    launch = planned(device, attention(device, 32, 8, _HEAD_DIM, "f16", 512), architecture)[1]
    loop: list[str] = compiled(launch.kernel, architecture).loop("HMMA")
    return loop
