"""CUDA's optional paths: dependent launch from sm_90, and the GEMM's tensor cores."""

import numpy as np
import pytest

import trueno
from tests.backends.cuda.plans import as_card
from tests.graph.ops.test_products import assert_product
from tests.support import targets
from tests.support.guards import apply
from tests.support.tools import break_kernel
from trueno.kernels.paths import forced
from trueno.llm.synthetic import write_random_model
from trueno.quant.random import random_weights

pytestmark = pytest.mark.simulator


def two_softmaxes(device):
    g = trueno.ComputeGraph()
    g.output("y", g.softmax(g.softmax(g.input("x", 8))))
    return device.compile(g).run_sync({"x": np.arange(8)}).outputs["y"]


@pytest.mark.parametrize("target", ["cuda", "cuda-direct"])
def test_every_kernel_of_a_decoding_step_starts_early(simulator, tmp_path, target):
    path, device = write_random_model(tmp_path / "model.gguf"), targets.shared_device(target)
    with trueno.llm.load(path, device) as model, simulator.count() as counted:
        model.generate_sync([1], max_tokens=2, ignore_eos=True)
    assert len(counted.launches) > 10
    assert [launch.name for launch in counted.launches if not launch.is_dependent] == []


def test_generated_kernels_start_early_too(simulator, cuda):
    g = trueno.ComputeGraph()
    g.output("y", g.input("x", (4, 8)).sum(1)[::-1] * 2)
    with simulator.count() as counted:
        y = cuda.compile(g).run_sync({"x": np.arange(32).reshape(4, 8)}).outputs["y"]
    assert y.tolist() == [440, 312, 184, 56]
    assert [launch.is_dependent for launch in counted.launches] == [True, True]


def test_an_older_card_or_the_tile_parameter_switches_it_off(simulator, cuda):
    for settings in (as_card(cuda, 89), targets.tiled(cuda, dependent_launch=0)):
        with settings, simulator.count() as counted:
            two_softmaxes(cuda)
        assert [launch.is_dependent for launch in counted.launches] == [False, False]


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("    follow_earlier_kernels();", "    let_next_kernel_start();"),
        ("#define __restrict__", ""),
    ],
    ids=["no wait", "read-only loads"],
)
def test_the_simulator_catches_a_fault_in_a_real_kernel(simulator, monkeypatch, right, wrong):
    break_kernel(monkeypatch, "softmax", right, wrong)
    with targets.open_target("cuda") as device, forced(device):
        with pytest.raises(trueno.TruenoError, match=r"griddepcontrol\.wait|race with an earlier"):
            two_softmaxes(device)
        assert simulator.reset()


def test_a_driver_that_refuses_it_gets_plain_launches_and_one_warning(
    simulator, monkeypatch, tmp_path
):
    from cuda.bindings import driver

    expected = two_softmaxes(targets.shared_device("cuda"))
    monkeypatch.setenv("TRUENO_CACHE", str(tmp_path))
    refusal = (driver.CUresult.CUDA_ERROR_NOT_SUPPORTED,)
    monkeypatch.setattr(driver, "cuLaunchKernelEx", lambda *arguments: refusal)
    with targets.open_target("cuda") as device, pytest.warns(match="dependent_launch") as said:
        results = [two_softmaxes(device) for _ in range(2)]
    assert len(said) == 1
    np.testing.assert_array_equal(results, [expected, expected])


def test_tensor_cores_that_are_wrong_are_switched_off(simulator, monkeypatch, tmp_path, rng):
    x, w = rng.standard_normal((19, 256), np.float32), random_weights(rng, "q4_k", (9, 256))
    monkeypatch.setenv("TRUENO_CACHE", str(tmp_path))
    break_kernel(monkeypatch, "gemm", "uint2{b.x, b.y}", "uint2{b.y, b.x}", TENSOR_CORES=True)
    with targets.open_target("cuda") as device, pytest.warns(match="int8_tensor_cores"):
        assert_product(device, apply(device, "mul_mat", x, w), x, w)
