"""What can be read off the user's functions."""

import sysconfig
import traceback
from types import CellType, CodeType
from typing import Any

from trueno.core.errors import TruenoError

_LIBRARIES = (*(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")), "<frozen")


def is_users(code: CodeType, names: dict[str, Any]) -> bool:
    package = str(names.get("__name__")).partition(".")[0]
    return package not in ("trueno", "numpy") and not code.co_filename.startswith(_LIBRARIES)


def written_function(value: Any) -> Any:
    """The function behind one that is jitted. Anything else as it is."""
    return getattr(value, "traced_function", value) if callable(value) else value


def names_in(code: CodeType) -> set[str]:
    """The globals and attributes that it names, also in the functions that it defines."""
    inner = (names_in(x) for x in code.co_consts if isinstance(x, CodeType))
    return set(code.co_names).union(*inner)


def content_of(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # It is assigned later.
        return None


def located(error: Exception) -> Exception:
    """trueno's own errors get the line of the user's code that led to them."""
    # NumPy answers an array that refuses to be a number with an error of its own.
    cause = error.__cause__ if isinstance(error.__cause__, TruenoError) else error
    frames = traceback.walk_tb(error.__traceback__)
    users = [(f.f_code, line) for f, line in frames if is_users(f.f_code, f.f_globals)]
    if not isinstance(cause, TruenoError) or not users:
        return error
    code, line = users[-1]
    return type(cause)(f"{place_in(code, line)}: {cause}").with_traceback(error.__traceback__)


def place_in(code: CodeType, line: int) -> str:
    return f"{code.co_filename}:{line}, in {code.co_name}"
