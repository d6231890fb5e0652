"""Imports the packages of an extra when they are first needed."""

import importlib
from typing import Any

from trueno.core.errors import MissingPackageError


def require(module: str, purpose: str, extra: str = "llm") -> Any:
    try:
        return importlib.import_module(module)
    except (ImportError, OSError, RuntimeError) as error:
        is_absent = isinstance(error, ModuleNotFoundError)
        cause = "" if is_absent else f", which does not load ({' '.join(str(error).split())})"
        raise MissingPackageError(
            f"{purpose} needs the {module} package{cause}: install trueno's {extra} extra"
        ) from error
