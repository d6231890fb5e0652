from dataclasses import replace

import numpy as np
import pytest

import trueno
from tests.support import targets
from tests.support.guards import assert_close, compute
from trueno.batch import plan_of_batch

WGSL = """\
struct Params { size: u32, gain: f32, shift: i32 }
var<uniform> params: Params;
var<storage, read> x: array<f32>;  // var<storage, read> unused: array<f32>;
var<storage, read_write> out: array<f32>;

@compute @workgroup_size(256)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    if id.x < params.size {
        out[id.x] = params.gain * x[id.x] * x[id.x] + f32(params.shift);
    }
}
"""
CUDA = """\
extern "C" __global__
void square(const float* x, float* out, unsigned size, float gain, int shift) {
    unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < size) {
        out[i] = gain * x[i] * x[i] + shift;
    }
}
"""
SQUARE = trueno.CustomOp(
    "square",
    inputs=("x",),
    shape=lambda x: x,
    wgsl=WGSL,
    cuda=CUDA,
    numpy=lambda x, gain, shift: gain * x * x + shift,
)


def edited(old, new):
    return replace(SQUARE, wgsl=WGSL.replace(old, new), cuda=CUDA.replace(old, new))


def run(device, op, x=(1, 2), **scalars):
    return compute(device, lambda b: b.apply(op, b.upload(x), **scalars))


def test_a_custom_op_runs_between_built_in_ones_in_one_submit(device, normal):
    x, batch = normal(3, 257), trueno.GpuCommandBatch(device)
    source = batch.upload(x)
    y = batch.sum(batch.apply(SQUARE, batch.relu(source), gain=2, shift=-1), -1)
    for data in (x, -x):
        batch.write(source, data)
        before = device.stats
        batch.execute_sync([y])
        assert_close(batch.read_sync(y), (2 * np.maximum(data, 0) ** 2 - 1).sum(-1), 1e-4)
        assert device.stats.submits - before.submits == device.config.graph_replay
    assert device.stats.compilations == before.compilations
    assert [launch.label for launch in plan_of_batch(batch).launches] == ["relu", "square", "sum"]


def test_scalars_change_without_a_new_pipeline(device):
    run(device, SQUARE, gain=1.0, shift=0)
    before = device.stats.compilations
    assert run(device, SQUARE, gain=np.float64(0.5), shift=np.int64(3)).tolist() == [3.5, 5]
    assert device.stats.compilations == before


@pytest.mark.parametrize("mistake", ["* oops(", "* ; ("])
def test_a_compile_error_shows_the_users_own_line(gpu, mistake):
    line = 9 if gpu.info.backend == "wgpu" else 5
    with pytest.raises(trueno.TruenoError, match=f"square does not compile at line {line}: out"):
        run(gpu, edited("gain * ", f"gain {mistake}"), gain=1, shift=0)
    assert run(gpu, SQUARE, gain=1, shift=0).tolist() == [1, 4]


@pytest.mark.parametrize(
    ("scalars", "message"), [({"gain": 1}, "shift"), ({"gain": 1, "shift": 0.5}, "shift is 0.5")]
)
def test_scalars_are_checked_against_the_source(gpu, scalars, message):
    with pytest.raises(trueno.TruenoError, match=message):
        run(gpu, SQUARE, **scalars)


def test_buffers_are_checked_against_the_source(gpu):
    with pytest.raises(trueno.TruenoError, match="'x'"):
        run(gpu, replace(SQUARE, inputs=("y",)), gain=1, shift=0)
    writes_x = replace(
        SQUARE, wgsl=WGSL.replace("read>", "read_write>"), cuda=CUDA.replace("const", "")
    )
    with pytest.raises(trueno.TruenoError, match="only out"):
        run(gpu, writes_x, gain=1, shift=0)


def test_a_backend_without_a_source_says_so(device):
    language = {"wgpu": "wgsl", "cuda": "cuda", "cpu": "numpy"}[device.info.backend]
    op, batch, g = (
        replace(SQUARE, **{language: None}),
        trueno.GpuCommandBatch(device),
        trueno.ComputeGraph(),
    )
    g.output("y", g.apply(op, g.input("x", 2)))
    for attempt in (lambda: batch.apply(op, batch.upload([1])), lambda: device.compile(g)):
        with pytest.raises(
            NotImplementedError, match=f"square cannot run .* no {language}= source"
        ):
            attempt()


def test_a_dispatcher_swaps_a_kernel_through_emit(device):
    kernel = trueno.Kernel("square", wgsl=WGSL, cuda=CUDA, numpy=SQUARE.numpy)

    class Squaring(device.dispatcher_type):
        def dispatch_silu(self, node, out, x):
            between = self.scratch(x.shape)
            self.emit(kernel, {"x": x, "out": between}, {"gain": 1, "shift": 0})
            self.emit(kernel, {"x": between, "out": out}, {"gain": 1, "shift": 1})

    class InPlace(device.dispatcher_type):
        def dispatch_silu(self, node, out, x):
            self.emit(kernel, {"x": out, "out": out}, {"gain": 1, "shift": 0})

    g = trueno.ComputeGraph()
    g.output("y", g.scale(g.silu(g.relu(g.input("x", 2))), 2))
    assert device.compile(g, Squaring).run_sync({"x": [2, -3]}).outputs["y"].tolist() == [34, 2]
    with pytest.raises(ValueError, match="also an input"):
        device.compile(g, InPlace)


@pytest.mark.parametrize("name", targets.select("vulkan"))
def test_wgsl_says_when_it_does_not_fit_its_launch(name):
    device = targets.shared_device(name)
    for op, message in (
        (replace(SQUARE, threads=64), r"workgroup_size\(256\), but threads is 64"),
        (replace(SQUARE, grid=lambda x: 70000), "workgroup_index"),
        (edited("fn main", "fn other"), "main"),
        (edited("shift: i32", "shift: i32, tint: vec3<f32>"), "f32, i32 and u32"),
        (edited("x: array<f32>; ", "x: array<f32, 99>; "), "Validation Error"),
    ):
        with pytest.raises(trueno.TruenoError, match=message):
            run(device, op, gain=1, shift=0)
    assert run(device, SQUARE, gain=1, shift=0).tolist() == [1, 4]
