"""Kernels for the GPU backends: the IR and its printers, templates, tiles, and lowering."""
