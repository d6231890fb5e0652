"""The kernels that are written once and printed for each backend.

`core/expr.py` has their arithmetic, `kernel.py` their few statements, and `printers.py` the
languages. `generate.py` writes the kernel of any op that has an `element` or a `term`.
"""
