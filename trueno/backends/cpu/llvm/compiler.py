"""Compiles routines to machine code, and loads that into the process."""

import os
import sys
import threading
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from itertools import count
from typing import Any

from trueno._version import __version__
from trueno.backends.cpu.llvm.processor import Processor, llvm
from trueno.core.code_cache import cached_code
from trueno.core.errors import DeviceError

#: The routines that stay loaded although nothing uses them. Each takes two of the 65,530 memory
#: mappings that Linux allows a process, and LLVM aborts when it gets no more.
KEPT_ROUTINES = 512
#: A linker never forgets a library's name, so a new linker takes over after this many.
_LIBRARIES_FOR_A_LINKER = 1024
#: JITLink keeps a routine's code and constants together. LLVM's older linker, the only one on
#: Windows, may put them gigabytes apart, and then aborts unless addresses have all 64 bits.
_HAS_JITLINK = sys.platform != "win32"
_ADDRESSING = (
    {"reloc": "pic", "codemodel": "small"} if _HAS_JITLINK else {"codemodel": "jitdefault"}
)

_library_numbers = count()
_lock = threading.Lock()
if sys.platform != "win32":
    # A child would inherit LLVM's locks without the thread that holds them, so a fork waits.
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


@dataclass(frozen=True)
class Loaded:
    """A routine in memory. Whoever may call `address` must keep this: dropping it unloads it."""

    address: int
    library: Any


@lru_cache(KEPT_ROUTINES)
def load(text: str, processor: Processor) -> Loaded:
    """The function `run` of a module of LLVM's assembly."""
    binding = llvm()
    with _lock:
        toolchain = __version__, binding.llvm_version_info, binding.get_process_triple()
        identity = repr((toolchain, processor, text))
        code = cached_code("cpu", identity, partial(machine_code, text, processor))
        builder = binding.JITLibraryBuilder()
        builder.add_object_img(code).add_current_process().export_symbol("run")
        number = next(_library_numbers)
        try:
            library = builder.link(_linker(number // _LIBRARIES_FOR_A_LINKER), str(number))
        except RuntimeError as error:
            raise DeviceError(f"cannot load native code: {error}") from None
    return Loaded(int(library["run"]), library)


def machine_code(text: str, processor: Processor, triple: str | None = None) -> bytes:
    """An object file, for this machine's system unless `triple` names another."""
    binding = llvm()
    machine = _target_machine(processor, triple or binding.get_process_triple())
    module = binding.parse_assembly(text)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    # Kernels come vectorized and unrolled, so those passes would only take time.
    options = binding.create_pipeline_tuning_options(speed_level=1)
    options.loop_vectorization = options.slp_vectorization = False
    options.loop_unrolling = options.loop_interleaving = False
    builder = binding.create_pass_builder(machine, options)
    builder.getModulePassManager().run(module, builder)
    return bytes(machine.emit_object(module))


@cache
def _target_machine(processor: Processor, triple: str) -> Any:
    binding = llvm()
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    features = list(processor.features)
    if "avx2" in features:
        features.append("fast-gather")  # Otherwise LLVM spells a gather out as single loads.
    return binding.Target.from_triple(triple).create_target_machine(
        features=",".join(f"+{name}" for name in features), jit=True, **_ADDRESSING
    )


@lru_cache(1)
def _linker(generation: int) -> Any:
    """An earlier generation's linker lives on until the last of its libraries is dropped."""
    binding = llvm()
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    return binding.create_lljit_compiler(use_jit_link=_HAS_JITLINK)
