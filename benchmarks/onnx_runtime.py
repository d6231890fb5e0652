"""Published ONNX networks, beside ONNX Runtime's WebGPU provider on the same adapter."""

import os
from collections.abc import Iterator, Sequence
from typing import Any

from tests.onnx.real import onnx_runtime, real_network
from trueno import Device, onnx
from trueno.bench import networks
from trueno.bench.networks import RATE, SECTION, Workload
from trueno.bench.report import Engine, Figure, Skipped
from trueno.bench.timing import seconds_of, warm_median

_TITLES = {"minilm": "all-MiniLM-L6-v2", "resnet": "ResNet-50", "vit": "ViT-B/16"}
_PEER = "ONNX Runtime WebGPU"


def workloads() -> Iterator[Workload]:
    import onnx as files

    for name, title in _TITLES.items():
        path = real_network(name)
        first = files.load(path, load_external_data=False).graph.input[0]
        # PyTorch makes up the names of an image's height and width.
        free = [size.dim_param for size in first.type.tensor_type.shape.dim[2:] if size.dim_param]
        yield Workload(title, path, dict.fromkeys(free, 224))


def measure(
    devices: Sequence[Device], chosen: Sequence[Workload], samples: int, peer: bool
) -> Iterator[Figure | Skipped]:
    for workload in chosen or workloads():
        for device in devices:
            yield from networks.measure(device, workload, samples)
            if peer and device.info.backend == "wgpu":
                try:
                    yield _peer_rate(device, workload, samples)
                except Exception as error:  # ONNX Runtime's errors have no common base.
                    yield Skipped(f"{workload.name} in {_PEER}", str(error))


def _peer_rate(device: Device, workload: Workload, samples: int) -> Figure:
    """With all its optimizations. It keeps arithmetic on shapes on the CPU, as trueno does."""
    runtime = onnx_runtime()
    options = runtime.SessionOptions()
    options.add_provider_for_devices([_adapter(runtime, device)], {})
    session = runtime.InferenceSession(workload.source, options)
    if "WebGpu" not in session.get_providers()[0]:
        raise RuntimeError(f"it fell back to {session.get_providers()[0]}")
    inputs = workload.inputs(onnx.load(workload.source, device).inputs)
    seconds = warm_median(lambda: seconds_of(lambda: session.run(None, inputs)), samples)
    engine = Engine(_PEER, f"{runtime.__version__}, on {Engine.of(device).measured_on}")
    return engine.figure(SECTION, workload.subject(inputs), "inference", 1 / seconds, RATE)


def _adapter(runtime: Any, device: Device) -> Any:
    import onnxruntime_ep_webgpu as provider

    def found() -> list[Any]:
        return [x for x in runtime.get_ep_devices() if x.ep_name == provider.get_ep_name()]

    if device.info.is_software:
        os.environ["ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER"] = "1"
    if not found():
        runtime.register_execution_provider_library("webgpu", provider.get_library_path())
    if len(adapters := found()) != 1:
        raise RuntimeError(f"it finds {len(adapters)} adapters, so none is known to be trueno's")
    return adapters[0]
