"""Runs replay, share their weights, read back only what decides a shape, and refuse bad inputs."""

import asyncio
import gc
import warnings

import numpy as np
import pytest

import trueno
from tests.onnx.support import checked, model
from tests.support import targets
from trueno.core.errors import InvalidValueError, OutOfRangeError, StateError, UnsupportedError
from trueno.onnx.programs import KEPT_RUNS
from trueno.runtime.element_types import types_on

TO_THE_END = 2**63 - 1


def change(device, work):
    before = vars(device.stats)
    work()
    return {name: count - before[name] for name, count in vars(device.stats).items()}


def layer(normal):
    return model(
        """(float[n,256] x) => (float[n,256] y, int64[2] size) {
            t = Transpose(w)
            p = MatMul(x, t)
            size = Shape(p)
            r = Reshape(p, size)
            y = Relu(r)
        }""",
        w=normal(256, 256),
    )


def test_a_known_shape_replays_as_one_submit(gpu, normal):
    inputs = {"x": normal(1, 256)}
    network = checked(layer(normal), gpu, inputs)
    counts = change(gpu, lambda: network.run_sync(inputs))
    assert [counts[name] for name in ("submits", "launches", "compilations")] == [1, 1, 0]
    assert counts["bytes_uploaded"] == counts["bytes_read"] == inputs["x"].nbytes


def test_many_shapes_share_one_copy_of_the_weights_and_memory_stays_flat(normal):
    gc.disable()
    try:
        with targets.open_target("cpu") as device:
            network, used = trueno.onnx.load(layer(normal), device), []
            for rows in range(3 * KEPT_RUNS, 0, -1):
                network.run_sync({"x": normal(rows, 256)})
                used.append(device.stats.bytes_in_use)
            assert device.stats.bytes_uploaded // 1024 == 256 + sum(range(3 * KEPT_RUNS + 1))
            assert max(used) == used[0]
            network.close()
            gc.collect()
            assert device.stats.bytes_in_use == 0
            with pytest.raises(StateError, match="closed"):
                network.run_sync({"x": normal(1, 256)})
    finally:
        gc.enable()


async def test_tasks_run_at_once_and_take_buffers(wgpu, normal):
    network = trueno.onnx.load(layer(normal), wgpu)
    rows = [normal(1, 256) for _ in range(4)]
    together = await asyncio.gather(*(network.run({"x": wgpu.upload(x)}) for x in rows))
    for x, found in zip(rows, together, strict=True):
        found["size"][:] = 0
        np.testing.assert_array_equal(found["y"], network.run_sync({"x": x})["y"])
    assert network.run_sync({"x": rows[0]})["size"].tolist() == [1, 256]


def test_a_shape_that_depends_on_data_reads_back_only_a_count(wgpu, normal):
    made = model(
        """(float[1000] x) => (float total) {
            e = Exp(x)
            big = Greater(e, one)
            places = NonZero(big)
            chosen = Gather(e, places)
            total = ReduceSum <keepdims = 0> (chosen)
        }""",
        one=np.float32(1),
    )
    x = normal(1000)
    network = checked(made, wgpu, {"x": x}, {"x": x + 1}, {"x": -abs(x)}, {"x": x[::-1].copy()})
    counts = change(wgpu, lambda: network.run_sync({"x": x}))
    assert (counts["submits"], counts["compilations"]) == (2, 0)
    assert counts["bytes_read"] <= 32 and counts["bytes_uploaded"] == x.nbytes


def test_an_input_that_is_a_shape_needs_no_cut_and_is_not_taken_for_the_last(wgpu, normal):
    made = model(
        "(float[12] x, int64[2] s) => (float[a,b] y) { r = Reshape(x, s) y = Transpose(r) }"
    )
    runs = [{"x": normal(12), "s": np.array(s)} for s in ([3, 4], [2, 6], [3, 4])]
    assert change(wgpu, lambda: checked(made, wgpu, *runs))["submits"] == 3


