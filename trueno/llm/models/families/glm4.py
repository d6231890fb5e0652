"""GLM-4: a norm before and after each branch, and RoPE on half of each head."""

from trueno.graph.handle import NodeId
from trueno.llm.files.reading import Settings
from trueno.llm.models.architecture import Architecture
from trueno.llm.models.net import Net
from trueno.llm.models.translation import (
    Keys,
    rope_keys,
    size_keys,
)

DEFAULTS = {"head_dim": 128, "partial_rotary_factor": 0.5, "rms_norm_eps": 1.5625e-7}
NAMES = {"post_self_attn_layernorm": "post_attention_norm", "post_mlp_layernorm": "post_ffw_norm"}


def forward(net: Net) -> NodeId:
    net.settings.insist("rope.dimension_sections", None, "GLM-4V's rotary embedding")
    x, rope = net.embed(), net.rope("normal")
    for layer in net.layers():
        q, k, v = layer.qkv(layer.norm(x, "attn_norm"))
        x = x + layer.norm(layer.output(layer.attend(q, k, v, rope)), "post_attention_norm")
        x = x + layer.norm(layer.mlp(layer.norm(x, "ffn_norm"), fused=True), "post_ffw_norm")
    return net.logits(x)


def translate(config: Settings) -> Keys:
    return size_keys(config) | rope_keys(config, partial=True)


ARCHITECTURE = Architecture("glm4", forward, {"glm4": DEFAULTS}, translate, names=NAMES)
