"""What ptxas makes of the kernels, which the simulator cannot show."""

import pytest

import trueno
from tests.backends.cuda.binaries import compiled
from tests.backends.cuda.plans import planned
from tests.backends.cuda.test_attention import gated_delta
from tests.support import targets
from tests.support.plans import layer, product
from trueno.backends.cuda.fp8 import FP8_MATMUL
from trueno.check.cases.sampling import operands
from trueno.graph.ops.sampling import Sample
from trueno.kernels.templates import Shader, shader_folder
from trueno.quant.formats import FORMATS

QUANTIZED = [name for name, form in FORMATS.items() if form.is_quantized]
# Benchmarks and the profiler launch these themselves.
TOOLS = {Shader.of("delay", 1), Shader.of("read_all", 256, LOADS=8, ADJACENT=True)}


def kernels(device, build, architecture=90):
    return list(dict.fromkeys(launch.kernel for launch in planned(device, build, architecture)))


def every_op(device):
    cache = trueno.KvCache(device, 16, kv_heads=1, head_dim=64)

    def build(g, tensor):
        x, gamma, ids = tensor((40, 256)), tensor((256,)), tensor((40,), "i32")
        pages = tensor((128,), "i32")
        steps = [(tensor((n, 64)), cache.at(tensor((n,), "i32"), pages)) for n in (1, 40)]
        return [
            *(g.gelu(g.add(x, gamma)), g.transpose(x), g.argmax(x), g.softmax(x), g.rope(x, ids)),
            *(g.layer_norm(x, gamma, gamma), g.matmul(x, tensor((256, 64)))),
            *(g.attention(q, q, q, cache=view) for q, view in steps),
            *(g.attention(x, x, x, 4), gated_delta(device, 40)(g, tensor)),
            *(g.mul_mat(x, tensor((64, 256), dtype)) for dtype in ("q4_k", "q2_k", "f16")),
            *Sample()(tensor((8, 5003)), *(g.constant(x, "i32") for x in operands(5003))),
            g.conv(tensor((1, 512, 4, 4)), tensor((8, 512, 3, 3))),
            g.experts(x, *g.route(tensor((40, 64)), 2), *[tensor((64, 256, 256), "q4_0")] * 3),
            g.get_rows(tensor((64, 256), "q6_k"), ids),
        ]

    return build


def with_every_format(gemv, formats):
    """One GEMV can serve any number of matrices, so one compilation covers all their decoders."""
    ((_, _, epilogue),) = dict(gemv.defines)["MATRICES"]
    matrices = tuple((f"w{number}", name, epilogue) for number, name in enumerate(formats))
    scalars = {
        (scalar.replace("w0", name), kind) for scalar, kind in gemv.scalars for name, *_ in matrices
    }
    defines = {**dict(gemv.defines), "MATRICES": matrices}
    return Shader("gemv", gemv.threads, tuple(defines.items()), tuple(sorted(scalars)))


@pytest.mark.parametrize(
    "architecture",
    [61, 90, 120, *(pytest.param(n, marks=pytest.mark.slow) for n in (75, 80, 86, 89))],
)
def test_every_kernel_and_format_compiles(cuda, monkeypatch, architecture):
    found = {*TOOLS, *kernels(cuda, every_op(cuda), architecture)}
    for formats in (QUANTIZED, [name for name in FORMATS if name not in QUANTIZED]):
        (gemv,) = kernels(cuda, product(formats[0], 1, 64, 256), architecture)
        found.add(with_every_format(gemv, formats))
    expected = {path.stem for path in shader_folder("cuda").glob("*.cu")}
    expected -= {"attention_mma", "narrow"} if architecture < 80 else set()
    if architecture >= 89:
        monkeypatch.setattr("trueno.backends.cuda.fp8._probe", lambda device: None)
        with targets.open_target("cuda", fp8=True) as device:
            found |= {*kernels(device, product("q4_k", 5, 64, 256), architecture)} - {FP8_MATMUL}
    else:
        expected -= {"fp8_convert", "fp8_finish"}
    assert {kernel.name for kernel in found} == expected | {"elementwise", "reduce"}
    for kernel in found:
        assert compiled(kernel, architecture).path.stat().st_size


