"""Decides which optional paths kernels take on an adapter, by trying each against NumPy.

Drivers are known to get these wrong with no error. The kernels are in `shaders/wgsl/probes`.
"""

import platform
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import wgpu
from numpy.typing import NDArray

from trueno.backends.wgpu.pipeline import compile_pipeline
from trueno.core.errors import CompileError, DeviceError
from trueno.kernels.paths import Verdicts
from trueno.kernels.templates import Shader

_Words = NDArray[np.uint32]
_THREADS, _GROUPS, _COLUMNS = 128, 2, 8
_BASICS = "basics"


@dataclass(frozen=True)
class Probe:
    #: The columns that the kernel should write, from its input and from the first word it wrote.
    expected: Callable[[_Words, int], list[NDArray[Any]]]
    #: wgpu's name for the feature that it needs.
    needs: str | None = None


def _basics(x: _Words, _: int) -> list[NDArray[Any]]:
    return [x.reshape(-1, _THREADS)[:, ::-1]]


def _int8_dot(x: _Words, _: int) -> list[NDArray[Any]]:
    own = x.view(np.int8).reshape(-1, 4).astype(np.int32)
    product = (own * own[np.arange(len(x)) ^ 1]).sum(1)
    return [product, product + (own * own).sum(1), own.sum(1)]


def _subgroups(x: _Words, size: int) -> list[NDArray[Any]]:
    # A larger subgroup would be half empty in a workgroup of 64.
    size = size if size in (4, 8, 16, 32, 64) else 4
    lanes = (x & 0xFFFF).reshape(-1, size)
    total, most = lanes.sum(1, keepdims=True), lanes.max(1, keepdims=True)
    columns = size, total, total, most, lanes[:, np.arange(size) ^ 2], lanes[:, ::-1], lanes[:, :1]
    return [np.broadcast_to(column, lanes.shape) for column in columns]


def _halves(values: NDArray[Any]) -> list[NDArray[Any]]:
    words = values.view(np.int64)
    return [words >> 32, words]


def _i64(x: _Words, _: int) -> list[NDArray[Any]]:
    other = x[np.arange(len(x)) ^ 1].astype(np.int64)
    wide = x.view(np.int32).astype(np.int64) << 32 | other
    product, divisor = wide * x, (other >> 8) + 1
    quotient = (wide - np.fmod(wide, divisor)) // divisor
    return [*_halves(product), *_halves(quotient), product < wide]


def _f64(x: _Words, _: int) -> list[NDArray[Any]]:
    a, b = x.astype(np.float64), (x[np.arange(len(x)) ^ 1] | 1).astype(np.float64)
    results = a * b, a / b, np.sqrt(a), np.rint(a / 2) + np.floor(b * -4.25)
    return [half for result in results for half in _halves(result)]


#: By the names that shaders find in FEATURES.
PATHS = {
    "int8_dot": Probe(_int8_dot),
    "subgroups": Probe(_subgroups, "subgroup"),
    "i64": Probe(_i64, "shader-int64"),
    "f64": Probe(_f64, "shader-f64"),
}
_PROBES = {_BASICS: Probe(_basics), **PATHS}


def probe_paths(device: Any, device_name: str) -> dict[str, bool]:
    """Whether each path that `device` offers gives right results. Verdicts are kept on disk."""
    # Metal's version is the system's.
    identity = [dict(device.adapter.info), platform.mac_ver(), wgpu.__version__]
    identity += [_shader(name).source("wgsl") for name in _PROBES]
    verdicts = Verdicts(device_name, identity)
    if not verdicts.passes(_BASICS, partial(_require_basics, device)):
        # No failure of this one is stored, so the file is damaged.
        _require_basics(device)
    offered = [name for name, probe in PATHS.items() if probe.needs in (None, *device.features)]
    if device.adapter.info["backend_type"] == "D3D12":
        offered.remove("int8_dot")  # FXC has no such instruction.
    if "f64" in offered and "i64" not in offered:
        offered.remove("f64")  # Kernels work on the bits of a float as an integer.
    return {name: verdicts.passes(name, partial(_is_right, device, name)) for name in offered}


def _shader(name: str) -> Shader:
    return Shader.of(f"probes/{name}", _THREADS).for_launch(frozenset(PATHS), {})


def _require_basics(device: Any) -> bool:
    if not _is_right(device, _BASICS):
        raise DeviceError("it gets a first, simple kernel wrong; update its driver")
    return True


def _is_right(device: Any, name: str) -> bool:
    x = np.random.default_rng(0).integers(2**32, size=_GROUPS * _THREADS, dtype=np.uint32)
    x[:4] = 0x80808080, 0x80808080, 0x7F7F7F7F, 0x80808080
    try:
        found = _run(device, _shader(name), x)
    except CompileError:
        return False
    expected = np.stack([column.ravel() for column in _PROBES[name].expected(x, int(found[0, 0]))])
    return np.array_equal(found.T[: len(expected)], expected.astype(np.uint32))


def _run(device: Any, shader: Shader, x: _Words) -> _Words:
    pipeline = compile_pipeline(device, shader)
    contents = {None: np.array([_GROUPS] * 4, np.uint32), "x": x, "out": x.repeat(_COLUMNS)}
    buffers = {
        name: device.create_buffer_with_data(data=data, usage="STORAGE|UNIFORM|COPY_SRC")
        for name, data in contents.items()
    }
    entries = [
        {"binding": number, "resource": {"buffer": buffers[name]}}
        for number, name in enumerate(pipeline.bindings)
    ]
    encoder = device.create_command_encoder()
    compute = encoder.begin_compute_pass()
    compute.set_pipeline(pipeline.pipeline)
    compute.set_bind_group(0, device.create_bind_group(layout=pipeline.layout, entries=entries))
    compute.dispatch_workgroups(_GROUPS)
    compute.end()
    device.queue.submit([encoder.finish()])
    return np.frombuffer(device.queue.read_buffer(buffers["out"]), np.uint32).reshape(-1, _COLUMNS)
