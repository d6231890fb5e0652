"""The shapes of the kernels' tiles: defaults, choices, and what timing them has stored."""

import hashlib
import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from operator import itemgetter
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from trueno.core.files import atomic_path, cache_directory
from trueno.runtime.device import Device
from trueno.runtime.executor import executor_of

_FORMAT_VERSION = 1
# Where it works but is emulated: Metal and OpenGL have no such instruction, and neither have most
# of AMD's cards before RDNA 2. `trueno tune` finds the others.
_WITHOUT_INT8_DOT = re.compile(
    r"on (Metal|OpenGL)|POLARIS|VEGA10|NAVI10|RX ([45]\d0|5[67]00|Vega)\b", re.IGNORECASE
)
_CORES = next((count for count in (2, 8, 32) if count >= (os.cpu_count() or 1)), 256)


@dataclass(frozen=True)
class Tiles:
    """The defaults follow what published kernels use on real GPUs: a warp or two to a row with
    adjacent 16-byte loads, two rows at a time, and 64 x 64 tiles for GEMM."""

    #: Threads in a GEMV workgroup.
    gemv_threads: int = 128
    #: The most threads that share a row. Short rows get fewer.
    gemv_lanes: int = 32
    #: Rows that a thread works on together, loading each activation once.
    gemv_rows: int = 2
    #: Consecutive groups that a thread takes from a super-block, loading its scales once.
    gemv_run: int = 1
    #: The most workgroups of a GEMV that prepares its own activations; each loops over tiles.
    gemv_groups: int = 1024
    #: The most tokens whose activations a GEMV quantizes itself.
    inline_tokens: int = 1
    #: From this many tokens, GEMM replaces GEMV passes of eight tokens.
    gemm_from: int = 9
    #: Tokens for each thread of a GEMM, whose tile is 16 times as many.
    gemm_tokens: int = 4
    #: The workgroups that a product of many tokens aims for, by splitting its columns.
    gemm_groups: int = 256
    #: On CUDA, the fewest stages of the GEMM's pipeline. Two leave room for larger tiles.
    gemm_stages: int = 3
    #: On CUDA, 0 where `mma` is emulated, as on the GTX 16 series.
    tensor_cores: int = 1
    #: On CUDA from sm_90, whether a kernel may start before the one before it has ended.
    dependent_launch: int = 1
    #: 0 where int8 dot products are emulated, so that floats serve several tokens faster.
    int8_dot: int = 1
    #: From this many tokens, a float32 product brings its operands through shared memory.
    matmul_staged_from: int = 5
    #: Threads in a workgroup of a float32 product that does not.
    matmul_threads: int = 32
    #: Threads, and so keys at a time, in a workgroup of decoding attention.
    attention_threads: int = 128
    #: The most workgroups that share one long context.
    attention_splits: int = 32
    #: Values of a head that a thread keeps in registers, in attention for runs and in delta layers.
    attention_slice: int = 32


