"""Llama; Mistral, which adds a sliding window; and Mixtral, which adds experts."""

from trueno.graph.handle import NodeId
from trueno.llm.files.reading import Settings
from trueno.llm.models.architecture import Architecture
from trueno.llm.models.net import Net
from trueno.llm.models.translation import (
    Keys,
    Tensors,
    expert_keys,
    pair_neighbours,
    rope_keys,
    size_keys,
    stack_experts,
    window_keys,
)

MODEL_TYPES: dict[str, Keys] = {
    "llama": {},
    "mistral": {"sliding_window": 4096, "num_key_value_heads": 8},
    "mixtral": {"rope_theta": 1e6, "rms_norm_eps": 1e-5, "num_experts_per_tok": 2},
}
#: Mixtral's.
NAMES = {
    "block_sparse_moe.gate": "ffn_gate_inp",
    "block_sparse_moe.experts.w1": "ffn_gate_exps",
    "block_sparse_moe.experts.w3": "ffn_up_exps",
    "block_sparse_moe.experts.w2": "ffn_down_exps",
}


def forward(net: Net) -> NodeId:
    x, rope = net.embed(), net.rope("normal")
    for layer in net.layers():
        q, k, v = layer.qkv(layer.norm(x, "attn_norm"))
        x = x + layer.output(layer.attend(q, k, v, rope))
        h = layer.norm(x, "ffn_norm")
        x = x + (layer.mixture(h) if layer.expert_count else layer.mlp(h))
    return net.logits(x)


def translate(config: Settings) -> Keys:
    keys = size_keys(config) | rope_keys(config)
    if config.get("model_type") != "llama":
        keys |= window_keys(config)
    if config.get("model_type") == "mixtral":
        keys |= expert_keys(config, "intermediate_size")
    return keys


def rearrange(tensors: Tensors, config: Settings) -> None:
    pair_neighbours(tensors, config)
    stack_experts(tensors, config)


ARCHITECTURE = Architecture(
    "llama",
    forward,
    MODEL_TYPES,
    translate,
    rearrange,
    names=NAMES,
    wrappers=("idefics3", "smolvlm"),
)
