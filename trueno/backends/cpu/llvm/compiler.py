"""Compiles routines, keeps their machine code on disk, and loads it."""

import hashlib
import sys
import threading
from contextlib import suppress
from functools import cache
from itertools import count
from typing import Any

from trueno._version import __version__
from trueno.backends.cpu.llvm.processor import Processor, llvm
from trueno.core.errors import DeviceError, TruenoError
from trueno.core.files import atomic_path, cache_directory

_DIGEST_BYTES = 32
#: JITLink keeps a routine's code and constants together. LLVM's older linker, the only one on
#: Windows, may put them gigabytes apart, and then aborts unless addresses have all 64 bits.
_HAS_JITLINK = sys.platform != "win32"
_ADDRESSING = (
    {"reloc": "pic", "codemodel": "small"} if _HAS_JITLINK else {"codemodel": "jitdefault"}
)
_lock = threading.Lock()
#: By the name of its file. The code stays as long as the process.
_loaded: dict[str, Any] = {}
_libraries = map(str, count())


def address_of(text: str, processor: Processor) -> int:
    """Of the function `run` in a module of LLVM's assembly."""
    binding = llvm()
    versions = __version__, binding.llvm_version_info
    identity = repr((versions, binding.get_process_triple(), processor, text))
    name = hashlib.sha256(identity.encode()).hexdigest()[:32]
    with _lock:
        if name not in _loaded:
            library = binding.JITLibraryBuilder().add_object_img(_cached(name, text, processor))
            try:
                _loaded[name] = (
                    library.add_current_process()
                    .export_symbol("run")
                    .link(_jit(), next(_libraries))
                )
            except RuntimeError as error:
                raise DeviceError(f"cannot load native code: {error}") from None
        return int(_loaded[name]["run"])


def machine_code(text: str, processor: Processor, triple: str | None = None) -> bytes:
    """An object file, for this machine's system unless `triple` names another."""
    binding = llvm()
    machine = _machine(processor, triple or binding.get_process_triple())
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


def _cached(name: str, text: str, processor: Processor) -> bytes:
    """A file is its code and then a digest, so one that is damaged or misnamed is made again."""
    path = cache_directory() / "cpu" / name

    def digest(code: bytes) -> bytes:
        return hashlib.sha256(name.encode() + code).digest()

    with suppress(OSError):
        stored = path.read_bytes()
        if digest(stored[:-_DIGEST_BYTES]) == stored[-_DIGEST_BYTES:]:
            return stored[:-_DIGEST_BYTES]
    code = machine_code(text, processor)
    with suppress(TruenoError), atomic_path(path) as partial:
        partial.write_bytes(code + digest(code))
    return code


@cache
def _machine(processor: Processor, triple: str) -> Any:
    binding = llvm()
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    features = [*processor.features, *["fast-gather"] * ("avx2" in processor.features)]
    return binding.Target.from_triple(triple).create_target_machine(
        features=",".join(f"+{name}" for name in features), jit=True, **_ADDRESSING
    )


@cache
def _jit() -> Any:
    binding = llvm()
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    return binding.create_lljit_compiler(use_jit_link=_HAS_JITLINK)
