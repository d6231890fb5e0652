"""Mistral 3's, which is Pixtral: a picture keeps its shape, and a token ends each of its lines."""

import math

import numpy as np

from trueno.core.numbers import ceil_div
from trueno.graph.cache import Rotary
from trueno.graph.handle import NodeId
from trueno.llm.files.reading import Settings, quoted
from trueno.llm.models.rope import Turning, plain_frequencies
from trueno.llm.models.translation import Keys, Tensors, matching
from trueno.llm.vision.net import TowerLayer, TowerNet
from trueno.llm.vision.pictures import Size
from trueno.llm.vision.tower import ROW, Configs, Fit, Tower, rope_base, size_keys, token_side

NAMES = {
    r"^v\.patch_conv": "v.patch_embd",
    r"^v\.ln_pre": "v.pre_ln",
    r"^multi_modal_projector\.norm": "mm.input_norm",
    r"^multi_modal_projector\.patch_merger\.merging_layer": "mm.patch_merger",
    r"^multi_modal_projector\.linear_": "mm.",
}


def forward(net: TowerNet) -> NodeId:
    x = net.norm(net.embed(), "v.pre_ln")
    frequencies = plain_frequencies(net.settings.number("rope.freq_base"), net.head_dim)
    by_row, by_column = frequencies[::2], frequencies[1::2]
    angles = np.hstack([np.outer(net.rows, by_row), np.outer(net.columns, by_column)])
    turn = Turning(net.g, angles, Rotary(tuple(frequencies), "normal").halves, net.head_dim)
    for layer in net.layers():
        x = x + layer.attend_to_all(*layer.qkv(layer.norm(x, "ln1")), turn)
        x = x + mlp(layer, layer.norm(x, "ln2"))
    if net.has("mm.patch_merger.weight"):
        x = net.norm(x, "mm.input_norm", eps=net.settings.number("trueno.merger_epsilon", 1e-5))
        by_value = net.by_token(x).transpose(0, 2, 1).reshape(-1, net.merge**2 * net.width)
        x = net.linear(by_value, "mm.patch_merger", net.width)
    return net.linear(net.g.gelu(net.linear(x, "mm.1", net.text_width)), "mm.2", net.text_width)


def mlp(layer: TowerLayer, h: NodeId) -> NodeId:
    if layer.settings.get("use_silu"):
        return layer.mlp(h)
    size = layer.settings.count("feed_forward_length")
    hidden = layer.g.gelu(layer.linear(h, "ffn_gate", size)) * layer.linear(h, "ffn_up", size)
    return layer.linear(hidden, "ffn_down", layer.width)


def fit(settings: Settings, size: Size, most_tokens: int) -> Fit:
    side = token_side(settings)
    edge = settings.count("preproc_image_size", settings.get("image_size"))
    while True:
        excess = max(max(size) / edge, 1)
        rows, columns = (ceil_div(max(math.floor(length / excess), 1), side) for length in size)
        if rows * columns <= most_tokens:
            spelling = "[IMG_BREAK]".join([ROW * columns] * rows) + "[IMG_END]"
            return Fit(spelling, (Size(rows * side, columns * side),))
        edge = (max(rows, columns) - 1) * side


def translate(configs: Configs) -> Keys:
    whole, vision = configs.whole, configs.vision
    whole.insist("vision_feature_layer", -1, "taking the features of an earlier layer")
    whole.insist("projector_hidden_act", "gelu", "another activation")
    if (activation := vision.get("hidden_act", "gelu")) not in ("gelu", "silu"):
        vision.refuse(f"the activation {quoted(activation)} is not supported")
    return {
        **size_keys(vision, width=1024, layers=24, heads=16, hidden=4096, epsilon=1e-5),
        **rope_base(vision, 10_000),
        f"use_{activation}": True,
        "patch_size": vision.count("patch_size", 16),
        "image_size": vision.count("image_size", 1024),
        "preproc_image_size": configs.processor.get("size", {}).get("longest_edge"),
        "spatial_merge_size": whole.count("spatial_merge_size", 2),
        "image_mean": [0.48145466, 0.4578275, 0.40821073],
        "image_std": [0.26862954, 0.26130258, 0.27577711],
        "trueno.merger_epsilon": configs.text.number("rms_norm_eps", 1e-5),
    }


def rearrange(tensors: Tensors, configs: Configs) -> None:
    """transformers pairs a head's outputs i and i + d/2, and GGUF pairs neighbours."""
    heads = configs.vision.count("num_attention_heads", 16)
    for name, tensor in matching(tensors, r"^v\..*\.attn_[qk]\."):
        halves = np.arange(tensor.shape[0]).reshape(heads, 2, -1)
        tensors[name] = tensor.rows(halves.swapaxes(1, 2).ravel())


TOWER = Tower(
    "pixtral",
    forward,
    fit,
    {"spatial_merge_size": 1, "rope.freq_base": 10_000.0, "trueno.resample": 3},
    decoders=("mistral3", "llama"),
    marker="[IMG]",
    placeholder="[IMG]",
    model_types=("mistral3",),
    translate=translate,
    names=NAMES,
    rearrange=rearrange,
    frame_tokens=("[IMG_BREAK]", "[IMG_END]"),
)
