"""Compiled code on disk: a folder for each backend, of bounded size."""

import hashlib
import os
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from pathlib import Path

from trueno.core.errors import TruenoError
from trueno.core.files import atomic_path, cache_directory

#: Of one backend's folder. Past either, the files that were used longest ago are removed.
MOST_FILES = 4096
MOST_BYTES = 256 * 2**20
#: Listing a full folder takes as long as a compilation, so not every write does it.
_WRITES_BETWEEN_TRIMS = 64
_DIGEST_BYTES = hashlib.sha256().digest_size

_writes = count()


def cached_code(backend: str, identity: str, compile_code: Callable[[], bytes]) -> bytes:
    """What `compile_code` gives, which `identity` must determine completely.

    A file holds the code and then a digest, so one that is damaged or misnamed is made again.
    A cache that cannot be written only costs time.
    """
    name = hashlib.sha256(identity.encode()).hexdigest()[:32]
    path = cache_directory() / backend / name
    if (code := _read(path)) is not None:
        return code
    code = compile_code()
    with suppress(TruenoError), atomic_path(path) as partial:
        partial.write_bytes(code + _digest(path, code))
    if next(_writes) % _WRITES_BETWEEN_TRIMS == 0:
        _trim(path.parent)
    return code


def _digest(path: Path, code: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + code).digest()


def _read(path: Path) -> bytes | None:
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    code, digest = stored[:-_DIGEST_BYTES], stored[-_DIGEST_BYTES:]
    if digest != _digest(path, code):
        return None
    with suppress(OSError):
        os.utime(path)  # It now counts as recently used.
    return code


def _trim(folder: Path) -> None:
    # Another process may be trimming too. Then a later write finishes the work.
    with suppress(OSError):
        files = {path: path.stat() for path in folder.iterdir()}
        newest_first = sorted(files, key=lambda path: files[path].st_mtime_ns, reverse=True)
        total_bytes = 0
        for number, path in enumerate(newest_first):
            total_bytes += files[path].st_size
            if number >= MOST_FILES or total_bytes > MOST_BYTES:
                path.unlink()
