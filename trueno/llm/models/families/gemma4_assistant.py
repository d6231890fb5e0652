"""Gemma 4's draft head: a few narrow layers that attend to the model's own caches."""

import math

import numpy as np

from trueno.graph.handle import NodeId
from trueno.llm.files.reading import Settings
from trueno.llm.models.architecture import Architecture
from trueno.llm.models.families import gemma4
from trueno.llm.models.heads import HeadNet
from trueno.llm.models.net import Net
from trueno.llm.models.rope import local_rope, turning
from trueno.llm.models.translation import Keys, Tensors, depth, drop

NAMES = gemma4.NAMES | {f"{end}_projection": f"nextn.{end}_projection" for end in ("pre", "post")}


def forward(net: Net) -> NodeId:
    assert isinstance(net, HeadNet)
    model_width, global_rope = net.target.hidden.shape[-1], net.rope("neox")
    both = net.g.concat([net.target.embedded * math.sqrt(model_width), net.target.hidden], -1)
    x = net.linear(both, "nextn.pre_projection", net.width)
    for layer in net.layers():
        rope = local_rope(net.settings, "neox", layer.head_dim) if layer.sliding else global_rope
        q = layer.linear(layer.norm(x, "attn_norm"), "attn_q", layer.q_size)
        # The cache turns it to the last position that it holds, but it belongs to the next one.
        q = turning(net.g, rope, layer.head_dim, np.array([1]))(layer.head_norm(q, "attn_q_norm"))
        attended = layer.attend_shared(q, net.layer_with(layer.cache(rope)), scale=1.0)
        x = x + layer.norm(layer.output(attended), "post_attention_norm")
        x = x + layer.norm(layer.mlp(layer.norm(x, "ffn_norm"), gelu=True), "post_ffw_norm")
        x = x * layer.tensor("layer_output_scale.weight", 1)
    # Clusters of tokens, with which other libraries read less of the output matrix.
    net.ignore("masked_embd")
    logits = net.logits(x)
    net.hidden = net.linear(net.hidden, "nextn.post_projection", model_width)
    return logits


def translate(config: Settings) -> Keys:
    return gemma4.translate(config) | {
        "embedding_length_out": config.count("backbone_hidden_size"),
        "nextn_predict_layers": depth(config),
    }


def rearrange(tensors: Tensors, config: Settings) -> None:
    gemma4.rearrange(tensors, config)
    drop(tensors, "masked_embedding")


ARCHITECTURE = Architecture(
    "gemma4-assistant",
    forward,
    {"gemma4_assistant": gemma4.DEFAULTS},
    translate,
    rearrange,
    drafts_for="gemma4",
    names=NAMES,
)
