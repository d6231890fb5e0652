"""Granite: Llama with multipliers on its embedding, scores, residual branches and logits.

Granite 4 may add experts, and may have Mamba-2 in place of attention in most layers.
"""

from trueno.graph.handle import NodeId
from trueno.llm.files.reading import Settings
from trueno.llm.models.architecture import Architecture
from trueno.llm.models.mamba import mamba2, mamba_keys, mamba_names, rearrange_mamba
from trueno.llm.models.net import Net
from trueno.llm.models.translation import (
    VARIANT,
    Keys,
    Tensors,
    expert_keys,
    kv_heads_where,
    layers_of,
    pair_neighbours,
    rename,
    rope_keys,
    size_keys,
    stack_experts,
)

MULTIPLIERS = {
    "embedding_scale": "embedding_multiplier",
    "attention.scale": "attention_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}


def forward(net: Net) -> NodeId:
    embedding, scores, branch, divisor = map(net.settings.number_or_none, MULTIPLIERS)
    # In Granite's files this key says whether there is RoPE at all.
    rope = net.rope("normal") if net.settings.get("rope.scaling.finetuned", True) else None
    x = net.embed(embedding or 1)
    for layer in net.layers():
        h = layer.norm(x, "attn_norm")
        if layer.attends:
            mixed = layer.output(layer.attend(*layer.qkv(h), rope, scale=scores))
        else:
            mixed = mamba2(layer, h)
        x = x + mixed * (branch or 1)
        x = x + layer.feed_forward(layer.norm(x, "ffn_norm")) * (branch or 1)
    return net.g.scale(net.logits(x), 1 / (divisor or 1))


def translate(config: Settings) -> Keys:
    keys: Keys = {key: config.number(name, 1) for key, name in MULTIPLIERS.items()}
    keys |= rope_keys(config)
    if config.get("model_type") == "granite":
        return keys | size_keys(config)
    keys["rope.scaling.finetuned"] = config.get("position_embedding_type") == "rope"
    if config.count_or_zero("num_local_experts"):
        keys |= size_keys(config) | expert_keys(config, "intermediate_size")
        keys["expert_shared_feed_forward_length"] = config.count("shared_intermediate_size")
        keys[VARIANT] = "granitemoe"
    else:
        keys |= size_keys(config, "shared_intermediate_size")
    # The kind has two names, an older and a newer.
    older = layers_of(config, "mamba", lambda number: True, others=["linear_attention"])
    newer = layers_of(config, "linear_attention", lambda number: True, others=["mamba"])
    attends = [not (old or new) for old, new in zip(older, newer, strict=True)]
    if not all(attends):
        keys |= kv_heads_where(attends, keys) | {VARIANT: "granitehybrid"}
        keys |= mamba_keys(
            config,
            heads=config.count("mamba_n_heads", 128),
            inner=config.count("mamba_expand", 2) * config.count("hidden_size"),
            groups=config.count("mamba_n_groups", 1),
            state_size=config.count("mamba_d_state", 256),
            taps=config.count("mamba_d_conv", 4),
        )
    return keys


def rearrange(tensors: Tensors, config: Settings) -> None:
    pair_neighbours(tensors, config)
    rearrange_mamba(tensors, "mamba", config.count("mamba_n_groups", 1))
    has_experts = config.count_or_zero("num_local_experts") > 0
    rename(tensors, "shared_mlp", "mlp.shared_expert" if has_experts else "mlp")
    rename(tensors, r"block_sparse_moe\.router(\.layer)?", "mlp.gate")
    rename(tensors, r"block_sparse_moe(\.experts)?", "mlp.experts")
    rename(tensors, "input_linear", "gate_up_proj")
    rename(tensors, "output_linear", "down_proj")
    stack_experts(tensors, config)


ARCHITECTURE = Architecture(
    "granite",
    forward,
    {"granite": {}, "granitemoehybrid": {"num_local_experts": 8, "num_experts_per_tok": 2}},
    translate,
    rearrange,
    mamba_names("mamba"),
    variants=("granitemoe", "granitehybrid"),
)
