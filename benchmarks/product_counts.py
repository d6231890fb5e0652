"""What the speed of the products rests on: workgroups, bytes, shaders and instructions.

They are counted for an 8B model with the tiles that a GPU gets, in plans and in the machine code of
AMD's and NVIDIA's compilers. Nothing runs. The tests' tools are imported late, since only a
checkout with the dev extra has them.
"""

import re
from collections.abc import Iterator, Sequence

import trueno
from benchmarks import gemm_counts
from benchmarks.simulation import bench_engine
from trueno.bench.report import Figure
from trueno.kernels.tiles import Tiles, tiled
from trueno.runtime.driver import Launch

MODEL = "llama-3-8b"
_KERNELS = {"gemv", "gemm", "gemm_join", "matmul", "finish", "quantize", "narrow"}


def measure(devices: Sequence[trueno.Device]) -> Iterator[Figure]:
    for device in devices:
        counts = {"wgpu": _on_wgpu, "cuda": _on_cuda}.get(device.info.backend, lambda _: ())
        for subject, name, value, unit in counts(device):
            yield bench_engine(device).figure("counts", subject, name, value, unit)


def _on_wgpu(device: trueno.Device) -> Iterator[tuple[str, str, float, str]]:
    from tests.support.targets import open_profile

    with open_profile("apple") as gpu:
        for tokens in (9, 64, 512):
            fewest = fewest_workgroups(gpu, tokens)
            yield f"{MODEL}, prompt of {tokens}", "fewest workgroups of a product", fewest, "count"
        yield f"{MODEL}, one token", "activation bytes / weight bytes", activation_share(gpu), "x"
        yield f"{MODEL}, 1 to 512 tokens", "shaders of products", shaders(gpu), "count"
    for int8_dot, card in ((1, "RX 6800"), (0, "RX 5700")):
        yield f"Q4_K GEMM on an {card}", "instructions / product", amd_instructions(int8_dot), "x"


def _on_cuda(device: trueno.Device) -> Iterator[tuple[str, str, float, str]]:
    yield f"{MODEL}, 1 to 512 tokens", "shaders of products", shaders(device), "count"
    for dtype in ("q4_0", "q4_k", "f16"):
        opcode = "HMMA" if dtype == "f16" else "IMMA"
        ratio = nvidia_instructions(device, dtype, opcode, 80)
        yield f"{dtype.upper()} GEMM on sm_80", f"instructions / {opcode}", ratio, "x"
    yield from gemm_counts.counts(device)
    share = share_that_starts_early(device)
    yield f"{MODEL}, one token on sm_90", "launches that start early / all", share, "x"


def products(device: trueno.Device, tokens: int, **options: object) -> list[Launch]:
    """Those of a layer, and then of the output matrix."""
    from tests.support.plans import launches_of, layer

    with tiled(device, Tiles()):
        launches = launches_of(device, layer(device, MODEL, tokens, **options))
    return [launch for launch in launches if launch.kernel.name in _KERNELS]


def fewest_workgroups(device: trueno.Device, tokens: int) -> int:
    return min(x.grid for x in products(device, tokens) if x.kernel.name == "gemm")


def activation_share(device: trueno.Device) -> float:
    """Over a layer. Each workgroup of a GEMV requests x, and its norm's gamma, once."""
    launches = products(device, 1)[:4]

    def size(launch: Launch, names: str) -> int:
        return sum(x.nbytes for name, x in launch.buffers.items() if re.fullmatch(names, name))

    activations = sum(x.grid * size(x, "x|gamma|x_values|x_scales") for x in launches)
    return activations / sum(size(x, r"w\d") for x in launches)


def share_that_starts_early(device: trueno.Device) -> float:
    """Of a layer's launches and the output matrix's."""
    from tests.backends.cuda.plans import planned
    from tests.support.plans import layer

    kernels = [launch.kernel for launch in planned(device, layer(device, MODEL, 1))]
    return sum("griddepcontrol.wait" in kernel.source("cuda") for kernel in kernels) / len(kernels)


def shaders(device: trueno.Device) -> int:
    return len(
        {
            launch.kernel
            for tokens in (2**power for power in range(10))
            for finer in ("q4_k", "q6_k")
            for launch in products(device, tokens, finer=finer, outputs=min(tokens, 64))
        }
    )


def amd_instructions(int8_dot: int) -> float:
    """For each product in the inner loop, which leaves out the decoding of weights."""
    from tests.compilers.amd import WITH_DOT, WITHOUT_DOT, compile_for_amd
    from tests.compilers.collect import wgsl_of

    def work(device: trueno.Device) -> None:
        graph = trueno.ComputeGraph()
        weights = trueno.QuantizedArray.from_bytes(bytes(144 * 64), "q4_k", (64, 256))
        graph.output("y", graph.mul_mat(graph.input("x", (128, 256)), graph.constant(weights)))
        with tiled(device, Tiles(int8_dot=int8_dot)):
            device.compile(graph)

    *_, source = wgsl_of(work).values()
    (binary,) = compile_for_amd([source], WITH_DOT if int8_dot else WITHOUT_DOT)
    # Between a step's barriers, a thread makes 512 products, once or in a loop.
    multiplying = binary.assembly.split("s_barrier")[-2]
    return multiplying.count("\n\t") / 512


def nvidia_instructions(device: trueno.Device, dtype: str, opcode: str, architecture: int) -> float:
    """In the whole loop along a row, decoding included, for each tensor-core instruction."""
    from tests.backends.cuda.binaries import compiled
    from tests.backends.cuda.plans import planned
    from tests.support.plans import product

    gemm = planned(device, product(dtype, 512, 4096, 4096), architecture)[1]
    loop = compiled(gemm.kernel, architecture).loop(opcode)
    return len(loop) / sum(each.startswith(opcode) for each in loop)
