"""Opens a model's file together with the files that go with it."""

import copy
from contextlib import suppress
from pathlib import Path

from trueno.core.errors import InvalidValueError, TruenoError
from trueno.llm.convert.adapters import PEFT_FILES, gguf_adapter, peft_adapter
from trueno.llm.files.companions import draft_heads_beside, projector_name, projectors_beside
from trueno.llm.files.gguf_file import GgufFile
from trueno.llm.files.hub import Repository, Source, hub_name, is_gguf, local_path
from trueno.llm.files.reading import Settings, blaming
from trueno.llm.files.tensors import packed_floats
from trueno.llm.models.attaching import with_first_fitting_head, with_head
from trueno.llm.models.network import Network, read_network
from trueno.llm.models.parameters import LORA_A, LORA_B
from trueno.llm.sources import resolve_model
from trueno.llm.vision.projector import NO_PROJECTOR, Projector

#: Google publishes a model's draft head under the model's name with this ending.
_HEAD_ENDING = "-assistant"


def open_model(
    source: Source,
    quantize: str | None = None,
    progress: bool = False,
    draft: Source | None = None,
    lora: Source | None = None,
) -> GgufFile:
    """The arguments are those of `load`. Without `draft`, a head that lies beside it is taken."""
    file = GgufFile.open(resolve_model(source, quantize, progress))
    if lora is not None:
        file = _with_adapter(file, lora, progress)
    if draft is not None:
        return with_head(file, GgufFile.open(resolve_model(draft, None, progress)))
    candidates = draft_heads_beside(file.path)
    if (folder := local_path(source)) and folder.is_dir():
        sibling = Path(f"{folder.resolve()}{_HEAD_ENDING}")
        if sibling.is_dir():
            with suppress(TruenoError):
                candidates.append(resolve_model(sibling, None, progress))
    return with_first_fitting_head(file, candidates)


def open_projector(
    source: Source | None, model: Path, network: Network, most_tokens: int | None, progress: bool
) -> Projector | str:
    """The one that is named, or else one beside the model that fits, or why there is none."""
    if source is not None:
        path = resolve_model(source, None, progress)
        if not is_gguf(source):
            path = projector_name(path)
        return Projector(GgufFile.open(path), network, most_tokens)
    problems = []
    for path in projectors_beside(model):
        try:
            return Projector(GgufFile.open(path), network, most_tokens)
        except TruenoError as error:
            problems.append(str(error).replace(str(path), path.name))
    return problems[0] if problems else NO_PROJECTOR


def _with_adapter(model: GgufFile, source: Source, progress: bool) -> GgufFile:
    """The model's tensors, and beside each matrix that is adapted its two factors."""
    architecture = read_network(model).architecture
    path = _adapter_path(source, progress)
    file = None if path.is_dir() else GgufFile.open(path)
    with blaming(f"the adapter {source}"):
        if file is None:
            settings = Settings(model.metadata, f"{architecture.name}.")
            matrices = peft_adapter(path, architecture, settings)
        else:
            matrices = gguf_adapter(file, architecture)
        if not matrices:
            raise InvalidValueError("it changes none of the model's matrices")
        joined = copy.copy(model)
        for name, factors in matrices.items():
            stem = name.removesuffix(".weight")
            joined.tensors[f"{stem}.{LORA_A}"] = packed_floats(factors.a)
            joined.tensors[f"{stem}.{LORA_B}"] = packed_floats(factors.b)
        with blaming(f"it does not fit {model.path.name}"):
            Network(joined)
    return joined


def _adapter_path(source: Source, progress: bool) -> Path:
    if path := local_path(source):
        return path.parent if path.name in PEFT_FILES else path
    name, _, tag = hub_name(source).partition(":")
    repository = Repository.find(name)
    return (
        repository.fetch_gguf(tag, progress)
        if tag
        else repository.fetch_files(PEFT_FILES, progress)
    )


def without_pooling(file: GgufFile) -> GgufFile:
    """The language model that an embedder or a reranker was made from."""
    plain = copy.copy(file)
    for key in file.metadata:
        if key.endswith((".pooling_type", ".trueno.pooling")):
            del plain.metadata[key]
    for name in file.tensors:
        if name.startswith(("cls.", "dense_")):
            del plain.tensors[name]
    return plain
