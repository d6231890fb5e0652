"""Where trueno keeps what it derives, and how it writes files."""

import filecmp
import os
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from trueno.core.errors import FileAccessError, MissingFileError, TruenoError

# Seconds between tries to replace a file that is open. A virus scanner lets go within a second.
_PAUSES = (0.05, 0.25, 0.7)


def cache_directory() -> Path:
    """`TRUENO_CACHE`, or `trueno` in the user's cache folder. It may not exist yet."""
    if chosen := os.environ.get("TRUENO_CACHE"):
        return Path(chosen).expanduser()
    root = os.environ.get("XDG_CACHE_HOME") or os.environ.get("LOCALAPPDATA") or "~/.cache"
    return Path(root).expanduser() / "trueno"


@contextmanager
def file_errors(action: str, path: str | os.PathLike[str]) -> Iterator[None]:
    """Turn an `OSError` into a `TruenoError` that reads "cannot ACTION PATH: cause"."""
    try:
        yield
    except TruenoError:
        raise
    except OSError as error:
        kind = MissingFileError if isinstance(error, FileNotFoundError) else FileAccessError
        raise kind(f"cannot {action} {path}: {error.strerror or error}") from error


@contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """Yield a temporary name beside `path`, and move it there if the block succeeds."""
    partial = path.parent / f".{path.name}.{uuid.uuid4().hex[:8]}.part"
    try:
        with file_errors("write", path):
            path.parent.mkdir(parents=True, exist_ok=True)
            yield partial
            _replace(partial, path)
    finally:
        with suppress(OSError):
            partial.unlink()


def _replace(new: Path, path: Path) -> None:
    """Windows refuses to replace a file that any process has open or mapped."""
    for pause in (0.0, *_PAUSES):
        time.sleep(pause)
        try:
            return os.replace(new, path)
        except PermissionError:
            if os.name != "nt" or not path.is_file():
                raise
        # Two processes that fill one cache make the same file, and the first may be using it.
        with suppress(OSError):
            if filecmp.cmp(new, path, shallow=False):
                return None
    raise FileAccessError(
        f"cannot replace {path}: it is read-only or in use; close the models and programs that "
        "have it open"
    )