@pytest.mark.parametrize("architecture", [80, 90])
@pytest.mark.parametrize(
    ("model", "tokens"),
    [("qwen2.5-1.5b", 1), ("qwen2.5-1.5b", 8), ("llama-2-7b", 1), ("llama-2-7b", 512)],
)
def test_no_kernel_of_a_layer_spills(cuda, architecture, model, tokens):
    for kernel in kernels(cuda, layer(cuda, model, tokens), architecture):
        resources = compiled(kernel, architecture).resources
        assert resources["STACK"] == resources["LOCAL"] == 0, kernel


@pytest.mark.parametrize("architecture", [80, 90])
def test_the_q4_k_gemv_streams_16_byte_loads_into_dp4a(cuda, architecture):
    (gemv,) = kernels(cuda, product("q4_k", 1, 4096, 4096), architecture)
    binary = compiled(gemv, architecture)
    # Eight units, each with its header, are all requested before the first is used.
    streamed = [i for i, op in enumerate(binary.instructions) if op.startswith("LDG.E.EF")]
    assert [binary.instructions[i] for i in streamed] == ["LDG.E.EF.128"] * 16
    assert not any(op.startswith("IDP") for op in binary.instructions[streamed[0] : streamed[-1]])
    assert binary.count(r"IDP\.4A") >= 8 * 8
    assert binary.resources["REG"] <= 128


@pytest.mark.parametrize("architecture", [pytest.param(80, marks=pytest.mark.slow), 90])
@pytest.mark.parametrize("dtype", QUANTIZED)
def test_the_gemm_runs_on_tensor_cores_and_does_not_spill(cuda, architecture, dtype):
    _, gemm = kernels(cuda, product(dtype, 512, 4096, 4096), architecture)
    binary = compiled(gemm, architecture)
    assert binary.resources["STACK"] == binary.resources["LOCAL"] == 0
    assert binary.count("IMMA") >= 8
    # Q2_K adds up each half of a group of activations as it stages them.
    assert binary.count(r"IDP\.4A") == 8 * (dtype == "q2_k")


@pytest.mark.parametrize("architecture", [80, 90])
@pytest.mark.parametrize("dtype", ["f16", "bf16"])
def test_half_weights_meet_tensor_cores_from_9_tokens_and_do_not_spill(cuda, architecture, dtype):
    found = [kernels(cuda, product(dtype, n, 4096, 4096), architecture)[1] for n in (9, 512)]
    assert found[0] == found[1]
    binary = compiled(found[0], architecture)
    assert binary.resources["STACK"] == binary.resources["LOCAL"] == 0
    loop = binary.loop("HMMA")
    assert sum(op.startswith("HMMA") for op in loop) == 64
    assert not any(op.startswith("FFMA") for op in loop)


@pytest.mark.parametrize("architecture", [80, 90])
def test_exact_half_weights_stay_in_float32_and_do_not_spill(architecture):
    device = targets.shared_device("cuda", activations="f32")
    (matmul,) = kernels(device, product("f16", 512, 8192, 4096), architecture)
    binary = compiled(matmul, architecture)
    assert binary.resources["STACK"] == binary.resources["LOCAL"] == binary.count("HMMA") == 0


@pytest.mark.parametrize("architecture", [80, 90])
@pytest.mark.parametrize(("dtype", "most"), [("q4_0", 12), ("q8_0", 12), ("q4_k", 14)])
def test_the_gemms_whole_loop_is_few_instructions_for_each_imma(cuda, architecture, dtype, most):
    _, gemm = kernels(cuda, product(dtype, 512, 4096, 4096), architecture)
    loop = compiled(gemm, architecture).loop("IMMA")
    assert len(loop) <= most * sum(op.startswith("IMMA") for op in loop)
    assert any(op.startswith("LDGSTS") for op in loop)
