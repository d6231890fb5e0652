"""What the families of methods stand on."""

from typing import Generic, TypeVar

from trueno.graph.graph import Graph
from trueno.graph.op import Op
from trueno.graph.value import Value

Id = TypeVar("Id", bound=Value)


class Builder(Generic[Id]):
    """A public face of a `Graph`."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph


def graph_of(builder: Builder[Id]) -> Graph:
    return builder._graph


def queue(builder: Builder[Id], operation: Op, *inputs: object) -> Id:
    result: Id = builder._graph.add(operation, inputs)
    return result
