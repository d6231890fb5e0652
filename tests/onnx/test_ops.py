"""Seeded random uses of the ops with many options, against ONNX Runtime.

ONNX's own tests leave out most combinations, and give every op its weights as inputs.
"""

import numpy as np
import onnx
import pytest
from onnx import helper

import trueno
from tests.graph.ops.samples import Draw
from tests.onnx.support import checked, model

USES = {}


def use(function):
    USES[function.__name__] = function
    return function


def f32(*values):
    return np.array(values, np.float32)


@use
def recurrent(d):
    kind, gates = d.of(("RNN", 1), ("GRU", 3), ("LSTM", 4))
    direction = d.of("forward", "reverse", "bidirectional")
    ways, steps, batch, size = 1 + (direction == "bidirectional"), d.of(1, 4), d.of(1, 3), 5
    inputs = [
        d.array(shape) / 2
        for shape in ((steps, batch, 3), (ways, gates * size, 3), (ways, gates * size, size))
    ]
    optional = [d.array((ways, 2 * gates * size)), d.rng.integers(1, steps + 1, batch, np.int32)]
    optional += [d.array((ways, batch, size)) for _ in range(1 + (kind == "LSTM"))]
    optional += [d.array((ways, 3 * size))] * (kind == "LSTM")
    options = {"direction": direction, "hidden_size": size} | d.of({}, {"clip": 0.7})
    options |= {
        "GRU": {"linear_before_reset": d.of(0, 1)},
        "LSTM": {"input_forget": d.of(0, 1)},
    }.get(kind, {})
    if kind == "GRU" and d.of(0, 1):
        options |= {"activations": ["HardSigmoid", "Softsign"] * ways}
        options |= {"activation_alpha": [0.3] * ways, "activation_beta": [0.4] * ways}
    return kind, [*inputs, *(d.of(x, None) for x in optional)], options, 2 + (kind == "LSTM")


def window(d, axes, dilates=True):
    def each(*choices):
        return [d.of(*choices) for _ in range(axes)]

    options = {"kernel_shape": each(2, 3), "strides": each(1, 2)}
    if d.of(0, 0, 1):
        return options | {"auto_pad": d.of("SAME_UPPER", "SAME_LOWER", "VALID")}
    return options | {"pads": each(0, 1) + each(0, 1), "dilations": each(1, 1 + dilates)}


def image(d, axes, channels=4):
    return d.array((2, channels, *(d.of(5, 6, 8) for _ in range(axes))))


