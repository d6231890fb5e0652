"""Qwen3-VL: Qwen3, whose first layers each add more of a picture's features."""

from collections.abc import Callable

from trueno.graph.handle import NodeId
from trueno.llm.files.reading import Settings
from trueno.llm.models.architecture import Architecture
from trueno.llm.models.layers import Layer
from trueno.llm.models.net import Net
from trueno.llm.models.rope import with_interleaved_axes
from trueno.llm.models.translation import Keys, axial_rope_keys, size_keys

DEFAULTS = {"max_position_embeddings": 128_000, "rope_theta": 500_000.0}


def forward(net: Net, feed_forward: Callable[[Layer, NodeId], NodeId] = Layer.mlp) -> NodeId:
    x, rope = net.embed(), with_interleaved_axes(net.rope("neox"), net.settings)
    for layer in net.layers():
        q, k, v = layer.qkv(layer.norm(x, "attn_norm"), normed=True)
        x = x + layer.output(layer.attend(q, k, v, rope))
        x = net.with_deepstack(x + feed_forward(layer, layer.norm(x, "ffn_norm")), layer.number)
    return net.logits(x)


def translate(config: Settings, ffn: str = "intermediate_size") -> Keys:
    deepstack = config.get("vision_config", {}).get("deepstack_visual_indexes", [8, 16, 24])
    return {
        **size_keys(config, ffn),
        **axial_rope_keys(config, usual_sections=[24, 20, 20]),
        "n_deepstack_layers": len(deepstack),
    }


ARCHITECTURE = Architecture(
    "qwen3vl",
    forward,
    {"qwen3_vl_text": DEFAULTS | {"head_dim": 128}},
    translate,
    wrappers=("qwen3_vl",),
)