COLLATZ = """(int64 n, int64 most) => (int64 last, int64[k] path) {
    go = Greater(n, one)
    last, path = Loop(most, go, n) <body = step
            (int64 i, bool c, int64 v) => (bool more, int64 next, int64 seen) {
        rest = Mod(v, two)
        odd = Equal(rest, one)
        next = If(odd) <then_branch = a () => (int64 p) { t = Mul(v, three) p = Add(t, one) },
                        else_branch = b () => (int64 q) { q = Div(v, two) }>
        more = Greater(next, one)
        seen = Add(next, i)
    }>
}"""


def test_loops_and_branches_follow_the_data(host, wgpu):
    runs = [
        {"n": np.array(n), "most": np.array(m)}
        for n, m in ((6, TO_THE_END), (7, 3), (6, 99), (1, 5))
    ]
    for device in (host, wgpu):
        checked(model(COLLATZ, one=1, two=2, three=3), device, *runs)


def test_a_loop_gathers_a_sequence(wgpu, normal):
    made = model(
        """(float[n,3] x) => (float[m,3] y) {
            rows = SplitToSequence(x)
            count = SequenceLength(rows)
            none = SequenceEmpty()
            all = Loop(count, yes, none) <body = step
                (int64 i, bool c, seq(float[1,3]) s) => (bool d, seq(float[1,3]) t) {
                d = Identity(c)
                row = SequenceAt(rows, i)
                e = Exp(row)
                t = SequenceInsert(s, e, zero)
            }>
            y = ConcatFromSequence <axis = 0> (all)
        }""",
        yes=True,
        zero=0,
    )
    checked(made, wgpu, {"x": normal(3, 3)})


def test_an_endless_loop_is_refused(host):
    made = model(
        """(float x) => (float y) { y = Loop("", yes, x) <body = step
            (int64 i, bool c, float v) => (bool d, float w) {
            d = Identity(c)
            w = Identity(v)
        }> }""",
        yes=True,
    )
    with pytest.raises(UnsupportedError, match="more than 10,000 steps"):
        trueno.onnx.load(made, host).run_sync({"x": 1})


def test_a_function_of_the_model_takes_attributes(host, normal):
    made = model(
        """(float[4] x) => (float[4] y) { a = local.Leak <slope = 0.5> (x) y = local.Leak(a) }
        <domain: "local", opset_import: ["": 20]>
        Leak <slope: float = 0.25> (v) => (w) { w = LeakyRelu <alpha: float = @slope> (v) }"""
    )
    x = normal(4)
    found = trueno.onnx.load(made, host).run_sync({"x": x})["y"]
    np.testing.assert_array_equal(found, np.where(x < 0, x / 8, x))


LOOKUP = "(int64[n] ids, float[1,3] x) => (float[n,3] y) { rows = Gather(w, ids) y = Add(rows, x) }"


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        (
            {"ids": None},
            r"missing input 'ids'; the model takes ids: int64\[n\], x: float32\[1, 3\]",
        ),
        ({"idz": [0]}, "unknown input 'idz'"),
        ({"x": np.ones((1, 4))}, r"x: float32\[1, 3\] cannot take shape \(1, 4\)"),
        ({"ids": [[0]]}, r"cannot take shape \(1, 1\)"),
        ({"ids": [0.5]}, "cannot take the value 0.5"),
        ({"ids": ["a"]}, "input 'ids': expected real numbers"),
        # A device with int64 finds it as an index, and any other as an input.
        ({"ids": [2**32]}, "index 2147483647 is out of range|'ids' has the value 4294967296"),
        ({"ids": [5]}, "index 5 is out of range: it must be 0 to 4"),
        ({"ids": [-6]}, "index -6 is out of range"),
    ],
)
def test_a_bad_input_is_named_and_the_network_goes_on(gpu, normal, changed, message):
    weight, good = normal(5, 3), {"ids": [-1], "x": [[0, 0, 0]]}
    network = trueno.onnx.load(model(LOOKUP, w=weight), gpu)
    with pytest.raises(InvalidValueError, match=message):
        network.run_sync({name: x for name, x in (good | changed).items() if x is not None})
    np.testing.assert_array_equal(network.run_sync(good)["y"], weight[-1:])


