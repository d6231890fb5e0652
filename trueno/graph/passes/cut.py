"""Cuts a graph into segments that each run in one place, such as a device.

An op runs where its weights or its state lie. Between two such ops in different places, the graph
is cut where the fewest bytes have to cross. Segments keep the order in which ops were written.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby, pairwise
from typing import Generic, TypeVar

from trueno.graph.node import TensorNode, runs
from trueno.graph.passes.steps import Steps, prune

Place = TypeVar("Place", bound=Hashable)


@dataclass
class Segment(Generic[Place]):
    """A graph of its own. The two tables lead from indices of the whole graph to its indices."""

    place: Place
    nodes: list[TensorNode] = field(default_factory=list)
    #: Its leaves: those of the whole graph that it reads, and values that earlier segments made.
    takes: dict[int, int] = field(default_factory=dict)
    #: The values that it makes for later segments, or as outputs of the whole graph.
    gives: dict[int, int] = field(default_factory=dict)


def cut(
    nodes: Sequence[TensorNode],
    outputs: Mapping[str, int],
    place_of: Callable[[TensorNode], Place | None],
    default: Place,
) -> list[Segment[Place]]:
    """`place_of` says where a leaf lies, or None if it can be had anywhere, as inputs can."""
    ops = [node for node in prune(Steps(list(nodes), dict(outputs))).nodes if not node.is_leaf]
    readers: dict[int, list[int]] = defaultdict(list)
    for op in ops:
        for index in op.inputs:
            readers[index].append(op.index)
    anchors = [_anchor(op, nodes, place_of) for op in ops]
    places = _places(ops, anchors, readers, default)

    segments = []
    for place, group in groupby(ops, key=lambda op: places[op.index]):
        members = list(group)
        inside = {op.index for op in members}
        wanted = {op.index for op in members if not inside.issuperset(readers[op.index])}
        wanted |= inside.intersection(outputs.values())
        segments.append(_segment(place, members, nodes, wanted))
    for index in dict.fromkeys(outputs.values()):
        if nodes[index].is_leaf:
            leaf = nodes[index]
            own = {index: 0}
            segments.append(Segment(place_of(leaf) or default, [replace(leaf, index=0)], own, own))
    return segments


def _anchor(
    op: TensorNode, nodes: Sequence[TensorNode], place_of: Callable[[TensorNode], Place | None]
) -> Place | None:
    """Where the op has to run: with the state that it writes, or else with its largest leaf."""
    written = [op.inputs[position] for position in op.operation.writes]
    placed = [nodes[i] for i in written or op.inputs if nodes[i].is_leaf]
    placed = [leaf for leaf in placed if place_of(leaf) is not None]
    return place_of(max(placed, key=lambda leaf: leaf.size)) if placed else None


def _places(
    ops: Sequence[TensorNode],
    anchors: Sequence[Place | None],
    readers: Mapping[int, Sequence[int]],
    default: Place,
) -> dict[int, Place]:
    """By the index of each op."""
    anchored = [turn for turn, anchor in enumerate(anchors) if anchor is not None]
    # To begin with, every op goes with the next that has an anchor, or else with the last.
    places: dict[int, Place] = {}
    current = next((anchor for anchor in reversed(anchors) if anchor is not None), default)
    for op, anchor in zip(reversed(ops), reversed(anchors), strict=True):
        current = places[op.index] = current if anchor is None else anchor

    by_index = {op.index: op for op in ops}
    for first, last in pairwise(anchored):
        here, there = places[ops[first].index], places[ops[last].index]
        if here == there:
            continue
        stretch = ops[first : last + 1]
        touched = {index for op in stretch for index in (op.index, *op.inputs)}
        values = [by_index[index] for index in touched if index in by_index]
        # Move one op after another across the cut. An op stays with its further results.
        crossing = {}
        for turn in range(first + 1, last + 1):
            places[ops[turn - 1].index] = here
            if runs(ops[turn]):
                crossing[turn] = _crossing(values, readers, places)
        for op in ops[min(crossing, key=crossing.__getitem__) : last]:
            places[op.index] = there
    return places


def _crossing(
    values: Sequence[TensorNode], readers: Mapping[int, Sequence[int]], places: Mapping[int, Place]
) -> int:
    """How many of their elements would leave the place that makes them."""
    total = 0
    for value in values:
        elsewhere = {places[reader] for reader in readers[value.index]} - {places[value.index]}
        total += value.size * len(elsewhere)
    return total


def _segment(
    place: Place, ops: Sequence[TensorNode], nodes: Sequence[TensorNode], wanted: set[int]
) -> Segment[Place]:
    """It is numbered from 0, so that no later pass has to go through the whole graph."""
    segment = Segment(place)
    inside = {op.index for op in ops}
    for index in dict.fromkeys(i for op in ops for i in op.inputs if i not in inside):
        source = nodes[index]
        own = segment.takes[index] = len(segment.nodes)
        leaf = TensorNode(
            own, shape=source.shape, dtype=source.dtype, name=source.name, value=source.value
        )
        segment.nodes.append(leaf)
    numbers = segment.takes | {op.index: n for n, op in enumerate(ops, start=len(segment.nodes))}
    for op in ops:
        inputs = tuple(numbers[index] for index in op.inputs)
        further = tuple(numbers[index] for index in op.further_results)
        segment.nodes.append(
            replace(op, index=numbers[op.index], inputs=inputs, further_results=further)
        )
    segment.gives = {index: numbers[index] for index in sorted(wanted)}
    return segment
