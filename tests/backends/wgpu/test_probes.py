"""An optional path is on only once it has given NumPy's answers on this adapter and driver."""

import warnings

import numpy as np
import pytest

import trueno
from tests.compilers.collect import collecting
from tests.support import targets
from tests.support.guards import assert_close, compute
from tests.support.tools import break_kernel
from trueno.backends.wgpu import PATHS, adapters
from trueno.cli import main
from trueno.quant.random import random_weights
from trueno.runtime.executor import executor_of

on_mesa = pytest.mark.skipif(targets.HARDWARE_ONLY, reason="needs the software adapters")
UNSIGNED_DOT = (
    "fn dot4I8Packed(a: u32, b: u32) -> i32 { return i32(dot4U8Packed(a, b)); }\n@compute"
)
FAULTS = {
    "unsigned bytes": ("int8_dot", "@compute", UNSIGNED_DOT),
    "a sum of some lanes": ("subgroups", "subgroupAdd(value)", "subgroupInclusiveAdd(value)"),
    "a size that is untrue": ("subgroups", "thread, subgroup_size)", "thread, subgroup_size * 2u)"),
    "a product of 32 bits": ("i64", "wide * i64(u64(x[i]))", "i64(i32(wide) * i32(x[i]))"),
    "a division in f32": ("f64", "a / b", "f64(f32(a) / f32(b))"),
    "a compiler that refuses": ("subgroups", "subgroupMax(", "subgroupLargest("),
}


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TRUENO_CACHE", str(tmp_path))
    return tmp_path


def opened(**settings):
    """The paths that are on, the probes that ran, and the warnings."""
    with (
        warnings.catch_warnings(record=True, action="always") as said,
        collecting() as ran,
        trueno.open_device("wgpu", **settings) as device,
    ):
        probes = [name for name in ran if "pass_ended" not in name]
        return executor_of(device).driver.features, len(probes), [str(x.message) for x in said]


def test_every_path_that_an_adapter_offers_is_right():
    for info in trueno.list_devices():
        if info.backend == "wgpu" and not (targets.HARDWARE_ONLY and info.is_software):
            features, ran, said = opened(adapter=info.index)
            assert (len(features), said) == (ran - 1, []), info


@on_mesa
def test_verdicts_are_kept_for_one_driver_version_and_made_again_if_damaged(cache, monkeypatch):
    assert opened() == (set(PATHS), len(PATHS) + 1, [])
    assert opened() == (set(PATHS), 0, [])
    (stored,) = cache.rglob("*.json")
    for damage in (b"", b"[]", b'{"basics": true, "subgroups": "yes"', b'{"basics": 1}', b"\xff"):
        stored.write_bytes(damage)
        assert opened() == (set(PATHS), len(PATHS) + 1, [])
    monkeypatch.setitem(adapters.usable_adapters()[0].info, "description", "a newer driver")
    assert opened()[1] == len(PATHS) + 1
    assert opened(adapter="OpenGL") == ({"int8_dot"}, 2, [])


@on_mesa
def test_a_cache_that_cannot_be_written_is_no_obstacle(cache):
    (cache / "probes").touch()
    assert opened() == (set(PATHS), len(PATHS) + 1, [])


@on_mesa
@pytest.mark.parametrize("fault", FAULTS)
def test_a_wrong_path_is_switched_off_with_one_warning(monkeypatch, capsys, fault):
    name, right, wrong = FAULTS[fault]
    break_kernel(monkeypatch, f"probes/{name}", right, wrong)
    features, _, (warning,) = opened()
    assert features == set(PATHS) - {name} and f"fails the check of {name}" in warning
    assert opened() == (features, 0, [])
    assert main(["devices", "--backend=wgpu"]) == 0
    shown = capsys.readouterr().out
    assert f"{name} off (it failed its check)" in shown and shown.count(" on,") >= 1


@on_mesa
def test_products_are_right_on_a_driver_with_a_wrong_dot_product(monkeypatch, rng, normal):
    x, w = normal(1, 256), random_weights(rng, "q4_k", (9, 256))

    def product():
        with targets.open_target("vulkan") as device:
            return compute(device, lambda b: b.mul_mat(b.upload(x), b.upload(w)))

    expected, create = product(), trueno.backends.wgpu.pipeline.builtin_module

    def faulty_driver(device, name, source):
        is_hidden = "fn dot4I8Packed" in source
        return create(
            device, name, source if is_hidden else source.replace("@compute", UNSIGNED_DOT)
        )

    monkeypatch.setattr("trueno.backends.wgpu.pipeline.builtin_module", faulty_driver)
    assert not np.allclose(product(), expected, atol=0.1)
    monkeypatch.setitem(adapters.usable_adapters()[0].info, "description", "the faulty driver")
    with pytest.warns(RuntimeWarning, match="int8_dot"):
        assert_close(product(), expected)
