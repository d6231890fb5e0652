"""GLM-4.5 and its successors: RoPE on half of each head, and experts with sigmoid scores."""

from trueno.graph.handle import NodeId
from trueno.llm.files.reading import Settings
from trueno.llm.models.architecture import Architecture
from trueno.llm.models.net import Net
from trueno.llm.models.translation import (
    Keys,
    rope_keys,
    sigmoid_expert_keys,
    size_keys,
    stack_experts,
)

DEFAULTS = {
    "partial_rotary_factor": 0.5,
    "rms_norm_eps": 1e-5,
    "n_shared_experts": 1,
    "first_k_dense_replace": 1,
}
NAMES = {"post_attention_layernorm": "post_attention_norm"}


def forward(net: Net) -> NodeId:
    x, rope = net.embed(), net.rope("neox")
    for layer in net.layers():
        q, k, v = layer.qkv(layer.norm(x, "attn_norm"))
        x = x + layer.output(layer.attend(q, k, v, rope))
        x = x + layer.feed_forward(layer.norm(x, "post_attention_norm"))
    return net.logits(x)


def translate(config: Settings) -> Keys:
    return {
        **size_keys(config),
        **rope_keys(config, partial=True),
        **sigmoid_expert_keys(config),
        "leading_dense_block_count": config.count_or_zero("first_k_dense_replace"),
    }


ARCHITECTURE = Architecture(
    "glm4moe", forward, {"glm4_moe": DEFAULTS}, translate, stack_experts, NAMES, may_hold_head=True
)
