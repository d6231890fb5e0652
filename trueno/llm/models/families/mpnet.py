"""MPNet: BERT with no token types, whose scores get a learned bias by the tokens' distance."""

import numpy as np
from numpy.typing import NDArray

from trueno.graph.handle import NodeId
from trueno.llm.files.reading import Settings
from trueno.llm.models.architecture import Architecture
from trueno.llm.models.encoders import embedding
from trueno.llm.models.families import bert
from trueno.llm.models.net import Net
from trueno.llm.models.translation import Keys, is_reranker

#: For each direction: distances below NEAR have a bucket each, and the rest share the others on a
#: logarithmic scale that ends at FAR.
BUCKETS, NEAR, FAR = 16, 8, 128
NAMES = bert.NAMES | {
    **{f"attention.attn.{part}": f"attn_{part}" for part in "qkv"},
    "attention.attn.o": "attn_output",
    "attention.LayerNorm": "attn_output_norm",
    "encoder.relative_attention_bias": "attn_rel_b",
}


def forward(net: Net) -> NodeId:
    x = net.layer_norm(net.embed() + bert.positions(net), "token_embd_norm")
    table = net.tensor("attn_rel_b.weight", 2 * BUCKETS, net.settings.count("attention.head_count"))
    biases = np.take(table.T, buckets(x.shape[-2]), -1)
    mask = np.where((net.step.positions >= 0)[..., None, None, :], biases, -np.inf)
    for layer in net.layers():
        x = bert.after_attention(layer, x, layer.attend(*layer.qkv(x), None, mask=mask))
    return embedding(net, x)


def buckets(length: int) -> NDArray[np.int32]:
    """That of each query and key."""
    ahead = np.arange(length) - np.arange(length)[:, None]
    distance = np.abs(ahead)
    scaled = np.log2(np.maximum(distance, NEAR) / NEAR) / np.log2(FAR / NEAR)
    far = np.minimum(NEAR + (scaled * (BUCKETS - NEAR)).astype(int), BUCKETS - 1)
    found = np.where(distance < NEAR, distance, far) + np.where(ahead > 0, BUCKETS, 0)
    return np.asarray(found, np.int32)


def translate(config: Settings) -> Keys:
    config.insist("relative_attention_num_buckets", 2 * BUCKETS, "another number of buckets")
    if is_reranker(config):
        config.refuse("a reranker of this family is not supported")
    return bert.translate(config)


ARCHITECTURE = Architecture(
    "mpnet", forward, {"mpnet": {"pad_token_id": 1}}, translate, bert.rearrange, NAMES, encodes=True
)
