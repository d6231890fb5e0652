"""Gemma 3: Gemma 2 with norms on Q and K, and five windowed layers to each global one."""

import math
from dataclasses import replace

from trueno.graph.handle import NodeId
from trueno.llm.files.reading import Settings
from trueno.llm.models.architecture import Architecture
from trueno.llm.models.families import gemma2
from trueno.llm.models.layers import capped
from trueno.llm.models.names import SANDWICH_NAMES
from trueno.llm.models.net import Net
from trueno.llm.models.rope import local_rope
from trueno.llm.models.translation import (
    VARIANT,
    Keys,
    head_dim,
    local_rope_keys,
    rope_keys,
    rope_settings,
)

DEFAULTS = gemma2.DEFAULTS | {
    "vocab_size": 262_208,
    "max_position_embeddings": 131_072,
    "rope_theta": 1e6,
}


def forward(net: Net) -> NodeId:
    x, global_rope = net.embed(math.sqrt(net.width)), net.rope("neox")
    for layer in net.layers(period=6):
        q, k, v = layer.qkv(layer.norm(x, "attn_norm"), normed=True)
        rope = local_rope(net.settings, "neox", layer.head_dim) if layer.sliding else global_rope
        scale = gemma2.score_scale(layer, is_27b=net.depth == 62)
        attended = layer.attend(q, k, v, rope, scale=scale)
        x = x + layer.norm(layer.output(attended), "post_attention_norm")
        x = x + layer.norm(layer.mlp(layer.norm(x, "ffn_norm"), gelu=True), "post_ffw_norm")
    return capped(net.logits(x), net.settings.number_or_none("final_logit_softcapping"))


def both_ropes(config: Settings, global_head_dim: int) -> Keys:
    values = {**config.values, "rope_theta": config.get("rope_local_base_freq")}
    given = rope_settings(config, "full_attention")
    return local_rope_keys(replace(config, values=values)) | rope_keys(
        config, given, size=global_head_dim
    )


def translate(config: Settings) -> Keys:
    config.insist("attn_logit_softcapping", None, "a cap on Gemma 3's attention scores")
    encoder = {VARIANT: "gemma-embedding", "attention.causal": False}
    return {
        **(encoder if config.get("use_bidirectional_attention") else {}),
        **gemma2.common_keys(config, config.count("sliding_window_pattern", 6)),
        **both_ropes(config, head_dim(config)),
        "final_logit_softcapping": config.number_or_none("final_logit_softcapping"),
    }


ARCHITECTURE = Architecture(
    "gemma3",
    forward,
    {"gemma3_text": DEFAULTS},
    translate,
    gemma2.rearrange,
    wrappers=("gemma3",),
    names=SANDWICH_NAMES,
)
