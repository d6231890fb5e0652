"""NumPy's functions on handles, written as ops. Importing a module enters it in the table."""

from trueno.graph.numpy import indexing, layout, products, reductions, ufuncs

__all__ = ["indexing", "layout", "products", "reductions", "ufuncs"]
