"""Phi-3 and Phi-4: Llama with fused matrices, and often LongRoPE on part of each head."""

from dataclasses import replace

from trueno.graph.handle import NodeId
from trueno.llm.files.reading import Settings
from trueno.llm.models.architecture import Architecture
from trueno.llm.models.net import Net
from trueno.llm.models.translation import (
    Keys,
    rope_keys,
    rope_settings,
    size_keys,
    window_keys,
)

DEFAULTS = {"rms_norm_eps": 1e-5, "original_max_position_embeddings": 4096}


def forward(net: Net) -> NodeId:
    x, rope = net.embed(), net.rope("neox")
    for layer in net.layers():
        q, k, v = layer.qkv(layer.norm(x, "attn_norm"))
        x = x + layer.output(layer.attend(q, k, v, rope))
        x = x + layer.mlp(layer.norm(x, "ffn_norm"), fused=True)
    return net.logits(x)


def translate(config: Settings) -> Keys:
    given = rope_settings(config)
    if given.get("rope_type") in ("su", "yarn"):  # Early configs' names for it.
        given = replace(given, values={**given.values, "rope_type": "longrope"})
    return size_keys(config) | rope_keys(config, given, partial=True) | window_keys(config)


ARCHITECTURE = Architecture("phi3", forward, {"phi3": DEFAULTS}, translate)
