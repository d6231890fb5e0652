"""gpt-oss: attention with sinks, a window in every other layer, and experts with biases."""

import numpy as np

from trueno.core.errors import InvalidValueError
from trueno.graph.handle import NodeId
from trueno.llm.files.reading import Settings
from trueno.llm.models.architecture import Architecture
from trueno.llm.models.net import Net
from trueno.llm.models.translation import (
    Keys,
    Tensors,
    expert_keys,
    matching,
    rename,
    rope_keys,
    size_keys,
    window_keys,
)

DEFAULTS = {"head_dim": 64, "sliding_window": 128, "rope_theta": 150_000, "rms_norm_eps": 1e-5}
NAMES = {
    "post_attention_layernorm": "post_attention_norm",
    "self_attn.sinks": "attn_sinks",
    "mlp.router": "ffn_gate_inp",
}


def forward(net: Net) -> NodeId:
    x, rope = net.embed(), net.rope("neox", whole_pairs=False)
    for layer in net.layers(period=2):
        q, k, v = layer.qkv(layer.norm(x, "attn_norm"))
        sinks = layer.tensor("attn_sinks.weight", layer.heads)
        x = x + layer.output(layer.attend(q, k, v, rope, sinks=sinks))
        x = x + layer.mixture(layer.norm(x, "post_attention_norm"), "gpt_oss")
    return net.logits(x)


def translate(config: Settings) -> Keys:
    config.insist("swiglu_limit", 7, "another limit on the experts' activation")
    config.insist("swiglu_alpha", 1.702, "another slope of the experts' activation")
    if not config.get("rope_parameters") and not config.get("rope_scaling"):
        raise InvalidValueError("rope_parameters is missing")
    return {
        **size_keys(config),
        **rope_keys(config),
        **window_keys(config, lambda number: number % 2 == 0),
        **expert_keys(config, "intermediate_size"),
    }


def rearrange(tensors: Tensors, config: Settings) -> None:
    """Unpacked experts are stored transposed. The outputs of gate and up alternate."""
    for name, tensor in matching(tensors, r"experts\.\w+_proj$"):
        if tensor.dtype != "mxfp4":
            tensors[name] = tensor.map(np.transpose, tensor.shape[:0:-1])
    rename(tensors, r"(sinks|experts\.\w+_proj)$", r"\1.weight")
    rename(tensors, "_proj_bias$", "_proj.bias")
    for name, _ in matching(tensors, "gate_up_proj"):
        both = tensors.pop(name)
        select = both.columns if name.endswith("bias") else both.rows
        tensors[name.replace("gate_up", "gate")] = select(slice(0, None, 2))
        tensors[name.replace("gate_up", "up")] = select(slice(1, None, 2))


ARCHITECTURE = Architecture(
    "gpt-oss", forward, {"gpt_oss": DEFAULTS}, translate, rearrange, names=NAMES
)
