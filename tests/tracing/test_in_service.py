"""A function that is called again and again: new numbers, new shapes, and data that stays put."""

import gc
import math
import warnings

import numpy as np
import pytest

import trueno
from tests.support import targets
from tests.tracing.support import assert_as_numpy

on_each_backend = pytest.mark.parametrize("name", targets.select("cpu", "native", "vulkan", "cuda"))
where_code_is_compiled = pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[] if name == "native" else [pytest.mark.slow])
        for name in targets.select("native", "vulkan", "cuda")
    ],
)


@pytest.fixture
def cpu():
    return targets.shared_device("cpu")


def counting(function, device):
    """`function` jitted, and a list that grows by one with each trace."""
    traces = []

    def counted(*args):
        traces.append(1)
        return function(*args)

    return trueno.jit(counted, device=device), traces


def assigns_a_number(x, a):
    own = np.zeros(3)
    own[0] = x[0] = a / 2
    x *= a
    return own


COMPUTED_WITH = {
    "arithmetic": lambda x, a: (x * a, a - x, x / (1 + a * a), x.astype(np.float32) * -a, x > a),
    "functions of it": lambda x, a: (x * np.sqrt(a) + abs(a) ** 2, x**a, x * (a // 1)),
    "choices": lambda x, a: (np.where(x > 1, a, x), np.clip(x, -a, a), np.full_like(x, a)),
    "a guard that holds": lambda x, a: x * a if a > 0 and isinstance(a, int | float) else x,
    "returned": lambda x, a: (x + 1, a, a * 2 + 1),
    "assigned": assigns_a_number,
}


@pytest.mark.parametrize("values", [(0.1, 2.5, 3.0), (1, 5, 3), np.array([0.1, 7.0])])
@pytest.mark.parametrize("case", COMPUTED_WITH)
def test_a_number_that_is_only_computed_with_causes_no_new_trace(cpu, case, values):
    jitted, traces = counting(COMPUTED_WITH[case], cpu)
    for value in values:
        assert_as_numpy(cpu, COMPUTED_WITH[case], np.array([0.5, 1, 4]), value, jitted=jitted)
    assert len(traces) == 1


NEEDED = {
    "a size": lambda x, n: x[:n] + np.arange(n) + np.zeros(n),
    "a loop": lambda x, n: sum(x for _ in range(n)) + x * len([0] * n),
    "a branch": lambda x, n: x * n if n % 2 else -x,
    "the math module": lambda x, n: x * math.exp(n),
    "a key": lambda x, n: x * {1: 4, 2: 5, 3: 6}[n],
    "text": lambda x, n: (x + 1, f"{n:03d}", str(n)),
    "its type": lambda x, n: x * n if type(n) is int else x,
    "a method": lambda x, n: x * n.bit_length(),
    "a power that changes type": lambda x, n: x.astype(int) * 2 ** (n - 2),
    "a branch on an array of it": lambda x, n: x if (np.ones(2) * (n / 2)).sum() > 2 else -x,
    "beyond 32 bits": lambda x, n: x.astype(int) + 2 ** (20 * n),
    "narrow integers": lambda x, n: x.astype(np.uint8) < 100 * n,
}


@pytest.mark.parametrize("case", NEEDED)
def test_a_number_whose_value_is_needed_gives_numpys_result_each_time(cpu, case):
    jitted = trueno.jit(NEEDED[case], device=cpu)
    for n in (1, 2, 3, 1):
        assert_as_numpy(cpu, NEEDED[case], np.array([1.0, 150, 250]), n, jitted=jitted)


def test_a_number_that_python_cannot_compute_with_raises_as_in_python(cpu):
    jitted = trueno.jit(lambda x, a: x * (1 / a), device=cpu)
    assert jitted(np.ones(1), 2.0) == 0.5
    with pytest.raises(ZeroDivisionError):
        jitted(np.ones(1), 0.0)


@where_code_is_compiled
def test_a_new_rate_or_length_compiles_nothing(name, normal):
    device, rate = targets.shared_device(name), 0.0

    def descend(w, x, g):
        return w - rate * (x.T @ g), x.T @ x / len(x)

    jitted = trueno.jit(descend, device=device)
    for length in (36, 40, 44, 52, 60):
        rate += 0.125
        assert_as_numpy(
            device, descend, normal(8, 4), normal(length, 8), normal(length, 4),
            tolerance=2e-2, jitted=jitted,
        )  # fmt: skip
        if length == 36:
            compilations = device.stats.compilations
    assert device.stats.compilations == compilations


def diffuse(u, dt):
    around = u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]
    u[1:-1, 1:-1] += dt * (around - 4 * u[1:-1, 1:-1])
    return u


@where_code_is_compiled
@pytest.mark.parametrize("in_place", [True, False])
def test_between_the_steps_of_a_stencil_only_the_time_step_crosses(name, normal, in_place):
    device, expected = targets.shared_device(name), normal(12, 12)
    function = diffuse if in_place else lambda u, dt: diffuse(u.copy(), dt)
    step, first = trueno.jit(function, on_device=True), device.upload(expected)
    u, before = step(first, 0.0), device.stats
    for dt in np.linspace(0.001, 0.01, 1000).tolist():
        u, expected = step(u, dt), diffuse(expected, dt)
    after = device.stats
    assert after.bytes_uploaded - before.bytes_uploaded == 4 * 1000
    assert (after.bytes_read, after.compilations) == (before.bytes_read, before.compilations)
    assert (u is first) == in_place
    np.testing.assert_allclose(u.read_sync(), expected, atol=1e-4)


async def test_results_stay_on_the_device_in_their_own_types(cpu):
    def function(x, counts):
        counts += 1
        return {"same": x, "sum": x.sum(), "order": x.argsort(), "ones": np.ones(2), "name": "a"}

    x, counts = np.array([3.0, 1e-300]), np.zeros(2, int)
    found = await trueno.jit(function, device=cpu, on_device=True).run(x, counts)
    assert found.pop("name") == "a" and counts.tolist() == [1, 1]
    assert [buffer.dtype for buffer in found.values()] == ["f64", "f64", "i64", "f64"]
    assert [buffer.read_sync().tolist() for buffer in found.values()] == [
        [3, 1e-300], 3, [1, 0], [1, 1],
    ]  # fmt: skip


def test_a_buffer_is_updated_in_place_whatever_the_function_returns(cpu):
    def swap(a, b):
        a[:], b[:] = b.copy(), a.copy()
        return a.sum()

    a, b, jitted = cpu.upload([1, 2]), cpu.upload([3, 4]), trueno.jit(swap)
    assert jitted(a, b) == 7
    assert (a.read_sync().tolist(), b.read_sync().tolist()) == ([3, 4], [1, 2])
    with pytest.raises(trueno.TruenoError, match="overlaps"):
        jitted(a, a)


def test_a_buffer_outside_the_arguments_is_seen_as_it_now_is(cpu):
    weights = cpu.upload([1, 2])
    uses = [lambda x: x @ weights, lambda x: np.dot(x, weights), lambda x: x @ weights.read_sync()]
    functions = [trueno.jit(use, device=cpu) for use in uses]
    assert [function(np.ones(2)) for function in functions] == [3] * 3
    trueno.jit(lambda w: w.fill(5))(weights)
    assert [function(np.ones(2)) for function in functions] == [10] * 3


def test_a_run_that_fails_leaves_its_arguments_as_they_were():
    device = targets.shared_device("native")

    def bump(x, i):
        x += 1
        x[i] = 0

    for x in (device.upload([1, 2]), np.float32([1, 2])):
        with pytest.raises(IndexError):
            trueno.jit(bump, device=device)(x, np.array([2]))
        assert np.asarray(x).tolist() == [1, 2]


class Foreign:
    """An array of some other library."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def test_anything_with_dlpack_is_an_argument(cpu):
    values = np.array([1700000001.0, 2])
    assert trueno.jit(np.diff, device=cpu)(Foreign(values)) == -1699999999
    trueno.jit(lambda x: x.fill(3), device=cpu)(Foreign(values))
    assert values.tolist() == [3, 3]


@pytest.mark.parametrize("name", targets.select("cuda"))
def test_an_array_on_the_gpu_is_used_and_updated_where_it_lies(name):
    import cupy

    device, x = targets.shared_device(name), cupy.asarray(np.float32([1, 2, 3, 4]))
    jitted, before = trueno.jit(lambda x: x.fill(x.sum()), device=device), device.stats
    jitted(x)
    assert device.stats.bytes_uploaded == before.bytes_uploaded
    assert x.get().tolist() == [10] * 4


AXPY = trueno.CustomOp(
    "axpy",
    inputs=("x", "y"),
    shape=lambda x, y: x,
    numpy=lambda x, y, a: a * x + y,
    wgsl="""
    struct Params { a: f32, size: u32 }
    var<uniform> params: Params;
    var<storage, read> x: array<f32>;
    var<storage, read> y: array<f32>;
    var<storage, read_write> out: array<f32>;
    @compute @workgroup_size(256)
    fn main(@builtin(global_invocation_id) id: vec3<u32>) {
        if (id.x < params.size) { out[id.x] = params.a * x[id.x] + y[id.x]; }
    }""",
    cuda="""
    extern "C" __global__ void axpy(const float* x, const float* y, float* out, float a, int size) {
        int i = blockIdx.x * blockDim.x + threadIdx.x;
        if (i < size) out[i] = a * x[i] + y[i];
    }""",
)


@on_each_backend
def test_a_function_can_call_a_custom_op(name, rng):
    def function(x, a):
        return AXPY(x[::-1], np.arange(5.0), a=a) + 1

    assert_as_numpy(targets.shared_device(name), function, rng.random(5), 2.5)


@pytest.mark.parametrize("name", targets.select("vulkan-gpu-tiles"))
def test_a_device_without_64_bits_warns_once_unless_float32_is_asked_for(name):
    device = targets.shared_device(name)
    with warnings.catch_warnings(record=True, action="always") as said:
        trueno.jit(np.argsort, device=device)(np.ones(3, np.float32))
        trueno.jit(np.diff, device=device, float32=True)(np.ones(3))
        jitted = trueno.jit(np.diff, device=device)
        jitted(np.ones(3))
        jitted(np.ones(4))
    (warning,) = said
    assert "has no float64" in str(warning.message) and "float32=True" in str(warning.message)
    assert warning.filename == __file__


def test_float32_narrows_on_purpose(cpu):
    times = np.array([1700000001.0, 1700000002, 1700000004])
    assert trueno.jit(np.diff, device=cpu)(times).tolist() == [1, 2]
    assert trueno.jit(np.diff, device=cpu, float32=True)(times).tolist() == [0, 0]


def test_functions_and_their_traces_share_their_memory():
    with targets.open_target("cpu") as device:
        functions = [trueno.jit(f, device=device) for f in (np.cumsum, np.sort, np.tanh)]
        for size in range(20_000, 20_030):
            for function in functions:
                function(np.ones(size, np.float32))
        assert device.stats.bytes_in_use < 8 * 4 * 20_030


def calls_with_new_shapes(device, count):
    """The device's bytes, its kernels and Python's objects, after half the calls and after all."""
    jitted, found = trueno.jit(lambda x, a: (x * a).sum(1), device=device), []
    for n in range(count):
        x = np.ones((2 + n % 101, 20 + n % 103), np.float32)
        assert jitted(x, 0.5)[-1] == x.shape[1] / 2
        if n + 1 in (count // 2, count):
            gc.collect()
            stats = device.stats
            found.append(np.array([stats.bytes_in_use, stats.compilations, len(gc.get_objects())]))
    return found


@pytest.mark.parametrize(
    ("name", "count"),
    [
        *((name, 200) for name in targets.select("native")),
        *(
            pytest.param(name, count, marks=pytest.mark.slow)
            for name, count in (("native", 10_000), ("vulkan", 2_000), ("cuda", 2_000))
            if targets.select(name)
        ),
    ],
)
def test_ever_new_shapes_keep_memory_flat(name, count):
    with targets.open_target(name) as device:
        half, end = calls_with_new_shapes(device, count)
    assert (end - half <= [2**17, 2, 1000]).all(), (half, end)
