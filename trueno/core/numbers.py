"""Checks on the numbers that users pass, and rounding."""

import numbers
import operator
from typing import Any

from trueno.core.errors import InvalidTypeError
from trueno.core.symbols import Size


def real_number(name: str, value: Any) -> float:
    if getattr(value, "shape", None) == () and hasattr(type(value), "item"):
        value = value.item()
    if not isinstance(value, numbers.Real):
        raise InvalidTypeError(f"{name} must be a number, not {value!r}")
    return float(value)


def as_index(value: Any) -> Any:
    """As `operator.index`, but a size that is a symbol stays one."""
    return value if isinstance(value, Size) else operator.index(value)


def whole_number(name: str, value: Any) -> int:
    if not isinstance(value, numbers.Integral):
        raise InvalidTypeError(f"{name} must be a whole number, not {value!r}")
    whole: int = as_index(value)
    return whole


def check_fields(record: Any) -> None:
    """Make the fields of a frozen dataclass that are declared as numbers plain ones, or refuse."""
    for name, field in record.__dataclass_fields__.items():
        value = getattr(record, name)
        if field.type in (float, float | None) and (field.type is float or value is not None):
            object.__setattr__(record, name, real_number(name, value))
        elif field.type in (int, int | None) and (field.type is int or value is not None):
            object.__setattr__(record, name, whole_number(name, value))


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)
