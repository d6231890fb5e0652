import gc
import sys

import numpy as np
import pytest

import trueno
import trueno.llm
from tests.support import llama_cpp, oracles, targets
from tests.support.guards import apply, compute
from tests.support.reference import PROSE, mean_kl, reference_logits
from trueno.quant.formats import FORMATS
from trueno.quant.random import random_weights


@pytest.fixture
def double(monkeypatch):
    """On hardware there is none, and cuBLASLt itself runs."""
    if targets.has_nvidia_gpu():
        return None
    from tests.backends.cuda.cublaslt_double import Double

    return Double().install(monkeypatch)


@pytest.fixture
def fp8(double):
    with targets.open_target("cuda", fp8=True) as device:
        if not double:
            try:
                apply(device, "mul_mat", np.ones((5, 32)), trueno.quantize(np.ones((1, 32)), "f16"))
            except (ImportError, NotImplementedError) as error:
                pytest.skip(str(error))
        yield device


def as_e4m3(x):
    """Each row as E4M3 holds it, and each value's error bound where it may round either way."""
    scale = np.abs(oracles.wide(x)).max(-1, keepdims=True) / 448
    scaled = x / scale
    step = 2.0 ** (np.floor(np.log2(np.maximum(np.abs(scaled), 2.0**-6))) - 3)
    near_tie = np.abs(np.abs(scaled / step) % 1 - 0.5) < 1e-4
    return np.round(scaled / step) * step * scale, near_tie * step * scale


def assert_fp8_product(device, result, x, w):
    (x, x_slack), (w, w_slack) = as_e4m3(x), as_e4m3(oracles.weights(w))
    # Tensor cores keep about 13 bits in FP8's partial sums.
    rounding = 1e-6 if targets.is_simulated(device) else 2**-11
    bound = (rounding * np.abs(x) + x_slack) @ np.abs(w).T + np.abs(x) @ w_slack.T
    assert (np.abs(result - x @ w.T) <= bound).all()


