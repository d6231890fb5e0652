"""Imports the packages of an extra when they are first needed."""

import importlib
from typing import Any

from trueno.core.errors import MissingPackageError


def require(module: str, purpose: str, extra: str = "llm") -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingPackageError(
            f"{purpose} needs the {module} package: install trueno's {extra} extra"
        ) from error
