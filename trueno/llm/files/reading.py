"""What the readers of model files share: memory mapping, and checks on values from a file."""

import mmap
import os
import reprlib
import stat
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trueno.core.errors import (
    FileAccessError,
    InvalidValueError,
    MissingFileError,
    UnsupportedError,
)
from trueno.core.files import file_errors

_FLOAT32_MAX = 3.4e38

_brief = reprlib.Repr()
_brief.maxstring = 80
quoted = _brief.repr  # Whatever a file holds, a message that quotes it stays one short line.


@contextmanager
def blaming(source: str | os.PathLike[str]) -> Iterator[None]:
    """Start the message of any complaint about content with the file that it concerns."""
    try:
        yield
    except InvalidValueError as error:
        raise type(error)(f"{source}: {error}") from None


def name_failed_download(start: bytes) -> None:
    """Raise if a file's first bytes are those of something that often arrives in its place."""
    if start.startswith(b"version https://git-lfs"):
        raise InvalidValueError("this is a Git LFS pointer, not the file; run `git lfs pull`")
    if b"<html" in start.lower() or b"<!doctype" in start.lower():
        raise InvalidValueError("this is an HTML page; download the raw file instead")


def map_file(path: Path) -> mmap.mmap:
    with file_errors("read", path):
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):  # Opening a pipe would block.
            raise FileAccessError(f"cannot read {path}: it is not a regular file")
        if not status.st_size:
            raise InvalidValueError(f"{path}: the file is empty")
        with path.open("rb") as stream:
            return mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)


def release_pages(content: mmap.mmap, start: int, size: int) -> None:
    """Drop part of a mapping from this process's memory, where the system can."""
    if sys.platform != "win32":
        lead = start % mmap.PAGESIZE
        with suppress(OSError):  # It is only advice, and locked pages refuse it.
            content.madvise(mmap.MADV_DONTNEED, start - lead, size + lead)


@dataclass(frozen=True)
class Settings:
    """Checked access to the keys under one prefix. A key with no default is required."""

    values: Mapping[str, Any]
    prefix: str = ""
    #: Inside `gathering`, where refusals wait so that the user learns of all at once.
    refusals: list[str] | None = None

    def get(self, key: str, default: Any = None) -> Any:
        value = self.values.get(self.prefix + key)
        return default if value is None else value

    def count(self, key: str, default: int | None = None) -> int:
        value = self.get(key, default)
        if type(value) is not int or not 0 < value < 2**32:
            raise self._invalid(key, "a positive whole number")
        return value

    def number(self, key: str, default: float | None = None, above: float = 0) -> float:
        value = self.get(key, default)
        if type(value) not in (int, float) or not above < value < _FLOAT32_MAX:
            raise self._invalid(key, f"a finite number above {above}")
        return float(value)

    def count_or_zero(self, key: str) -> int:
        """For a part that a model may lack, which files say with a zero or with nothing."""
        return 0 if self.get(key, 0) == 0 else self.count(key)

    def number_or_none(self, key: str, default: float | None = None) -> float | None:
        """Zero switches the setting off."""
        return None if self.get(key, default or 0) == 0 else self.number(key, default)

    def refuse(self, reason: str) -> None:
        if self.refusals is None:
            raise UnsupportedError(reason)
        if reason not in self.refusals:
            self.refusals.append(reason)

    def insist(self, key: str, supported: object, otherwise: str) -> None:
        """Refuse any value but the `supported` one, naming the feature that it stands for."""
        if (value := self.get(key, supported)) != supported:
            self.refuse(
                f"{otherwise} is not supported: "
                f"{self.prefix}{key} is {quoted(value)}, not {supported!r}"
            )

    def _invalid(self, key: str, expected: str) -> InvalidValueError:
        if (value := self.get(key)) is None:
            return InvalidValueError(f"{self.prefix}{key} is missing")
        return InvalidValueError(f"{self.prefix}{key} is {quoted(value)}, not {expected}")


class Refusals(UnsupportedError):
    """Each of its `args` is a reason."""

    def __str__(self) -> str:
        return "; ".join(self.args)


@contextmanager
def gathering() -> Iterator[list[str]]:
    """Raise the refusals that are put in the list as one error, ahead of any that they caused."""
    refusals: list[str] = []
    try:
        yield refusals
    except UnsupportedError as error:
        refusals += error.args
    except (InvalidValueError, MissingFileError):
        if not refusals:
            raise
    if refusals:
        raise Refusals(*refusals)