#: A software adapter runs a workgroup on one core, and loads for one lane at a time. It wants few
#: loads and few barriers, where a GPU wants adjacent loads and many threads.
SOFTWARE = Tiles(
    gemv_threads=8,
    gemv_lanes=1,
    gemv_rows=6,
    gemv_run=8,
    gemv_groups=_CORES,
    gemm_from=2**20,
    gemm_groups=1,
    matmul_staged_from=2**20,
    matmul_threads=8,
    attention_threads=32,
    attention_splits=max(1, _CORES // 4),
    attention_slice=128,
)

#: What `trueno tune` may choose. The tests run every value.
CHOICES: dict[str, tuple[int, ...]] = {
    "gemv_threads": (8, 32, 64, 128, 256),
    "gemv_lanes": (1, 8, 16, 32, 64),
    "gemv_rows": (1, 2, 4, 6, 8),
    "gemv_run": (1, 2, 8),
    "gemv_groups": (2, 8, 32, 256, 1024, 4096),
    "inline_tokens": (0, 1, 2),
    "gemm_from": (9, 33, 2**20),
    "gemm_tokens": (2, 4),
    "gemm_groups": (1, 64, 256, 1024),
    "gemm_stages": (2, 3),
    "tensor_cores": (0, 1),
    "dependent_launch": (0, 1),
    "int8_dot": (0, 1),
    "matmul_staged_from": (5, 2**20),
    "matmul_threads": (8, 32, 64),
    "attention_threads": (32, 64, 128),
    "attention_splits": (1, 2, 8, 32, 64),
    "attention_slice": (32, 128),
}

_in_use: WeakKeyDictionary[Device, Tiles] = WeakKeyDictionary()


def default_tiles(device: Device) -> Tiles:
    if executor_of(device).limits.is_emulated:
        return SOFTWARE
    return Tiles(int8_dot=int(not _WITHOUT_INT8_DOT.search(device.info.name)))


def tiles_of(device: Device) -> Tiles:
    if device not in _in_use:
        _in_use[device] = _stored(device) or default_tiles(device)
    return _in_use[device]


def use_tiles(device: Device, tiles: Tiles) -> None:
    """For programs that are compiled from now on."""
    _in_use[device] = tiles


@contextmanager
def tiled(device: Device, tiles: Tiles) -> Iterator[None]:
    before = tiles_of(device)
    use_tiles(device, tiles)
    try:
        yield
    finally:
        use_tiles(device, before)


def store_tiles(device: Device, tiles: Tiles) -> Path:
    """Keep `tiles` for this device and driver. They outlive a change to the kernels, since every
    choice stays right. What was chosen for models on top of the old ones is dropped."""
    return _store(device, {"tiles": asdict(tiles)})


def store_model_choices(device: Device, model: str, choices: Mapping[str, int]) -> None:
    """Keep values that hold only for one `model`, which is a digest of its shapes."""
    record = _newest_record(device) or {}
    models = {**_sound_models(record), model: dict(choices)}
    _store(device, {"tiles": record.get("tiles", {}), "models": models})


def stored_model_choices(device: Device, model: str) -> Mapping[str, int] | None:
    return _sound_models(_newest_record(device) or {}).get(model)


def _store(device: Device, contents: Mapping[str, object]) -> Path:
    identity = _identity(device)
    record = {"format": _FORMAT_VERSION, "for": identity, **contents}
    digest = hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:16]
    path = cache_directory() / "tuning" / f"{digest}.json"
    with atomic_path(path) as partial:
        partial.write_text(json.dumps(record, indent=1), "utf-8")
    return path


def _identity(device: Device) -> list[str]:
    return [device.info.backend, device.info.name, device.info.driver]


def _stored(device: Device) -> Tiles | None:
    record = _newest_record(device)
    return replace(default_tiles(device), **record["tiles"]) if record else None


def _newest_record(device: Device) -> dict[str, Any] | None:
    """That of the newest sound file for `device`.

    Files are found by what they say, not by name: in those of version 0.1, a digest of the kernels
    follows the identity, and is part of the name.
    """
    found = []
    for path in (cache_directory() / "tuning").glob("*.json"):
        with suppress(OSError, ValueError, LookupError, TypeError, RecursionError):
            record = json.loads(path.read_bytes())
            if _are_choices(record["tiles"]) and record["for"][:3] == _identity(device):
                found.append((path.stat().st_mtime_ns, record))
    return max(found, key=itemgetter(0))[1] if found else None


def _sound_models(record: Mapping[str, Any]) -> dict[str, dict[str, int]]:
    models = record.get("models")
    if not isinstance(models, dict):
        return {}
    return {model: choices for model, choices in models.items() if _are_choices(choices)}


def _are_choices(values: object) -> bool:
    return isinstance(values, dict) and all(
        type(value) is int and value in CHOICES.get(name, ()) for name, value in values.items()
    )
