"""The instruction sets that kernels are written for, and which of them this machine has."""

import ctypes
import platform
import sys
from dataclasses import dataclass
from functools import cache
from typing import Any

from trueno.core.optional import require


@dataclass(frozen=True)
class Processor:
    name: str
    architecture: str
    #: By LLVM's names, beyond what every processor of the architecture has.
    features: tuple[str, ...]
    #: The 32-bit values in a vector register, and the number of those.
    lanes: int
    registers: int

    @property
    def panel(self) -> int:
        """The columns of a product that are made together. Two vectors share each loaded scalar."""
        return 2 * self.lanes

    @property
    def has_masked_store(self) -> bool:
        return "avx" in self.features

    @property
    def accumulators(self) -> int:
        """The vectors of sums that leave enough registers for the operands."""
        return self.registers * 3 // 4


_AVX2 = ("avx", "avx2", "fma", "f16c")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512vnni")
#: The best first.
PROCESSORS = (
    Processor("AVX-512 VNNI", "x86_64", _AVX512, lanes=16, registers=32),
    Processor("AVX2", "x86_64", _AVX2, lanes=8, registers=16),
    Processor("SSE2", "x86_64", (), lanes=4, registers=16),
    Processor("Arm dot product", "aarch64", ("dotprod",), lanes=4, registers=32),
    Processor("Neon", "aarch64", (), lanes=4, registers=32),
)
_ARCHITECTURES = {"amd64": "x86_64", "arm64": "aarch64"}
#: In Linux's auxiliary vector: the entry that lists a processor's features, and the bit for `sdot`.
_AT_HWCAP, _HWCAP_ASIMDDP = 16, 1 << 20


def llvm() -> Any:
    return require("llvmlite.binding", "native code on the CPU", "cpu")


@cache
def host_processors() -> tuple[Processor, ...]:
    """Those whose code this machine runs, the best first."""
    machine = platform.machine().lower()
    architecture = _ARCHITECTURES.get(machine, machine)
    binding = llvm()
    present = _arm_features() if architecture == "aarch64" else _features_by_llvm(binding)
    return tuple(
        processor
        for processor in PROCESSORS
        if processor.architecture == architecture and present.issuperset(processor.features)
    )


def _features_by_llvm(binding: Any) -> set[str]:
    try:
        return {name for name, has in binding.get_host_cpu_features().items() if has}
    except RuntimeError:
        return set()


def _arm_features() -> set[str]:
    """From the system, since LLVM lists `dotprod` neither on Linux nor on macOS."""
    has_dot_product = sys.platform == "darwin"  # Every Apple chip has it.
    if sys.platform == "linux":
        getauxval = ctypes.CDLL(None).getauxval
        getauxval.argtypes, getauxval.restype = [ctypes.c_ulong], ctypes.c_ulong
        has_dot_product = bool(getauxval(_AT_HWCAP) & _HWCAP_ASIMDDP)
    return {"dotprod"} if has_dot_product else set()
