"""The NVIDIA GPUs that the installed CuPy, driver and NVRTC can run kernels on."""

import importlib
import os
from dataclasses import dataclass
from typing import Any, Self

from trueno.core.errors import DeviceError
from trueno.runtime.driver import DeviceInfo
from trueno.runtime.recorder import Recorder

_INSTALL = "pip install 'trueno[cuda]', or 'trueno[cuda13]' for CUDA 13"
_OLDEST_CUPY = (14, 2)
_OLDEST_DRIVERS = {12: 525, 13: 580}
#: What every architecture gives a kernel without being asked.
DEFAULT_SHARED_BYTES = 48 << 10


@dataclass(frozen=True)
class Gpu:
    """What the choice of kernels depends on."""

    name: str
    #: 86 for sm_86.
    architecture: int
    multiprocessors: int
    memory_bytes: int = 0
    #: The most shared memory that a block can ask for. An SM has at most 1 KiB more.
    shared_bytes: int = DEFAULT_SHARED_BYTES
    #: The newest CUDA that its driver supports, as 12030 for 12.3.
    cuda_version: int = 0

    @property
    def has_dependent_launch(self) -> bool:
        # An older driver cannot capture it in a graph.
        return self.architecture >= 90 and self.cuda_version >= 12030

    @classmethod
    def numbered(cls, index: int) -> Self:
        found = _cupy().cuda.runtime.getDeviceProperties(index)
        return cls(
            name=found["name"].decode(),
            architecture=10 * found["major"] + found["minor"],
            multiprocessors=found["multiProcessorCount"],
            memory_bytes=found["totalGlobalMem"],
            shared_bytes=found["sharedMemPerBlockOptin"],
            cuda_version=_cupy().cuda.runtime.driverGetVersion(),
        )


def gpu_of(recorder: Recorder) -> Gpu:
    driver: Any = recorder.executor.driver
    gpu: Gpu = driver.gpu
    return gpu


def find_devices() -> list[DeviceInfo]:
    cuda = _cupy().cuda
    driver = _driver_version(cuda)
    try:
        gpus = [Gpu.numbered(index) for index in range(cuda.runtime.getDeviceCount())]
    except (RuntimeError, OSError) as error:
        raise DeviceError(
            f"the NVIDIA driver offers no GPU ({error}); check nvidia-smi and CUDA_VISIBLE_DEVICES"
        ) from None
    nvrtc = _nvrtc_version(cuda)
    problems = [_problem(gpu, driver, nvrtc) for gpu in gpus]
    if all(problems):
        raise DeviceError("; ".join(problems) or "the NVIDIA driver offers no GPU")
    versions = f"CUDA {driver[0]}.{driver[1]}, NVRTC {nvrtc[0]}.{nvrtc[1]}"
    return [
        DeviceInfo("cuda", gpu.name, False, index, f"sm_{gpu.architecture}, {versions}")
        for index, gpu in enumerate(gpus)
        if not problems[index]
    ]


def _cupy() -> Any:
    try:
        cupy = importlib.import_module("cupy")
    except (ImportError, OSError, RuntimeError) as error:
        missing = isinstance(error, ModuleNotFoundError) and error.name == "cupy"
        state = "is not installed" if missing else f"does not load ({' '.join(str(error).split())})"
        raise DeviceError(f"CuPy {state}; {_INSTALL}") from None
    if tuple(map(int, cupy.__version__.split(".")[:2])) < _OLDEST_CUPY:
        raise DeviceError(f"CuPy {cupy.__version__} is older than 14.2; {_INSTALL}")
    return cupy


def _driver_version(cuda: Any) -> tuple[int, int]:
    needed = cuda.driver.get_build_version() // 1000
    advice = f"install NVIDIA's driver {_OLDEST_DRIVERS.get(needed, f'for CUDA {needed}')} or later"
    try:
        major, minor = divmod(cuda.runtime.driverGetVersion() // 10, 100)
    except (RuntimeError, OSError):
        major = minor = 0
    if not major:
        raise DeviceError(f"no NVIDIA driver was found; {advice}")
    if major < needed:
        other = ", or replace the extra cuda13 with cuda" if major == 12 else ""
        raise DeviceError(
            f"the NVIDIA driver supports CUDA {major}.{minor}, "
            f"but this CuPy needs {needed}; {advice}{other}"
        )
    return major, minor


def _nvrtc_version(cuda: Any) -> tuple[int, int]:
    try:
        major, minor = cuda.nvrtc.getVersion()
    except (ImportError, OSError, RuntimeError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise DeviceError(f"NVRTC, CUDA's compiler, does not load ({cause}); {_INSTALL}") from None
    return major, minor


def _problem(gpu: Gpu, driver: tuple[int, int], nvrtc: tuple[int, int]) -> str:
    """Why kernels cannot be built for `gpu`, or nothing."""
    found = f"{gpu.name} is sm_{gpu.architecture}"
    if gpu.architecture < 61:
        return f"{found}, and the kernels need sm_61 or later for dp4a; use backend='wgpu'"
    if gpu.architecture < 75 and nvrtc >= (13, 0):
        return f"{found}, and NVRTC 13 starts at sm_75; replace the extra cuda13 with cuda"
    if gpu.architecture >= 100 and nvrtc < (12, 8):
        return f"{found}, which needs NVRTC 12.8; pip install --upgrade nvidia-cuda-nvrtc-cu12"
    # CuPy asks for machine code, which any driver of the same major version loads. PTX it must
    # compile itself, and so know.
    as_ptx = os.environ.get("CUPY_COMPILE_WITH_PTX", "0") not in ("", "0")
    if driver[0] < nvrtc[0] or (as_ptx and driver < nvrtc):
        return (
            f"the NVIDIA driver supports CUDA {driver[0]}.{driver[1]}, and cannot load what NVRTC "
            f"{nvrtc[0]}.{nvrtc[1]} makes; update it" + ", or unset CUPY_COMPILE_WITH_PTX" * as_ptx
        )
    return ""
