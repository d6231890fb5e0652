"""Ministral 3: Llama with YaRN, whose queries grow slowly past the original context."""

import numpy as np

from trueno.graph.handle import NodeId
from trueno.llm.files.reading import Settings
from trueno.llm.models.architecture import Architecture
from trueno.llm.models.net import Net
from trueno.llm.models.rope import original_context
from trueno.llm.models.translation import (
    Keys,
    pair_neighbours,
    rope_keys,
    rope_settings,
    size_keys,
    window_keys,
)

TEMPERATURE = "llama_4_scaling_beta"


def forward(net: Net) -> NodeId:
    x, rope = net.embed(), net.rope("normal")
    beta = net.settings.number_or_none("attention.temperature_scale")
    original, growth = original_context(net.settings), None
    if beta and net.reach > original:
        spans = np.maximum(net.step.positions, 0) // original  # Padding is at position -1.
        growth = (1 + beta * np.log(spans + 1.0)).reshape(-1, 1)
    for layer in net.layers():
        q, k, v = layer.qkv(layer.norm(x, "attn_norm"))
        x = x + layer.output(layer.attend(q if growth is None else q * growth, k, v, rope))
        x = x + layer.mlp(layer.norm(x, "ffn_norm"))
    return net.logits(x)


def translate(config: Settings) -> Keys:
    given = rope_settings(config)
    return {
        **size_keys(config),
        **rope_keys(config, given, others=(TEMPERATURE,)),
        **window_keys(config),
        "attention.temperature_scale": given.number_or_none(TEMPERATURE),
        "rope.scaling.original_context_length": given.count("original_max_position_embeddings"),
    }


ARCHITECTURE = Architecture(
    "mistral3",
    forward,
    {"ministral3": {"head_dim": 128, "num_key_value_heads": 8, "rms_norm_eps": 1e-5}},
    translate,
    pair_neighbours,
    wrappers=("mistral3",),
)
