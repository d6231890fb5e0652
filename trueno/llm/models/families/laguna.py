"""Laguna: gated heads, windowed layers with a RoPE of their own, and sigmoid routing."""

from dataclasses import replace
from typing import cast

import numpy as np
from gguf.constants import ExpertGatingFuncType

from trueno.graph.handle import NodeId
from trueno.llm.files.reading import Settings
from trueno.llm.models.architecture import Architecture
from trueno.llm.models.net import Net
from trueno.llm.models.rope import local_rope
from trueno.llm.models.translation import (
    Keys,
    expert_keys,
    layers_of,
    leading_dense_layers,
    local_rope_keys,
    rope_keys,
    rope_settings,
    size_keys,
    stack_experts,
)

DEFAULTS = {
    "head_dim": 128,
    "sliding_window": 512,
    "first_k_dense_replace": 1,
    "rope_parameters": {
        "full_attention": {"rope_theta": 5e5, "partial_rotary_factor": 0.5},
        "sliding_attention": {"rope_theta": 1e4},
    },
}
NAMES = {"self_attn.g_proj": "attn_gate"}


def forward(net: Net) -> NodeId:
    # For this family, llama.cpp's converter puts a config's `attention_factor` there.
    magnitude = net.settings.number_or_none("rope.scaling.yarn_attn_factor")
    x, global_rope = net.embed(), net.rope("neox", magnitude=magnitude)
    for layer in net.layers(period=4, first_is_global=True):
        h = layer.norm(x, "attn_norm")
        q, k, v = layer.qkv(h, normed=True)
        gates = layer.linear(h, "attn_gate", layer.rows_of("attn_gate.weight", layer.heads))
        rope = local_rope(net.settings, "neox", layer.head_dim) if layer.sliding else global_rope
        attended = layer.gate_heads(layer.attend(q, k, v, rope), softplus(gates))
        x = x + layer.output(attended)
        x = x + layer.feed_forward(layer.norm(x, "ffn_norm"))
    return net.logits(x)


def softplus(x: NodeId) -> NodeId:
    return cast(NodeId, np.logaddexp(x, 0))


def translate(config: Settings) -> Keys:
    config.insist("moe_apply_router_weight_on_input", False, "weighting the experts' inputs")
    # Only the kinds of layer say how much of a head turns.
    config = replace(config, values={**config.values, "partial_rotary_factor": None})
    keys = size_keys(config) | expert_keys(config, "moe_intermediate_size")
    keys |= rope_keys(config, rope_settings(config, "full_attention"), partial=True)
    if heads := config.get("num_attention_heads_per_layer"):
        keys["attention.head_count"] = heads
    if any(sliding := layers_of(config, "sliding_attention", lambda number: False)):
        keys |= local_rope_keys(config, partial=True)
        keys["attention.sliding_window"] = config.count("sliding_window")
        keys["attention.sliding_window_pattern"] = sliding
    return keys | {
        "leading_dense_block_count": leading_dense_layers(config, "first_k_dense_replace"),
        "expert_shared_feed_forward_length": config.count("shared_expert_intermediate_size"),
        "expert_gating_func": ExpertGatingFuncType.SIGMOID.value,
        "expert_weights_norm": True,
        "expert_weights_scale": config.number("moe_routed_scaling_factor", 1),
        "router_logit_softcapping": config.number_or_none("moe_router_logit_softcapping"),
    }


ARCHITECTURE = Architecture(
    "laguna", forward, {"laguna": DEFAULTS}, translate, stack_experts, NAMES
)
