"""Names a model on the Hugging Face hub, and fetches its files into the hub client's own cache."""

import json
import os
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

from trueno.core.errors import FileAccessError, InvalidTypeError, MissingFileError, TruenoError
from trueno.core.files import atomic_path, cache_directory
from trueno.core.optional import require
from trueno.core.progress import is_watched
from trueno.llm.files.checkpoint import (
    DENSE_FILES,
    PROCESSOR_FILES,
    SETTINGS_FILES,
    WEIGHTS,
    WEIGHTS_INDEX,
    weight_files,
)
from trueno.llm.files.companions import (
    draft_heads,
    gguf_model_in,
    gguf_models,
    gguf_type,
    projectors,
)
from trueno.llm.files.gguf_file import split_names
from trueno.llm.files.gguf_header import Header, MoreNeeded, parse_header
from trueno.llm.files.pulled import find_pulled
from trueno.llm.files.reading import map_file

Source = str | os.PathLike[str]

_REVISION = r"refs(?:/|%2F)[\w.-]+(?:/|%2F)[\w.-]+|[\w.-]+"
_HUB_NAME = re.compile(
    rf"(?P<owner>\w[\w.-]*)/\w[\w.-]*(@(?:{_REVISION}))?(?P<tag>:[\w./-]+)?", re.ASCII
)
_HUB_PAGE = re.compile(
    r"(?:https?://)?(?:www\.)?(?:huggingface|hf)\.co/(?!datasets/|spaces/)"
    r"(?P<name>\w[\w.-]*/\w[\w.:-]*)"
    rf"(?:/(?P<view>tree|blob|resolve|raw)/(?P<revision>{_REVISION})/?(?P<path>[^?#]*))?"
    r"(?:.*[?&]show_file_info=(?P<shown>[^&#]+))?.*"
)
_TIMEOUT_SECONDS = 10
_FIRST_READ_BYTES = 1 << 22


def local_path(source: Source) -> Path | None:
    """The existing file or folder that `source` names, or None if it names a model on the hub.

    A folder that has a GGUF model and no safetensors one stands for that file, and so does the
    short name of a pulled model.
    """
    if not isinstance(source, str | os.PathLike):
        raise InvalidTypeError(f"a model is a path or a hub name, not {type(source).__name__}")
    path = Path(os.path.expanduser(source))
    if source and os.path.exists(path):
        if path.is_dir() and not any((path / name).exists() for name in (WEIGHTS, WEIGHTS_INDEX)):
            return gguf_model_in(path) or path
        return path
    if pulled := find_pulled(source):
        return pulled.path
    # Whatever looks more like a mistyped path never leaves the machine.
    if isinstance(source, str) and _HUB_PAGE.fullmatch(source.strip()):
        return None
    if not isinstance(source, str) or not (name := _HUB_NAME.fullmatch(source)):
        raise MissingFileError(f"no such file or folder: {os.fspath(source)!r}")
    if not name["tag"] and path.suffix.lower() in (".gguf", ".safetensors"):
        raise MissingFileError(f"no such file: {source!r}")
    if os.path.isdir(name["owner"]):
        raise MissingFileError(
            f"no such file or folder: {source!r} ({name['owner']} is a folder here, "
            "so this was not taken for a name on the hub)"
        )
    return None


def is_gguf(source: Source) -> bool:
    """Whether `source` is a GGUF file, and not a safetensors model that must be converted."""
    path = local_path(source)
    return not path.is_dir() if path else ":" in hub_name(source)


def hub_name(source: Source) -> str:
    """The address of a page or file on the hub as "owner/name@revision:file". Others stay."""
    if not (page := _HUB_PAGE.fullmatch(str(source).strip())):
        return str(source)
    revision = "" if page["revision"] in (None, "main") else f"@{unquote(page['revision'])}"
    path = unquote(page["shown"] or page["path"] or "").strip("/")
    # A folder holds the parts of one type of GGUF. A page of any other file stands for the model.
    is_tag = path.lower().endswith(".gguf") or (page["view"] == "tree" and path)
    return page["name"] + revision + (f":{path}" if is_tag else "")


