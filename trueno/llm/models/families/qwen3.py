"""Qwen3: Qwen2 with a norm on each head of Q and K, in place of the biases."""

from trueno.graph.handle import NodeId
from trueno.llm.models.architecture import Architecture
from trueno.llm.models.families import qwen2
from trueno.llm.models.net import Net

#: What its rerankers were trained on.
RERANK_TEMPLATE = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and "
    'the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
    "<|im_start|>user\n"
    "<Instruct>: Given a web search query, retrieve relevant passages that answer the query\n"
    "<Query>: {query}\n<Document>: {document}<|im_end|>\n"
    "<|im_start|>assistant\n<think>\n\n</think>\n\n"
)


def forward(net: Net) -> NodeId:
    x, rope = net.embed(), net.rope("neox")
    for layer in net.layers():
        q, k, v = layer.qkv(layer.norm(x, "attn_norm"), normed=True)
        x = x + layer.output(layer.attend(q, k, v, rope))
        x = x + layer.mlp(layer.norm(x, "ffn_norm"))
    return net.logits(x)


ARCHITECTURE = Architecture(
    "qwen3",
    forward,
    {"qwen3": {**qwen2.DEFAULTS, "head_dim": 128}},
    qwen2.translate,
    rerank_template=RERANK_TEMPLATE,
)
