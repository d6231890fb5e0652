"""Qwen3-VL with a mixture of experts in each layer."""

from trueno.graph.handle import NodeId
from trueno.llm.files.reading import Settings
from trueno.llm.models.architecture import Architecture
from trueno.llm.models.families import qwen3vl
from trueno.llm.models.layers import Layer
from trueno.llm.models.net import Net
from trueno.llm.models.translation import Keys, Tensors, expert_keys, matching, stack_experts


def forward(net: Net) -> NodeId:
    return qwen3vl.forward(net, Layer.mixture)


def translate(config: Settings) -> Keys:
    config.insist("decoder_sparse_step", 1, "a mixture in only some layers")
    config.insist("mlp_only_layers", [], "a mixture in only some layers")
    return qwen3vl.translate(config) | expert_keys(config, "moe_intermediate_size")


def rearrange(tensors: Tensors, config: Settings) -> None:
    """The published checkpoints have each expert's inputs along the rows. Only shapes can tell."""
    width, size = config.count("hidden_size"), config.count("moe_intermediate_size")
    for name, shape in {"gate_up_proj": (2 * size, width), "down_proj": (width, size)}.items():
        for full_name, tensor in matching(tensors, rf"experts\.{name}$"):
            if tensor.shape[1:] != shape:
                tensors[full_name] = tensor.map(lambda values: values.T, shape)
    stack_experts(tensors, config)


ARCHITECTURE = Architecture(
    "qwen3vlmoe",
    forward,
    {"qwen3_vl_moe_text": qwen3vl.DEFAULTS | {"num_experts_per_tok": 4}},
    translate,
    rearrange,
    wrappers=("qwen3_vl_moe",),
)