@use
def convolution(d):
    axes, groups, kind = d.of(1, 2, 3), d.of(1, 2, 4), d.of("Conv", "ConvTranspose")
    options = window(d, axes) | {"group": groups}
    weight = d.array((4, 4 // groups, *options["kernel_shape"]))
    if kind == "ConvTranspose" and "pads" in options:
        options["output_padding"] = [d.of(0, n - 1) for n in options["strides"]]
    return kind, [image(d, axes), weight, d.of(None, d.array(4))], options, 1


@use
def pool(d):
    axes, kind = d.of(1, 2, 3), d.of("MaxPool", "AveragePool", "LpPool")
    options = window(d, axes, kind != "AveragePool")
    options |= {"ceil_mode": d.of(0, 1)} if "pads" in options else {}
    options |= {"count_include_pad": d.of(0, 1)} if kind == "AveragePool" else {}
    return kind, [image(d, axes)], options, 1 + (kind == "MaxPool")


@use
def resize(d):
    options = {"mode": d.of("nearest", "linear", "cubic")}
    options["coordinate_transformation_mode"] = d.of(
        "half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners"
    )
    options["nearest_mode"] = d.of("floor", "ceil", "round_prefer_floor", "round_prefer_ceil")
    sizes = [None, np.array([2, 4, d.of(1, 3, 10), d.of(4, 13, 16)])]
    return (
        "Resize",
        [image(d, 2), None, *d.of([f32(1, 1, d.of(0.5, 2), d.of(0.75, 1.5, 3))], sizes)],
        options,
        1,
    )


@use
def grid_sample(d):
    options = {"mode": d.of("nearest", "linear", "cubic"), "align_corners": d.of(0, 1)}
    options["padding_mode"] = d.of(
        "zeros", "reflection", *["border"] * (options["mode"] != "cubic")
    )
    grid = d.array((2, 3, 7, 2))
    return (
        "GridSample",
        [image(d, 2), grid.clip(-0.99, 0.99) if options["mode"] == "cubic" else grid],
        options,
        1,
    )


@use
def regions(d):
    corners = np.sort(d.rng.uniform(-2, 18, (5, 2, 2)), 1).reshape(5, 4).astype(np.float32)
    options = {
        "output_height": 2,
        "output_width": 3,
        "sampling_ratio": d.of(0, 2),
        "spatial_scale": 0.5,
    }
    options["coordinate_transformation_mode"] = d.of("half_pixel", "output_half_pixel")
    return "RoiAlign", [image(d, 2), corners, d.rng.integers(2, size=5)], options, 1


@use
def suppression(d):
    boxes, scores = abs(d.array((2, 60, 4))), d.array((2, 3, 60))
    limits = [np.array([d.of(0, 5, 2**63 - 1)]), f32(d.of(0.1, 0.5)), d.of(None, f32(0.5), f32(9))]
    return "NonMaxSuppression", [boxes, scores, *limits], {"center_point_box": d.of(0, 1)}, 1


@use
def integers(d):
    def levels(*shape):
        return d.rng.integers(d.of(0, 200), 256, shape, np.uint8)

    if d.of(0, 1):
        depth = d.of(3, 700, 5000)
        return (
            "MatMulInteger",
            [levels(2, 3, depth), levels(depth, 5), levels(), d.of(None, levels(5))],
            {},
            1,
        )
    options = window(d, 2) | {"group": 2}
    inputs = [levels(1, 400, 5, 6), levels(4, 200, *options["kernel_shape"]), d.of(None, levels())]
    return "ConvInteger", inputs, options, 1


@use
def slices(d):
    def ends():
        return np.array([d.of(-(2**63), -9, -6, -2, 0, 1, 4, 9) for _ in range(2)])

    steps = np.array([d.of(-2, -1, 1, 3) for _ in range(2)])
    return "Slice", [image(d, 2), ends(), ends(), np.array([-1, 2]), steps], {}, 1


@use
def unique(d):
    options = {"sorted": d.of(0, 1)} | d.of({}, {"axis": 0}, {"axis": -1})
    return "Unique", [np.rint(d.array((9, 2)))], options, 4


def check_use(device, name, seed):
    draw = Draw(type("Use", (), {"name": name}), seed)
    kind, inputs, options, count = USES[name](draw)
    names = ["" if x is None else f"in{n}" for n, x in enumerate(inputs)]
    arrays = {name: np.asarray(x) for name, x in zip(names, inputs, strict=True) if name}
    fed = {name: x for name, x in arrays.items() if name == "in0" or draw.of(0, 1)}
    results = [f"out{n}" for n in range(count)]
    graph = helper.make_graph(
        [helper.make_node(kind, names, results, **options)],
        name,
        [
            helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for n, x in fed.items()
        ],
        [helper.make_empty_tensor_value_info(result) for result in results],
        [onnx.numpy_helper.from_array(x, name) for name, x in arrays.items() if name not in fed],
    )
    made = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 20)])
    try:
        checked(onnx.shape_inference.infer_shapes(made), device, fed, tolerance=2e-5)
    except Exception as error:
        error.add_note(f"seed {seed}: {kind} with {options}")
        raise


@pytest.mark.parametrize("name", USES)
def test_on_numpy(host, name):
    for seed in range(40):
        check_use(host, name, seed)


@pytest.mark.parametrize("name", USES)
def test_on_wgpu(wgpu, name):
    check_use(wgpu, name, 40)


@pytest.mark.parametrize("given", ['"", "", sizes', '"", scales'])
@pytest.mark.parametrize(
    ("rounding", "expected"),
    [("round_prefer_ceil", [1, 5, 8, 11, 15, 18]), ("round_prefer_floor", [1, 4, 8, 11, 14, 18])],
)
def test_resize_rounds_exact_ties_as_it_is_told(host, given, rounding, expected):
    """From 20 values to 6, the second lies at 4.5 and the fifth at 14.5."""
    made = model(
        f"""(float[20] x) => (float[6] y) {{
            y = Resize <mode = "nearest", nearest_mode = "{rounding}"> (x, {given})
        }}""",
        sizes=[6],
        scales=f32(0.3),
    )
    assert trueno.onnx.load(made, host).run_sync({"x": np.arange(20)})["y"].tolist() == expected


def test_layer_normalization_runs_in_an_opset_from_before_it(host, normal):
    text = "(float[3,8] x) => (float[3,8] y) { y = LayerNormalization <epsilon = 0.1> (x, g, b) }"
    checked(model(text, 14, g=normal(8), b=normal(8)), host, {"x": normal(3, 8)})
