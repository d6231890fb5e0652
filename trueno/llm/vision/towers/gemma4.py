"""Gemma 4's: a picture keeps its shape within a budget of tokens, each the mean of nine patches."""

import math

import numpy as np
from numpy.typing import NDArray

from trueno.core.errors import InvalidValueError
from trueno.graph.handle import NodeId
from trueno.llm.files.reading import Settings
from trueno.llm.models.rope import Turning, plain_frequencies
from trueno.llm.models.trace import BothWays
from trueno.llm.models.translation import Keys, Tensors, matching
from trueno.llm.vision.net import TowerNet
from trueno.llm.vision.pictures import Size
from trueno.llm.vision.tower import ROW, Configs, Fit, Tower, rope_base, size_keys, token_side

DEFAULTS = {
    "projector.scale_factor": 3,
    "rope.freq_base": 100.0,
    "trueno.tokens": 280,
    "trueno.resample": 3,
}
#: llama.cpp's files do not say if pictures are seen both ways. At these widths they are not.
CAUSAL_WIDTHS = (1536, 2560)
NAMES = {
    r"\.linear\.weight$": ".weight",
    r"^v\.patch_embedder\.input_proj": "v.patch_embd",
    r"^v\.patch_embedder\.position_embedding_table": "v.position_embd.weight",
    r"\.self_attn\.([qk])_norm": r".attn_\1_norm",
    r"\.post_attention_layernorm": ".attn_post_norm",
    r"\.post_feedforward_layernorm": ".ffn_post_norm",
    r"^embed_vision\.(multimodal_embedder\.)?embedding_projection": "mm.input_projection",
}


def forward(net: TowerNet) -> NodeId:
    net.patches = 2 * net.patches - 1
    x, turn = net.embed() + positions(net, net.rows, net.columns), turning(net)
    for layer in net.layers():
        q, k, v = layer.qkv(layer.norm(x, "ln1"), normed=True)
        attended = layer.attend_to_all(q, k, layer.norm_by(v, None, layer.head_dim), turn, scale=1)
        x = x + layer.norm(attended, "attn_post_norm")
        x = x + layer.norm(layer.mlp(layer.norm(x, "ln2"), gelu=True), "ffn_post_norm")
    x = net.by_token(x).mean(1) * math.sqrt(net.width)
    if net.has("v.std_bias"):
        x = (x - net.tensor("v.std_bias", net.width)) * net.tensor("v.std_scale", net.width)
    return projected(net, x)


def positions(net: TowerNet, rows: NDArray[np.intp], columns: NDArray[np.intp]) -> NodeId:
    """The table has a half for the columns, and then one for the rows."""
    stored = net.trace.model.shapes.get("v.position_embd.weight", ())
    count = stored[1] if len(stored) == 3 else 1
    if (longest := max(rows.max(), columns.max())) >= count:
        raise InvalidValueError(f"the tower has {count} positions a side, not {longest + 1}")
    return net.g.add(*(net.position_rows((2, count), at) for at in (columns, count + rows)))


def turning(net: TowerNet) -> Turning:
    """The first half of a head turns by the column, and the second by the row."""
    quarter = net.head_dim // 4
    frequencies = plain_frequencies(net.settings.number("rope.freq_base"), 2 * quarter)
    angles = np.hstack([np.outer(places, frequencies) for places in (net.columns, net.rows)])
    firsts = np.r_[:quarter, 2 * quarter : 3 * quarter]
    return Turning(net.g, angles, (firsts, firsts + quarter), net.head_dim)


def projected(net: TowerNet, x: NodeId) -> NodeId:
    return net.linear(net.norm_by(x, None), "mm.input_projection", net.text_width)


def fit(settings: Settings, size: Size, most_tokens: int) -> Fit:
    side, tokens = token_side(settings), min(settings.count("trueno.tokens"), most_tokens)
    growth = math.sqrt(tokens * side**2 / math.prod(size))
    rows, columns = (math.floor(growth * length / side) for length in size)
    if not rows:
        rows, columns = 1, min(max(size.width // size.height, 1), tokens)
    elif not columns:
        rows, columns = min(size.height // size.width, tokens), 1
    return Fit(f"<|image>{ROW * rows * columns}<image|>", (Size(rows * side, columns * side),))


def both_ways(settings: Settings) -> BothWays:
    usual = settings.count("projection_dim") not in CAUSAL_WIDTHS
    return BothWays.IN_WINDOWS if settings.get("trueno.both_ways", usual) else BothWays.NOWHERE


def common_keys(configs: Configs, usual_attention: str | None) -> Keys:
    attention = configs.text.values.get("use_bidirectional_attention", usual_attention)
    return {
        "patch_size": configs.vision.count("patch_size", 16),
        "image_size": 224,  # llama.cpp wants one, and has no use for it.
        "projector.scale_factor": configs.vision.count("pooling_kernel_size", 3),
        "image_mean": [0.0] * 3,
        "image_std": [1.0] * 3,
        "use_gelu": True,
        "trueno.tokens": configs.processor.count("max_soft_tokens", 280),
        "trueno.both_ways": attention == "vision",
        "trueno.padding_token": configs.text.count_or_zero("pad_token_id"),
    }


def translate(configs: Configs) -> Keys:
    vision = configs.vision
    vision.insist("hidden_activation", "gelu_pytorch_tanh", "another activation")
    return {
        **size_keys(vision, width=768, layers=16, heads=12, hidden=3072, epsilon=1e-6),
        **common_keys(configs, usual_attention=None),
        **rope_base(vision, 100),
        "attention.head_count_kv": vision.count("num_key_value_heads", 12),
        "attention.head_dim": vision.count("head_dim", 64),
    }


def rearrange(tensors: Tensors, configs: Configs) -> None:
    """A checkpoint has a patch's colours last, and bounds that are single numbers or infinite."""
    side = configs.vision.count("patch_size", 16)
    tensors["v.patch_embd.weight"] = tensors["v.patch_embd.weight"].transformed(
        lambda values: values.reshape(-1, side, side, 3).transpose(0, 3, 1, 2)
    )
    for name, bound in matching(tensors, "put_m(in|ax)$"):
        tensors[name] = bound.transformed(lambda value: value.reshape(1).clip(-1e38, 1e38))


TOWER = Tower(
    "gemma4v",
    forward,
    fit,
    DEFAULTS,
    decoders=("gemma4",),
    marker="<|image|>",
    placeholder="<|image|>",
    model_types=("gemma4",),
    translate=translate,
    names=NAMES,
    rearrange=rearrange,
    frame_tokens=("<|image>", "<image|>"),
    both_ways=both_ways,
)
