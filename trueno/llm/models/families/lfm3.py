"""LFM3: LFM2 with windowed layers, a gate on each head, and a norm after each branch."""

from trueno.graph.handle import NodeId
from trueno.llm.files.reading import Settings
from trueno.llm.models.architecture import Architecture
from trueno.llm.models.families import lfm2
from trueno.llm.models.layers import Layer
from trueno.llm.models.net import Net
from trueno.llm.models.rope import local_rope
from trueno.llm.models.translation import (
    Keys,
    layers_of,
    local_rope_keys,
    rope_keys,
    rope_settings,
)

DEFAULTS = lfm2.DEFAULTS | {
    "conv_L_cache": 7,
    "head_dim": 128,
    "sliding_window": 256,
    "rope_parameters": {
        "full_attention": {"type": "proportional", "partial_rotary_factor": 0.5, "rope_theta": 1e6},
        "sliding_attention": {"rope_theta": 1e4},
    },
}
NAMES = lfm2.NAMES | {
    "embedding_norm": "output_norm",
    "self_attn.g_proj": "attn_gate",
    "self_attn.gate_proj": "attn_gate",
    "post_operator_norm": "post_attention_norm",
    "post_ffn_norm": "post_ffw_norm",
}


def forward(net: Net) -> NodeId:
    x, global_rope = net.embed(), net.rope("neox")
    for layer in net.layers():
        h = layer.norm(x, "attn_norm")
        if layer.attends:
            rope = (
                local_rope(net.settings, "neox", layer.head_dim) if layer.sliding else global_rope
            )
            attended = layer.attend(*layer.qkv(h, normed=True), rope)
            if layer.has("attn_gate.weight"):
                gates = layer.linear(h, "attn_gate", layer.heads).sigmoid()
                attended = layer.gate_heads(attended, gates)
            mixed = layer.output(attended)
        else:
            mixed = lfm2.short_convolution(layer, h)
        x = x + optional_norm(layer, mixed, "post_attention_norm")
        x = x + optional_norm(layer, layer.mlp(layer.norm(x, "ffn_norm")), "post_ffw_norm")
    return net.logits(x)


def optional_norm(layer: Layer, x: NodeId, name: str) -> NodeId:
    return layer.norm(x, name) if layer.has(f"{name}.weight") else x


def translate(config: Settings) -> Keys:
    convolves = layers_of(config, "conv", lambda n: n % 2 or n == 0, ["sliding_attention"])
    sliding = layers_of(config, "sliding_attention", lambda n: n > 0 and n % 4 == 0, ["conv"])
    return {
        **lfm2.hybrid_keys(config, convolves),
        **rope_keys(config, rope_settings(config, "full_attention")),
        **local_rope_keys(config),
        "attention.sliding_window": config.count("sliding_window"),
        "attention.sliding_window_pattern": sliding,
    }


ARCHITECTURE = Architecture("lfm3", forward, {"lfm3": DEFAULTS}, translate, lfm2.rearrange, NAMES)
