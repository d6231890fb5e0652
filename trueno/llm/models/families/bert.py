"""BERT and XLM-RoBERTa: encoders that give each text a vector, or each pair of texts a score.

A step is a batch of texts, (texts, tokens), whose padding has the position -1.
"""

import re
from typing import Any

import numpy as np
from gguf.constants import PoolingType

from trueno.graph.handle import NodeId
from trueno.llm.files.reading import Settings, quoted
from trueno.llm.models.architecture import Architecture
from trueno.llm.models.net import Net
from trueno.llm.models.parameters import Parameters
from trueno.llm.models.translation import Keys, Tensors, depth, matching

#: The last matrix of a reranker.
SCORER = "cls.output.weight"
NAMES = {
    "embeddings.word_embeddings": "token_embd",
    "embeddings.position_embeddings": "position_embd",
    "embeddings.token_type_embeddings": "token_types",
    "embeddings.LayerNorm": "token_embd_norm",
    **{f"attention.self.{part}": f"attn_{part[0]}" for part in ("query", "key", "value")},
    "attention.output.dense": "attn_output",
    "attention.output.LayerNorm": "attn_output_norm",
    "intermediate.dense": "ffn_up",
    "output.dense": "ffn_down",
    "output.LayerNorm": "layer_output_norm",
    **dict.fromkeys(("pooler.dense", "classifier.dense"), "cls"),
    **dict.fromkeys(("classifier", "classifier.out_proj"), "cls.output"),
}


def forward(net: Net) -> NodeId:
    g, step, settings = net.g, net.step, net.settings
    eps = settings.number("attention.layer_norm_epsilon")
    pooling = "cls" if net.has(SCORER) else _pooling(settings)

    def norm(owner: Parameters, x: NodeId, name: str) -> NodeId:
        gain, bias = (owner.tensor(f"{name}.{part}", net.width) for part in ("weight", "bias"))
        return g.layer_norm(x, gain, bias, eps)

    def look_up(name: str, rows: int, ids: Any) -> NodeId:
        table = net.tensor(f"{name}.weight", rows, net.width, packed=True)
        return g.get_rows(table, ids.clip(0, rows - 1))

    is_token = step.positions >= 0
    x = net.embed() + look_up("position_embd", settings.count("context_length"), step.positions)
    x = x + look_up("token_types", net.token_types, step.segments)
    x = norm(net, x, "token_embd_norm")
    mask = is_token[..., None, None, :]
    for layer in net.layers():
        attended = g.attention(*layer.qkv(x), layer.heads, causal=False, mask=mask)
        if pooling == "cls" and layer.number == net.depth - 1:  # Nothing reads the other tokens.
            x, attended = x[..., :1, :], attended[..., :1, :]
        x = norm(layer, x + layer.output(attended), "attn_output_norm")
        hidden = g.gelu(layer.linear(x, "ffn_up", layer.settings.count("feed_forward_length")))
        x = norm(layer, x + layer.linear(hidden, "ffn_down", net.width), "layer_output_norm")

    if net.has(SCORER):
        if not net.has("cls.weight"):
            settings.refuse(
                "a reranker without its pooler is not supported, as its scores would be wrong: "
                "llama.cpp's converter drops that tensor, so load the safetensors model"
            )
        return net.linear(g.tanh(net.linear(x[..., 0, :], "cls", net.width)), "cls.output", 1)
    pooled: NodeId = _pool(x, is_token[..., None], pooling)
    if settings.get("trueno.normalize", True):
        pooled /= g.sqrt((pooled * pooled).sum(-1, keepdims=True)).clip(1e-12)
    return pooled


def _pooling(settings: Settings) -> str:
    """GGUF has no number for "max". A file that says nothing gets the mean."""
    match settings.get("trueno.pooling", settings.get("pooling_type", PoolingType.NONE)):
        case PoolingType.NONE | PoolingType.MEAN:
            return "mean"
        case PoolingType.CLS:
            return "cls"
        case "max":
            return "max"
        case other:
            settings.refuse(f"the pooling type {quoted(other)} is not supported")
            return "mean"


def _pool(x: NodeId, is_token: NodeId, pooling: str) -> Any:
    if pooling == "cls":
        return x[..., 0, :]
    if pooling == "max":
        return np.where(is_token, x, -1e30).max(-2)
    return np.where(is_token, x, 0).sum(-2) / is_token.astype(np.float32).sum(-2)


def _first_position(config: Settings) -> int:
    """XLM-RoBERTa counts its positions from after the padding token's id."""
    return 0 if config.get("model_type") == "bert" else config.count_or_zero("pad_token_id") + 1


def is_reranker(config: Settings) -> bool:
    return any(
        name.endswith("ForSequenceClassification") for name in config.get("architectures", [])
    )


def translate(config: Settings) -> Keys:
    config.insist("hidden_act", "gelu", "another activation")
    config.insist("position_embedding_type", "absolute", "another position embedding")
    config.insist("is_decoder", False, "causal attention in an encoder")
    if is_reranker(config) and (labels := len(config.get("id2label", "01"))) != 1:
        config.refuse(f"a classifier with {labels} labels is not supported: a reranker has one")
    return {
        "block_count": depth(config),
        "context_length": config.count("max_position_embeddings") - _first_position(config),
        "embedding_length": config.count("hidden_size"),
        "feed_forward_length": config.count("intermediate_size"),
        "attention.head_count": config.count("num_attention_heads"),
        "attention.layer_norm_epsilon": config.number("layer_norm_eps", 1e-12),
        "attention.causal": False,
    }


def rearrange(tensors: Tensors, config: Settings) -> None:
    unused = r"^(cls|lm_head)\.|_ids$" + ("" if is_reranker(config) else r"|^pooler\.")
    for stored, _ in matching(tensors, ""):
        tensor = tensors.pop(stored)
        owner, _, part = re.sub(r"^(bert|roberta)\.", "", stored).rpartition(".")
        part = {"gamma": "weight", "beta": "bias"}.get(part, part)
        if owner == "embeddings.position_embeddings":
            tensor = tensor.rows(slice(_first_position(config), None))
        if not re.search(unused, f"{owner}.{part}"):
            tensors[f"{owner}.{part}"] = tensor


ARCHITECTURE = Architecture(
    "bert",
    forward,
    {"bert": {"type_vocab_size": 2}, "xlm-roberta": {"type_vocab_size": 2, "pad_token_id": 1}},
    translate,
    rearrange,
    names=NAMES,
    encodes=True,
)
