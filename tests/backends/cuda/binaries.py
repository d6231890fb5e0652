"""Compiles kernels for any architecture, with no GPU, and reads the machine code."""

import hashlib
import re
import shutil
import subprocess
from dataclasses import dataclass
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.support import CACHE, targets
from trueno.core.files import atomic_path

_OPCODE = re.compile(r"\*/\s+(?:@!?U?P\w+\s+)?([A-Z][\w.]*)")


@dataclass(frozen=True)
class Binary:
    path: Path

    @cached_property
    def resources(self):
        """REG, STACK, SHARED, LOCAL and so on. A spill shows as STACK."""
        report = _run("cuobjdump", "--dump-resource-usage", self.path).partition("Function")[2]
        return {name: int(value) for name, value in re.findall(r"(\w+):(\d+)", report)}

    @cached_property
    def instructions(self):
        """The opcodes, with their modifiers, in order."""
        return _OPCODE.findall(self._listing)

    def loop(self, opcode):
        """The opcodes of the innermost loop that has a barrier, and the most of `opcode`."""
        bodies = re.findall(r"(?=^(\.L_x_\d+):(.*)BRA[^\n]*\(\1\))", self._listing, re.M | re.S)
        loops = [_OPCODE.findall(body) for _, body in bodies if opcode in body and "BAR." in body]
        return min(loops, key=lambda loop: (-sum(x.startswith(opcode) for x in loop), len(loop)))

    @cached_property
    def _listing(self):
        return _run("nvdisasm", "--print-code", self.path)

    def count(self, pattern):
        return sum(bool(re.match(pattern, opcode)) for opcode in self.instructions)


def compiled(shader, architecture):
    """With the options that the backend and CuPy use."""
    nvrtc = pytest.importorskip("cuda.bindings.nvrtc")
    from trueno.backends.cuda.pipeline import OPTIONS

    if architecture not in nvrtc.nvrtcGetSupportedArchs()[1] and targets.HARDWARE_ONLY:
        pytest.skip(f"this NVRTC has no sm_{architecture}")
    source = shader.source("cuda")
    options = [*OPTIONS, f"-arch=sm_{architecture}"]
    digest = hashlib.sha256(repr((source, options, nvrtc.nvrtcVersion())).encode()).hexdigest()
    path = CACHE / "cubins" / f"{shader.name}-{digest[:20]}.cubin"
    if not path.exists():
        _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], [])
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [x.encode() for x in options])
        log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
        nvrtc.nvrtcGetProgramLog(program, log)
        assert not status, f"{shader}: {log.decode()}"
        cubin = bytearray(nvrtc.nvrtcGetCUBINSize(program)[1])
        nvrtc.nvrtcGetCUBIN(program, cubin)
        nvrtc.nvrtcDestroyProgram(program)
        with atomic_path(path) as partial:
            partial.write_bytes(cubin)
    return Binary(path)


def _run(tool, *arguments):
    package = find_spec("nvidia")
    folders = package.submodule_search_locations if package else ()
    installed = (path for folder in folders for path in Path(folder).glob(f"*/bin/{tool}"))
    program = next(installed, None) or shutil.which(tool)
    if not program and targets.HARDWARE_ONLY:
        pytest.skip(f"{tool} is not installed")
    assert program, f"{tool} is missing: pip install nvidia-cuda-{tool}"
    return subprocess.run([program, *arguments], capture_output=True, text=True, check=True).stdout
