"""Sizes of memory, as people write and read them."""

import re

#: A bare letter is binary, as it is for Docker, and "gi" is how Kubernetes writes it.
_UNITS = {"": 1, "b": 1} | {
    f"{letter}{ending}": base**power
    for power, letter in enumerate("kmgt", start=1)
    for ending, base in (("", 1024), ("i", 1024), ("ib", 1024), ("b", 1000))
}


def parse_size(text: str) -> int | None:
    """The bytes that a text such as "6 GiB", "500MB" or "1.5g" stands for, if it is a size."""
    found = re.fullmatch(r"([0-9]{1,18}(?:\.[0-9]{1,9})?) *([a-z]*)", text.strip().lower())
    if found is None or found[2] not in _UNITS:
        return None
    return round(float(found[1]) * _UNITS[found[2]])


def size_text(nbytes: int) -> str:
    return f"{nbytes / 2**30:,.2f} GiB" if nbytes >= 2**30 else f"{nbytes / 2**20:,.1f} MiB"
