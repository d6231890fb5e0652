import asyncio
import json
import pickle

import numpy as np
import pytest

import trueno
from tests.support import oracles, targets
from tests.support.guards import assert_close
from trueno import OpParams, TensorOp
from trueno.graph.op import RECORDS


class Count(trueno.KernelDispatch):
    def __init__(self):
        self.seen = []

    def dispatch_rms_norm(self, node, out, *inputs):
        self.seen.append(node.op)

    dispatch_mul_mat = dispatch_attention = dispatch_add = dispatch_rms_norm


def attention_block(normal, width=1536, kv_width=256, rows=4, heads=12):
    g = trueno.ComputeGraph()
    x, gamma = g.input("x", (rows, width)), normal(width)
    weights = [normal(n, width) / width**0.5 for n in (width, kv_width, kv_width)]
    h = g.rms_norm(x, g.constant(gamma), eps=1e-6)
    q, k, v = (g.mul_mat(h, g.constant(w)) for w in weights)
    kv_heads = heads * kv_width // width
    g.output("y", g.add(x, g.attention(q, k, v, heads=heads, kv_heads=kv_heads)))

    def oracle(x):
        q, k, v = (oracles.rms_norm(x, gamma, 1e-6) @ w.T for w in weights)
        return x + oracles.attention(q, k, v, heads, kv_heads)

    return g, oracle


def test_an_empty_graph_makes_no_launch(device):
    assert trueno.execute_graph(trueno.ComputeGraph(), Count()) == 0
    assert device.compile(trueno.ComputeGraph()).run_sync().n_launches == 0


def test_an_attention_block_makes_six_launches_in_order(normal):
    (g, _), counter = attention_block(normal), Count()
    assert (g.n_leafs, g.n_ops) == (5, 6)
    assert trueno.execute_graph(g, counter) == 6
    assert counter.seen == [
        TensorOp.RMS_NORM,
        *[TensorOp.MUL_MAT] * 3,
        TensorOp.ATTENTION,
        TensorOp.ADD,
    ]


async def test_a_program_runs_on_arrays_and_buffers(device, normal):
    (g, oracle), x = attention_block(normal), normal(4, 1536)
    program = device.compile(g)
    result = await program.run({"x": x})
    assert_close(result.outputs["y"], oracle(x), 2e-5)
    assert result.n_launches == (6 if device.info.backend == "cpu" else 3)
    assert result.elapsed_us > 0

    once = (await program.run({"x": device.upload(x)}, on_device=True)).outputs["y"]
    uploaded = device.stats.bytes_uploaded
    twice = (await program.run({"x": once}, on_device=True)).outputs["y"]
    assert device.stats.bytes_uploaded == uploaded
    assert_close(await once.read(), oracle(x), 2e-5)
    assert_close(await twice.read(), oracle(oracle(x)), 5e-5)


async def test_concurrent_runs_keep_their_own_results(device, normal):
    g = trueno.ComputeGraph()
    g.output("y", g.scale(g.input("x", 64), 3))
    program, rows = device.compile(g), normal(10, 64)
    results = await asyncio.gather(*(program.run({"x": row}) for row in rows))
    assert np.array_equal([result.outputs["y"] for result in results], 3 * rows)


def test_leaves_may_be_outputs_and_inputs_may_be_weights(device, normal):
    g, w = trueno.ComputeGraph(), normal(3, 8).astype(np.float16)
    g.input("unused", 2)
    weights = g.output("w", g.input("w", (3, 8), "f16"))
    ids = g.output("ids", g.constant([2, 0], "i32"))
    g.output("rows", g.reshape(g.get_rows(weights, ids), -1))
    outputs = device.compile(g).run_sync({"w": w}).outputs
    assert outputs["ids"].tolist() == [2, 0]
    assert np.array_equal(outputs["w"], w)
    assert np.array_equal(outputs["rows"], w[[2, 0]].ravel())


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({}, "missing input 'x'"),
        ({"x": [1, 2], "z": 1}, "unknown input 'z'"),
        ({"x": [1, 2, 3]}, r"input 'x' has shape \(2,\), but the data has \(3,\)"),
        ([1, 2], "must be a dict"),
    ],
)
def test_wrong_inputs_are_named(inputs, message):
    g = trueno.ComputeGraph()
    g.output("y", g.relu(g.input("x", 2)))
    with pytest.raises(trueno.TruenoError, match=message):
        trueno.open_device("cpu").compile(g).run_sync(inputs)


