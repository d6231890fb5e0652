"""The Mamba-2 layer, which several hybrids share, and how their checkpoints store it."""

import math

import numpy as np

from trueno.graph.handle import NodeId
from trueno.llm.files.reading import Settings
from trueno.llm.models.layers import Layer
from trueno.llm.models.state import Recurrent
from trueno.llm.models.translation import Keys, Tensors, flatten_kernels, matching

#: After the name of the layer's module, which each family has its own way.
_NAMES = {
    "in_proj": "ssm_in",
    "conv1d": "ssm_conv1d",
    "dt": "ssm_dt",
    "A_log": "ssm_a",
    "D": "ssm_d",
    "norm": "ssm_norm",
    "out_proj": "ssm_out",
}


def mamba2(layer: Layer, h: NodeId) -> NodeId:
    settings = layer.settings
    inner, heads = settings.count("ssm.inner_size"), settings.count("ssm.time_step_rank")
    groups, state_size = settings.count("ssm.group_count"), settings.count("ssm.state_size")
    taps, channels = settings.count("ssm.conv_kernel"), inner + 2 * groups * state_size
    gate, x, dt = layer.linears(h, "ssm_in", [inner, channels, heads])
    kernel = layer.tensor("ssm_conv1d.weight", channels, taps)
    bias = layer.tensor("ssm_conv1d.bias", channels) if layer.has("ssm_conv1d.bias") else None
    dt_bias = layer.tensor("ssm_dt.bias", heads)
    a, d = (layer.tensor(name, heads, 1).reshape(heads) for name in ("ssm_a", "ssm_d"))
    recalled = layer.keep(
        Recurrent((taps - 1, channels), (heads, state_size, inner // heads)),
        gate.shape,
        lambda state: layer.g.mamba2(
            x, dt, kernel, bias, dt_bias, a, d, groups=groups, state=state
        ),
    )
    # Each group is normalized alone, and has gains of its own.
    gains = layer.tensor("ssm_norm.weight", groups, inner // groups).reshape(inner)
    normed = layer.norm_by(recalled * gate.silu(), None, inner // groups) * gains
    return layer.linear(normed, "ssm_out", layer.width)


def mamba_names(module: str) -> dict[str, str]:
    return {f"{module}.{name}": new for name, new in _NAMES.items()}


def mamba_keys(
    config: Settings, *, heads: int, inner: int, groups: int, state_size: int, taps: int
) -> Keys:
    low, high = config.get("time_step_limit", (0, math.inf))
    # JSON has no infinity, so transformers writes it as an object.
    if low > 0 or high not in (math.inf, {"__float__": "Infinity"}):
        config.refuse("a time_step_limit is not supported")
    return {
        "ssm.conv_kernel": taps,
        "ssm.state_size": state_size,
        "ssm.group_count": groups,
        "ssm.inner_size": inner,
        "ssm.time_step_rank": heads,
    }


def rearrange_mamba(tensors: Tensors, module: str, groups: int) -> None:
    flatten_kernels(tensors, rf"{module}\.conv1d\.weight$")
    for name, tensor in matching(tensors, rf"{module}\.A_log$"):
        tensors[name] = tensor.map(lambda logarithm: -np.exp(logarithm))
    for name, tensor in matching(tensors, rf"{module}\.(A_log|D)$"):
        tensors[name] = tensor.reshaped((tensor.shape[0], 1))
    for name, tensor in matching(tensors, rf"{module}\.norm\.weight$"):
        tensors[name] = tensor.reshaped((groups, tensor.shape[0] // groups))
