"""Compiles WGSL, whose buffers and parameters are matched to a launch's by name."""

import re
import struct
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import wgpu
from wgpu.backends.wgpu_native._api import GPUShaderModule, libf
from wgpu.backends.wgpu_native._ffi import ffi, lib

from trueno.backends.wgpu.errors import is_loss
from trueno.core.errors import CompileError, InvalidValueError
from trueno.graph.custom import Kernel
from trueno.kernels.templates import shader_folder
from trueno.runtime.driver import Builtin

_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
_BINDING = re.compile(
    r"(?P<numbers>(?:@(?:group|binding)\s*\([^)]*\)\s*)*)"
    r"\bvar\s*<\s*(?P<space>storage|uniform)\s*(?:,\s*(?P<access>\w+)\s*)?>\s*"
    r"(?P<name>\w+)\s*:\s*(?P<type>\w+)"
)
_FIELD = re.compile(r"(\w+)\s*:\s*([^,\s]+)")
_WORKGROUP_SIZE = re.compile(r"@workgroup_size\s*\(\s*(\d+)u?\s*\)")
_CODES = {"u32": "I", "i32": "i", "f32": "f"}
#: A flag of WGPUShaderRuntimeChecks.
_BOUNDS_CHECKS = 1


@dataclass(frozen=True)
class ComputePipeline:
    name: str
    pipeline: Any
    layout: Any
    #: For each binding in order, a buffer's name, or None for the parameters.
    bindings: tuple[str | None, ...]
    written: frozenset[str]
    uniform: frozenset[str]
    fields: Mapping[str, str]
    folds_grid: bool

    def pack(self, params: Mapping[str, int | float]) -> bytes:
        packed = b""
        for field, kind in self.fields.items():
            if field not in params:
                raise InvalidValueError(
                    f"{self.name}: its source wants the scalar {field!r}, but got {list(params)}"
                )
            try:
                packed += struct.pack(f"={_CODES[kind]}", params[field])
            except (struct.error, OverflowError):
                raise InvalidValueError(
                    f"{self.name}: {field} is {params[field]!r}, which does not fit {kind}"
                ) from None
        return packed


def compile_pipeline(device: Any, kernel: Kernel | Builtin) -> ComputePipeline:
    written = kernel.source("wgsl") if isinstance(kernel, Builtin) else kernel.wgsl or ""
    # Blanking comments keeps every line where the author put it.
    code = _COMMENT.sub(lambda match: re.sub(r"[^\n]", " ", match[0]), written)
    declarations = list(_BINDING.finditer(code))
    _check_threads(kernel, code)
    numbers = iter(range(len(declarations)))
    source = _BINDING.sub(lambda match: _numbered(match, next(numbers)), code)
    if not re.search(r"\bfn\s+workgroup_index\b", code):
        source += "\n" + (shader_folder("wgsl") / "grid.wgsl").read_text("utf-8")
    entries = [
        {
            "binding": number,
            "visibility": wgpu.ShaderStage.COMPUTE,
            "buffer": {"type": _kind(found)},
        }
        for number, found in enumerate(declarations)
    ]
    try:
        if isinstance(kernel, Builtin):
            module = builtin_module(device, kernel.name, source)
        else:
            module = device.create_shader_module(label=kernel.name, code=source)
        # An automatic layout would drop the bindings that a variant does not use.
        layout = device.create_bind_group_layout(entries=entries)
        pipeline = device.create_compute_pipeline(
            layout=device.create_pipeline_layout(bind_group_layouts=[layout]),
            compute={"module": module, "entry_point": "main"},
        )
    except (wgpu.GPUError, ValueError) as error:
        if is_loss(error):
            raise
        raise CompileError(_explain(kernel.name, written, str(error))) from None
    uniforms = [found["type"] for found in declarations if _holds_scalars(found)]
    return ComputePipeline(
        kernel.name,
        pipeline,
        layout,
        bindings=tuple(None if _holds_scalars(d) else d["name"] for d in declarations),
        written=frozenset(d["name"] for d in declarations if d["access"] == "read_write"),
        uniform=frozenset(d["name"] for d in declarations if d["space"] == "uniform"),
        fields=_fields(kernel.name, code, uniforms),
        folds_grid="num_workgroups" in code,
    )


def builtin_module(device: Any, name: str, source: str) -> Any:
    """Indices are still checked, but loops are trusted to end.

    wgpu would give each loop a 64-bit counter, which keeps drivers from unrolling it. wgpu-py has
    no call to leave that out.
    """
    code = ffi.new("char[]", source.encode())
    chain = {"sType": lib.WGPUSType_ShaderSourceWGSL}
    wgsl = ffi.new("WGPUShaderSourceWGSL *", {"chain": chain, "code": (code, len(code) - 1)})
    descriptor = ffi.new(
        "WGPUShaderModuleDescriptor *", {"nextInChain": ffi.cast("WGPUChainedStruct *", wgsl)}
    )
    made = libf.wgpuDeviceCreateShaderModuleTrusted(device._internal, descriptor, _BOUNDS_CHECKS)
    return GPUShaderModule(name, made, device)


def _numbered(found: re.Match[str], number: int) -> str:
    lines = "\n" * found["numbers"].count("\n")
    return f"{lines}@group(0) @binding({number}) {found[0].removeprefix(found['numbers'])}"


def _holds_scalars(found: re.Match[str]) -> bool:
    return found["space"] == "uniform" and found["type"] != "array"


def _kind(found: re.Match[str]) -> str:
    if found["space"] == "uniform":
        return "uniform"
    return "storage" if found["access"] == "read_write" else "read-only-storage"


def _check_threads(kernel: Kernel | Builtin, code: str) -> None:
    declared = _WORKGROUP_SIZE.search(code)
    if declared and int(declared[1]) != kernel.threads:
        raise CompileError(
            f"{kernel.name}: its source has {declared[0]}, but threads is {kernel.threads}"
        )


def _fields(name: str, code: str, uniforms: list[str]) -> dict[str, str]:
    if not uniforms:
        return {}
    body = re.search(rf"\bstruct\s+{uniforms[0]}\s*\{{(.*?)\}}", code, re.DOTALL)
    fields = dict(_FIELD.findall(body[1])) if body and "@" not in body[1] else {}
    if len(uniforms) > 1 or not fields or not set(fields.values()) <= _CODES.keys():
        raise CompileError(f"{name}: scalars go in one uniform struct of f32, i32 and u32 fields")
    return fields


def _explain(name: str, source: str, report: str) -> str:
    """The compiler's report, after the line that it is about, as its author wrote it."""
    lines = source.splitlines()
    numbers = [int(number) for number in re.findall(r"^\s*(\d+) │", report, re.MULTILINE)]
    # A validation error quotes the enclosing function first, and the expression last.
    number = next((n for n in reversed(numbers) if n <= len(lines)), None)
    place = f" at line {number}: {lines[number - 1].strip()}" if number else ":"
    return f"{name} does not compile{place}\n{report.strip()}"
