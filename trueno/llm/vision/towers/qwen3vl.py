"""Qwen3-VL's and Qwen3.5's: a picture keeps its shape, and four patches become a token."""

import math
from functools import reduce

import numpy as np

from trueno.graph.cache import Rotary
from trueno.graph.handle import NodeId
from trueno.llm.files.reading import Settings
from trueno.llm.models.rope import Turning, plain_frequencies
from trueno.llm.models.translation import Keys, Tensors, rename
from trueno.llm.vision.net import TowerNet
from trueno.llm.vision.pictures import Size
from trueno.llm.vision.tower import ROW, Configs, Fit, Tower, rope_base, size_keys, token_side

#: llama.cpp's converter writes the text model's instead, so the file's is not read.
EPSILON = 1e-6
DEFAULTS = {
    "spatial_merge_size": 2,
    "rope.freq_base": 10_000.0,
    "image_min_pixels": 256**2,
    "image_max_pixels": 4096**2,
    "trueno.resample": 3,
}
NAMES = {
    r"^v\.patch_embed\.proj": "v.patch_embd",
    r"^v\.pos_embed": "v.position_embd",
    r"\.attn\.qkv": ".attn_qkv",
    r"\.attn\.proj": ".attn_out",
    r"^v\.merger\.norm": "v.post_ln",
    r"^v\.merger\.linear_fc1": "mm.0",
    r"^v\.merger\.linear_fc2": "mm.2",
    r"\.linear_fc": ".fc",
}


def forward(net: TowerNet) -> NodeId:
    """A row has a token's embedding, and then what each deepstack layer adds in the text model."""
    # The two kernels are for two frames of a video. A picture counts as both.
    x = net.embed() + net.embed("v.patch_embd.weight.1")
    x = x + net.tensor("v.patch_embd.bias", net.width) + stretched_positions(net)
    frequencies = plain_frequencies(net.settings.number("rope.freq_base"), net.head_dim // 2)
    angles = np.hstack([np.outer(places, frequencies) for places in (net.rows, net.columns)])
    turn = Turning(net.g, angles, Rotary(tuple(angles[0]), "neox").halves, net.head_dim)
    deepstack = []
    for layer in net.layers():
        h = layer.layer_norm(x, "ln1", eps=EPSILON)
        x = x + layer.attend_to_all(*layer.qkv(h), turn)
        x = x + layer.plain_mlp(layer.layer_norm(x, "ln2", eps=EPSILON))
        if net.has(f"{(name := f'v.deepstack.{layer.number}')}.norm.weight"):
            h = net.layer_norm(net.merged(x), f"{name}.norm", eps=EPSILON)
            deepstack.append(projected(net, h, f"{name}.fc1", f"{name}.fc2"))
    h = net.merged(net.layer_norm(x, "v.post_ln", eps=EPSILON))
    return net.g.concat([projected(net, h, "mm.0", "mm.2"), *deepstack], -1)


def stretched_positions(net: TowerNet) -> NodeId:
    """The square table of positions, interpolated so that its corners are the picture's."""
    side = net.settings.count("image_size") // net.settings.count("patch_size")
    rows = net.rows * (side - 1) / max(net.grid.height - 1, 1)
    columns = net.columns * (side - 1) / max(net.grid.width - 1, 1)
    corners: list[NodeId] = []
    for row in (np.floor(rows), np.floor(rows) + 1):
        for column in (np.floor(columns), np.floor(columns) + 1):
            share = (1 - abs(rows - row)) * (1 - abs(columns - column))
            numbers = (row.clip(max=side - 1) * side + column.clip(max=side - 1)).astype(np.intp)
            corners.append(net.position_rows((side**2,), numbers) * net.g.constant(share[:, None]))
    return reduce(net.g.add, corners)


def projected(net: TowerNet, h: NodeId, first: str, second: str) -> NodeId:
    return net.linear(net.g.gelu(net.linear(h, first, h.shape[-1])), second, net.text_width)


def fit(settings: Settings, size: Size, most_tokens: int) -> Fit:
    side = token_side(settings)
    most = min(settings.count("image_max_pixels"), most_tokens * side**2)
    least = min(settings.count("image_min_pixels"), most)
    rows, columns = (round(length / side) for length in size)
    if rows * columns * side**2 < least:
        growth = math.sqrt(least / math.prod(size))
        rows, columns = (math.ceil(length * growth / side) for length in size)
    if rows * columns * side**2 > most:
        excess = math.sqrt(math.prod(size) / most)
        rows, columns = (max(math.floor(length / excess / side), 1) for length in size)
    rows, columns = min(rows, most_tokens), min(columns, most_tokens)
    return Fit(ROW * rows * columns, (Size(rows * side, columns * side),))


def translate(configs: Configs) -> Keys:
    vision, processor = configs.vision, configs.processor
    vision.insist("hidden_act", "gelu_pytorch_tanh", "another activation")
    vision.insist("temporal_patch_size", 2, "a patch of other than two frames")
    patch, size = vision.count("patch_size", 16), processor.get("size", {})
    return {
        **size_keys(vision, width=1152, layers=27, heads=16, hidden=4304, epsilon=EPSILON),
        **rope_base(vision, 10_000),
        "patch_size": patch,
        "image_size": patch * math.isqrt(vision.count("num_position_embeddings", 2304)),
        "spatial_merge_size": vision.count("spatial_merge_size", 2),
        "image_min_pixels": processor.get("min_pixels", size.get("shortest_edge")),
        "image_max_pixels": processor.get("max_pixels", size.get("longest_edge")),
        "image_mean": [0.5] * 3,
        "image_std": [0.5] * 3,
        "use_gelu": True,
    }


def rearrange(tensors: Tensors, configs: Configs) -> None:
    """GGUF numbers a deepstack's tensors by their layer, and has a kernel for each frame."""
    for number, layer in enumerate(configs.vision.get("deepstack_visual_indexes", [8, 16, 24])):
        rename(tensors, rf"^v\.deepstack_merger_list\.{number}\.", f"v.deepstack.{layer}.")
    kernel = tensors["v.patch_embd.weight"]
    tensors["v.patch_embd.weight"] = kernel.transformed(lambda values: values[:, :, 0])
    tensors["v.patch_embd.weight.1"] = kernel.transformed(lambda values: values[:, :, 1])


TOWER = Tower(
    "qwen3vl_merger",
    forward,
    fit,
    DEFAULTS,
    decoders=("qwen3vl", "qwen3vlmoe", "qwen35", "qwen35moe"),
    marker="<|image_pad|>",
    placeholder="<|image_pad|>",
    model_types=("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"),
    translate=translate,
    names=NAMES,
    rearrange=rearrange,
    frame_tokens=("<|vision_start|>", "<|vision_end|>"),
    mention="<|vision_start|>{}<|vision_end|>",
    has_axes=True,
)
