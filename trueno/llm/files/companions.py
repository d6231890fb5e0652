"""Tells a model's GGUF file from those that are published beside it."""

import re
from collections.abc import Callable, Iterable, Mapping
from difflib import SequenceMatcher
from pathlib import Path, PurePosixPath
from typing import Any

from trueno.core.errors import InvalidValueError
from trueno.core.files import file_errors
from trueno.llm.files.gguf_file import split_names

# A draft head's name starts with its kind, or its folder is named so. In the middle of a name,
# "MTP" marks a whole model that has kept its head.
_DRAFT_HEAD = re.compile(r"(^|/)(mtp|eagle3|dflash|dspark)(/|[-_][^/]*$)", re.IGNORECASE)
#: The kind that is trained with its model, which is the one that trueno runs.
_OWN_HEAD = re.compile(r"(^|/)mtp(/|[-_][^/]*$)", re.IGNORECASE)
_PROJECTOR_FILE = re.compile(r"(?!\.).*mmproj.*\.gguf", re.IGNORECASE)
# "UD-" marks Unsloth's own mix of a type.
_GGUF_TYPE = re.compile(
    r"(?<![a-z0-9])(?:UD-)?(?:[it]?q\d\w*|(?:mx|nv)fp4\w*|b?f16|fp(?:8|16|32)|f32)(?![a-z0-9])",
    re.IGNORECASE,
)
_OTHER_COMPANION = re.compile(r"mmproj|^imatrix|imatrix\.gguf$|^\.", re.IGNORECASE)

_PROJECTOR = "a projector, which encodes images or sound for a model"
_DRAFTER = "a draft head, which guesses a model's next tokens"
#: What a file is, by its `general.type` or its `general.architecture`.
_KINDS = {
    "mmproj": _PROJECTOR,
    "clip": _PROJECTOR,
    "adapter": "an adapter, which changes a model's weights",
    "imatrix": "an importance matrix, which guides the quantizing of a model",
    **dict.fromkeys(("gemma4-assistant", "eagle3", "dflash"), _DRAFTER),
}


def gguf_models(names: Iterable[str]) -> list[str]:
    """Those of a listing's files that hold a model, or a part of one, going by their names."""
    return [
        name
        for name in names
        if name.lower().endswith(".gguf")
        and not _DRAFT_HEAD.search(name)
        and not _OTHER_COMPANION.search(PurePosixPath(name).name)
    ]


def draft_heads(names: Iterable[str], model: str) -> list[str]:
    """Those of a listing's files that may be the draft head of `model`, the likeliest first."""
    heads = [name for name in names if name.lower().endswith(".gguf") and _OWN_HEAD.search(name)]

    def likeness(name: str) -> float:
        return SequenceMatcher(None, PurePosixPath(name).name, PurePosixPath(model).name).ratio()

    return sorted(heads, key=likeness, reverse=True)


def draft_heads_beside(model: Path) -> list[Path]:
    return _beside(model, draft_heads)


def _beside(model: Path, choose: Callable[[Iterable[str], str], list[str]]) -> list[Path]:
    """A model in a folder named for its type has them in the folder above."""
    is_in_own_folder = model.parent.name.lower() in model.name.lower()
    root = model.parent.parent if is_in_own_folder else model.parent
    paths = [
        path
        for folder in {model.parent, root}
        for pattern in ("*.gguf", "[Mm][Tt][Pp]/*.gguf")
        for path in folder.glob(pattern)
    ]
    names = (path.relative_to(root).as_posix() for path in paths)
    return [root / name for name in choose(sorted(names), model.name)]


def projector_name(model: Path) -> Path:
    """Where trueno writes the projector of a model that it converts."""
    return model.with_name(f"mmproj-{model.name}")


def projectors(names: Iterable[str], model: str) -> list[str]:
    """Those of a listing's files that may be the projector of `model`, the likeliest first.

    Several models may share a folder, so one that is named for another model is left out.
    """

    def rank(name: str) -> tuple[bool, bool, bool, str]:
        is_own, kind = PurePosixPath(name).name == f"mmproj-{model}", gguf_type(name)
        return not is_own, not _bare_name(name), kind not in ("F16", "BF16"), name

    found = [name for name in names if _PROJECTOR_FILE.fullmatch(PurePosixPath(name).name)]
    return sorted((n for n in found if _bare_name(model).startswith(_bare_name(n))), key=rank)


def projectors_beside(model: Path) -> list[Path]:
    return _beside(model, projectors)


def gguf_type(name: str) -> str | None:
    """Q4_K_M for "model-q4_k_m-00001-of-00002.gguf"."""
    types: list[str] = _GGUF_TYPE.findall(name)
    return types[-1].upper() if types else None


def _bare_name(name: str) -> str:
    """The letters and digits that say which model a file belongs to."""
    stem = _GGUF_TYPE.sub("", PurePosixPath(name).stem).lower()
    return re.sub(r"mmproj|model|[^a-z0-9]", "", stem)


def gguf_model_in(folder: Path) -> Path | None:
    """The folder's GGUF model, if it has one."""
    with file_errors("read", folder):
        names = gguf_models(path.name for path in folder.iterdir())
    models = sorted({split_names(name)[0] for name in names})
    if len(models) > 1:
        raise InvalidValueError(f"{folder} holds several models; name one of {', '.join(models)}")
    return folder / models[0] if models else None


def check_is_model(metadata: Mapping[str, Any]) -> None:
    """Say what a file is, if it is of no use alone."""
    for key in ("general.type", "general.architecture"):
        if kind := _KINDS.get(str(metadata.get(key))):
            raise InvalidValueError(f"this is {kind}; load the model that it belongs to")
    if "general.architecture" not in metadata:
        raise InvalidValueError("general.architecture is missing")
