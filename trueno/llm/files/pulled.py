"""The models that `trueno pull` has put on this machine, each under a short name.

A name has a record of its own, so two pulls at once cannot lose each other's. A record only points
at a file, which lies in trueno's cache, in the hub client's, or wherever its owner keeps it.
"""

import json
import os
import re
import warnings
from dataclasses import asdict, dataclass
from pathlib import Path
from urllib.parse import quote

from trueno.core.errors import InvalidValueError, MissingFileError
from trueno.core.files import atomic_path, cache_directory, file_errors
from trueno.llm.files.gguf_file import split_names

_VERSION = 1
#: Without a slash, a name is never taken for one on the hub.
_NAME = re.compile(r"[a-z0-9][a-z0-9._:-]{0,99}")


@dataclass(frozen=True)
class PulledModel:
    name: str
    #: What was pulled: a name on the hub, or an absolute path.
    source: str
    quantize: str | None
    #: The GGUF file, or the first of its parts.
    file: str
    #: The format that holds most of its weights.
    format: str
    is_encoder: bool

    @property
    def path(self) -> Path:
        if not os.path.exists(self.file):
            raise MissingFileError(f"{self.name} has lost its file; run: trueno pull {self.name}")
        return Path(self.file)

    @property
    def parts(self) -> list[Path]:
        file = Path(self.file)
        return [file.with_name(name) for name in split_names(file.name)]

    def save(self) -> None:
        with atomic_path(_record_of(self.name)) as partial:
            partial.write_text(json.dumps({"version": _VERSION, **asdict(self)}), "utf-8")

    def forget(self) -> None:
        with file_errors("remove", record := _record_of(self.name)):
            record.unlink()


def checked_name(name: str) -> str:
    if not _NAME.fullmatch(name.lower()):
        raise InvalidValueError(
            f"{name!r} cannot name a model: use up to 100 letters, digits and the signs . _ : -"
        )
    return name.lower()


def find_pulled(name: object) -> PulledModel | None:
    """The model of that name, in any letter case."""
    if not isinstance(name, str) or not _NAME.fullmatch(name.lower()):
        return None
    return _read(_record_of(name.lower()))


def all_pulled() -> list[PulledModel]:
    found = map(_read, sorted((cache_directory() / "pulled").glob("*.json")))
    return [model for model in found if model]


def _record_of(name: str) -> Path:
    return cache_directory() / "pulled" / f"{quote(name)}.json"  # Windows allows no colon.


def _read(record: Path) -> PulledModel | None:
    try:
        fields = json.loads(record.read_bytes())
        del fields["version"]
        return PulledModel(**fields)
    except FileNotFoundError:
        return None
    except (OSError, ValueError, LookupError, TypeError):
        warnings.warn(f"{record} is damaged; pull that model again", stacklevel=2)
        return None
