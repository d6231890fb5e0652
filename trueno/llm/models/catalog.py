"""Every architecture that trueno runs: one for each file in `families`."""

from dataclasses import replace
from importlib import import_module
from pkgutil import iter_modules

from trueno.core.errors import UnsupportedError
from trueno.llm.files.reading import quoted
from trueno.llm.models import families
from trueno.llm.models.architecture import Architecture

_MODULES = [import_module(f"{families.__name__}.{m.name}") for m in iter_modules(families.__path__)]
ARCHITECTURES: dict[str, Architecture] = {m.ARCHITECTURE.name: m.ARCHITECTURE for m in _MODULES}
ARCHITECTURES |= {
    name: replace(each, name=name, model_types={}, wrappers=())
    for each in ARCHITECTURES.values()
    for name in each.variants
}


def architecture_named(name: object) -> Architecture:
    if not isinstance(name, str) or name not in ARCHITECTURES:
        raise UnsupportedError(
            f"the architecture {quoted(name)} is not supported; "
            f"use {', '.join(sorted(ARCHITECTURES))}"
        )
    return ARCHITECTURES[name]
