"""The launches that the CUDA dispatcher chooses for full-sized work, without memory or a run."""

from contextlib import contextmanager
from dataclasses import replace

import pytest

import trueno
from trueno.llm.synthetic import SHAPES
from trueno.runtime.executor import executor_of
from trueno.runtime.plan import Plan
from trueno.runtime.program import plan_of

MULTIPROCESSORS = 132


@contextmanager
def as_card(device, architecture=None, multiprocessors=MULTIPROCESSORS):
    """Choose kernels as for another card."""
    gpu = executor_of(device).driver.gpu
    other = replace(gpu, architecture=architecture or gpu.architecture)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            executor_of(device).driver, "gpu", replace(other, multiprocessors=multiprocessors)
        )
        yield


def planned(device, build, architecture=90, multiprocessors=MULTIPROCESSORS):
    """`build(graph, tensor)` returns the results, and `tensor(shape, dtype)` makes an operand."""
    graph = trueno.ComputeGraph()
    results = build(
        graph, lambda shape, dtype="f32": graph.constant(executor_of(device).describe(shape, dtype))
    )
    for number, result in enumerate(results if isinstance(results, list) else [results]):
        graph.output(str(number), result)
    with as_card(device, architecture, multiprocessors), pytest.MonkeyPatch.context() as patch:
        patch.setattr(executor_of(device).driver, "record", lambda *arguments: None)
        patch.setattr(executor_of(device), "pipeline", lambda *arguments: None)
        patch.setattr(Plan, "_allocate", lambda *arguments: None)
        return plan_of(device.compile(graph)).launches


def product(dtype, tokens, rows, columns):
    return lambda g, tensor: g.mul_mat(tensor((tokens, columns)), tensor((rows, columns), dtype))


def layer(device, name, tokens, context=4096):
    """A Q4_K_M layer of the model `name`, and its output matrix for one token."""
    shape = SHAPES[name]
    width, ffn, kv_width = shape.width, shape.ffn_width, shape.kv_heads * shape.head_dim
    heads = {"heads": shape.heads, "kv_heads": shape.kv_heads}
    cache = trueno.KvCache(device, 16, kv_heads=shape.kv_heads, head_dim=shape.head_dim)

    def build(g, tensor):
        def project(x, rows, columns, dtype="q4_k"):
            return g.mul_mat(x, tensor((rows, columns), dtype))

        def normed(x):
            return g.rms_norm(x, tensor((width,)), eps=1e-5)

        x = tensor((tokens, width))
        h = normed(x)
        q, k, v = (
            g.add(project(h, rows, width, dtype), tensor((rows,)))
            for rows, dtype in ((width, "q4_k"), (kv_width, "q4_k"), (kv_width, "q6_k"))
        )
        pages = (tokens, context // 16) if tokens <= 8 else (context // 16,)
        view = cache.at(tensor((tokens,), "i32"), tensor(pages, "i32"))
        x = g.add(x, project(g.attention(q, k, v, **heads, cache=view), width, width))
        h = normed(x)
        hidden = g.swiglu(project(h, ffn, width), project(h, ffn, width))
        x = g.add(x, project(hidden, width, ffn, "q6_k"))
        return [x, project(normed(tensor((1, width))), shape.vocab_size, width, "q6_k")]

    return build
