"""Qwen3: Qwen2 with a norm on each head of Q and K, in place of the biases."""

from trueno.graph.handle import NodeId
from trueno.llm.models.architecture import Architecture
from trueno.llm.models.families import qwen2
from trueno.llm.models.net import Net


def forward(net: Net) -> NodeId:
    x, rope = net.embed(), net.rope("neox")
    for layer in net.layers():
        q, k, v = layer.qkv(layer.norm(x, "attn_norm"), normed=True)
        x = x + layer.output(layer.attend(q, k, v, rope))
        x = x + layer.mlp(layer.norm(x, "ffn_norm"))
    return net.logits(x)


ARCHITECTURE = Architecture(
    "qwen3", forward, {"qwen3": {**qwen2.DEFAULTS, "head_dim": 128}}, qwen2.translate
)
