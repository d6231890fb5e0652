"""Joins to a model's file the draft head that is published beside it."""

import copy
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from trueno.core.errors import InvalidValueError, TruenoError
from trueno.llm.files.gguf_file import GgufFile
from trueno.llm.files.reading import Settings, blaming, quoted
from trueno.llm.models.catalog import ARCHITECTURES
from trueno.llm.models.net import depth_of
from trueno.llm.models.network import DRAFT_ARCHITECTURE, DRAFT_PREFIX, Network


def with_head(model: GgufFile, head: GgufFile) -> GgufFile:
    """Both as one file. A head that does not fit the model is refused."""
    own, other = (str(file.metadata.get("general.architecture")) for file in (model, head))
    joined = copy.copy(model)
    with blaming(head.path):
        if other == own:
            # llama.cpp can write the head's block apart, with copies of the embedding and output.
            depth = depth_of(Settings(model.metadata, f"{own}."))
            joined.metadata |= {f"{own}.block_count": depth + 1, f"{own}.nextn_predict_layers": 1}
            joined.adopt(head, [name for name in head.tensors if name.startswith(f"blk.{depth}.")])
        elif other in ARCHITECTURES and ARCHITECTURES[other].drafts_for == own:
            joined.metadata |= {k: v for k, v in head.metadata.items() if k.startswith(f"{other}.")}
            joined.metadata[DRAFT_ARCHITECTURE] = other
            joined.adopt(head, head.tensors, DRAFT_PREFIX)
        else:
            raise InvalidValueError(f"this is {quoted(other)}, not a draft head for {own}")
        if Network(joined).head is None:
            raise InvalidValueError("this holds no draft head for the model")
    return joined


def with_first_fitting_head(model: GgufFile, candidates: Iterable[Path]) -> GgufFile:
    """A folder may hold other models' heads too. The model stays as it is if none fits."""
    for path in candidates:
        with suppress(TruenoError):
            if Network(model).head is not None:
                break
            return with_head(model, GgufFile.open(path))
    return model
