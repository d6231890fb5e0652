"""Qwen3.5: three gated delta layers to each layer of gated attention."""

from collections.abc import Callable, Collection

import numpy as np
from numpy.typing import NDArray

from trueno.graph.cache import Rotary
from trueno.graph.handle import NodeId
from trueno.llm.files.reading import Settings
from trueno.llm.models.architecture import Architecture
from trueno.llm.models.layers import Layer
from trueno.llm.models.net import Net
from trueno.llm.models.rope import with_interleaved_axes
from trueno.llm.models.state import Recurrent
from trueno.llm.models.translation import (
    Keys,
    Tensors,
    add_one,
    axial_rope_keys,
    depth,
    drop,
    flatten_kernels,
    layers_of,
    matching,
    period_of,
    rename,
    size_keys,
)

Branch = Callable[[Layer, NodeId], NodeId]

DEFAULTS = {"head_dim": 256, "partial_rotary_factor": 0.25, "full_attention_interval": 4}
DELTA_KEYS = {
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.time_step_rank": "linear_num_value_heads",
}
#: A checkpoint keeps its draft head apart. GGUF makes it one more layer.
HEAD_NAMES = {
    "layers.0": "",
    "fc": "eh_proj.",
    "pre_fc_norm_embedding": "enorm.",
    "pre_fc_norm_hidden": "hnorm.",
    "norm": "shared_head.norm.",
}
NAMES = {
    "post_attention_layernorm": "post_attention_norm",
    "linear_attn.in_proj_qkv": "attn_qkv",
    "linear_attn.in_proj_z": "attn_gate",
    "linear_attn.in_proj_a": "ssm_alpha",
    "linear_attn.in_proj_b": "ssm_beta",
    "linear_attn.conv1d": "ssm_conv1d",
    "linear_attn.dt": "ssm_dt",
    "linear_attn.A_log": "ssm_a",
    "linear_attn.norm": "ssm_norm",
    "linear_attn.out_proj": "ssm_out",
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
}


def forward(net: Net, feed_forward: Branch = Layer.mlp, delta: Branch | None = None) -> NodeId:
    x, rope = net.embed(), with_interleaved_axes(net.rope("neox"), net.settings)
    recurrent = recurrent_layers(net)
    for layer in net.layers():
        h = layer.norm(x, "attn_norm")
        if recurrent[layer.number]:
            x = x + (delta or gated_delta)(layer, h)
        else:
            x = x + gated_attention(layer, h, rope)
        x = x + feed_forward(layer, layer.norm(x, "post_attention_norm"))
    return net.logits(x)


def recurrent_layers(net: Net) -> list[bool]:
    is_listed = net.settings.get("attention.recurrent_layers") is not None
    key = "attention.recurrent_layers" if is_listed else "full_attention_interval"
    return net.pattern(key, period=4)


def gated_attention(layer: Layer, h: NodeId, rope: Rotary) -> NodeId:
    q, k, v, gate = attention_inputs(layer, h)
    return layer.output(layer.attend(q, k, v, rope) * gate.sigmoid())


def attention_inputs(layer: Layer, h: NodeId) -> tuple[NodeId, NodeId, NodeId, NodeId]:
    """The queries, keys and values, and the gate on the result."""
    layer.allow_merged_qkv(q_size=2 * layer.q_size)
    q, gate = layer.linears(h, "attn_q", [layer.head_dim] * 2, groups=layer.heads)
    k, v = layer.linear(h, "attn_k", layer.kv_size), layer.linear(h, "attn_v", layer.kv_size)
    return layer.head_norm(q, "attn_q_norm"), layer.head_norm(k, "attn_k_norm"), v, gate


def gated_delta(layer: Layer, h: NodeId, is_silu: bool = True) -> NodeId:
    heads = layer.settings.count("ssm.time_step_rank")
    layer.allow_merged("ssm_beta_alpha", ssm_beta=heads, ssm_alpha=heads)
    qkv, gate = delta_inputs(layer, h)
    decay, strength = layer.linear(h, "ssm_alpha", heads), layer.linear(h, "ssm_beta", heads)
    return delta_output(layer, qkv, gate.silu() if is_silu else gate.sigmoid(), decay, strength)