def test_sizes_that_disagree_name_the_node(host, normal):
    made = model("(float[n] a, float[n] b) => (float[n] y) { y = Add(a, b) }")
    with pytest.raises(InvalidValueError, match=r"Add node 'y' on \(float32\[2\], float32\[3\]\)"):
        trueno.onnx.load(made, host).run_sync({"a": normal(2), "b": normal(3)})


@pytest.mark.parametrize(
    ("nodes", "fits", "overflows"),
    [
        ("y = Add(x, x)", 2**30 - 1, 2**30),
        ("y = Mul(x, x)", 46340, 2**16),
        ("y = Neg(x)", 1 - 2**31, -(2**31)),
        ("y = CumSum(x, zero)", 2**30 - 1, 2**30),
        ("f = Cast <to = 1> (x) g = Mul(f, f) y = Cast <to = 7> (g)", 2**15, 2**16),
    ],
)
@pytest.mark.parametrize("name", targets.select("native", "vulkan-gpu-tiles"))
def test_an_int64_result_past_32_bits_is_right_or_else_an_error(name, nodes, fits, overflows):
    made, device = (
        model(f"(int64[2] x) => (int64[2] y) {{ {nodes} }}", zero=0),
        targets.shared_device(name),
    )
    network, large = checked(made, device, {"x": np.array([fits] * 2)}), np.array([overflows] * 2)
    if "i64" in types_on(device):
        checked(made, device, {"x": large})
        return
    with pytest.raises(OutOfRangeError, match="computes int64 in 32 bits"):
        network.run_sync({"x": large})


@pytest.mark.parametrize("name", targets.select("native", "vulkan"))
def test_gather_checks_an_index_into_a_single_value(name):
    made = model("(float[1] x, int64[1] i) => (float[1] y) { y = Gather(x, i) }")
    network = checked(
        made, targets.shared_device(name), {"x": np.float32([7]), "i": np.array([-1])}
    )
    with pytest.raises(OutOfRangeError, match="index 5 is out of range"):
        network.run_sync({"x": [7], "i": [5]})


DOUBLES = """(double[3,5] x) => (double[3,4] y) {
    p = MatMul(x, w)
    s = Softmax(p)
    e = Tanh(s)
    y = Add(e, big)
}"""


@pytest.mark.parametrize("name", targets.select("cpu", "native", "vulkan", "cuda"))
def test_a_network_of_doubles_is_accurate_to_doubles(name, rng):
    device = targets.shared_device(name)
    if "f64" not in types_on(device):
        pytest.skip("this GPU has no f64")
    made = model(DOUBLES, w=rng.standard_normal((5, 4)), big=1 + rng.random(4))
    checked(made, device, {"x": rng.standard_normal((3, 5))}, tolerance=1e-13)


def test_what_has_no_f64_kernel_is_narrowed_with_one_warning(host):
    made = model("(double[n] x) => (double[n] y) { e = Erf(x) y = Add(e, x) }")
    with warnings.catch_warnings(record=True, action="always") as said:
        for network in (trueno.onnx.load(made, host), trueno.onnx.load(made, host, float32=True)):
            for count in (1, 2):
                found = network.run_sync({"x": np.full(count, 0.5)})["y"]
                np.testing.assert_allclose(found, 1.0204998778130465, 1e-7)
    (warning,) = said
    assert "Erf node 'e'" in str(warning.message) and "float32=True" in str(warning.message)


