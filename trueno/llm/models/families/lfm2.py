"""LFM2: gated short convolutions in most layers, attention in the rest, and perhaps experts."""

from dataclasses import replace

from gguf.constants import ExpertGatingFuncType

from trueno.core.numbers import round_up
from trueno.graph.handle import NodeId
from trueno.llm.files.reading import Settings
from trueno.llm.models.architecture import Architecture
from trueno.llm.models.layers import Layer
from trueno.llm.models.net import Net
from trueno.llm.models.state import Recurrent
from trueno.llm.models.translation import (
    VARIANT,
    Keys,
    Tensors,
    expert_keys,
    flatten_kernels,
    kv_heads_where,
    layers_of,
    rename,
    rope_keys,
    size_keys,
    stack_experts,
)

DEFAULTS = {"rope_theta": 1e6, "norm_eps": 1e-5, "conv_L_cache": 3, "tie_word_embeddings": True}
MODEL_TYPES: dict[str, Keys] = {
    "lfm2": DEFAULTS | {"block_auto_adjust_ff_dim": True, "block_ffn_dim_multiplier": 1.0},
    "lfm2_moe": DEFAULTS | {"num_dense_layers": 2},
}
NAMES = {
    "embedding_norm": "token_embd_norm",  # It is the last norm, whatever both names say.
    "operator_norm": "attn_norm",
    **{f"conv.{part}": f"shortconv.{part}" for part in ("in_proj", "conv", "out_proj")},
    "self_attn.q_layernorm": "attn_q_norm",
    "self_attn.k_layernorm": "attn_k_norm",
    "self_attn.out_proj": "attn_output",
    "mlp.expert": "exp_probs_b",
}


def forward(net: Net) -> NodeId:
    x, rope = net.embed(), net.rope("neox")
    for layer in net.layers():
        h = layer.norm(x, "attn_norm")
        if layer.attends:
            x = x + layer.output(layer.attend(*layer.qkv(h, normed=True), rope))
        else:
            x = x + short_convolution(layer, h)
        x = x + layer.feed_forward(layer.norm(x, "ffn_norm"))
    return net.logits(x, norm="token_embd_norm")


def short_convolution(layer: Layer, h: NodeId) -> NodeId:
    width, taps = layer.width, layer.settings.count("shortconv.l_cache")
    gate_in, gate_out, x = layer.linears(h, "shortconv.in_proj", [width] * 3)
    kernel = layer.tensor("shortconv.conv.weight", width, taps)
    mixed = layer.keep(
        Recurrent((taps - 1, width)),
        x.shape,
        lambda state: layer.g.causal_conv(gate_in * x, kernel, state=state),
    )
    if layer.has("shortconv.conv.bias"):
        mixed = mixed + layer.tensor("shortconv.conv.bias", width)
    return layer.linear(gate_out * mixed, "shortconv.out_proj", width)


def hybrid_keys(config: Settings, convolves: list[bool]) -> Keys:
    usual = {"rms_norm_eps": config.get("norm_eps"), "intermediate_size": _mlp_size(config)}
    keys = size_keys(replace(config, values={**config.values, **usual}))
    keys["shortconv.l_cache"] = config.count("conv_L_cache")
    return keys | kv_heads_where([not flag for flag in convolves], keys)


def _mlp_size(config: Settings) -> int:
    size = config.count("block_ff_dim", config.get("intermediate_size"))
    if not config.get("block_auto_adjust_ff_dim"):
        return size
    size = 2 * size // 3
    if (multiplier := config.number_or_none("block_ffn_dim_multiplier")) is None:
        return size
    return round_up(int(multiplier * size), config.count("block_multiple_of", 256))


def translate(config: Settings) -> Keys:
    attending = config.get("full_attn_idxs")
    convolves = layers_of(config, "conv", lambda n: attending is not None and n not in attending)
    keys = hybrid_keys(config, convolves) | rope_keys(config)
    if config.get("model_type") == "lfm2":
        return keys
    return {
        **keys,
        **expert_keys(config, "moe_intermediate_size"),
        VARIANT: "lfm2moe",
        "leading_dense_block_count": config.count_or_zero("num_dense_layers"),
        "expert_gating_func": ExpertGatingFuncType.SIGMOID.value,
        "expert_weights_norm": bool(config.get("norm_topk_prob", True)),
        "expert_weights_scale": config.number("routed_scaling_factor", 1),
    }


def rearrange(tensors: Tensors, config: Settings) -> None:
    flatten_kernels(tensors, r"conv\.conv\.weight$")
    rename(tensors, "feed_forward", "mlp")
    for short, usual in {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}.items():
        rename(tensors, rf"\.{short}\.", f".{usual}.")
    stack_experts(tensors, config)


ARCHITECTURE = Architecture(
    "lfm2", forward, MODEL_TYPES, translate, rearrange, NAMES, variants=("lfm2moe",)
)
