import numpy as np

import trueno
from tests.graph.ops.samples import sample
from trueno.graph.op import Map
from trueno.graph.ops import (
    activations,
    indexing,
    layout,
    reductions,
    rows,
    scans,
    scatter,
    sorting,
)
from trueno.graph.ops.custom import Custom
from trueno.graph.ops.elementwise import Cast, Where


@sample(Map)
def any_map(draw):
    dtype = draw.dtype(draw.record.takes)
    inputs = [draw.array(shape, dtype) for shape in draw.broadcasting(draw.record.arity[0])]
    if draw.record.name == "pow" and dtype == "i32":
        inputs[1] = np.asarray(abs(inputs[1]))
    return draw.record(), inputs


@sample(activations.LeakyRelu, activations.Elu, activations.Scale)
def with_a_factor(draw):
    return draw.record(draw.rng.uniform(-2, 2)), [draw.array(draw.shape())]


@sample(activations.Clip)
def clip(draw):
    return draw.record(draw.of(-np.inf, -0.5), draw.of(0.25, np.inf)), [draw.array(draw.shape())]


@sample(Cast)
def cast(draw):
    x = draw.array(draw.shape(1), dtype := draw.dtype())
    wanted = draw.of(*(name for name in ("f32", "i32", "bool") if name != dtype))
    return Cast(wanted), [np.where(x > 1, 0, 5 * x) if dtype == "f32" else x]


@sample(Where)
def where(draw):
    dtypes = ("bool", *[draw.dtype()] * 2)
    return Where(), list(map(draw.array, draw.broadcasting(3), dtypes))


@sample(layout.Reshape, layout.Transpose, layout.Slice, layout.Broadcast, layout.Copy)
def moves(draw):
    x = draw.array(draw.shape(1, 4, empty=True), draw.dtype())
    order = tuple(draw.rng.permutation(x.ndim).tolist())
    ends = [draw.of(None, int(draw.rng.integers(-9, 9))) for _ in range(2)]
    attributes = {
        "reshape": [tuple(x.shape[axis] for axis in order)],
        "transpose": [order],
        "slice": [*ends, draw.of(1, 2, 3, -1, -2), draw.axis(x.shape)],
        "broadcast": [(2, *(3 if size == 1 else size for size in x.shape))],
        "copy": [],
    }
    return draw.record(*attributes[draw.record.name]), [x]


@sample(layout.Concat)
def concat(draw):
    shape, dtype = draw.shape(1, 2), draw.dtype()
    axis = draw.axis(shape) % len(shape)
    sizes = [draw.of(0, 1, 4, 65) for _ in range(draw.of(1, 3, 9))]
    return layout.Concat(axis), [draw.array(layout.replaced(shape, axis, n), dtype) for n in sizes]


@sample(reductions.AlongAxis, tolerance=5e-5)
def along_an_axis(draw):
    x = draw.array(draw.shape(1), draw.dtype(draw.record.takes))
    if draw.record is reductions.Prod and x.dtype == np.float32:
        x = 1 + x / 64
    return draw.record(draw.of(None, draw.axis(x.shape), draw.axis(x.shape))), [x]


@sample(reductions.Dot, tolerance=5e-5)
def dot(draw):
    return reductions.Dot(), list(draw.array((2, draw.of(0, 3, 257, 9001))))


@sample(scans.Scan, tolerance=5e-5)
def scan(draw):
    x = draw.array(draw.shape(1, 2), draw.dtype(draw.record.total.takes))
    if draw.record is scans.Cumprod and x.dtype == np.float32:
        x = 1 + x / 64
    return draw.record(draw.axis(x.shape)), [x]


@sample(scans.ChunkScan)
def chunk_scan(draw):
    return scans.ChunkScan(scans.Cumsum(1)), [draw.array((3, 65)), draw.array((3, 4))]


