"""How one checkpoint becomes a GGUF file, as far as its settings tell without its weights."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from trueno.llm.files.tensors import Tensor
from trueno.quant.host import Shape


@dataclass(frozen=True)
class Recipe:
    #: All of the file's keys, in full. A value of None leaves its key out.
    metadata: dict[str, Any]
    #: The tensors that the file will hold at least.
    shapes: dict[str, Shape]
    #: Takes the checkpoint's tensors, and gives the file's, renamed and checked. If they
    #: include a draft head, it adds that to the `metadata`.
    arrange: Callable[[dict[str, Tensor]], dict[str, Tensor]]
    #: The formats of those that the checkpoint holds packed already.
    packed: dict[str, str] = field(default_factory=dict)