@dataclass(frozen=True)
class Repository:
    """One revision of a model on the hub."""

    name: str
    revision: str
    files: list[str]

    @classmethod
    def find(cls, name: str) -> "Repository":
        """The newest revision, or the one after an "@"; offline, the one last seen."""
        record = cache_directory() / "hub" / f"{name.replace('/', '--')}.json"
        hub = require("huggingface_hub", f"fetching {name}")
        name, _, revision = name.partition("@")
        chosen = {"revision": unquote(revision)} if revision else {}
        try:
            with _hub_errors(name):
                info = hub.model_info(name, timeout=_TIMEOUT_SECONDS, **chosen)
        except FileAccessError:
            with suppress(OSError, ValueError, TypeError):
                return cls(name, *json.loads(record.read_bytes()))
            raise
        files = sorted(sibling.rfilename for sibling in info.siblings or [])
        # A cache that cannot be written costs only the use offline.
        with suppress(FileAccessError), atomic_path(record) as partial:
            partial.write_text(json.dumps([info.sha, files]), "utf-8")
        return cls(name, info.sha, files)

    def fetch_settings(self) -> Path:
        """Download all of the safetensors model but its weights, and return its folder."""
        if "config.json" not in self.files or not {WEIGHTS, WEIGHTS_INDEX} & set(self.files):
            raise MissingFileError(f"{self.name} has no safetensors model{self._gguf_advice()}")
        names = (*SETTINGS_FILES, *PROCESSOR_FILES, *DENSE_FILES)
        wanted = [name for name in names if name in self.files]
        settings = [self._fetch(name, False) for name in wanted]
        return settings[0].parent

    def fetch_weights(self, folder: Path, progress: bool) -> None:
        for name in [WEIGHTS] if WEIGHTS in self.files else weight_files(folder):
            self._fetch(name, progress)

    def fetch_files(self, names: Sequence[str], progress: bool) -> Path:
        """Download files of the repository's top folder, and return that."""
        for name in names:
            if name not in self.files:
                raise MissingFileError(f"{self.name} has no {name}")
        paths = [self._fetch(name, progress) for name in names]
        return paths[0].parent

    def fetch_gguf(self, tag: str, progress: bool) -> Path:
        """Download all parts of the GGUF model of one type or file name, and return the first."""
        parts = [self._fetch(name, progress) for name in self._gguf_parts(tag)]
        return parts[0]

    def fetch_companions(self, model: Path, progress: bool) -> None:
        """Download a GGUF model's draft head and projector, if it has any. Text needs neither."""
        for choose in (draft_heads, projectors):
            for name in choose(self.files, model.name)[:1]:
                with suppress(FileAccessError):
                    self._fetch(name, progress)

    def gguf_headers(self, tag: str) -> list[Header]:
        """Read only as much of each part as its header takes."""
        return [self._header(name) for name in self._gguf_parts(tag)]

    def _header(self, name: str) -> Header:
        hub = require("huggingface_hub", f"fetching {self.name}")
        cached = hub.try_to_load_from_cache(self.name, name, revision=self.revision)
        if isinstance(cached, str):
            return parse_header(map_file(Path(cached)))
        address, content = f"{self.name}@{self.revision}/{name}", b""
        with _hub_errors(f"{name} of {self.name}"), hub.HfFileSystem().open(address) as stream:
            while more := stream.read(max(len(content), _FIRST_READ_BYTES)):
                with suppress(MoreNeeded):
                    return parse_header(content := content + more, stream.size)
        return parse_header(content)

    def _gguf_parts(self, tag: str) -> list[str]:
        """A file's own name reaches any file, but a type only the models."""
        wanted = tag.upper()
        found = [name for name in self.files if wanted in (name.upper(), Path(name).name.upper())]
        found = [name for name in found if name.lower().endswith(".gguf")]
        types = {name: gguf_type(name) for name in gguf_models(self.files)}
        for kind in (wanted, f"UD-{wanted}", f"{wanted}_MOE"):
            found = found or [name for name in types if types[name] == kind]
        if not found:
            raise MissingFileError(f"{self.name} has no {tag} file{self._gguf_advice()}")
        # A repository may hold a model both whole and split; its shortest name is the plain one.
        return split_names(min(found, key=len))

    def _gguf_advice(self) -> str:
        tags = sorted({gguf_type(name) or Path(name).name for name in gguf_models(self.files)})
        return f"; use {self.name}:TYPE with one of {', '.join(tags)}" if tags else ""

    def _fetch(self, name: str, progress: bool) -> Path:
        hub = require("huggingface_hub", f"fetching {self.name}")
        with _hub_errors(f"{name} of {self.name}"), _progress_bars(progress and is_watched()):
            is_logged = progress and not is_watched()
            if is_logged and not hub.try_to_load_from_cache(
                self.name, name, revision=self.revision
            ):
                print(f"Downloading {name} of {self.name}", file=sys.stderr, flush=True)
            return Path(hub.hf_hub_download(self.name, name, revision=self.revision))


@contextmanager
def _progress_bars(shown: bool) -> Iterator[None]:
    """The hub client has only a global switch in the older versions that trueno supports."""
    switch = require("huggingface_hub.utils", "fetching a model")
    if shown or switch.are_progress_bars_disabled():
        yield
        return
    switch.disable_progress_bars()
    try:
        yield
    finally:
        switch.enable_progress_bars()


@contextmanager
def _hub_errors(what: str) -> Iterator[None]:
    try:
        yield
    except TruenoError:
        raise
    except Exception as error:  # Their classes depend on the version and its HTTP library.
        status = getattr(getattr(error, "response", None), "status_code", None)
        if status in (401, 403, 404):
            raise MissingFileError(
                f"{what} is neither a local path nor available on the hub (HTTP {status}); "
                "check the name, and set HF_TOKEN if the model is private or gated"
            ) from error
        cause = " ".join(str(error).split())[:200] or type(error).__name__
        raise FileAccessError(f"cannot fetch {what} from the hub: {cause}") from error
