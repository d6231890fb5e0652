"""Reads a kernel's signature, and matches a launch's buffers and scalars to it.

CUDA checks no argument: it reads as many bytes as the kernel expects, whatever was passed.
"""

import re
import struct
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from trueno.core.dtypes import DTYPES, SMALL_TYPES
from trueno.core.errors import CompileError, InvalidValueError
from trueno.graph.custom import Kernel
from trueno.quant.formats import is_packed
from trueno.runtime.buffer import memory_of
from trueno.runtime.driver import Launch

_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
_BOUNDS = re.compile(r"\b__launch_bounds__\s*\((?:[^()]|\([^()]*\))*\)")
_ENTRY = re.compile(r"\b__global__\s+(?:void\s+)?(?P<name>\w+)\s*\((?P<parameters>[^()]*)\)")
_QUALIFIERS = {"const", "volatile", "__restrict__", "__restrict"}
_SCALARS = {
    name: code
    for code, names in {
        "f": ("float",),
        "d": ("double",),
        "?": ("bool",),
        "i": ("int", "int32_t"),
        "I": ("unsigned", "unsigned int", "uint32_t", "u32"),
        "q": ("long long", "int64_t"),
        "Q": ("unsigned long long", "uint64_t", "size_t"),
    }.items()
    for name in names
}
# The dtype that a pointer to each of these types reads. Any other type reads raw bits.
_POINTEES = {
    name: dtype
    for dtype, names in {
        "f32": ("float", "float2", "float4"),
        "i32": ("int", "int2", "int4", "int32_t"),
        "f16": ("half", "half2", "__half", "__half2"),
        "bf16": ("__nv_bfloat16", "__nv_bfloat162"),
        "f64": ("double", "double2"),
        "i64": ("long long", "int64_t"),
    }.items()
    for name in names
}


@dataclass(frozen=True)
class Parameter:
    name: str
    type: str
    is_pointer: bool
    is_written: bool


@dataclass(frozen=True)
class Signature:
    function: str
    parameters: tuple[Parameter, ...]

    @classmethod
    def parse(cls, name: str, source: str) -> Self:
        code = _BOUNDS.sub(" ", _COMMENT.sub(" ", source))
        entries = {found["name"]: found["parameters"] for found in _ENTRY.finditer(code)}
        if len(entries) != 1 or not re.search(r'extern\s*"C"', code):
            raise CompileError(
                f'{name}: its source needs exactly one extern "C" __global__ function, '
                f"and has {', '.join(entries) or 'none'}"
            )
        ((function, listed),) = entries.items()
        return cls(function, tuple(_parameter(name, x) for x in listed.split(",") if x.strip()))

    def arguments(self, launch: Launch) -> tuple[np.generic, ...]:
        """Each as the NumPy scalar of the size that the kernel expects."""
        return tuple(
            (_pointer if parameter.is_pointer else _scalar)(launch, parameter)
            for parameter in self.parameters
        )


def _parameter(kernel: str, text: str) -> Parameter:
    pointee, star, _ = text.partition("*")
    words = [word for word in re.findall(r"\w+", text) if word not in _QUALIFIERS]
    kind = " ".join(words[:-1])
    if not kind or re.search(r"\*.*\*|[&\[]", text, re.DOTALL) or not (star or kind in _SCALARS):
        raise CompileError(
            f"{kernel}: the parameter `{' '.join(text.split())}` must have a name, and be a "
            f"pointer or one of {', '.join(_SCALARS)}"
        )
    return Parameter(words[-1], kind, bool(star), bool(star) and "const" not in pointee.split())


def _pointer(launch: Launch, parameter: Parameter) -> np.generic:
    kernel, name = launch.kernel.name, parameter.name
    if name not in launch.buffers:
        raise InvalidValueError(
            f"{kernel}: its source wants the buffer {name!r}, but got {list(launch.buffers)}"
        )
    buffer = launch.buffers[name]
    stored = buffer.dtype if is_packed(buffer.dtype) else DTYPES[buffer.dtype].stored.name
    if stored in SMALL_TYPES:  # They are read and written in whole words.
        stored = "i32"
    if _POINTEES.get(parameter.type, stored) != stored:
        raise InvalidValueError(
            f"{kernel}: {name} is {buffer.dtype}, but its source declares {parameter.type}*"
        )
    # A user's kernel must not overwrite its inputs, which others may still read.
    if isinstance(launch.kernel, Kernel) and parameter.is_written and name != "out":
        raise InvalidValueError(
            f"{kernel}: only out may be written; declare {name} as const {parameter.type}*"
        )
    return np.uint64(memory_of(buffer).handle.address)


def _scalar(launch: Launch, parameter: Parameter) -> Any:
    kernel, name, code = launch.kernel.name, parameter.name, _SCALARS[parameter.type]
    if name not in launch.params:
        raise InvalidValueError(
            f"{kernel}: its source wants the scalar {name!r}, but got {list(launch.params)}"
        )
    try:
        return np.frombuffer(struct.pack(f"={code}", launch.params[name]), code)[0]
    except (struct.error, OverflowError):
        raise InvalidValueError(
            f"{kernel}: {name} is {launch.params[name]!r}, which does not fit {parameter.type}"
        ) from None