@sample(rows.AlongRows)
def along_rows(draw):
    x = draw.array(draw.shape(1))
    gains = [draw.array(x.shape[-1:]) for _ in range(draw.record.arity[0] - 1)]
    return draw.record(*[0.1] * bool(gains)), [x, *gains]


@sample(indexing.Arange)
def arange(draw):
    return indexing.Arange(draw.shape()), []


@sample(indexing.CheckIndex)
def check_index(draw):
    return indexing.CheckIndex(65), [draw.indices(draw.shape(), 65)]


@sample(indexing.Gather)
def gather(draw):
    x = draw.array(draw.shape(1), draw.dtype())
    axis = draw.axis(x.shape) % x.ndim
    shape = layout.replaced([draw.of(1, size) for size in x.shape], axis, draw.of(1, 5))
    return indexing.Gather(axis), [x, draw.indices(shape, x.shape[axis])]


@sample(indexing.Pad)
def pad(draw):
    x = draw.array(draw.shape(1, 2), dtype := draw.dtype())
    widths = tuple((draw.of(0, 1, 9), draw.of(0, 2)) for _ in x.shape)
    mode = ("constant", "edge", "reflect", "symmetric", "wrap")[draw.seed % 5]
    return indexing.Pad(widths, mode), [x, draw.array((), dtype)]


@sample(indexing.Windows)
def windows(draw):
    x = draw.array(draw.shape(1, 2), draw.dtype())
    axis = draw.axis(x.shape)
    return indexing.Windows(min(draw.of(1, 3, 4), x.shape[axis]), axis), [x]


@sample(indexing.Require)
def require(draw):
    return indexing.Require(), [x := draw.array(draw.shape(), "i32"), np.ones(x.shape, bool)]


@sample(sorting.TopK)
def top_k(draw):
    x = draw.array((*draw.shape(0, 1), draw.of(1, 3, 33, 257, 700)), draw.dtype())
    k = min(draw.of(1, 5, 40, x.shape[-1]), x.shape[-1])
    return sorting.TopK(k, draw.of(True, False)), [x]


@sample(sorting.Searchsorted)
def searchsorted(draw):
    a, values = (draw.array(shape, draw.dtype()) for shape in (draw.shape(1, 1), draw.shape()))
    return sorting.Searchsorted(draw.of("left", "right")), [np.sort(a), values]


@sample(scatter.SetSlice)
def set_slice(draw):
    x = draw.array(draw.shape(1), draw.dtype())
    ranges = tuple(range(n)[draw.of(0, 1) : draw.of(None, -1) : draw.of(1, 1, 3)] for n in x.shape)
    return scatter.SetSlice(ranges), [x, draw.array(list(map(len, ranges)), draw.dtype())]


@sample(scatter.Scatter)
def scatter_rows(draw):
    combine = ("add", "set", "maximum", "minimum", "multiply")[draw.seed % 5]
    x = draw.array(draw.shape(1, 2), draw.dtype(("f32", "i32")))
    indices = draw.indices(draw.of(1, 3, 17), len(x))
    return scatter.Scatter(combine), [
        x,
        indices,
        draw.array((len(indices), *x.shape[1:]), draw.dtype(("f32", "i32"))),
    ]


DOUBLE = trueno.CustomOp(
    "double",
    inputs=("x",),
    shape=lambda x: x,
    numpy=lambda x: 2 * x,
    wgsl="""var<storage, read> x: array<f32>; var<storage, read_write> out: array<f32>;
        @compute @workgroup_size(256) fn main(@builtin(global_invocation_id) id: vec3<u32>) {
            if id.x < arrayLength(&out) { out[id.x] = 2.0 * x[id.x]; } }""",
    cuda="""extern "C" __global__ void twice(const float* x, float* out, int size) {
        int i = blockIdx.x * blockDim.x + threadIdx.x; if (i < size) out[i] = 2 * x[i]; }""",
)


@sample(Custom)
def custom(draw):
    return Custom(DOUBLE), [draw.array(draw.shape())]
