"""Turns whatever names a model into a GGUF file on this machine."""

import hashlib
import json
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from trueno.core.errors import FileAccessError, InvalidValueError
from trueno.core.files import atomic_path, cache_directory, file_errors
from trueno.llm.convert.mixes import file_type
from trueno.llm.convert.weights import (
    CONVERTER_VERSION,
    convert_folder,
    fetch_checkpoint,
    model_name,
)
from trueno.llm.files.checkpoint import DENSE_FILES, SETTINGS_FILES, weight_files
from trueno.llm.files.gguf_file import GgufFile
from trueno.llm.files.hub import Repository, Source, hub_name, local_path
from trueno.llm.models.catalog import architecture_named


def resolve_model(source: Source, quantize: str | None = None, progress: bool = False) -> Path:
    """The GGUF file for a path, a folder, "owner/name", "owner/name:Q4_K_M" or a hub address.

    A safetensors model is converted to the type `quantize` once, and cached.
    """
    kind, path = file_type(quantize), local_path(source)
    if path is not None and path.is_dir():
        return _converted(str(path.resolve()), _fingerprint(path), lambda: path, kind, progress)

    name, _, tag = hub_name(source).partition(":")
    if path is None and not tag:
        repository = Repository.find(name)
        return _converted(
            name,
            repository.revision,
            lambda: fetch_checkpoint(repository, progress),
            kind,
            progress,
        )

    if quantize is not None:
        raise InvalidValueError(
            f"quantize={quantize!r} applies to safetensors models, but {source} is a GGUF file"
        )
    if path is not None:
        return path
    repository = Repository.find(name)
    fetched = repository.fetch_gguf(tag, progress)
    repository.fetch_draft_head(fetched, progress)
    return fetched


def _converted(
    origin: str, revision: str, fetch: Callable[[], Path], kind: str, progress: bool
) -> Path:
    """One cached file per origin and type. A receipt beside it says what it was made from."""
    name = model_name(origin)
    path = cache_directory() / "models" / f"{name[:80]}-{_digest(origin)[:12]}-{kind}.gguf"
    receipt, made_from = receipt_of(path), [revision, CONVERTER_VERSION]
    version = _intact_version(path, receipt, revision)
    if version == CONVERTER_VERSION or (version and _is_still_complete(path, version)):
        return path
    try:
        convert_folder(fetch(), path, kind, name, progress)
    except FileAccessError as error:
        # An upgrade must not take a model away from someone who is offline.
        if version not in range(1, CONVERTER_VERSION):
            raise
        warnings.warn(f"using an earlier trueno's conversion of {origin}: {error}", stacklevel=2)
        return path
    with atomic_path(receipt) as partial:
        entry = {"made_from": made_from, "stamp": _stamp(path), "sha256": _file_digest(path)}
        partial.write_text(json.dumps(entry), "utf-8")
    return path


def receipt_of(converted: Path) -> Path:
    return converted.with_suffix(".json")


def _intact_version(path: Path, receipt: Path, revision: str) -> int | None:
    """That of the converter, if the file is whole and was made from this revision."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        entry = json.loads(receipt.read_bytes())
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


def _fingerprint(folder: Path) -> str:
    """Changes with the content of the settings, and with the size or time of the weights."""
    with file_errors("read", folder):
        settings = [folder / name for name in SETTINGS_FILES]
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
