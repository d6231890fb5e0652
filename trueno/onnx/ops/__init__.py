"""ONNX's ops, a file for each family. `table.py` says how one is written."""

import importlib
import pkgutil

from trueno.onnx.ops.table import OPERATORS

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")

__all__ = ["OPERATORS"]
