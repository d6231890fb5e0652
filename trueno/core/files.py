"""Where trueno keeps what it derives, and how it writes files."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from trueno.core.errors import FileAccessError, MissingFileError, TruenoError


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
            os.replace(partial, path)
    finally:
        with suppress(OSError):
            partial.unlink()