def test_op_methods_rest_on_add_leaf_and_add_op(device):
    g = trueno.ComputeGraph()
    x = g.add_leaf((2,), name="x")
    y = g.output("y", g.add_op(TensorOp.SCALE, [x], OpParams(factor=3)))
    node = g.nodes[y]
    assert (node.op, node.shape, node.inputs, node.params.factor) == (TensorOp.SCALE, (2,), (x,), 3)
    assert g.nodes[x].op is TensorOp.NONE
    for op, inputs, message in (
        (TensorOp.ADD, [x, 7], "add: input 7 is missing"),
        (TensorOp.ADD, [x], "add: takes 2 inputs, not 1"),
        (TensorOp.MUL_MAT, [0, 1], "mul_mat: w has shape"),
        (TensorOp.NONE, [], "not an op"),
        (TensorOp.RELU, [trueno.ComputeGraph().input("x", 2)], "invalid node ID"),
    ):
        with pytest.raises(trueno.TruenoError, match=message):
            g.add_op(op, inputs)
    assert device.compile(g).run_sync({"x": [1, 2]}).outputs["y"].tolist() == [3, 6]


#: The manual's table, by the method that each op goes to.
METHODS = {
    "add": lambda g, x: x + x,
    "mul": lambda g, x: x * x,
    "silu": lambda g, x: x.silu(),
    "unary": lambda g, x: np.log(x),
    "binary": lambda g, x: x - x,
    "reduce": lambda g, x: x.argmax(0),
    "softmax": lambda g, x: x.log_softmax(),
    "rms_norm": lambda g, x: x.rms_norm(g.constant([1, 1])),
    "layer_norm": lambda g, x: x.layer_norm(*[g.constant([1, 1])] * 2),
    "matmul": lambda g, x: x @ x,
    "mul_mat": lambda g, x: x.mul_mat(x),
    "get_rows": lambda g, x: x.get_rows(g.constant([0], "i32")),
    "rope": lambda g, x: x.rope(g.constant([0, 1], "i32")),
    "attention": lambda g, x: x.attention(x, x),
    "copy": lambda g, x: g.copy(x),
    "reshape": lambda g, x: x.reshape(4),
    "layout": lambda g, x: x.T,
    "op": lambda g, x: np.where(g.constant([True, False], "bool"), x, x),
}


@pytest.mark.parametrize("method", METHODS)
def test_an_op_goes_to_its_method_and_is_named_if_that_is_not_overridden(method):
    g, seen = trueno.ComputeGraph(), []
    node = g.nodes[METHODS[method](g, g.input("x", (2, 2)))]
    only = {f"dispatch_{method}": lambda self, node, *values: seen.append(node)}
    assert trueno.execute_graph(g, type("Only", (trueno.KernelDispatch,), only)()) == 1
    assert seen == [node]
    with pytest.raises(NotImplementedError, match=f"cannot run {node.op.name} "):
        trueno.execute_graph(g, trueno.KernelDispatch())


def test_a_dispatcher_can_compute_on_the_host():
    class Host(trueno.KernelDispatch):
        def dispatch_mul(self, node, out, a, b):
            out[...] = a * b
            self.last = out

    g, host = trueno.ComputeGraph(), Host()
    x = g.input("x", 2)
    g.mul(g.mul(x, x), g.constant([10, 100]))
    assert trueno.execute_graph(g, host, {"x": [2, 3]}) == 2
    assert host.last.tolist() == [40, 900]


