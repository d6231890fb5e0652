"""Gemma 2: norms around each branch, a window in every other layer, and soft caps."""

import math

from trueno.graph.handle import NodeId
from trueno.llm.files.reading import Settings
from trueno.llm.models.architecture import Architecture
from trueno.llm.models.layers import Layer, capped
from trueno.llm.models.names import SANDWICH_NAMES
from trueno.llm.models.net import Net
from trueno.llm.models.translation import (
    Keys,
    Tensors,
    add_one,
    rope_keys,
    size_keys,
    window_keys,
)

#: Configs of multimodal checkpoints leave out whatever has its default.
DEFAULTS: Keys = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
}
CAPS = {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0}


def forward(net: Net) -> NodeId:
    score_cap, logit_cap = (net.settings.number_or_none(*cap) for cap in CAPS.items())
    x, rope = net.embed(math.sqrt(net.width)), net.rope("neox")
    for layer in net.layers(period=2):
        q, k, v = layer.qkv(layer.norm(x, "attn_norm"))
        scale = score_scale(layer, is_27b=net.depth == 46)
        attended = layer.attend(q, k, v, rope, scale=scale, soft_cap=score_cap)
        x = x + layer.norm(layer.output(attended), "post_attention_norm")
        x = x + layer.norm(layer.mlp(layer.norm(x, "ffn_norm"), gelu=True), "post_ffw_norm")
    return capped(net.logits(x), logit_cap)


def score_scale(layer: Layer, is_27b: bool) -> float:
    """Published files lack the key. Only the 27B models do not go by the size of a head."""
    size = layer.width / layer.heads if is_27b else layer.head_dim
    return layer.settings.number("attention.scale", 1 / math.sqrt(size))


def common_keys(config: Settings, period: int) -> Keys:
    return {
        **size_keys(config, activation="gelu_pytorch_tanh"),
        **window_keys(config, lambda number: (number + 1) % period),
        "attention.scale": 1 / math.sqrt(config.number("query_pre_attn_scalar")),
    }


def translate(config: Settings) -> Keys:
    config.insist("use_bidirectional_attention", False, "bidirectional attention")
    caps = {key: config.number_or_none(key) or 0.0 for key in CAPS}
    return common_keys(config, period=2) | rope_keys(config) | caps


def rearrange(tensors: Tensors, config: Settings) -> None:
    add_one(tensors, r"norm\.weight$")


ARCHITECTURE = Architecture(
    "gemma2", forward, {"gemma2": DEFAULTS | CAPS}, translate, rearrange, names=SANDWICH_NAMES
)