def delta_inputs(layer: Layer, h: NodeId) -> tuple[NodeId, NodeId]:
    """The queries, keys and values in one, and the gate on the result."""
    _, key_heads, key_size, _ = map(layer.settings.count, DELTA_KEYS)
    inner = layer.settings.count("ssm.inner_size")
    channels = 2 * key_heads * key_size + inner
    layer.allow_merged("attn_qkv_gate", attn_qkv=channels, attn_gate=inner)
    return layer.linear(h, "attn_qkv", channels), layer.linear(h, "attn_gate", inner)


def delta_output(
    layer: Layer, qkv: NodeId, gate: NodeId, decay: NodeId, strength: NodeId, grouped: bool = False
) -> NodeId:
    taps, key_heads, key_size, heads = map(layer.settings.count, DELTA_KEYS)
    channels, inner = qkv.shape[-1], gate.shape[-1]
    kernel = layer.tensor("ssm_conv1d.weight", channels, taps)
    bias, rate = layer.tensor("ssm_dt.bias", heads), layer.tensor("ssm_a", heads)
    recalled = layer.keep(
        Recurrent((taps - 1, channels), (heads, key_size, inner // heads)),
        gate.shape,
        lambda state: layer.g.gated_delta(
            qkv,
            decay,
            strength,
            kernel,
            bias,
            rate,
            key_heads=key_heads,
            state=state,
            grouped=grouped,
        ),
    )
    recalled, gate = (x.reshape(-1, inner // heads) for x in (recalled, gate))
    gated = (layer.norm(recalled, "ssm_norm") * gate).reshape(-1, inner)
    return layer.linear(gated, "ssm_out", layer.width)


def translate(
    config: Settings, ffn: str = "intermediate_size", others: Collection[str] = ()
) -> Keys:
    """`others` are further names for the layers that attend."""
    every = config.count("full_attention_interval")
    recurrent = layers_of(config, "linear_attention", lambda number: (number + 1) % every, others)
    period = period_of(recurrent)
    keys = {key: config.count(name) for key, name in DELTA_KEYS.items()}
    return {
        **size_keys(config, ffn),
        **keys,
        "ssm.inner_size": keys["ssm.time_step_rank"] * config.count("linear_value_head_dim"),
        **(
            {"full_attention_interval": period}
            if period
            else {"attention.recurrent_layers": recurrent}
        ),
        **axial_rope_keys(config, usual_sections=[11, 11, 10], partial=True),
    }


def rearrange_values(tensors: Tensors, config: Settings) -> None:
    """All but the order of the heads."""
    head = f"model.layers.{depth(config)}"
    for name, new in HEAD_NAMES.items():
        rename(tensors, rf"^model\.mtp\.{name}\.", f"{head}.{new}")
    drop(tensors, r"^model\.mtp\.")  # Only its first layer is used.
    add_one(tensors, r"(?<!linear_attn\.)norm\.weight$")
    flatten_kernels(tensors, r"linear_attn\.conv1d")
    for name, tensor in matching(tensors, "A_log$"):
        tensors[name] = tensor.map(lambda logarithm: -np.exp(logarithm))


def rearrange(tensors: Tensors, config: Settings) -> None:
    rearrange_values(tensors, config)
    # A checkpoint keeps together the value heads of each key head. GGUF takes one of each in turn.
    key_heads, heads = config.count("linear_num_key_heads"), config.count("linear_num_value_heads")
    size = config.count("linear_value_head_dim")
    head_order = np.arange(heads).reshape(key_heads, -1).T.ravel()
    value_order = np.arange(heads * size).reshape(heads, size)[head_order].ravel()

    def reordered(length: int, order: NDArray[np.intp]) -> NDArray[np.intp]:
        """The values are last, after any queries and keys."""
        return np.concatenate([np.arange(length - len(order)), length - len(order) + order])[
            :length
        ]

    for name, tensor in matching(tensors, r"linear_attn\.(?!norm)"):
        if "out_proj" in name:
            tensors[name] = tensor.columns(reordered(tensor.shape[1], value_order))
        else:
            order = head_order if tensor.shape[0] == heads else value_order
            tensors[name] = tensor.rows(reordered(tensor.shape[0], order))


ARCHITECTURE = Architecture(
    "qwen35",
    forward,
    {"qwen3_5_text": DEFAULTS},
    translate,
    rearrange,
    wrappers=("qwen3_5",),
    may_hold_head=True,
    converted_since=3,
    names=NAMES,
)