def test_nothing_is_fused_into_an_overridden_op_unless_it_asks(gpu, normal):
    seen = []

    class Watching(gpu.dispatcher_type):
        def dispatch_mul_mat(self, node, out, x, weight):
            seen.append(node.fused)
            super().dispatch_mul_mat(node, out, x, weight)

    class Fusing(Watching):
        def supports_fusion(self, op):
            return True

    (g, oracle), x = attention_block(normal, 64, 32, 2, 2), normal(2, 64)
    for dispatcher, launches in ((Watching, 6), (Fusing, 3)):
        result = gpu.compile(g, dispatcher=dispatcher).run_sync({"x": x})
        assert_close(result.outputs["y"], oracle(x))
        assert result.n_launches == launches
    assert [fused is not None for fused in seen] == [False, False, False, True]
    with pytest.raises(TypeError, match="not a subclass"):
        gpu.compile(g, dispatcher=Count)


def test_a_profile_has_every_launch(device, normal, tmp_path):
    program = device.compile(attention_block(normal)[0])
    if not targets.has_timestamps():
        with pytest.raises(trueno.TruenoError, match="no timestamp queries"):
            program.profile({"x": normal(4, 1536)})
        return
    profile = program.profile({"x": normal(4, 1536)}, repeats=1)
    assert len(profile.launches) == program.n_launches
    assert 1 < sum(launch.nbytes for launch in profile.launches) / (4 * 1536 * 2048) < 1.05
    assert profile.seconds > 0
    assert "GB/s" in profile.table()
    assert "attention" in profile.table()
    profile.save_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert [event["name"] for event in events] == [launch.kernel for launch in profile.launches]


def test_a_graph_is_drawn_before_and_after_fusion(gpu, normal):
    g, _ = attention_block(normal, 64, 32, 2, 2)
    g.output('a "name" <b>', g.relu(g.input("z", 1)))
    before, after = g.draw(), gpu.compile(g).draw()
    assert before.startswith("flowchart TD")
    assert before.count('"mul_mat<') == 3
    assert '"rms_norm + 3 mul_mats<' in after
    assert "a #34;name#34; #60;b#62;" in after
    declared = {line.strip().split("[")[0].rstrip("(") for line in after.splitlines()}
    assert {line.split()[0] for line in after.splitlines() if "-->" in line} <= declared
    assert g._repr_markdown_() == f"```mermaid\n{before}\n```"


def test_public_objects_describe_themselves(device):
    g = trueno.ComputeGraph()
    y = g.output("y", g.scale(g.input("x", (2, 3)), 2))
    program, batch = device.compile(g), trueno.GpuCommandBatch(device)
    for thing, text in (
        (g, "ComputeGraph(1 ops, 1 leaves, inputs=['x'], outputs=['y'])"),
        (g.nodes[y], "%1 = scale(%0): f32[2, 3]"),
        (g.nodes[y].params, "OpParams(factor=2.0)"),
        (program, "Program(1 launches, inputs=['x']"),
        (program.run_sync({"x": np.ones((2, 3))}), "GraphExecResult({'y': (2, 3)}, 1 launches"),
        (batch.upload([1, 2], "i32"), "BufferId(0, i32[2])"),
        (batch, "0 operations, 1 buffers, not executed"),
        (device.upload([1, 2]), "Buffer(f32[2], 8 bytes"),
        (device, device.info.name),
        (trueno.PipelineCache(), "PipelineCache(0 pipelines)"),
        (
            trueno.KvCache(device, 20, kv_heads=2, head_dim=8),
            "KvCache(32 tokens, 2 heads of 8, f16)",
        ),
    ):
        assert text in repr(thing)


def test_every_op_is_a_true_member_of_tensor_op_and_a_node_can_be_made_from_one():
    own = {name for name, record in RECORDS.items() if record.__module__.startswith("trueno.")}
    assert own <= {member.value for member in TensorOp}
    assert pickle.loads(pickle.dumps(TensorOp("where"))) is TensorOp["WHERE"]
    node = trueno.TensorNode(1, TensorOp.SCALE, (2,), "f32", (0,), OpParams(factor=3))
    assert (node.op, node.params.factor, node.operation.factor) == (TensorOp.SCALE, 3, 3)
    assert trueno.TensorNode(0, TensorOp.NONE, (2,)).is_leaf
