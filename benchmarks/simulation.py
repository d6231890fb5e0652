"""Whether a device is the CUDA simulator, which counts what its kernels request."""

import sys
from types import ModuleType

import trueno
from trueno.bench.report import Engine


def simulator() -> ModuleType | None:
    module = sys.modules.get("tests.cuda_sim")
    return module if module and module.is_installed() else None


def is_simulated(device: trueno.Device) -> bool:
    return device.info.backend == "cuda" and simulator() is not None


def bench_engine(device: trueno.Device) -> Engine:
    engine = Engine.of(device)
    return Engine(engine.name, "the CUDA simulator (not a GPU)") if is_simulated(device) else engine
