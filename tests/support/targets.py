"""The devices that the same tests run on.

CUDA is the simulator unless an NVIDIA GPU answers. With TRUENO_TEST_HARDWARE=1, the targets are
the real GPUs that are present, and nothing else. With TRUENO_TEST_PROFILE=apple, or another of
`profiles.py`, the one target is a Vulkan device opened under that profile.
"""

import ctypes
import os
from contextlib import contextmanager
from functools import cache

import trueno
from tests.support.profiles import PROFILES
from trueno.kernels import tiles
from trueno.llm import tuning
from trueno.runtime.executor import executor_of

HARDWARE_ONLY = os.environ.get("TRUENO_TEST_HARDWARE") == "1"
PROFILE = os.environ.get("TRUENO_TEST_PROFILE")

TARGETS = {
    "cpu": {"backend": "cpu", "adapter": "NumPy"},
    "native": {"backend": "cpu", "adapter": "native"},
    "vulkan": {"backend": "wgpu", "adapter": "Vulkan"},
    # A software adapter defaults to its own tiles, so this runs the ones that real GPUs get, within
    # the lowest limits that WebGPU allows.
    "vulkan-gpu-tiles": {"backend": "wgpu", "adapter": "Vulkan"},
    "opengl": {"backend": "wgpu", "adapter": "OpenGL"},
    "cuda": {"backend": "cuda"},
}
#: For the tests that name it. Its kernels are those of "cuda", so the op cases skip it.
_DIRECT = {"cuda-direct": {"backend": "cuda", "graph_replay": False}}


@cache
def has_nvidia_gpu():
    try:
        return ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1").cuInit(0) == 0
    except OSError:
        return False


def is_simulated(device):
    return device.info.backend == "cuda" and not has_nvidia_gpu()


def is_numpy(device):
    return device.info.name == "NumPy"


def meets_int8(device, tokens):
    """Whether activations are rounded for quantized weights, where the settings allow that."""
    if device.info.backend != "wgpu" or tokens == 1:
        return not is_numpy(device)
    return tiles.tiles_of(device).int8_dot and "int8_dot" in executor_of(device).driver.features


def has_timestamps():
    return not PROFILE or "timestamp-query" in PROFILES[PROFILE].features


def prepare():
    """Put the simulator in place, before anything imports CuPy."""
    if not HARDWARE_ONLY and not has_nvidia_gpu():
        from tests import cuda_sim

        cuda_sim.install()
        # The simulator passes for a GPU, but has no speed to time.
        tuning.SECONDS = 0


def select(*names):
    """Those of `names` that this run covers. On hardware, the best wgpu adapter is "vulkan"."""
    if PROFILE:
        return [name for name in names if name == "vulkan"]
    if not HARDWARE_ONLY:
        return list(names)
    present = {info.backend for info in trueno.list_devices() if not info.is_software}
    real = ("vulkan", "cuda", "cuda-direct")
    return [
        name for name in names if name in real and (TARGETS | _DIRECT)[name]["backend"] in present
    ]


def a_gpu_backend():
    """For a test that runs in another process. A server's NVIDIA card may have no Vulkan driver."""
    return "wgpu" if select("vulkan") else "cuda"


def open_target(name, **settings):
    if name == "vulkan-gpu-tiles" or (PROFILE and name == "vulkan"):
        return open_profile(PROFILE or "webgpu", **settings)
    target = (TARGETS | _DIRECT)[name] | settings
    # The CPU targets are the oracles of many tests, on hardware too.
    if HARDWARE_ONLY and target["backend"] != "cpu":
        target |= {"adapter": None, "require_gpu": True}
    device = trueno.open_device(**target)
    tiles.use_tiles(device, tiles.default_tiles(device))
    return device


def open_profile(name, **settings):
    """A device with a platform's limits and features, and the tiles of a real GPU."""
    from trueno.backends.wgpu.adapters import usable_adapters

    adapters = usable_adapters()
    adapter = next((x for x in adapters if x.info["backend_type"] == "Vulkan"), adapters[0])
    device = trueno.adopt_device(PROFILES[name].request_device(adapter), **settings)
    if not PROFILES[name].has_int8_dot:
        executor_of(device).driver.features -= {"int8_dot"}
    tiles.use_tiles(device, tiles.Tiles())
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
