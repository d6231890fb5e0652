"""Llama, and Mistral, which adds a sliding window."""

from trueno.graph.handle import NodeId
from trueno.llm.files.reading import Settings
from trueno.llm.models.architecture import Architecture
from trueno.llm.models.layers import Net
from trueno.llm.models.translation import Keys, pair_neighbours, rope_keys, size_keys, window_keys


def forward(net: Net) -> NodeId:
    x, rope = net.embed(), net.rope("normal")
    for layer in net.layers():
        q, k, v = layer.qkv(layer.norm(x, "attn_norm"))
        x = net.g.add(x, layer.output(layer.attend(q, k, v, rope)))
        x = net.g.add(x, layer.mlp(layer.norm(x, "ffn_norm")))
    return net.logits(x)


def translate(config: Settings) -> Keys:
    keys = size_keys(config) | rope_keys(config)
    return keys if config.get("model_type") == "llama" else keys | window_keys(config)


ARCHITECTURE = Architecture(
    "llama",
    forward,
    {"llama": {}, "mistral": {"sliding_window": 4096, "num_key_value_heads": 8}},
    translate,
    pair_neighbours,
    wrappers=("mistral3",),
)
