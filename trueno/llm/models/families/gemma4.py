"""Gemma 4: Gemma 3 with larger global heads, and any of shared KV, layer inputs and experts."""

import math

from trueno.core.errors import InvalidValueError
from trueno.graph.handle import NodeId
from trueno.llm.files.reading import Settings
from trueno.llm.models.architecture import Architecture
from trueno.llm.models.families import gemma2, gemma3
from trueno.llm.models.layers import Layer, capped
from trueno.llm.models.names import SANDWICH_NAMES
from trueno.llm.models.net import Net
from trueno.llm.models.rope import local_rope
from trueno.llm.models.translation import (
    Keys,
    Tensors,
    depth,
    expert_keys,
    head_dim,
    layers_of,
    rename,
    size_keys,
)

DEFAULTS = gemma2.DEFAULTS | {
    "vocab_size": 262_144,
    "max_position_embeddings": 131_072,
    "num_hidden_layers": 30,
    "sliding_window": 512,
    "hidden_size_per_layer_input": 256,
    "rope_parameters": {
        "full_attention": {"type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}
    },
}
UNIFIED_DEFAULTS = DEFAULTS | {
    "max_position_embeddings": 262_144,
    "sliding_window": 1024,
    "hidden_size_per_layer_input": 0,
}
NAMES = SANDWICH_NAMES | {
    "embed_tokens_per_layer": "per_layer_token_embd",
    "per_layer_model_projection": "per_layer_model_proj",
    "per_layer_projection_norm": "per_layer_proj_norm",
    "per_layer_input_gate": "inp_gate",
    "per_layer_projection": "proj",
    "post_per_layer_input_norm": "post_norm",
    "layer_scalar": "layer_output_scale",
    "router.proj": "ffn_gate_inp",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "experts.gate_up_proj": "ffn_gate_up_exps",
    "experts.down_proj": "ffn_down_exps",
    "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
    "post_feedforward_layernorm_1": "post_ffw_norm_1",
    "post_feedforward_layernorm_2": "post_ffw_norm_2",
}


def forward(net: Net) -> NodeId:
    x, global_rope = net.embed(math.sqrt(net.width)), net.rope("neox")
    inputs = layer_inputs(net, x)
    first_shared = net.depth - net.settings.count_or_zero("attention.shared_kv_layers")
    owners: dict[bool, int] = {}  # The last windowed and the last global layer with KV of its own.
    for layer in net.layers():
        h = layer.norm(x, "attn_norm")
        layer.allow_merged_qkv()
        q = layer.head_norm(layer.linear(h, "attn_q", layer.q_size), "attn_q_norm")
        if layer.number < first_shared:
            owners[layer.sliding] = layer.number
            local = local_rope(net.settings, "neox", layer.head_dim) if layer.sliding else None
            attended = layer.attend(q, *keys_and_values(layer, h), local or global_rope, scale=1.0)
        elif layer.sliding in owners:
            attended = layer.attend_shared(q, owners[layer.sliding], scale=1.0)
        else:
            raise InvalidValueError(f"layer {layer.number} has no layer of its kind to share with")
        x = x + layer.norm(layer.output(attended), "post_attention_norm")

        y = layer.mlp(layer.norm(x, "ffn_norm"), gelu=True)
        if layer.expert_count:
            y = layer.norm(y, "post_ffw_norm_1") + layer.norm(mixture(layer, x), "post_ffw_norm_2")
        x = x + layer.norm(y, "post_ffw_norm")

        if inputs is not None:
            gate = net.g.gelu(layer.linear(x, "inp_gate", inputs.shape[-1]), "tanh")
            y = layer.linear(gate * inputs[:, layer.number], "proj", net.width)
            x = x + layer.norm(y, "post_norm")
        if layer.has("layer_output_scale.weight"):
            x = x * layer.tensor("layer_output_scale.weight", 1)
    return capped(net.logits(x), net.settings.number_or_none("final_logit_softcapping"))


def layer_inputs(net: Net, x: NodeId) -> NodeId | None:
    """(tokens, layers, size): a second, small embedding for each layer."""
    if not (size := net.settings.count_or_zero("embedding_length_per_layer_input")):
        return None
    projected = net.linear(x, "per_layer_model_proj", net.depth * size) / math.sqrt(net.width)
    looked_up = net.look_up("per_layer_token_embd", net.depth * size) * math.sqrt(size)
    both = (net.norm(projected, "per_layer_proj_norm", size) + looked_up) / math.sqrt(2)
    return net.g.reshape(both, (-1, net.depth, size))


def keys_and_values(layer: Layer, h: NodeId) -> tuple[NodeId, NodeId]:
    """A global layer may make both from one matrix. The values' norm has no gain."""
    k = v = layer.linear(h, "attn_k", layer.kv_size)
    if layer.sliding or layer.has("attn_v.weight"):
        v = layer.linear(h, "attn_v", layer.kv_size)
    return layer.head_norm(k, "attn_k_norm"), layer.norm_by(v, None, layer.head_dim)


def mixture(layer: Layer, x: NodeId) -> NodeId:
    h = layer.norm_by(x, layer.tensor("ffn_gate_inp.scale", layer.width))
    scores = layer.linear(h, "ffn_gate_inp", layer.expert_count) / math.sqrt(layer.width)
    ids, weights = layer.route(scores)
    layer.tensor("ffn_down_exps.scale", layer.expert_count)  # Required here; `experts` applies it.
    return layer.experts(layer.norm(x, "pre_ffw_norm_2"), ids, weights, "gelu_tanh")


def translate(config: Settings) -> Keys:
    if config.get("use_bidirectional_attention") != "vision":
        config.insist("use_bidirectional_attention", False, "bidirectional attention")
    keys, layers = size_keys(config, activation="gelu_pytorch_tanh"), range(depth(config))
    # transformers makes the last layer global, whatever the config says.
    sliding = [*layers_of(config, "sliding_attention", lambda n: (n + 1) % 6)[:-1], False]
    local_heads = keys["attention.head_count_kv"]
    wide = global_settings(config, sliding)
    heads, size = (
        wide.count("num_key_value_heads", local_heads),
        wide.count("head_dim", head_dim(config)),
    )
    first_shared = len(layers) - config.count_or_zero("num_kv_shared_layers")
    growth = [2 if config.get("use_double_wide_mlp") and n >= first_shared else 1 for n in layers]
    if config.get("enable_moe_block"):
        keys |= expert_keys(config, "moe_intermediate_size", "top_k_experts")
    return {
        **keys,
        **gemma3.both_ropes(config, size),
        "feed_forward_length": [times * keys["feed_forward_length"] for times in growth],
        "attention.head_count_kv": [local_heads if slides else heads for slides in sliding],
        **dict.fromkeys(("attention.key_length", "attention.value_length"), size),
        **dict.fromkeys(
            ("attention.key_length_swa", "attention.value_length_swa"), head_dim(config)
        ),
        "attention.sliding_window": config.count("sliding_window"),
        "attention.sliding_window_pattern": sliding,
        "attention.shared_kv_layers": len(layers) - first_shared,
        "embedding_length_per_layer_input": config.count_or_zero("hidden_size_per_layer_input"),
        "final_logit_softcapping": config.number_or_none("final_logit_softcapping") or 0.0,
    }


def global_settings(config: Settings, sliding: list[bool]) -> Settings:
    """What the global layers have otherwise, which newer configs list for each of them."""
    if (listed := config.get("per_layer_config")) is None:
        heads = config.get("num_global_key_value_heads") if config.get("attention_k_eq_v") else None
        return Settings(
            {"head_dim": config.get("global_head_dim", 512), "num_key_value_heads": heads}
        )
    by_layer = {int(number): changes for number, changes in listed.items() if changes}
    last = by_layer.get(len(sliding) - 1, {})
    expected = {number: last for number, slides in enumerate(sliding) if last and not slides}
    if by_layer != expected or last.keys() - {"head_dim", "num_key_value_heads"}:
        config.refuse("a per_layer_config beyond the heads of all global layers is not supported")
    return Settings(last)


def rearrange(tensors: Tensors, config: Settings) -> None:
    rename(tensors, r"(layer_scalar|experts\.\w+_proj)$", r"\1.weight")


ARCHITECTURE = Architecture(
    "gemma4",
    forward,
    {"gemma4_text": DEFAULTS, "gemma4_unified_text": UNIFIED_DEFAULTS},
    translate,
    rearrange,
    wrappers=("gemma4", "gemma4_unified"),
    converted_since=3,
    names=NAMES,
)
