"""The devices that the same tests run on.

CUDA is the simulator unless an NVIDIA GPU answers. With TRUENO_TEST_HARDWARE=1, the targets are
the real GPUs that are present, and nothing else.
"""

import ctypes
import os
from contextlib import contextmanager
from functools import cache

import trueno
from trueno.kernels import tiles

HARDWARE_ONLY = os.environ.get("TRUENO_TEST_HARDWARE") == "1"

TARGETS = {
    "cpu": {"backend": "cpu"},
    "vulkan": {"backend": "wgpu", "adapter": "Vulkan"},
    # A software adapter defaults to its own tiles, so this runs the ones that real GPUs get, within
    # the lowest limits that WebGPU allows.
    "vulkan-gpu-tiles": {"backend": "wgpu", "adapter": "Vulkan"},
    "opengl": {"backend": "wgpu", "adapter": "OpenGL"},
    "cuda": {"backend": "cuda"},
    "cuda-direct": {"backend": "cuda", "graph_replay": False},
}
LOWEST_LIMITS = {
    "max-storage-buffers-per-shader-stage": 8,
    "max-uniform-buffers-per-shader-stage": 12,
    "max-uniform-buffer-binding-size": 65536,
    "max-compute-workgroup-storage-size": 16384,
    "max-compute-invocations-per-workgroup": 256,
    "min-uniform-buffer-offset-alignment": 256,
}


@cache
def has_nvidia_gpu():
    try:
        return ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1").cuInit(0) == 0
    except OSError:
        return False


def is_simulated(device):
    return device.info.backend == "cuda" and not has_nvidia_gpu()


def prepare():
    """Put the simulator in place, before anything imports CuPy."""
    if not HARDWARE_ONLY and not has_nvidia_gpu():
        from tests import cuda_sim

        cuda_sim.install()


def select(*names):
    """Those of `names` that this run covers. On hardware, the best wgpu adapter is "vulkan"."""
    if not HARDWARE_ONLY:
        return list(names)
    present = {info.backend for info in trueno.list_devices() if not info.is_software}
    real = ("vulkan", "cuda", "cuda-direct")
    return [name for name in names if name in real and TARGETS[name]["backend"] in present]


def open_target(name, **settings):
    target = {**TARGETS[name], **settings}
    if HARDWARE_ONLY:
        target |= {"adapter": None, "require_gpu": True}
    device = trueno.open_device(**target)
    if name.endswith("tiles"):
        from trueno.backends.wgpu.adapters import _adapters

        lowest = _adapters()[device.info.index].request_device_sync(
            required_features=["timestamp-query"], required_limits=LOWEST_LIMITS
        )
        device = trueno.adopt_device(lowest, device.config)
    tiles.use_tiles(
        device, tiles.Tiles() if name.endswith("tiles") else tiles.default_tiles(device)
    )
    return device


@cache
def shared_device(name, **settings):
    """One device for each target and settings, so that tests share compiled kernels."""
    return open_target(name, **settings)


@contextmanager
def tiled(device, **choices):
    """Compile with the tiles of a real GPU, changed by `choices`."""
    before = tiles.tiles_of(device)
    tiles.use_tiles(device, tiles.Tiles(**choices))
    try:
        yield
    finally:
        tiles.use_tiles(device, before)
