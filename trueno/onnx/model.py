"""A model's graphs as plain records, in which a node is an op or the body of a function."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from trueno.onnx.elements import Element, Typed
from trueno.onnx.ops.table import Operator


@dataclass(eq=False)
class Node:
    kind: str
    name: str
    #: An empty name stands for one that is left out.
    inputs: list[str]
    outputs: list[str]
    #: An op, or a function's body for the inputs that it is given.
    meaning: Operator | Callable[[Sequence[Typed | None]], "Body"]
    version: int = 0
    attributes: dict[str, Any] = field(default_factory=dict)
    #: For each output, its element type, or the position of an input that has the same.
    elements: Sequence[Element | int | None] = ()
    #: Its results for inputs that are constants.
    folded: dict[Hashable, list[Typed]] = field(default_factory=dict)

    @cached_property
    def bodies(self) -> dict[str, "Body"]:
        return {name: x for name, x in self.attributes.items() if isinstance(x, Body)}

    @property
    def reads(self) -> list[str]:
        captured = (name for body in self.bodies.values() for name in body.captured)
        return [name for name in (*self.inputs, *captured) if name]

    def __str__(self) -> str:
        return f"{self.kind} node {self.name or next(filter(None, self.outputs), '')!r}"


@dataclass(eq=False)
class Body:
    inputs: list[str]
    outputs: list[str]
    constants: dict[str, Typed]
    nodes: list[Node]
    #: The outputs' element types, where they are declared.
    elements: Sequence[Element | None] = ()

    @cached_property
    def captured(self) -> list[str]:
        """The names that it reads from the graphs around it."""
        own, found = {"", *self.inputs, *self.constants}, []
        for node in self.nodes:
            found += [name for name in node.reads if name not in own]
            own.update(node.outputs)
        return list(dict.fromkeys(found + [name for name in self.outputs if name not in own]))

    @cached_property
    def steps(self) -> list[tuple[Node, set[str]]]:
        """The nodes that an output needs, each with the names that no later one reads."""
        needed, steps = set(self.outputs) - {""}, []
        for node in reversed(self.nodes):
            if not needed.isdisjoint(node.outputs):
                steps.append((node, {*node.reads, *node.outputs} - needed))
                needed.update(node.reads)
        return steps[::-1]
