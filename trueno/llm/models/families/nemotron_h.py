"""Nemotron-H: each layer is one of Mamba-2, attention with no positions, an MLP and a mixture."""

from dataclasses import replace

from trueno.graph.handle import NodeId
from trueno.llm.files.reading import Settings, quoted
from trueno.llm.models.architecture import Architecture
from trueno.llm.models.layers import Layer
from trueno.llm.models.mamba import mamba2, mamba_keys, mamba_names, rearrange_mamba
from trueno.llm.models.net import Net
from trueno.llm.models.translation import (
    VARIANT,
    Keys,
    Tensors,
    drop,
    kv_heads_where,
    rename,
    sigmoid_expert_keys,
    size_keys,
    stack_experts,
)

DEFAULTS = {"head_dim": 128, "layer_norm_epsilon": 1e-5, "n_shared_experts": 1}
#: Older configs have a letter for each layer, and newer ones a word.
LETTERS = {
    "mamba": "M",
    "linear_attention": "M",
    "attention": "*",
    "full_attention": "*",
    "mlp": "-",
    "moe": "E",
}
NAMES = mamba_names("mixer") | {
    "embeddings": "token_embd",
    "embedding": "token_embd",
    "norm_f": "output_norm",
    "norm": "attn_norm",
    "mlp.fc1_latent_proj": "ffn_latent_down",
    "mlp.fc2_latent_proj": "ffn_latent_up",
}


def forward(net: Net) -> NodeId:
    x = net.embed()
    for layer in net.layers():
        h = layer.norm(x, "attn_norm")
        if layer.attends:
            x = x + layer.output(layer.attend(*layer.qkv(h), None))
        elif not (size := layer.settings.count_or_zero("feed_forward_length")):
            x = x + mamba2(layer, h)
        elif layer.is_dense:
            x = x + mlp(layer, h, size)
        else:
            x = x + (mixture(layer, h) + mlp(layer, h, layer.shared_size, "_shexp"))
    return net.logits(x)


def mlp(layer: Layer, h: NodeId, size: int, ending: str = "") -> NodeId:
    """It has no gate, and squares a ReLU."""
    positive = layer.g.relu(layer.linear(h, f"ffn_up{ending}", size))
    return layer.linear(positive * positive, f"ffn_down{ending}", layer.width)


def mixture(layer: Layer, h: NodeId) -> NodeId:
    """The experts may work on a narrower, latent vector."""
    ids, weights = layer.route(layer.linear(h, "ffn_gate_inp", layer.expert_count))
    if not (latent_size := layer.settings.count_or_zero("moe_latent_size")):
        return layer.experts(h, ids, weights, "relu2")
    mixed = layer.experts(layer.linear(h, "ffn_latent_down", latent_size), ids, weights, "relu2")
    return layer.linear(mixed, "ffn_latent_up", layer.width)


def translate(config: Settings) -> Keys:
    config.insist("mlp_hidden_act", "relu2", "another activation")
    config.insist("mamba_hidden_act", "silu", "another activation")
    config.insist("sliding_window", None, "a window in this family")
    listed = config.get("layers_block_type") or config.values["hybrid_override_pattern"]
    kinds = [LETTERS.get(kind, kind) for kind in listed]
    for other in sorted(set(kinds) - set(LETTERS.values())):
        config.refuse(f"layers of the type {quoted(other)} are not supported")
    eps = config.number("layer_norm_epsilon")
    usual = {"num_hidden_layers": len(kinds), "rms_norm_eps": eps}
    keys = size_keys(replace(config, values={**config.values, **usual}))
    sizes = {"-": keys["feed_forward_length"]}
    if "E" in kinds:
        keys |= sigmoid_expert_keys(config) | {
            VARIANT: "nemotron_h_moe",
            "expert_shared_feed_forward_length": config.count(
                "moe_shared_expert_intermediate_size"
            ),
            "moe_latent_size": config.count_or_zero("moe_latent_size") or None,
        }
        sizes["E"] = keys["expert_feed_forward_length"]
    heads = config.count("mamba_num_heads")
    return {
        **keys,
        **kv_heads_where([kind == "*" for kind in kinds], keys),
        "feed_forward_length": [sizes.get(kind, 0) for kind in kinds],
        "attention.layer_norm_epsilon": eps,
        **mamba_keys(
            config,
            heads=heads,
            inner=heads * config.count("mamba_head_dim"),
            groups=_groups(config),
            state_size=config.count("ssm_state_size"),
            taps=config.count("mamba_d_conv", config.get("conv_kernel", 4)),
        ),
    }


def _groups(config: Settings) -> int:
    return config.count("mamba_n_groups", config.get("n_groups", 8))


def rearrange(tensors: Tensors, config: Settings) -> None:
    """A checkpoint calls every kind of layer "mixer"."""
    drop(tensors, r"^model\.mtp\.")
    rename(tensors, r"^model\.backbone\.", "model.")
    rename(tensors, r"mixer(?=\.[qkvo]_proj)", "self_attn")
    rename(tensors, r"mixer(?=\.(up|down|gate|experts|shared|fc\d))", "mlp")
    stack_experts(tensors, config)
    rearrange_mamba(tensors, "mixer", _groups(config))


ARCHITECTURE = Architecture(
    "nemotron_h",
    forward,
    {"nemotron_h": DEFAULTS},
    translate,
    rearrange,
    NAMES,
    variants=("nemotron_h_moe",),
)
