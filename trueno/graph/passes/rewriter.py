"""What the rules of fusion work on."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from trueno.graph.node import TensorNode, runs
from trueno.graph.op import Op


@dataclass(frozen=True)
class Norm:
    """An RMS norm that is applied while its input is loaded."""

    gamma: int
    eps: float


class Rewriter:
    """A merged node keeps the index and the place of one that it replaces, so users stay valid."""

    def __init__(
        self,
        nodes: Sequence[TensorNode],
        outputs: Collection[int],
        supports: Callable[[type[Op]], bool],
    ) -> None:
        self.nodes = {node.index: node for node in nodes}
        self.outputs = set(outputs)
        self.supports = supports
        self.users: dict[int, set[int]] = defaultdict(set)
        for node in nodes:
            self._link(node)
        self.shapes = {node.index: node.shape for node in nodes}
        self.dtypes = {node.index: node.dtype for node in nodes}
        self._places = {node.index: -1 if node.is_leaf else n for n, node in enumerate(nodes)}

    def place(self, index: int) -> int:
        """Its turn in the order of running, which indices do not follow. Leaves come first."""
        return self._places[index]

    def is_before(self, a: int, b: int) -> bool:
        return self._places[a] < self._places[b]

    def candidates(self) -> Iterator[TensorNode]:
        for index in list(self.nodes):
            if node := self.fusable(index):
                yield node

    def fusable(self, index: int) -> TensorNode | None:
        node = self.nodes.get(index)
        return (
            node
            if node and runs(node) and node.size and self.supports(type(node.operation))
            else None
        )

    def private(self, index: int, user: TensorNode, record: type[Op] = Op) -> TensorNode | None:
        """The node at `index`, if it is an op of `record` that `user` alone reads."""
        node = self.fusable(index)
        alone = self.users[index] == {user.index} and index not in self.outputs
        return node if node and alone and isinstance(node.operation, record) else None

    def merge(self, node: TensorNode, absorbed: Sequence[TensorNode], **changes: Any) -> None:
        for old in (node, *absorbed):
            for index in old.reads:
                self.users[index].discard(old.index)
        for old in absorbed:
            del self.nodes[old.index]
        self.nodes[node.index] = replace(node, **changes)
        self._link(self.nodes[node.index])

    def _link(self, node: TensorNode) -> None:
        for index in node.reads:
            self.users[index].add(node.index)
