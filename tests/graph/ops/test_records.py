"""Every op's record gives its NumPy meaning on every backend, on any shapes, dtypes and views."""

import numpy as np
import pytest

import trueno
from tests.graph.ops.samples import SAMPLES, Draw
from tests.support import targets
from tests.support.guards import assert_close, compute
from trueno.core.dtypes import DTYPES, dtype_for
from trueno.core.expr import where
from trueno.graph.methods.base import queue
from trueno.graph.op import RECORDS, Map, Op
from trueno.graph.ops.elementwise import elementwise
from trueno.graph.value import Result
from trueno.runtime.element_types import types_on

OWN = sorted(name for name, record in RECORDS.items() if record.__module__.startswith("trueno."))
OWN.remove("double_matmul")  # It has a test of its own, since not every device has f64.
EXTREMES = np.float32([0, -0.0, 1e-6, -0.24, 0.26, 1, -1, 2, -3, 45, -45, 1e4, -1e4])
EXTREMES = np.float32([*EXTREMES, np.inf, -np.inf, np.nan])
WHOLE_EXTREMES = np.int32([0, 1, -1, 2, -7, 31, 32, 2**31 - 1, -(2**31)])
#: For each type, values to try, and the relative and the absolute error that it may have.
EDGES = {
    "f32": (EXTREMES, (2e-5, 1e-7)),
    "f64": (
        np.float64([*EXTREMES, 0.1, 1 - 1e-9, 700.5, -700.5, 3e9 + 0.3, -1e14]),
        (1e-12, 1e-300),
    ),
    "i32": (WHOLE_EXTREMES, None),
    "i64": (np.int64([*WHOLE_EXTREMES, 63, 64, 2**53 + 1, 2**63 - 1, -(2**63)]), None),
}


def behind_a_view(batch, draw, x):
    """A handle with the values of `x`, which are stored in another order."""
    if not isinstance(x, np.ndarray):
        return batch.upload(x)

    def upload(values):
        return batch.upload(values, dtype_for(x.dtype))

    kind = draw.of("plain", "plain", "transposed", "reversed", "strided", "flat") if x.ndim else ""
    if kind == "strided":
        return upload(np.repeat(x, 2, -1))[..., 1::2]
    if kind == "flat":
        return upload(x.ravel()).reshape(x.shape)
    if kind == "transposed":
        return upload(x.T).T
    return upload(x[::-1])[::-1] if kind == "reversed" else upload(x)


def meaning(op, inputs):
    wide = [x.dequantize() if isinstance(x, trueno.QuantizedArray) else x.copy() for x in inputs]
    with np.errstate(all="ignore"):
        result = op.numpy(*(x.astype(np.float64) if x.dtype.kind == "f" else x for x in wide))
        results = map(np.asarray, result if isinstance(result, tuple) else [result])
        return [x.astype(DTYPES[dtype_for(x.dtype)].numpy) for x in results]


def assert_agrees(device, op, inputs, place, tolerance):
    def build(batch):
        results = queue(batch, op, *(place(batch, x) for x in inputs))
        return list(results) if isinstance(results, tuple) else [results]

    pairs = zip(compute(device, build, fused=True), meaning(op, inputs), strict=True)
    for found, expected in pairs:
        limit = tolerance * (expected.dtype.kind == "f")
        np.testing.assert_allclose(found, expected, limit, limit, err_msg=repr(op), strict=True)


def check_record(device, name, seeds):
    record = RECORDS[name]
    make, tolerance, views = next(SAMPLES[base] for base in record.__mro__ if base in SAMPLES)
    for seed in seeds:
        draw = Draw(record, seed)

        def place(batch, x, draw=draw):
            return behind_a_view(batch, draw, x) if views else plainly(batch, x)

        assert_agrees(device, *make(draw), place, tolerance)


def plainly(batch, x):
    return batch.upload(x, dtype_for(x.dtype) if isinstance(x, np.ndarray) else None)


@pytest.mark.parametrize("name", OWN)
def test_a_record_gives_its_numpy_meaning(exact_device, name):
    # Each new kernel costs the simulator a second or two.
    counts = {"cpu": 30 if targets.is_numpy(exact_device) else 5, "wgpu": 3, "cuda": 1}
    check_record(exact_device, name, range(counts[exact_device.info.backend]))


