"""Every tower that trueno runs: one for each file in `towers`."""

from importlib import import_module
from pkgutil import iter_modules

from trueno.llm.vision import towers
from trueno.llm.vision.tower import Tower

_MODULES = [import_module(f"{towers.__name__}.{m.name}") for m in iter_modules(towers.__path__)]
TOWERS: dict[str, Tower] = {module.TOWER.name: module.TOWER for module in _MODULES}
