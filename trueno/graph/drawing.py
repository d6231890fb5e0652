"""A graph as Mermaid text."""

import re
from collections.abc import Mapping, Sequence
from typing import Self

from trueno.core.symbols import current
from trueno.graph.node import TensorNode


class Drawing(str):
    """Mermaid source. A notebook shows it as a diagram."""

    @classmethod
    def of(cls, nodes: Sequence[TensorNode], outputs: Mapping[str, int]) -> Self:
        # A fused node also produces the values of the nodes that it replaced.
        producer = {
            index: node.index for node in nodes if node.fused for index in node.fused.results
        }
        lines = ["flowchart TD"]
        for node in nodes:
            shape = str(list(map(current, node.shape)))
            text = f'"{_escape(node.label)}<br/>{node.dtype} {_escape(shape)}"'
            lines.append(f"n{node.index}([{text}])" if node.is_leaf else f"n{node.index}[{text}]")
            lines += [f"n{producer.get(index, index)} --> n{node.index}" for index in node.reads]
        for number, (name, index) in enumerate(outputs.items()):
            lines.append(f'n{producer.get(index, index)} --> out{number}[/"{_escape(name)}"/]')
        return cls("\n    ".join(lines))

    @property
    def markdown(self) -> str:
        return f"```mermaid\n{self}\n```"

    def _repr_markdown_(self) -> str:
        return self.markdown


def _escape(text: str) -> str:
    return re.sub(r"[^\w .,+\[\]-]", lambda match: f"#{ord(match[0])};", text)
