"""Granite: Llama with multipliers on its embedding, scores, residual branches and logits."""

from trueno.graph.handle import NodeId
from trueno.llm.files.reading import Settings
from trueno.llm.models.architecture import Architecture
from trueno.llm.models.net import Net
from trueno.llm.models.translation import (
    Keys,
    Tensors,
    pair_neighbours,
    rename,
    rope_keys,
    size_keys,
    split_gate_up,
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
    x = net.embed() * (embedding or 1)
    for layer in net.layers():
        q, k, v = layer.qkv(layer.norm(x, "attn_norm"))
        x = x + layer.output(layer.attend(q, k, v, rope, scale=scores)) * (branch or 1)
        x = x + layer.mlp(layer.norm(x, "ffn_norm")) * (branch or 1)
    return net.g.scale(net.logits(x), 1 / (divisor or 1))


def translate(config: Settings) -> Keys:
    keys: Keys = {key: config.number(name, 1) for key, name in MULTIPLIERS.items()} | rope_keys(
        config
    )
    if config.get("model_type") == "granite":
        return keys | size_keys(config)
    config.insist("num_local_experts", 0, "a Granite with experts")
    if set(config.get("layer_types", ["mamba"])) - {"attention", "full_attention"}:
        config.refuse("a Granite with Mamba layers is not supported: see layer_types")
    keys["rope.scaling.finetuned"] = config.get("position_embedding_type") == "rope"
    return keys | size_keys(config, "shared_intermediate_size")


def rearrange(tensors: Tensors, config: Settings) -> None:
    pair_neighbours(tensors, config)
    rename(tensors, r"shared_mlp\.output_linear", "mlp.down_proj")
    rename(tensors, r"shared_mlp\.input_linear", "mlp.gate_up_proj")
    split_gate_up(tensors)


ARCHITECTURE = Architecture(
    "granite",
    forward,
    {"granite": {}, "granitemoehybrid": {"num_local_experts": 8}},
    translate,
    rearrange,
)
