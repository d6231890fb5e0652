"""Qwen2 and Qwen2.5: Llama with biases on Q, K and V."""

from trueno.graph.handle import NodeId
from trueno.llm.files.reading import Settings
from trueno.llm.models.architecture import Architecture
from trueno.llm.models.net import Net
from trueno.llm.models.translation import Keys, rope_keys, size_keys, window_keys

DEFAULTS = {"sliding_window": 4096, "max_window_layers": 28}


def forward(net: Net) -> NodeId:
    x, rope = net.embed(), net.rope("neox")
    for layer in net.layers():
        q, k, v = layer.qkv(layer.norm(x, "attn_norm"))
        x = x + layer.output(layer.attend(q, k, v, rope))
        x = x + layer.mlp(layer.norm(x, "ffn_norm"))
    return net.logits(x)


def translate(config: Settings) -> Keys:
    keys = size_keys(config) | rope_keys(config)
    if config.get("use_sliding_window"):
        keys |= window_keys(config, lambda n: n >= config.count_or_zero("max_window_layers"))
    return keys


ARCHITECTURE = Architecture("qwen2", forward, {"qwen2": DEFAULTS}, translate)