@pytest.mark.slow
@pytest.mark.parametrize("name", OWN)
def test_a_record_gives_its_numpy_meaning_on_many_more(gpu_target, name):
    device = targets.shared_device(gpu_target, activations="f32")
    check_record(device, name, range(1, 3) if gpu_target == "cuda" else range(3, 15))


@pytest.mark.parametrize(
    "shapes", [[(1, 1), (1, 1)], [(2, 65, 9), (9, 130)], [(63, 257), (3, 257, 3)]]
)
@pytest.mark.parametrize("name", targets.select("native", "vulkan", "cuda"))
def test_a_product_of_doubles_is_accurate_to_doubles(name, rng, shapes):
    device = targets.shared_device(name)
    a, b = (rng.standard_normal(shape) for shape in shapes)

    def build(batch):
        return batch.upload(a, "f64") @ batch.upload(b, "f64")

    if "f64" in types_on(device):
        np.testing.assert_allclose(compute(device, build, fused=True), a @ b, 1e-13, 1e-13)
    else:
        with pytest.raises(NotImplementedError, match="has no f64"):
            compute(device, build)


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        pytest.param(
            name, dtype, marks=[pytest.mark.slow] if name != "native" and "64" in dtype else []
        )
        for name in targets.select("native", "vulkan", "cuda")
        for dtype in EDGES
    ],
)
def test_maps_are_numpys_at_extremes(name, dtype, count):
    """Seven at a time, joined into one kernel."""
    device, (values, limits) = targets.shared_device(name), EDGES[dtype]
    if dtype not in types_on(device):
        pytest.skip(f"this GPU has no {dtype}")
    inputs = [values[:, None], values][-count:]
    ops = [
        record()
        for record in map(RECORDS.get, OWN)
        if issubclass(record, Map) and record.arity[0] == count and dtype in record.takes
        if record.name != "pow" or dtype[0] == "f"
    ]

    def build(batch):
        handles = [batch.upload(x, dtype) for x in inputs]
        results = [op(*handles).astype(dtype) for op in ops]
        return [np.stack(results[first : first + 7]) for first in range(0, len(ops), 7)]

    for op, found in zip(ops, np.concatenate(compute(device, build, fused=True)), strict=True):
        with np.errstate(all="ignore"):
            expected = np.asarray(op.numpy(*inputs)).astype(values.dtype)
        if limits:
            np.testing.assert_allclose(found, expected, *limits, err_msg=op.name)
        else:
            np.testing.assert_array_equal(found, expected, err_msg=op.name)


@pytest.fixture
def new_ops():
    """What a contributor would write in one file of `graph/ops`."""

    @elementwise(lambda a, b: np.where(a > b, a - b, 0))
    def excess(a, b):
        return where(a > b, a - b, 0)

    class Moments(Op):
        axis: int = 0

        def rule(self, x):
            return [Result(np.empty(x.shape).sum(self.axis).shape)] * 2

        def numpy(self, x):
            return x.mean(self.axis), x.var(self.axis)

        def decompose(self, x):
            mean = x.mean(self.axis, keepdims=True)
            return mean.squeeze(self.axis), ((x - mean) ** 2).mean(self.axis)

    yield excess, Moments
    del RECORDS["excess"], RECORDS["moments"]


def test_a_new_elementwise_op_runs_broadcasts_and_fuses(device, normal, new_ops):
    a, b, before = normal(3, 1, 65), normal(5, 1), device.stats.launches

    def build(batch):
        return new_ops[0](batch.upload(a) * 2, batch.upload(b)).tanh().sum(-1)

    expected = np.tanh(np.maximum(2.0 * a - b, 0)).sum(-1)
    assert_close(compute(device, build, fused=True), expected)
    assert device.stats.launches - before == (4 if targets.is_numpy(device) else 1)


def test_a_new_op_of_two_results_is_decomposed_where_it_has_no_kernel(device, normal, new_ops):
    x, before = normal(5, 65), device.stats.launches
    mean, variance = compute(device, lambda b: list(new_ops[1](1)(b.upload(x))), fused=True)
    assert_close(mean, x.mean(1, np.float64))
    assert_close(variance, x.var(1, np.float64))
    assert device.stats.launches - before == (1 if targets.is_numpy(device) else 2)
