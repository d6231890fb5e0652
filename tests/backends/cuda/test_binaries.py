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


def elsewhere(*values):
    """A variant that scripts/test leaves to scripts/test-platforms."""
    return pytest.param(*values, marks=pytest.mark.platforms)


def slow(*values):
    return pytest.param(*values, marks=[pytest.mark.platforms, pytest.mark.slow])


def assert_no_spills(kernel, architecture):
    resources = compiled(kernel, architecture).resources
    assert resources["STACK"] == resources["LOCAL"] == 0, kernel


def kernels(device, build, architecture=90):
    return list(dict.fromkeys(launch.kernel for launch in planned(device, build, architecture)))


def gemm_of(device, dtype, tokens, architecture):
    return kernels(device, product(dtype, tokens, 4096, 4096), architecture)[1]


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
            g.mul_mat(tensor((40, 1024)), tensor((64, 1024), "q4_k")),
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
    [90, *map(elsewhere, (61, 75, 120)), *map(slow, (80, 86, 89))],
)
def test_every_kernel_and_format_compiles(cuda, monkeypatch, architecture):
    found = {*TOOLS, *kernels(cuda, every_op(cuda), architecture)}
    for formats in (QUANTIZED, [name for name in FORMATS if name not in QUANTIZED]):
        (gemv,) = kernels(cuda, product(formats[0], 1, 64, 256), architecture)
        found.add(with_every_format(gemv, formats))
    expected = {path.stem for path in shader_folder("cuda").glob("*.cu")}
    expected -= {"attention_mma", "narrow"} if architecture < 75 else set()
    if architecture >= 80:
        device = targets.shared_device("cuda", tf32=True)
        found |= {*kernels(device, product("f32", 40, 64, 256), architecture)}
    else:
        expected -= {"matmul_tf32"}
    if architecture >= 89:
        monkeypatch.setattr("trueno.backends.cuda.fp8._probe", lambda device: None)
        with targets.open_target("cuda", fp8=True) as device:
            found |= {*kernels(device, product("q4_k", 5, 64, 256), architecture)} - {FP8_MATMUL}
    else:
        expected -= {"fp8_convert", "fp8_finish"}
    assert {kernel.name for kernel in found} == expected | {"elementwise", "reduce"}
    for kernel in found:
        assert compiled(kernel, architecture).path.stat().st_size


@pytest.mark.parametrize("architecture", [90, *map(elsewhere, (75, 86)), *map(slow, (80, 120))])
@pytest.mark.parametrize(
    ("model", "tokens"),
    [
        ("qwen2.5-1.5b", 1),
        elsewhere("qwen2.5-1.5b", 8),
        slow("qwen2.5-1.5b", 16),
        elsewhere("llama-2-7b", 1),
        elsewhere("llama-2-7b", 16),
        slow("llama-2-7b", 64),
        ("llama-2-7b", 512),
    ],
)
def test_no_kernel_of_a_layer_spills(cuda, architecture, model, tokens):
    for kernel in kernels(cuda, layer(cuda, model, tokens), architecture):
        assert_no_spills(kernel, architecture)


@pytest.mark.parametrize("architecture", [elsewhere(80), 90])
def test_the_q4_k_gemv_streams_16_byte_loads_into_dp4a(cuda, architecture):
    (gemv,) = kernels(cuda, product("q4_k", 1, 4096, 4096), architecture)
    binary = compiled(gemv, architecture)
    # Eight units, each with its header, are all requested before the first is used.
    streamed = [i for i, op in enumerate(binary.instructions) if op.startswith("LDG.E.EF")]
    assert [binary.instructions[i] for i in streamed] == ["LDG.E.EF.128"] * 16
    assert not any(op.startswith("IDP") for op in binary.instructions[streamed[0] : streamed[-1]])
    assert binary.count(r"IDP\.4A") >= 8 * 8
    assert binary.resources["REG"] <= 128


