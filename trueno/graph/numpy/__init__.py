"""NumPy's functions on handles, written as ops. Importing a module enters it in the table."""

from trueno.graph.numpy import (
    derived,
    indexing,
    layout,
    ordering,
    products,
    reductions,
    signals,
    ufuncs,
)

__all__ = [
    "derived",
    "indexing",
    "layout",
    "ordering",
    "products",
    "reductions",
    "signals",
    "ufuncs",
]
