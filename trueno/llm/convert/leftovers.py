"""Removes the gigabytes that a killed conversion leaves under `atomic_path`'s temporary name."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

if sys.platform != "win32":
    import fcntl

_PARTIAL_MODELS = ".*.gguf." + "[0-9a-f]" * 8 + ".part"
#: A writer creates its file and then locks it. This is far longer than it takes between the two.
_SECONDS_TO_LOCK = 60


@contextmanager
def writing(partial: Path) -> Iterator[None]:
    """Mark `partial` as in use, and remove those beside it that nobody is writing."""
    for other in partial.parent.glob(_PARTIAL_MODELS):
        with suppress(OSError):
            _remove_unless_in_use(other)
    with partial.open("wb") as stream:
        with suppress(OSError):  # Where there are no locks, nothing is removed either.
            _lock(stream)
        yield


def _remove_unless_in_use(path: Path) -> None:
    status = path.stat()
    if status.st_size or time.time() - status.st_mtime > _SECONDS_TO_LOCK:
        with path.open("ab") as stream:
            _lock(stream)
        path.unlink()


def _lock(stream: IO[bytes]) -> None:
    """The lock ends with its process. Windows needs none: it never deletes an open file."""
    if sys.platform != "win32":
        fcntl.flock(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