@pytest.mark.platforms
@pytest.mark.parametrize("tokens", [slow(16), 512])
@pytest.mark.parametrize("architecture", [90, *map(slow, (75, 80, 86, 120))])
@pytest.mark.parametrize("dtype", QUANTIZED)
def test_the_gemm_runs_on_tensor_cores_and_does_not_spill(cuda, architecture, dtype, tokens):
    gemm = gemm_of(cuda, dtype, tokens, architecture)
    assert_no_spills(gemm, architecture)
    binary = compiled(gemm, architecture)
    assert binary.count("IMMA") >= 8
    # Q2_K adds up the low half of each group of activations.
    assert bool(binary.count(r"IDP\.4A")) == (dtype == "q2_k")


@pytest.mark.parametrize(
    ("architecture", "dtype", "products"),
    [(90, "f16", 64), elsewhere(80, "bf16", 64), elsewhere(75, "f16", 128)],
)
def test_half_weights_meet_tensor_cores_and_do_not_spill(cuda, architecture, dtype, products):
    gemm = gemm_of(cuda, dtype, 512, architecture)
    assert_no_spills(gemm, architecture)
    loop = compiled(gemm, architecture).loop("HMMA")
    assert sum(op.startswith("HMMA") for op in loop) == products
    assert not any(op.startswith("FFMA") for op in loop)


@pytest.mark.parametrize("architecture", [elsewhere(80), 90])
def test_exact_half_weights_stay_in_float32_and_do_not_spill(architecture):
    device = targets.shared_device("cuda", activations="f32")
    (matmul,) = kernels(device, product("f16", 512, 8192, 4096), architecture)
    binary = compiled(matmul, architecture)
    assert binary.resources["STACK"] == binary.resources["LOCAL"] == binary.count("HMMA") == 0


@pytest.mark.parametrize("architecture", [elsewhere(80), 90])
@pytest.mark.parametrize(("dtype", "most"), [("q4_0", 12), ("q8_0", 12), ("q4_k", 14)])
def test_the_gemms_whole_loop_is_few_instructions_for_each_imma(cuda, architecture, dtype, most):
    loop = compiled(gemm_of(cuda, dtype, 512, architecture), architecture).loop("IMMA")
    assert len(loop) <= most * sum(op.startswith("IMMA") for op in loop)
    assert any(op.startswith("LDGSTS") for op in loop)


def test_the_gemms_epilogue_loads_in_batches_and_stores_16_bytes(cuda):
    opcodes = compiled(gemm_of(cuda, "q4_k", 512, 90), 90).instructions
    loads = [i for i, op in enumerate(opcodes) if op.startswith("LDG.E.128")]
    stores = [i for i, op in enumerate(opcodes) if op == "STG.E.128" and i > loads[0]]
    # A lane's four tokens by four rows. It loads the addend of them all before it stores any.
    assert len(loads) == 4 and len(stores) == 4 and loads[-1] < stores[0]
    assert not any(op.startswith("MUFU") for op in opcodes[loads[0] : stores[-1]])


@pytest.mark.parametrize("tokens", [1, elsewhere(8), elsewhere(16)])
def test_no_kernel_of_a_step_touches_memory_before_it_waits(cuda, tokens):
    """The simulator sees the PTX, and ptxas could still move a load above the wait."""
    for kernel in kernels(cuda, layer(cuda, "qwen2.5-1.5b", tokens)):
        opcodes = compiled(kernel, 90).instructions
        early = opcodes[: opcodes.index("ACQBULK")]
        assert not any(op.startswith(("LDG", "STG", "ATOM", "RED", "LD.", "ST.")) for op in early)
        assert not any("CONSTANT" in op for op in opcodes), kernel.name
        if kernel.name in ("gemv", "gemm"):
            assert any(op.startswith("CCTL.E.PF2") for op in early), "it prefetches no weights"
