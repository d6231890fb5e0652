"""SmolLM3: Llama with no positions at all in every fourth layer."""

from trueno.graph.handle import NodeId
from trueno.llm.files.reading import Settings
from trueno.llm.models.architecture import Architecture
from trueno.llm.models.net import Net
from trueno.llm.models.translation import (
    Keys,
    depth,
    pair_neighbours,
    rope_keys,
    size_keys,
    window_keys,
)

DEFAULTS = {"rope_theta": 2e6, "no_rope_layer_interval": 4, "tie_word_embeddings": True}


def forward(net: Net) -> NodeId:
    x, rope = net.embed(), net.rope("normal")
    # trueno wrote the first key before llama.cpp had the second.
    key = "rope.pattern" if net.settings.get("rope.pattern") else "attention.rope_pattern"
    turned = net.pattern(key, period=4)
    for layer in net.layers():
        q, k, v = layer.qkv(layer.norm(x, "attn_norm"))
        x = x + layer.output(layer.attend(q, k, v, rope if turned[layer.number] else None))
        x = x + layer.mlp(layer.norm(x, "ffn_norm"))
    return net.logits(x)


def translate(config: Settings) -> Keys:
    every = config.count("no_rope_layer_interval")
    # Despite its name, this list marks the layers that do have RoPE.
    turned = config.get("no_rope_layers") or [(n + 1) % every for n in range(depth(config))]
    return {
        **size_keys(config),
        **rope_keys(config),
        **window_keys(config, lambda n: config.get("use_sliding_window") and not turned[n]),
        "rope.pattern": [bool(flag) for flag in turned],
    }


ARCHITECTURE = Architecture("smollm3", forward, {"smollm3": DEFAULTS}, translate, pair_neighbours)
