"""Tensor graphs and quantized language models on any GPU.

Importing this package loads no GPU package and opens no device.
"""

from trueno import llm, onnx, serve
from trueno._version import __version__
from trueno.backends.selection import adopt_device, list_devices, open_device
from trueno.batch import BufferId, GpuCommandBatch
from trueno.core.config import Config
from trueno.core.errors import QueueFullError, TruenoError
from trueno.graph.builder import ComputeGraph
from trueno.graph.custom import CustomOp, Kernel
from trueno.graph.dispatch import KernelDispatch, execute_graph
from trueno.graph.node import TensorNode
from trueno.graph.released import OpParams, TensorOp
from trueno.quant.array import QuantizedArray
from trueno.quant.quantize import quantize
from trueno.runtime.buffer import Buffer
from trueno.runtime.device import Device
from trueno.runtime.kv_cache import KvCache
from trueno.runtime.pipelines import PipelineCache
from trueno.runtime.plan import GraphExecResult
from trueno.runtime.program import Program
from trueno.runtime.recurrent_state import RecurrentState
from trueno.tracing.jit import jit

__all__ = [
    "Buffer",
    "BufferId",
    "ComputeGraph",
    "Config",
    "CustomOp",
    "Device",
    "GpuCommandBatch",
    "GraphExecResult",
    "Kernel",
    "KernelDispatch",
    "KvCache",
    "OpParams",
    "PipelineCache",
    "Program",
    "QuantizedArray",
    "QueueFullError",
    "RecurrentState",
    "TensorNode",
    "TensorOp",
    "TruenoError",
    "__version__",
    "adopt_device",
    "execute_graph",
    "jit",
    "list_devices",
    "llm",
    "onnx",
    "open_device",
    "quantize",
    "serve",
]
