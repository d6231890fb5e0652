"""The forward pass of llama, qwen2 and qwen3, as a graph."""

from collections.abc import Mapping, Sequence

from trueno.graph.builder import ComputeGraph
from trueno.graph.cache import CacheView
from trueno.graph.node import NodeId, Resident
from trueno.llm.models.hyperparameters import Hyperparameters


def forward(
    g: ComputeGraph,
    model: Hyperparameters,
    weights: Mapping[str, Resident],
    tokens: NodeId,
    caches: Sequence[CacheView],
    rows: NodeId | None = None,
) -> NodeId:
    """The logits of `tokens`, or only of those at `rows`. `weights` go by their GGUF names."""

    def norm(x: NodeId, name: str) -> NodeId:
        return g.rms_norm(x, g.constant(weights[f"{name}.weight"]), model.norm_eps)

    def linear(x: NodeId, name: str) -> NodeId:
        y = g.mul_mat(x, g.constant(weights[f"{name}.weight"]))
        return g.add(y, g.constant(weights[f"{name}.bias"])) if f"{name}.bias" in weights else y

    def head_norm(x: NodeId, name: str) -> NodeId:
        if f"{name}.weight" not in weights:
            return x
        return g.reshape(norm(g.reshape(x, (-1, model.head_dim)), name), x.shape)

    x = g.get_rows(g.constant(weights["token_embd.weight"]), tokens)
    for number, cache in enumerate(caches):
        layer = f"blk.{number}"
        h = norm(x, f"{layer}.attn_norm")
        q, k, v = (linear(h, f"{layer}.attn_{name}") for name in "qkv")
        q, k = head_norm(q, f"{layer}.attn_q_norm"), head_norm(k, f"{layer}.attn_k_norm")
        attended = g.attention(q, k, v, model.heads, model.kv_heads, cache=cache)
        x = g.add(x, linear(attended, f"{layer}.attn_output"))

        h = norm(x, f"{layer}.ffn_norm")
        gated = g.swiglu(linear(h, f"{layer}.ffn_gate"), linear(h, f"{layer}.ffn_up"))
        x = g.add(x, linear(gated, f"{layer}.ffn_down"))

    x = x if rows is None else g.get_rows(x, rows)
    return linear(norm(x, "output_norm"), "output" if "output.weight" in weights else "token_embd")
