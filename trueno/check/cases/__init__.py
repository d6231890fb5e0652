"""What `trueno check` runs: every op, every weight format in each kernel, and the fused forms.

Sizes are odd where they may be, so that the last workgroup of each kernel is partly empty.
"""

import importlib
import pkgutil

from trueno.check.case import EXACT, ROTATED, Build, Case

__all__ = ["EXACT", "ROTATED", "Build", "Case", "all_cases"]


def all_cases() -> list[Case]:
    """What `cases()` gives in each module here."""
    modules = [f"{__name__}.{module.name}" for module in pkgutil.iter_modules(__path__)]
    return [case for module in modules for case in importlib.import_module(module).cases()]
