"""`Part`: what a dispatcher is composed of."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import TypeAlias

from trueno.graph.node import TensorNode
from trueno.graph.op import Op
from trueno.runtime.recorder import Recorder

#: Takes `(node, out, *inputs)` as `Buffer`s. `out` is a tuple if the op has several results.
Lower: TypeAlias = Callable[..., None]


class Part(ABC):
    """Lowers one family of ops. It lasts for one recording, so it may remember what it made."""

    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder

    @abstractmethod
    def lowerings(self) -> Mapping[type[Op], Lower]:
        """By record. A node goes to the lowering of its own record, or else of its nearest base."""

    def supports(self, node: TensorNode) -> bool:
        """If not, the node goes on to that of a base, and is decomposed if none is left."""
        return True
