"""Qwen3 with a mixture of experts in each layer."""

from trueno.graph.handle import NodeId
from trueno.llm.files.reading import Settings
from trueno.llm.models.architecture import Architecture
from trueno.llm.models.net import Net
from trueno.llm.models.translation import (
    Keys,
    expert_keys,
    rope_keys,
    size_keys,
    stack_experts,
    window_keys,
)

DEFAULTS = {"sliding_window": 4096, "num_experts_per_tok": 8}


def forward(net: Net) -> NodeId:
    x, rope = net.embed(), net.rope("neox")
    for layer in net.layers():
        q, k, v = layer.qkv(layer.norm(x, "attn_norm"), normed=True)
        x = x + layer.output(layer.attend(q, k, v, rope))
        x = x + layer.mixture(layer.norm(x, "ffn_norm"))
    return net.logits(x)


def translate(config: Settings) -> Keys:
    config.insist("decoder_sparse_step", 1, "a mixture in only some layers")
    config.insist("mlp_only_layers", [], "a mixture in only some layers")
    return {
        **size_keys(config),
        **rope_keys(config),
        **(window_keys(config) if config.get("use_sliding_window") else {}),
        **expert_keys(config, "moe_intermediate_size"),
        "expert_weights_norm": bool(config.get("norm_topk_prob")),
    }


ARCHITECTURE = Architecture("qwen3moe", forward, {"qwen3_moe": DEFAULTS}, translate, stack_experts)