def relative_error(result, expected):
    return np.linalg.norm(result - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("dtype", [name for name in FORMATS if name != "f32"])
def test_every_format_gives_the_product_of_its_e4m3_rounding(fp8, rng, normal, dtype):
    x, w = normal(5, 512), random_weights(rng, dtype, (65, 512))
    result = apply(fp8, "mul_mat", x, w)
    assert_fp8_product(fp8, result, x, w)
    # This shows that both sides were rounded. Ternary weights hardly are, which leaves x's 2.6%.
    least = 0.026 if dtype.startswith("tq") else 0.03
    assert least < relative_error(result, x @ oracles.weights(w).T) < 0.045


def test_norm_bias_gate_and_residual_are_fused_around_it(fp8, rng, normal):
    x, gamma, bias = 50 * normal(7, 256), normal(256), normal(256)
    gate, up, down = (random_weights(rng, "q4_k", (256, 256), std=1 / 16) for _ in range(3))

    def build(b):
        h = b.rms_norm(b.upload(x), b.upload(gamma), eps=1e-5)
        hidden = b.swiglu(b.mul_mat(h, b.upload(gate)), b.mul_mat(h, b.upload(up)))
        return b.add(b.add(b.mul_mat(hidden, b.upload(down)), b.upload(bias)), b.upload(x))

    h, (g, u, d) = oracles.rms_norm(x, gamma, 1e-5), map(oracles.weights, (gate, up, down))
    expected = (oracles.silu(h @ g.T) * (h @ u.T)) @ d.T
    assert relative_error(compute(fp8, build, fused=True) - x - bias, expected) < 0.075


def test_zeros_stay_zeros_and_nan_reaches_its_own_token(fp8, rng, normal):
    x = normal(5, 256)
    x[1], x[3, 9] = 0, np.nan
    result = apply(fp8, "mul_mat", x, random_weights(rng, "q8_0", (3, 256)))
    assert not result[1].any()
    assert np.isnan(result).all(1).tolist() == [False, False, False, True, False]


@pytest.mark.parametrize(
    ("tokens", "columns", "dtype"), [(4, 256, "q4_k"), (5, 256, "f32"), (5, 24, "f16")]
)
def test_what_does_not_suit_it_runs_as_without_it(fp8, cuda, rng, normal, tokens, columns, dtype):
    x, w = normal(tokens, columns), random_weights(rng, dtype, (16, columns))
    assert np.array_equal(apply(fp8, "mul_mat", x, w), apply(cuda, "mul_mat", x, w))


@pytest.mark.slow
def test_its_cost_in_accuracy_on_a_real_model(fp8, cuda):
    from tests.support.models import real_model  # It needs packages that gpu-check may lack.

    path = real_model("smolwide-q4_k_m")
    ids = llama_cpp.tokenize(path, PROSE)[:64]
    expected, divergences = reference_logits(path, ids), []
    for device in (cuda, fp8):
        with trueno.llm.load(path, device, context=64) as model:
            divergences.append(mean_kl(expected, model.logits_sync(ids, chunk=64)))
    print("mean KL with int8 {:.1e}, with FP8 {:.1e}".format(*divergences))
    assert divergences[0] < divergences[1] < 0.1


@pytest.mark.simulator
def test_it_replays_inside_one_graph_and_frees_what_it_made(simulator, double, fp8, rng, normal):
    g, w = trueno.ComputeGraph(), random_weights(rng, "q4_k", (48, 256))
    g.output("y", g.mul_mat(g.input("x", (20, 256)), g.constant(w)))
    program = fp8.compile(g)
    program.run_sync({"x": normal(20, 256)})
    x, before = normal(20, 256), double.products
    with simulator.count() as counted:
        result = program.run_sync({"x": x}).outputs["y"]
    assert_fp8_product(fp8, result, x, w)
    assert (counted.calls["cudaGraphLaunch"], counted.calls["cuLaunchKernel"]) == (1, 0)
    assert double.products == before + 1
    fp8.close()
    gc.collect()
    assert not double.objects


@pytest.mark.simulator
@pytest.mark.parametrize("gain", [1.05, np.nan])
def test_a_wrong_probe_refuses_every_time_and_leaves_the_rest(double, fp8, rng, normal, gain):
    double.gain, w = gain, random_weights(rng, "q4_k", (16, 256))
    for _ in range(2):
        with pytest.raises(trueno.TruenoError, match=r"trial product in FP8 .* use fp8=False"):
            apply(fp8, "mul_mat", normal(5, 256), w)
    assert np.isfinite(apply(fp8, "mul_mat", normal(1, 256), w)).all()


@pytest.mark.simulator
def test_the_double_refuses_sizes_that_cublaslt_would(monkeypatch, fp8, rng, normal):
    monkeypatch.setattr("trueno.backends.cuda.fp8._SIZE_MULTIPLE", 8)
    with pytest.raises(trueno.TruenoError, match=r"cuBLASLt failed .* multiples of 16"):
        apply(fp8, "mul_mat", normal(5, 256), random_weights(rng, "q4_k", (16, 256)))


@pytest.mark.simulator
def test_an_older_gpu_is_named(simulator, rng, normal):
    with (
        simulator.configured(compute_capability=86),
        targets.open_target("cuda", fp8=True) as device,
        pytest.raises(trueno.TruenoError, match=r"fp8=True needs sm_89, and .* is sm_86"),
    ):
        apply(device, "mul_mat", normal(5, 256), random_weights(rng, "q4_k", (16, 256)))


@pytest.mark.simulator
@pytest.mark.parametrize("missing", ["nvmath-python", "cuBLASLt does not load"])
def test_a_missing_library_is_named(monkeypatch, rng, normal, missing):
    if missing == "nvmath-python":
        monkeypatch.delitem(sys.modules, "trueno.backends.cuda.cublaslt", raising=False)
        monkeypatch.setitem(sys.modules, "nvmath", None)
    with (
        targets.open_target("cuda", fp8=True) as device,
        pytest.raises(trueno.TruenoError, match=rf"{missing}.*pip install 'trueno\[fp8\]'"),
    ):
        apply(device, "mul_mat", normal(5, 256), random_weights(rng, "q4_k", (16, 256)))
