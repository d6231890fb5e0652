"""What AMD's Vulkan driver makes of a shader: wgpu's own SPIR-V, through RADV's compiler."""

import platform
import re
import sys
import tempfile
from collections import Counter
from dataclasses import dataclass, field

from tests.compilers.radv import SEPARATOR
from tests.compilers.tools import HERE, NEW_LAVAPIPE, as_files, installed, run

#: An RX 6800, which has int8 dot products, and an RX 5700, which has none.
WITH_DOT, WITHOUT_DOT = "navi21", "navi10"


@dataclass(frozen=True)
class Binary:
    assembly: str = field(repr=False)
    #: Vector registers, of 256.
    registers: int
    #: Bytes of memory that hold spilled registers, and arrays that are indexed at run time.
    scratch_bytes: int
    shared_bytes: int
    #: How many subgroups a SIMD unit can keep in flight.
    occupancy: int

    @property
    def instructions(self):
        """How often each appears, by names such as `v_dot4c_i32_i8` and `buffer_load_dwordx4`."""
        return Counter(re.findall(r"^\t(\w+)", self.assembly, re.MULTILINE))

    def count(self, prefix=""):
        return sum(n for name, n in self.instructions.items() if name.startswith(prefix))


def compile_for_amd(sources, family=WITH_DOT):
    """A `Binary` for each WGSL text. Pass many at once: starting takes a second."""
    machine = platform.machine()
    with as_files(sources, ".wgsl") as paths, tempfile.TemporaryDirectory() as dumps:
        run(
            *(sys.executable, "-m", "tests.compilers.spirv", *paths),
            VK_DRIVER_FILES=installed(NEW_LAVAPIPE),
            MESA_SPIRV_DUMP_PATH=dumps,
            MESA_SHADER_CACHE_DISABLE="true",
        )
        printed = run(
            *(sys.executable, HERE / "radv.py", *(path.with_suffix(".spv") for path in paths)),
            VK_DRIVER_FILES=installed(f"/usr/share/vulkan/icd.d/radeon_icd.{machine}.json"),
            RADV_FORCE_FAMILY=family,
            RADV_DEBUG="shaders,shaderstats,nocache",
        )
    return [_binary(report) for report in printed.split(SEPARATOR)[1:]]


def _binary(report):
    assembly, _, statistics = report.partition("\ndisasm:\n")[2].partition("*** SHADER STATS")
    figures = dict(re.findall(r"^(.+): (\d+)$", statistics, re.MULTILINE))
    names = ("VGPRs", "Scratch size", "LDS size", "Subgroups per SIMD")
    return Binary(assembly, *(int(figures[name]) for name in names))
