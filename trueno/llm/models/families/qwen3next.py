"""Qwen3-Next: Qwen3.5's mixture, in files that keep each key head's value heads together."""

import numpy as np

from trueno.graph.handle import NodeId
from trueno.llm.files.reading import Settings
from trueno.llm.models.architecture import Architecture
from trueno.llm.models.families import qwen35, qwen35moe
from trueno.llm.models.layers import Layer
from trueno.llm.models.net import Net
from trueno.llm.models.translation import Keys, Tensors, matching, stack_experts

NAMES = qwen35.NAMES | {"linear_attn.in_proj_ba": "ssm_ba"}


def forward(net: Net) -> NodeId:
    return qwen35.forward(net, qwen35moe.experts, gated_delta)


def gated_delta(layer: Layer, h: NodeId) -> NodeId:
    _, key_heads, key_size, heads = map(layer.settings.count, qwen35.DELTA_KEYS)
    if layer.has("ssm_in.weight"):  # The first files kept the checkpoint's one matrix.
        values = layer.settings.count("ssm.inner_size") // key_heads
        *parts, gate = layer.linears(h, "ssm_in", [key_size] * 2 + [values] * 2, groups=key_heads)
        qkv = layer.g.concat(parts, -1)
    else:
        qkv, gate = qwen35.delta_inputs(layer, h)
    strength, decay = layer.linears(h, "ssm_ba", [heads // key_heads] * 2, groups=key_heads)
    return qwen35.delta_output(layer, qkv, gate.silu(), decay, strength, grouped=True)


def translate(config: Settings) -> Keys:
    config.insist("decoder_sparse_step", 1, "a mixture in only some layers")
    config.insist("mlp_only_layers", [], "a mixture in only some layers")
    return qwen35moe.translate(config) | {
        "rope.dimension_sections": None,
        "expert_weights_norm": bool(config.get("norm_topk_prob", True)),
    }


def rearrange(tensors: Tensors, config: Settings) -> None:
    """One matrix has the q, k, v and gate of each key head in turn."""
    qwen35.rearrange_values(tensors, config)
    stack_experts(tensors, config)
    key_heads, key_size = config.count("linear_num_key_heads"), config.count("linear_key_head_dim")
    for name, _ in matching(tensors, r"in_proj_qkvz\.weight$"):
        both = tensors.pop(name)
        rows = np.arange(both.shape[0]).reshape(key_heads, -1)
        q, k, rest = np.split(rows, [key_size, 2 * key_size], axis=1)
        v, gate = np.split(rest, 2, axis=1)
        tensors[name.replace("qkvz", "qkv")] = both.rows(np.concatenate([q, k, v], axis=None))
        tensors[name.replace("qkvz", "z")] = both.rows(gate.ravel())


ARCHITECTURE = Architecture(
    "qwen3next",
    forward,
    {"qwen3_next": qwen35.DEFAULTS},
    translate,
    rearrange,
    NAMES,
    may_hold_head=True,
)
