"""Nomic's BERT: RoPE in place of a table of positions, and a gated MLP."""

from dataclasses import replace

from trueno.graph.handle import NodeId
from trueno.llm.files.reading import Settings
from trueno.llm.models.architecture import Architecture
from trueno.llm.models.encoders import embedding
from trueno.llm.models.families import bert
from trueno.llm.models.net import Net
from trueno.llm.models.translation import (
    Keys,
    Tensors,
    drop,
    is_reranker,
    rename,
    rope_keys,
    size_keys,
)

DEFAULTS = {"type_vocab_size": 2}
#: The published configs still have their makers' own names.
FIRST_KEYS = {
    "hidden_size": "n_embd",
    "num_hidden_layers": "n_layer",
    "num_attention_heads": "n_head",
    "intermediate_size": "n_inner",
    "max_position_embeddings": "max_trained_positions",
    "layer_norm_eps": "layer_norm_epsilon",
    "rope_theta": "rotary_emb_base",
}
NAMES = bert.NAMES | {
    "emb_ln": "token_embd_norm",
    "attn.Wqkv": "attn_qkv",
    "attn.out_proj": "attn_output",
    "mlp.fc11": "ffn_up",
    "mlp.fc12": "ffn_gate",
    "mlp.fc2": "ffn_down",
    **dict.fromkeys(("norm1", "post_attention_layernorm"), "attn_output_norm"),
    **dict.fromkeys(("norm2", "post_mlp_layernorm"), "layer_output_norm"),
}


def forward(net: Net) -> NodeId:
    x = net.layer_norm(net.embed() + bert.token_types(net), "token_embd_norm")
    rope = net.rope("neox")
    for layer in net.layers():
        attended = layer.output(layer.attend(*layer.qkv(x), rope))
        x = layer.layer_norm(x + attended, "attn_output_norm")
        x = layer.layer_norm(x + layer.mlp(x), "layer_output_norm")
    return embedding(net, x)


def translate(config: Settings) -> Keys:
    config.insist("activation_function", "swiglu", "another activation")
    config.insist("moe_every_n_layers", 0, "a mixture in this family")
    config.insist("prenorm", False, "a norm before each branch")
    config.insist("causal", False, "causal attention in an encoder")
    config.insist("rotary_emb_fraction", 1, "partial rotary embedding in this family")
    config.insist("rotary_emb_interleaved", False, "interleaved rotary embedding in this family")
    if is_reranker(config):
        config.refuse("a reranker of this family is not supported")
    usual = {"max_position_embeddings": 2048, "rope_theta": 1000}
    given = {
        name: config.get(name, config.get(first, usual.get(name)))
        for name, first in FIRST_KEYS.items()
    }
    config = replace(config, values={**config.values, **given, "is_causal": None})
    return {
        **size_keys(config),
        **rope_keys(config),
        "attention.causal": False,
        "attention.layer_norm_rms_epsilon": None,
        "attention.layer_norm_epsilon": config.number("layer_norm_eps", 1e-12),
    }


def rearrange(tensors: Tensors, config: Settings) -> None:
    rename(tensors, r"^(nomic_)?bert\.", "")
    drop(tensors, r"^(cls|pooler)\.|_ids$")


ARCHITECTURE = Architecture(
    "nomic-bert", forward, {"nomic_bert": DEFAULTS}, translate, rearrange, NAMES, encodes=True
)
