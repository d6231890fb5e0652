"""ONNX models and PyTorch modules, run as trueno's own ops on any of its devices."""

import os
from functools import partial
from typing import Any

from trueno.core.errors import UnsupportedError
from trueno.core.optional import require
from trueno.onnx.network import Network, TensorInfo
from trueno.onnx.pytorch import Export
from trueno.runtime.device import Device

__all__ = ["Network", "TensorInfo", "from_torch", "load"]


def load(
    source: str | os.PathLike[str] | bytes | Any,
    device: Device | None = None,
    *,
    float32: bool = False,
) -> Network:
    """Read a model from a path, bytes, a `ModelProto`, or "org/repo/file.onnx" on the hub.

    If it has ops that trueno lacks, the error names them all. With `float32`, float64 is
    computed in float32.
    """
    newest = require("onnx", "loading an ONNX model", "onnx").defs.onnx_opset_version()
    from trueno.onnx.files import ModelFile
    from trueno.onnx.reading import ModelReader, opsets_of
    from trueno.onnx.tracing import trace_model

    file = ModelFile(source)
    reader, graph = ModelReader(file, opsets_of(file.model.opset_import)), file.model.graph
    if (opset := reader.opsets.get("", 0)) > newest:
        raise UnsupportedError(
            f"{file.name} has opset {opset}, but the onnx package ends at {newest}: upgrade it"
        )
    reader.foresee_functions()
    body = reader.graph(graph)
    inputs = [reader.declared(x) for x in graph.input if x.name in body.inputs]
    outputs = [reader.declared(x) for x in graph.output]
    reader.refuse_what_lacks()
    if body.captured:
        raise file.damaged(f"it reads {body.captured[0]!r} before anything makes it")
    build = partial(trace_model, body, inputs, file.stored_values)
    return Network(device, inputs, outputs, build, float32)


def from_torch(
    module: Any,
    example_inputs: Any,
    device: Device | None = None,
    dynamic_shapes: Any = None,
    *,
    float32: bool = False,
) -> Network:
    """Export a PyTorch module, as it is in `eval` mode, and load that.

    `example_inputs` is a tensor, a tuple of arguments, or a dict of keyword arguments. The inputs
    are named as in `forward`. `dynamic_shapes` is that of `torch.export.export`.

    The network is run on the examples, and a result that is not the module's is an error.
    """
    export = Export(module, example_inputs, dynamic_shapes)
    network = load(export.model, device, float32=float32)
    export.compare_with(network)
    return network
