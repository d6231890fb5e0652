"""BERT and XLM-RoBERTa: encoders that give each text a vector, or each pair of texts a score."""

import re
from typing import Any

from trueno.graph.handle import NodeId
from trueno.llm.files.reading import Settings
from trueno.llm.models.architecture import Architecture
from trueno.llm.models.encoders import SCORER, embedding, pooling_of
from trueno.llm.models.layers import Layer
from trueno.llm.models.net import Net
from trueno.llm.models.translation import Keys, Tensors, depth, is_reranker, matching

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
    g, settings = net.g, net.settings
    pooling = "cls" if net.has(SCORER) else pooling_of(settings)
    x = net.embed() + positions(net) + token_types(net)
    x = net.layer_norm(x, "token_embd_norm")
    for layer in net.layers():
        attended = layer.attend(*layer.qkv(x), None)
        if pooling == "cls" and layer.number == net.depth - 1:  # Nothing reads the other tokens.
            x, attended = x[..., :1, :], attended[..., :1, :]
        x = after_attention(layer, x, attended)
    if not net.has(SCORER):
        return embedding(net, x)
    if not net.has("cls.weight"):
        settings.refuse(
            "a reranker without its pooler is not supported, as its scores would be wrong: "
            "llama.cpp's converter drops that tensor, so load the safetensors model"
        )
    return net.linear(g.tanh(net.linear(x[..., 0, :], "cls", net.width)), "cls.output", 1)


def positions(net: Net) -> NodeId:
    return _look_up(net, "position_embd", net.settings.count("context_length"), net.step.positions)


def token_types(net: Net) -> NodeId:
    return _look_up(net, "token_types", net.token_types, net.step.segments)


def _look_up(net: Net, name: str, rows: int, ids: Any) -> NodeId:
    table = net.tensor(f"{name}.weight", rows, net.width, packed=True)
    return net.g.get_rows(table, ids.clip(0, rows - 1))


def after_attention(layer: Layer, x: NodeId, attended: NodeId) -> NodeId:
    x = layer.layer_norm(x + layer.output(attended), "attn_output_norm")
    hidden = layer.g.gelu(layer.linear(x, "ffn_up", layer.settings.count("feed_forward_length")))
    return layer.layer_norm(x + layer.linear(hidden, "ffn_down", layer.width), "layer_output_norm")


def _first_position(config: Settings) -> int:
    """XLM-RoBERTa and MPNet count their positions from after the padding token's id."""
    return 0 if config.get("model_type") == "bert" else config.count_or_zero("pad_token_id") + 1


def translate(config: Settings) -> Keys:
    config.insist("hidden_act", "gelu", "another activation")
    config.insist("position_embedding_type", "absolute", "another position embedding")
    config.insist("is_decoder", False, "causal attention in an encoder")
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
        owner, _, part = re.sub(r"^(bert|roberta|mpnet)\.", "", stored).rpartition(".")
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
    converted_since=3,
)
