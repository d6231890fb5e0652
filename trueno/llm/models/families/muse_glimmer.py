"""Muse Glimmer: gated attention, norms around each branch, and positions only within windows."""

import numpy as np

from trueno.graph.handle import NodeId
from trueno.llm.files.reading import Settings
from trueno.llm.files.tensors import Tensor, packed_floats
from trueno.llm.models.architecture import Architecture
from trueno.llm.models.layers import capped
from trueno.llm.models.names import SANDWICH_NAMES
from trueno.llm.models.net import Net
from trueno.llm.models.translation import (
    Keys,
    Tensors,
    add_one,
    depth,
    head_dim,
    layers_of,
    pair_neighbours,
    rope_keys,
    size_keys,
)

#: That of the norms after the branches. llama.cpp's files have no key for it.
POST_EPSILON = 1e-8
DEFAULTS = {
    "head_dim": 128,
    "rms_norm_eps": 1e-5,
    "post_norm_eps": POST_EPSILON,
    "sliding_window": 2048,
    "final_logit_softcapping": 20.0,
    "qk_scale_factor": 3.87,
    "output_multiplier": 26**-0.5,
}
NAMES = SANDWICH_NAMES | {"self_attn.gate_proj": "attn_gate"}


def forward(net: Net) -> NodeId:
    x, rope = net.norm_by(net.embed(), None), net.rope("normal")
    eps = net.settings.number("attention.post_norm_epsilon", POST_EPSILON)
    for layer in net.layers(period=4):
        h = layer.norm(x, "attn_norm")
        q, k, v = layer.qkv(h, normed=True)
        gate = layer.linear(h, "attn_gate", layer.q_size)
        has_positions = layer.settings.get("attention.rope_pattern", layer.sliding)
        attended = layer.attend(q, k, v, rope if has_positions else None) * gate.sigmoid()
        x = x + layer.norm(layer.output(attended), "post_attention_norm", eps=eps)
        x = x + layer.norm(layer.mlp(layer.norm(x, "ffn_norm")), "post_ffw_norm", eps=eps)
    logits = net.logits(x) * net.settings.number("logit_scale")
    return capped(logits, net.settings.number_or_none("final_logit_softcapping"))


def translate(config: Settings) -> Keys:
    config.insist("hidden_activation", "silu", "another activation")
    # Every fourth layer is global, counting back from the last.
    usual = [(depth(config) - 1 - number) % 4 > 0 for number in range(depth(config))]
    return {
        **size_keys(config),
        **rope_keys(config),
        "attention.sliding_window": config.count("sliding_window"),
        "attention.sliding_window_pattern": layers_of(
            config, "sliding_attention", usual.__getitem__
        ),
        "attention.rope_pattern": [bool(base) for base in config.get("layer_rope_theta", usual)],
        "attention.post_norm_epsilon": config.number("post_norm_eps"),
        "logit_scale": config.number("output_multiplier"),
        "final_logit_softcapping": config.number("final_logit_softcapping"),
    }


def rearrange(tensors: Tensors, config: Settings) -> None:
    """The norms of the heads have no gains. GGUF gives them some, which scale the queries."""
    add_one(tensors, r"layernorm\.weight$")
    pair_neighbours(tensors, config)
    for number in range(depth(config)):
        for name, gain in {"q_norm": config.number("qk_scale_factor"), "k_norm": 1}.items():
            gains = packed_floats(np.full(head_dim(config), gain))
            tensors[f"model.layers.{number}.self_attn.{name}.weight"] = Tensor.of(gains)


ARCHITECTURE = Architecture(
    "muse-glimmer",
    forward,
    {"muse_glimmer_text": DEFAULTS},
    translate,
    rearrange,
    NAMES,
    wrappers=("muse_glimmer",),
)
