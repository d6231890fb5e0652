"""Which element types a device computes in."""

from collections.abc import Iterable

from trueno.core.dtypes import BASIC_TYPES, WIDE_TYPES
from trueno.core.errors import UnsupportedError
from trueno.graph.node import TensorNode
from trueno.runtime.executor import HasExecutor, executor_of


def types_on(device: HasExecutor) -> frozenset[str]:
    """In WGSL the wide ones are optional, so they are among the paths that an adapter proves."""
    driver = executor_of(device).driver
    if driver.language == "wgsl":
        return BASIC_TYPES | (WIDE_TYPES & driver.features)
    return BASIC_TYPES | WIDE_TYPES


def check_types(device: HasExecutor, nodes: Iterable[TensorNode]) -> None:
    lacking = WIDE_TYPES - types_on(device)
    for node in nodes:
        if node.dtype in lacking:
            name = executor_of(device).driver.info.name
            raise UnsupportedError(f"{name} has no {node.dtype}, which {node!r} needs")
