"""Turns whatever names a model into a GGUF file on this machine."""

import hashlib
import json
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from trueno.core.errors import FileAccessError, InvalidValueError
from trueno.core.files import atomic_path, cache_directory, file_errors
from trueno.llm.convert.mixes import file_type
from trueno.llm.convert.projectors import tower_of
from trueno.llm.convert.weights import (
    CONVERTER_VERSION,
    convert_folder,
    convert_tower,
    fetch_checkpoint,
    model_name,
)
from trueno.llm.files.checkpoint import DENSE_FILES, PROCESSOR_FILES, SETTINGS_FILES, weight_files
from trueno.llm.files.companions import projector_name
from trueno.llm.files.gguf_file import GgufFile
from trueno.llm.files.hub import Repository, Source, hub_name, local_path
from trueno.llm.models.catalog import architecture_named


def resolve_model(source: Source, quantize: str | None = None, progress: bool = False) -> Path:
    """The GGUF file for a path, a folder, "owner/name", "owner/name:Q4_K_M" or a hub address.

    A safetensors model is converted to the type `quantize` once, and cached.
    """
    kind, path = file_type(quantize), local_path(source)
    if path is not None and path.is_dir():
        revisions = _fingerprint(path), _fingerprint(path, PROCESSOR_FILES)
        local = _Checkpoint(str(path.resolve()), *revisions, lambda: path, lambda: path)
        return _converted(local, kind, progress)

    name, _, tag = hub_name(source).partition(":")
    if path is None and not tag:
        repository = Repository.find(name)
        config = partial(repository.fetch_files, ["config.json"], progress=False)
        fetch = partial(fetch_checkpoint, repository, progress)
        remote = _Checkpoint(name, repository.revision, repository.revision, config, fetch)
        return _converted(remote, kind, progress)

    if quantize is not None:
        raise InvalidValueError(
            f"quantize={quantize!r} applies to safetensors models, but {source} is a GGUF file"
        )
    if path is not None:
        return path
    repository = Repository.find(name)
    fetched = repository.fetch_gguf(tag, progress)
    repository.fetch_companions(fetched, progress)
    return fetched


class _Checkpoint(NamedTuple):
    origin: str
    #: Each changes with whatever the model's file, and the tower's, is made from.
    revision: str
    tower_revision: str
    #: Each gives its folder: with config.json at least, and with all files.
    fetch_config: Callable[[], Path]
    fetch: Callable[[], Path]


def _converted(checkpoint: _Checkpoint, kind: str, progress: bool) -> Path:
    """One cached file per origin and type. A receipt beside it says what it was made from."""
    origin, name = checkpoint.origin, model_name(checkpoint.origin)
    path = cache_directory() / "models" / f"{name[:80]}-{_digest(origin)[:12]}-{kind}.gguf"
    version = _intact_version(path, checkpoint.revision)
    if version != CONVERTER_VERSION and not (version and _is_still_complete(path, version)):
        try:
            convert_folder(checkpoint.fetch(), path, kind, name, progress)
        except FileAccessError as error:
            # An upgrade must not take a model away from someone who is offline.
            if version not in range(1, CONVERTER_VERSION):
                raise
            message = f"using an earlier trueno's conversion of {origin}: {error}"
            warnings.warn(message, stacklevel=2)
            return path
        _write_receipt(path, checkpoint.revision)

    projector = projector_name(path)
    if _intact_version(projector, checkpoint.tower_revision) != CONVERTER_VERSION:
        with suppress(FileAccessError):  # Text needs no tower.
            if tower_of(checkpoint.fetch_config()):
                convert_tower(checkpoint.fetch(), projector, kind, name, progress)
                if projector.exists():
                    _write_receipt(projector, checkpoint.tower_revision)
    return path


def _write_receipt(path: Path, revision: str) -> None:
    entry = {
        "made_from": [revision, CONVERTER_VERSION],
        "stamp": _stamp(path),
        "sha256": _file_digest(path),
    }
    with atomic_path(receipt_of(path)) as unfinished:
        unfinished.write_text(json.dumps(entry), "utf-8")


def receipt_of(converted: Path) -> Path:
    return converted.with_suffix(".json")


def _intact_version(path: Path, revision: str) -> int | None:
    """That of the converter, if the file is whole and was made from this revision."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        entry = json.loads(receipt_of(path).read_bytes())
        made_from, version = entry["made_from"]
        # Hashing gigabytes is slow, so it is kept for a file that was touched or copied since.
        if made_from == revision and (
            entry["stamp"] == _stamp(path) or entry["sha256"] == _file_digest(path)
        ):
            return int(version)
    return None


def _is_still_complete(path: Path, version: int) -> bool:
    """Whether an earlier converter wrote all that today's would."""
    if version > CONVERTER_VERSION:
        return False
    name = GgufFile.open(path).metadata.get("general.architecture")
    return version >= architecture_named(name).converted_since


def _fingerprint(folder: Path, further_settings: Sequence[str] = ()) -> str:
    """Changes with the content of the settings, and with the size or time of the weights."""
    with file_errors("read", folder):
        settings = [folder / name for name in (*SETTINGS_FILES, *further_settings)]
        weights = [folder / name for name in (*weight_files(folder), *DENSE_FILES)]
        marks: list[object] = [_file_digest(path) if path.exists() else None for path in settings]
        marks += [_stamp(path) for path in weights if path.exists()]
    return _digest(marks)


def _stamp(path: Path) -> list[int]:
    status = path.stat()
    return [status.st_size, status.st_mtime_ns]


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()


def _file_digest(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
