"""`Steps`, which each pass takes and gives, and the pass that drops what nothing needs."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple

from trueno.graph.node import TensorNode


class Steps(NamedTuple):
    #: In the order of running. Each keeps the index that it was written with.
    nodes: list[TensorNode]
    outputs: dict[str, int]
    #: Nodes whose values still exist, but are made by the fused node that replaced them.
    absorbed: tuple[TensorNode, ...] = ()


def results_of(node: TensorNode) -> tuple[int, ...]:
    """The values that running it fills."""
    return (node.index, *node.further_results, *(node.fused.results if node.fused else ()))


def prune(steps: Steps) -> Steps:
    """The nodes that an output or a declared write depends on."""
    needed = set(steps.outputs.values())
    for node in reversed(steps.nodes):
        if node.has_side_effects or not needed.isdisjoint(results_of(node)):
            needed.update(results_of(node), node.reads)
    return Steps([node for node in steps.nodes if node.index in needed], steps.outputs)


def written(nodes: Iterable[TensorNode]) -> set[int]:
    """The values that some op changes, so that it matters when they are read."""
    return {n.inputs[at] for n in nodes if n.has_side_effects for at in n.operation.writes}


def _resolved(index: int, aliases: Mapping[int, int]) -> int:
    while index in aliases:
        index = aliases[index]
    return index


def renamed(node: TensorNode, aliases: Mapping[int, int]) -> TensorNode:
    inputs = tuple(_resolved(index, aliases) for index in node.inputs)
    return node if inputs == node.inputs else replace(node, inputs=inputs)


def renamed_outputs(outputs: Mapping[str, int], aliases: Mapping[int, int]) -> dict[str, int]:
    return {name: _resolved(index, aliases) for name, index in outputs.items()}