def test_an_input_takes_a_buffer_of_its_own_type_or_of_the_basic_one(host):
    made = model("(int64[3] n, uint8[3] b) => (int64[3] y) { c = Cast <to = 7> (b) y = Add(n, c) }")
    network = trueno.onnx.load(made, host)
    for first, second in (("i32", "i32"), ("i64", "u8")):
        inputs = {"n": host.upload([1, 2, 3], first), "b": host.upload([255, 0, 7], second)}
        assert network.run_sync(inputs)["y"].tolist() == [256, 2, 10]


@pytest.mark.parametrize("name", targets.select("vulkan-gpu-tiles"))
def test_a_constant_past_32_bits_is_an_error_only_where_it_matters(name):
    device = targets.shared_device(name)

    def with_huge(nodes):
        return model(
            f"(int64[1] x, float[4,4] v) => (int64[1] y, float[a,b] z) {{ {nodes} }}",
            huge=[TO_THE_END],
            one=[1],
            starts=[0, 1],
        )

    inputs = {"x": np.array([3]), "v": np.eye(4, dtype=np.float32)}
    harmless = "y = Min(x, huge) n = Sub(x, one) "
    harmless += "ends = Concat <axis = 0> (n, huge) z = Slice(v, starts, ends)"
    checked(with_huge(harmless), device, inputs)
    with pytest.raises(OutOfRangeError, match=f"Max node 'y'.*{TO_THE_END}"):
        trueno.onnx.load(with_huge("y = Max(x, huge) z = Neg(v)"), device).run_sync(inputs)


def test_random_numbers_are_fresh_unless_seeded(wgpu):
    made = model(
        """(float[n] x) => (float[n] a, float[n] b, float[n] u) {
            a = RandomNormalLike <mean = 1.0, scale = 2.0> (x)
            b = RandomNormalLike <mean = 1.0, scale = 2.0> (x)
            u = RandomUniformLike <seed = 3.0, low = -1.0> (x)
        }"""
    )
    network = trueno.onnx.load(made, wgpu)
    first, second = (network.run_sync({"x": np.zeros(100_000)}) for _ in range(2))
    a, u = first["a"], first["u"]
    assert [a.mean(), a.std(), (a > 5).mean() * 10] == pytest.approx([1, 2, 0.2275], abs=0.05)
    assert np.quantile(u, [0, 0.25, 0.5, 1]) == pytest.approx([-1, -0.5, 0, 1], abs=0.02)
    others = [first["b"], second["a"], np.roll(a, 1), u]
    assert abs(np.corrcoef(a, others)[0, 1:]).max() < 0.02
    np.testing.assert_array_equal(u, second["u"])


def test_without_a_device_a_network_runs_where_its_buffers_are(host, normal):
    made, x = layer(normal), normal(3, 256)
    expected = trueno.onnx.load(made, host).run_sync({"x": x})["y"]
    network = trueno.onnx.load(made)
    with targets.open_target("cpu") as other:
        np.testing.assert_array_equal(network.run_sync({"x": other.upload(x)})["y"], expected)
        with pytest.raises(InvalidValueError, match="another device"):
            trueno.onnx.load(made, host).run_sync({"x": other.upload(x)})
    np.testing.assert_allclose(network.run_sync({"x": x})["y"], expected, atol=1e-3)


def test_outputs_stay_on_the_device_and_go_into_the_next_run(gpu, normal):
    network, x = trueno.onnx.load(layer(normal), gpu), normal(3, 256)
    expected = network.run_sync({"x": network.run_sync({"x": x})["y"]})["y"]
    before = gpu.stats.bytes_read
    first = network.run_sync({"x": x}, on_device=True)
    second = network.run_sync({"x": first["y"]}, on_device=["y"])
    network.run_sync({"x": x}, on_device=True)
    assert gpu.stats.bytes_read == before
    np.testing.assert_array_equal(second["y"].read_sync(), expected)
    assert first["size"].read_sync().tolist() == second["size"].tolist() == [3, 256]
    with pytest.raises(InvalidValueError, match="on_device names 'z'"):
        network.run_sync({"x": x}, on_device=["z"])
