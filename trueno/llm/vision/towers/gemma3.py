"""Gemma 3's: SigLIP on a picture that is squeezed into a square, with patches averaged."""

import math

from trueno.graph.handle import NodeId
from trueno.llm.files.reading import Settings
from trueno.llm.models.trace import BothWays
from trueno.llm.models.translation import Keys, Tensors, add_one, drop
from trueno.llm.vision.net import TowerNet
from trueno.llm.vision.pictures import Size
from trueno.llm.vision.tower import ROW, Configs, Fit, Tower, size_keys, token_side

SIGLIP_NAMES = {
    r"^v\.embeddings\.patch_embedding": "v.patch_embd",
    r"^v\.embeddings\.position_embedding": "v.position_embd",
    r"^v\.post_layernorm": "v.post_ln",
}
NAMES = SIGLIP_NAMES | {
    r"^multi_modal_projector\.mm_input_projection_": "mm.input_projection.",
    r"^multi_modal_projector\.mm_": "mm.",
}


def forward(net: TowerNet) -> NodeId:
    pooled = net.norm(net.by_token(siglip(net)).mean(1), "mm.soft_emb_norm")
    rows: NodeId = pooled @ net.tensor("mm.input_projection.weight", net.width, net.text_width)
    return rows


def siglip(net: TowerNet) -> NodeId:
    side = net.settings.count("image_size") // net.settings.count("patch_size")
    x = net.embed() + net.tensor("v.patch_embd.bias", net.width)
    x = x + net.position_rows((side**2,), net.rows * side + net.columns)
    for layer in net.layers():
        x = x + layer.attend_to_all(*layer.qkv(layer.layer_norm(x, "ln1")), turn=None)
        x = x + layer.plain_mlp(layer.layer_norm(x, "ln2"))
    return net.layer_norm(x, "v.post_ln")


def fit(settings: Settings, size: Size, most_tokens: int) -> Fit:
    side = settings.count("image_size")
    rows = ROW * (side // token_side(settings)) ** 2
    return Fit(f"\n\n<start_of_image>{rows}<end_of_image>\n\n", (Size(side, side),))


def siglip_keys(vision: Settings, width: int, heads: int, patch: int) -> Keys:
    vision.insist("hidden_act", "gelu_pytorch_tanh", "another activation")
    return {
        **size_keys(vision, width=width, layers=12, heads=heads, hidden=3072, epsilon=1e-6),
        "patch_size": vision.count("patch_size", patch),
        "image_size": vision.count("image_size", 224),
        "image_mean": [0.5] * 3,
        "image_std": [0.5] * 3,
        "use_gelu": True,
    }


def translate(configs: Configs) -> Keys:
    configs.processor.insist("do_pan_and_scan", False, "pan and scan")
    keys = siglip_keys(configs.vision, width=768, heads=12, patch=16)
    tokens_a_side = math.isqrt(configs.whole.count("mm_tokens_per_image", 256))
    merge = keys["image_size"] // keys["patch_size"] // tokens_a_side
    return keys | {"projector.scale_factor": merge}


def rearrange(tensors: Tensors, configs: Configs) -> None:
    drop(tensors, r"^v\.head\.")  # It pools a whole picture, which the model has no use for.
    add_one(tensors, r"^mm\.soft_emb_norm")


TOWER = Tower(
    "gemma3",
    forward,
    fit,
    {"projector.scale_factor": 4, "trueno.resample": 2},
    decoders=("gemma3",),
    marker="<start_of_image>",
    placeholder="<image_soft_token>",
    model_types=("gemma3",),
    translate=translate,
    names=NAMES,
    rearrange=rearrange,
    frame_tokens=("<end_of_image>",),
    both_ways=lambda settings: BothWays.IN_ALL_LAYERS,
)
