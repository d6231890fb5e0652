"""The launches that a dispatcher chooses for full-sized work, without memory or a run."""

import pytest

import trueno
from trueno.kernels.paths import forced
from trueno.llm.synthetic import SHAPES, ModelShape
from trueno.runtime.executor import executor_of
from trueno.runtime.plan import Plan
from trueno.runtime.program import plan_of

MODELS = {**SHAPES, "llama-3-8b": ModelShape("llama", 32, 4096, 14_336, 32, 8, 128, 128_256, 8192)}


def launches_of(device, build):
    """`build(graph, tensor)` returns the results, and `tensor(shape, dtype)` makes an operand."""
    graph, executor = trueno.ComputeGraph(), executor_of(device)
    results = build(
        graph, lambda shape, dtype="f32": graph.constant(executor.describe(shape, dtype))
    )
    for number, result in enumerate(results if isinstance(results, list) else [results]):
        graph.output(str(number), result)
    with pytest.MonkeyPatch.context() as patch, forced(device):
        patch.setattr(executor.driver, "record", lambda *arguments: None)
        patch.setattr(executor, "pipeline", lambda *arguments: None)
        patch.setattr(Plan, "allocate", lambda *arguments: None)
        return plan_of(device.compile(graph)).launches


def product(dtype, tokens, rows, columns):
    return lambda g, tensor: g.mul_mat(tensor((tokens, columns)), tensor((rows, columns), dtype))


def attention(device, heads, kv_heads, head_dim, dtype, rows, tables=()):
    """With a context of 4,096. `tables` is `(rows,)` if each row has its own sequence."""
    cache = trueno.KvCache(device, 16, kv_heads=kv_heads, head_dim=head_dim, dtype=dtype)

    def build(g, tensor):
        view = cache.at(tensor((rows,), "i32"), tensor((*tables, 256), "i32"))
        q, k, v = (tensor((rows, count * head_dim)) for count in (heads, kv_heads, kv_heads))
        return g.attention(q, k, v, heads, kv_heads, cache=view)

    return build


def layer(device, name, tokens, context=4096, finer="q6_k", outputs=1):
    """A Q4_K_M layer of the model `name`, and its output matrix for `outputs` tokens.

    V and the down projection are `finer`: half of such a model's layers have them in Q6_K.
    """
    shape = MODELS[name]
    width, ffn, kv_width = shape.width, shape.ffn_width, shape.kv_heads * shape.head_dim
    heads = {"heads": shape.heads, "kv_heads": shape.kv_heads}
    cache = trueno.KvCache(device, 16, kv_heads=shape.kv_heads, head_dim=shape.head_dim)

    def build(g, tensor):
        def project(x, rows, columns, dtype="q4_k"):
            return g.mul_mat(x, tensor((rows, columns), dtype))

        def biased(x):
            return g.add(x, tensor(x.shape[-1:])) if shape.architecture == "qwen2" else x

        def normed(x):
            return g.rms_norm(x, tensor((width,)), eps=1e-5)

        x = tensor((tokens, width))
        h = normed(x)
        q, k, v = (
            biased(project(h, rows, width, dtype))
            for rows, dtype in ((width, "q4_k"), (kv_width, "q4_k"), (kv_width, finer))
        )
        pages = (tokens, context // 16) if tokens <= 8 else (context // 16,)
        view = cache.at(tensor((tokens,), "i32"), tensor(pages, "i32"))
        x = g.add(x, project(g.attention(q, k, v, **heads, cache=view), width, width))
        h = normed(x)
        hidden = g.swiglu(project(h, ffn, width), project(h, ffn, width))
        x = g.add(x, project(hidden, width, ffn, finer))
        return [x, project(normed(tensor((outputs, width))), shape.vocab_size, width, "q6_k")]

    return build
