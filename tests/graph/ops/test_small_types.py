"""The element types of 8 and 16 bits take that much memory, and convert as NumPy's do."""

import numpy as np
import pytest

import trueno
from tests.support import targets
from tests.support.guards import compute
from trueno.core.dtypes import DTYPES, SMALL_TYPES
from trueno.graph.ops.elementwise import Cast
from trueno.runtime.element_types import types_on

on_each_backend = pytest.mark.parametrize("name", targets.select("cpu", "native", "vulkan", "cuda"))


@on_each_backend
def test_every_float16_converts_both_ways_and_ties_go_to_even(name):
    device, halves = targets.shared_device(name), np.arange(2**16).astype("u2").view("f2")
    with np.errstate(all="ignore"):
        exact = halves.astype(np.float64)
        ties = (exact[:-1] + exact[1:]) / 2
        near = np.concatenate([exact, ties, ties * (1 + 2e-7), ties * (1 - 2e-7), [65520, 1e9]])
        sources = {"f32": near.astype(np.float32), "f64": near * (1 + 1e-12)}
        sources = {dtype: x for dtype, x in sources.items() if dtype in types_on(device)}
        expected = [exact.astype(np.float32), *(x.astype(np.float16) for x in sources.values())]

    def build(batch):
        narrowed = (Cast("half")(batch.upload(x, dtype)) for dtype, x in sources.items())
        return [batch.upload(halves, "half").astype("f32"), *narrowed]

    for found, wanted in zip(compute(device, build, fused=True), expected, strict=True):
        np.testing.assert_array_equal(found, wanted, strict=True)
        assert (np.signbit(found) == np.signbit(wanted))[~np.isnan(wanted)].all()


@on_each_backend
@pytest.mark.parametrize("dtype", sorted(SMALL_TYPES))
def test_a_function_reads_and_writes_them_at_any_size(name, dtype, rng):
    device = targets.shared_device(name)

    def function(x):
        x[1:] += x[:-1]
        return x[::-1] * x

    jitted = trueno.jit(function, on_device=True)
    for size in (0, 1, 3, 65) if name != "cuda" else (63,):
        x = rng.integers(-128, 128, size).astype(DTYPES[dtype].numpy)
        kept = device.upload(x, dtype)
        result = jitted(kept)
        assert result.dtype == dtype and x.nbytes <= result.nbytes < x.nbytes + 4
        np.testing.assert_array_equal(result.read_sync(), function(x), strict=True)
        np.testing.assert_array_equal(kept.read_sync(), x, strict=True)


def test_numpys_names_for_types_keep_their_meaning_in_a_graph():
    graph = trueno.ComputeGraph()
    x = graph.input("x", 3)
    assert [x.astype(name).dtype for name in ("i8", "u8", "half", np.int8, float)] == [
        *("i32", "i32", "f32", "i32", "f32")
    ]
