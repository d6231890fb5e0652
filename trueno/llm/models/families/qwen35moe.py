"""Qwen3.5 with a mixture of experts in each layer, and one more that every token uses."""

from collections.abc import Collection

from trueno.graph.handle import NodeId
from trueno.llm.files.reading import Settings
from trueno.llm.models.architecture import Architecture
from trueno.llm.models.families import qwen35
from trueno.llm.models.layers import Layer
from trueno.llm.models.net import Net
from trueno.llm.models.translation import (
    Keys,
    Tensors,
    expert_keys,
    stack_experts,
)


def forward(net: Net) -> NodeId:
    return qwen35.forward(net, experts)


def experts(layer: Layer, h: NodeId) -> NodeId:
    share = layer.linear(h, "ffn_gate_inp_shexp", 1).sigmoid()
    return layer.g.add(layer.mixture(h), share * layer.shared_expert(h))


def translate(config: Settings, others: Collection[str] = ()) -> Keys:
    return {
        **qwen35.translate(config, "moe_intermediate_size", others),
        **expert_keys(config, "moe_intermediate_size"),
        "expert_shared_feed_forward_length": config.count("shared_expert_intermediate_size"),
    }


def rearrange(tensors: Tensors, config: Settings) -> None:
    qwen35.rearrange(tensors, config)
    stack_experts(tensors, config)


ARCHITECTURE = Architecture(
    "qwen35moe",
    forward,
    {"qwen3_5_moe_text": qwen35.DEFAULTS},
    translate,
    rearrange,
    wrappers=("qwen3_5_moe",),
    may_hold_head=True,
    converted_since=3,
    names=qwen35.NAMES,
)
