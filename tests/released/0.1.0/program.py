"""A program for trueno 0.1.0, on which it passes. It must never change. Its argument is a model."""

import asyncio
import sys

import numpy as np

import trueno
import trueno.llm

rng = np.random.default_rng(0)
device = trueno.open_device(trueno.Config(activations="f32"))


def close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-4)


async def a_batch_replays():
    batch, cache = trueno.GpuCommandBatch(device), trueno.PipelineCache()
    x = batch.upload([1, 2, -3, 4])
    y = batch.add(batch.scale(batch.relu(x), 2), batch.upload([0.5] * 4))
    await batch.execute_with_cache(cache)
    close(await batch.read(y), [2.5, 4.5, 0.5, 8.5])
    kept = batch.export(y)
    batch.write(x, np.zeros(4))
    batch.execute_sync(outputs=[y])
    close(batch.read_sync(y) - kept.read_sync(), [-2, -4, 0, -8])


def a_graph_runs_with_dispatchers():
    x, w = rng.standard_normal((2, 32)), rng.standard_normal((8, 32))
    graph = trueno.ComputeGraph()
    product = graph.mul_mat(graph.input("x", (2, 32)), graph.constant(w))
    doubled = graph.add_op(trueno.TensorOp.SCALE, [product], trueno.OpParams(factor=2))
    graph.output("y", doubled)
    assert graph.nodes[product].op is trueno.TensorOp.MUL_MAT
    assert graph.nodes[doubled].params.factor == 2
    seen = []

    class Listing(trueno.KernelDispatch):
        def dispatch_mul_mat(self, node, out, x, weight):
            seen.append(node.op)

        def dispatch_unary(self, node, out, x):
            seen.append(node.op)

    class Watching(device.dispatcher_type):
        def dispatch_mul_mat(self, node, out, x, weight):
            seen.append(weight.shape)
            super().dispatch_mul_mat(node, out, x, weight)

    assert trueno.execute_graph(graph, Listing()) == 2
    result = device.compile(graph, dispatcher=Watching).run_sync({"x": x})
    close(result.outputs["y"], 2 * x @ w.T)
    assert seen == [trueno.TensorOp.MUL_MAT, trueno.TensorOp.SCALE, (8, 32)]


def a_cache_gives_causal_attention():
    q, k, v = rng.standard_normal((3, 2, 64))
    cache = trueno.KvCache(device, 32, kv_heads=1, head_dim=64, theta=10000)
    batch = trueno.GpuCommandBatch(device)
    view = cache.at(batch.upload([0, 1], "i32"))
    out = batch.attention(batch.upload(q), batch.upload(k), batch.upload(v), 1, 1, cache=view)
    batch.execute_sync()
    close(batch.read_sync(out)[0], v[0].astype(np.float16))  # The first token sees only itself.


async def a_model_generates():
    with trueno.llm.load(sys.argv[1], device, context=64, kv_dtype="f32", max_sequences=2) as model:
        ids = model.tokenizer.encode("The sky is")
        done = await model.generate(ids, max_tokens=4)
        pieces = list(model.stream_sync(ids, max_tokens=4))
        assert done.text == "".join(piece.text for piece in pieces)
        assert (done.finish_reason, len(done.tokens)) == ("length", 4)
        assert (await model.logits(ids, chunk=8))[-1].argmax() == done.tokens[0]
        assert model.context == 64 and model.device is device
        assert model.stats.free_pages == model.stats.pages


asyncio.run(a_batch_replays())
a_graph_runs_with_dispatchers()
a_cache_gives_causal_attention()
asyncio.run(a_model_generates())
print("passed")
