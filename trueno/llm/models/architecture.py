"""What the file of an architecture supplies."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from trueno.graph.handle import NodeId
from trueno.llm.files.reading import Settings
from trueno.llm.models.net import Net
from trueno.llm.models.translation import Keys, Tensors


@dataclass(frozen=True)
class Architecture:
    #: GGUF's name for it.
    name: str
    #: The logits. Its calls also declare the tensors that a file needs, and each layer's state.
    forward: Callable[[Net], NodeId]
    #: transformers' names for it, each with the values that its config.json may leave out.
    model_types: Mapping[str, Mapping[str, Any]]
    #: config.json in GGUF's terms. It refuses the settings that `forward` would get wrong.
    translate: Callable[[Settings], Keys]
    #: Changes a checkpoint's tensors, still under their own names, to GGUF's conventions.
    rearrange: Callable[[Tensors, Settings], None] = lambda tensors, config: None
    #: GGUF's names for the tensors that `names.py` lacks, or knows as something else.
    names: Mapping[str, str] = field(default_factory=dict)
    #: The model types that hold this one in `text_config`, beside encoders for other media.
    wrappers: tuple[str, ...] = ()
    #: Whether tokens see those after them, and `forward` gives a row for each text, not logits.
    encodes: bool = False
    #: Whether a file may end with one more block that is a draft head. See `HeadNet`.
    may_hold_head: bool = False
    #: For a draft head in a file of its own, the architecture whose tokens it guesses.
    drafts_for: str | None = None
    #: The oldest version of trueno's converter whose files lack nothing.
    converted_since: int = 2
    #: GGUF's other names for it. `translate` chooses one under the key `VARIANT`.
    variants: tuple[str, ...] = ()
    #: For a decoder that also comes as a reranker, the prompt around its {query} and {document}.
    rerank_template: str | None = None
