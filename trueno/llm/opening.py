"""Opens a model's file together with the files that go with it."""

from contextlib import suppress
from pathlib import Path

from trueno.core.errors import TruenoError
from trueno.llm.files.companions import draft_heads_beside
from trueno.llm.files.gguf_file import GgufFile
from trueno.llm.files.hub import Source, local_path
from trueno.llm.models.attaching import with_first_fitting_head, with_head
from trueno.llm.sources import resolve_model

#: Google publishes a model's draft head under the model's name with this ending.
_HEAD_ENDING = "-assistant"


def open_model(
    source: Source, quantize: str | None = None, progress: bool = False, draft: Source | None = None
) -> GgufFile:
    """The arguments are those of `load`. Without `draft`, a head that lies beside it is taken."""
    file = GgufFile.open(resolve_model(source, quantize, progress))
    if draft is not None:
        return with_head(file, GgufFile.open(resolve_model(draft, None, progress)))
    candidates = draft_heads_beside(file.path)
    if (folder := local_path(source)) and folder.is_dir():
        sibling = Path(f"{folder.resolve()}{_HEAD_ENDING}")
        if sibling.is_dir():
            with suppress(TruenoError):
                candidates.append(resolve_model(sibling, None, progress))
    return with_first_fitting_head(file, candidates)
