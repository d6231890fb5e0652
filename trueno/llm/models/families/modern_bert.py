"""ModernBERT: an encoder with RoPE, a gated MLP, and a window in two layers of every three."""

from dataclasses import replace

from gguf.constants import PoolingType

from trueno.graph.handle import NodeId
from trueno.llm.files.reading import Settings
from trueno.llm.models.architecture import Architecture
from trueno.llm.models.encoders import SCORER, embedding, pooled, pooling_of
from trueno.llm.models.net import Net
from trueno.llm.models.rope import local_rope
from trueno.llm.models.translation import (
    Keys,
    Tensors,
    drop,
    is_reranker,
    layers_of,
    local_rope_keys,
    rename,
    rope_keys,
    rope_settings,
    size_keys,
)

DEFAULTS = {
    "global_rope_theta": 160_000,
    "global_attn_every_n_layers": 3,
    "local_attention": 128,
    "norm_eps": 1e-5,
}
NAMES = {
    "embeddings.tok_embeddings": "token_embd",
    "embeddings.norm": "token_embd_norm",
    "final_norm": "output_norm",
    "attn.Wqkv": "attn_qkv",
    "attn.Wo": "attn_output",
    "mlp_norm": "ffn_norm",
    "mlp.Wi": "ffn_up",
    "mlp.Wo": "ffn_down",
    "head.dense": "cls",
    "head.norm": "cls.norm",
    "classifier": "cls.output",
}


def forward(net: Net) -> NodeId:
    g, settings = net.g, net.settings
    if (activation := settings.get("hidden_activation", "gelu")) not in ("gelu", "silu"):
        settings.insist("hidden_activation", "gelu", "another activation")
    settings.insist("classifier.activation", "gelu", "another activation")
    x = net.layer_norm(net.embed(), "token_embd_norm", has_bias=False)
    global_rope, size = net.rope("neox"), settings.count("feed_forward_length")
    for layer in net.layers(period=3, first_is_global=True):
        h = layer.layer_norm(x, "attn_norm", has_bias=False) if layer.number else x
        rope = local_rope(settings, "neox", layer.head_dim) if layer.sliding else global_rope
        x = x + layer.output(layer.attend(*layer.qkv(h), rope))
        gate, up = layer.linears(
            layer.layer_norm(x, "ffn_norm", has_bias=False), "ffn_up", [size] * 2
        )
        hidden = g.gelu(gate) * up if activation == "gelu" else g.swiglu(gate, up)
        x = x + layer.linear(hidden, "ffn_down", net.width)
    x = net.layer_norm(x, "output_norm", has_bias=False)
    if not net.has(SCORER):
        net.ignore("cls.")  # llama.cpp keeps the head that predicts masked words.
        return embedding(net, x)
    vector = pooled(net, x, pooling_of(settings, "classifier.pooling_type"))
    hidden = g.gelu(net.linear(vector, "cls", net.width))
    return net.linear(net.layer_norm(hidden, "cls.norm", has_bias=False), "cls.output", 1)


def translate(config: Settings) -> Keys:
    def with_base(key: str) -> Settings:
        base = config.get(key, config.get("global_rope_theta"))
        return replace(config, values={**config.values, "rope_theta": base})

    every = config.count("global_attn_every_n_layers")
    keys = size_keys(config) | local_rope_keys(with_base("local_rope_theta"))
    keys |= rope_keys(config, rope_settings(with_base("global_rope_theta"), "full_attention"))
    if is_reranker(config):
        is_mean = config.get("classifier_pooling") == "mean"
        keys["classifier.pooling_type"] = (PoolingType.MEAN if is_mean else PoolingType.CLS).value
        keys["classifier.activation"] = config.get("classifier_activation")
    return keys | {
        "attention.causal": False,
        "attention.layer_norm_rms_epsilon": None,
        "attention.layer_norm_epsilon": config.number("norm_eps"),
        "attention.sliding_window": config.count("local_attention"),
        "attention.sliding_window_pattern": layers_of(
            config, "sliding_attention", lambda n: n % every
        ),
        "hidden_activation": config.get("hidden_activation"),
    }


def rearrange(tensors: Tensors, config: Settings) -> None:
    rename(tensors, r"^model\.", "")
    drop(tensors, r"^decoder\." if is_reranker(config) else r"^(decoder|head|classifier)\.")


ARCHITECTURE = Architecture(
    "modern-bert", forward, {"modernbert": DEFAULTS}, translate, rearrange, NAMES, encodes=True
)
