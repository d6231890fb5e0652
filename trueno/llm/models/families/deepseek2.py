"""DeepSeek-V3 and GLM-4.7-Flash: latent attention, and experts with sigmoid scores.

Every head's keys and values are linear in one small latent vector. So the cache holds only that,
beside one key that RoPE turns. Each head's two matrices move to its query and to its result.
"""

import math

import numpy as np

from trueno.graph.cache import Rotary
from trueno.graph.handle import NodeId
from trueno.llm.files.reading import Settings
from trueno.llm.files.tensors import Tensor
from trueno.llm.models.architecture import Architecture
from trueno.llm.models.layers import Layer
from trueno.llm.models.net import Net
from trueno.llm.models.rope import yarn_magnitude
from trueno.llm.models.state import Kv
from trueno.llm.models.translation import (
    Keys,
    Tensors,
    leading_dense_layers,
    matching,
    rope_keys,
    rope_settings,
    sigmoid_expert_keys,
    size_keys,
    stack_experts,
)

LATENT = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "n_shared_experts": 1}
MODEL_TYPES: dict[str, Keys] = {
    "deepseek_v3": LATENT
    | {"first_k_dense_replace": 3, "n_group": 8, "topk_group": 4, "routed_scaling_factor": 2.5},
    "glm4_moe_lite": LATENT
    | {"first_k_dense_replace": 1, "rms_norm_eps": 1e-5, "routed_scaling_factor": 1.8},
}
NAMES = {
    "self_attn.q_a_proj": "attn_q_a",
    "self_attn.q_a_layernorm": "attn_q_a_norm",
    "self_attn.q_b_proj": "attn_q_b",
    "self_attn.kv_a_proj_with_mqa": "attn_kv_a_mqa",
    "self_attn.kv_a_layernorm": "attn_kv_a_norm",
    "self_attn.k_b_proj": "attn_k_b",
    "self_attn.v_b_proj": "attn_v_b",
}
#: The norms of the latent vectors take this, whatever the model's other norms do.
LATENT_EPSILON = 1e-6
#: Files hold the config's `mscale_all_dim` times this.
STRENGTH_UNIT = 0.1


def forward(net: Net) -> NodeId:
    settings = net.settings
    if settings.get("attention.key_length_mla") is None:
        settings.refuse(
            "a file from before llama.cpp's latent cache is not supported: convert anew"
        )
    settings.insist("attention.temperature_scale", 0, "queries that grow with the position")
    # With this strength, YaRN's magnitude applies to whole scores, not to their turned part alone.
    strength = (settings.number_or_none("rope.scaling.yarn_log_multiplier") or 0) / STRENGTH_UNIT
    growth = yarn_magnitude(settings.number("rope.scaling.factor", 1), strength)
    turned_size = settings.count("rope.dimension_count")
    x, rope = (
        net.embed(),
        net.rope("normal", head_dim=turned_size, magnitude=1 if strength else None),
    )
    for layer in net.layers():
        x = x + latent_attention(layer, layer.norm(x, "attn_norm"), rope, growth)
        x = x + layer.feed_forward(layer.norm(x, "ffn_norm"), normalize=False)
    return net.logits(x)


def latent_attention(layer: Layer, h: NodeId, rope: Rotary, growth: float) -> NodeId:
    g, settings, heads, tokens = layer.g, layer.settings, layer.heads, h.shape[0]
    rank, turned_size = settings.count("attention.kv_lora_rank"), 2 * len(rope.frequencies)
    key_size = settings.count("attention.key_length_mla")
    sizes = [key_size - turned_size, turned_size]
    if query_rank := settings.count_or_zero("attention.q_lora_rank"):
        narrow = layer.norm(
            layer.linear(h, "attn_q_a", query_rank), "attn_q_a_norm", eps=LATENT_EPSILON
        )
        q, turned_q = layer.linears(narrow, "attn_q_b", sizes, groups=heads)
    else:
        q, turned_q = layer.linears(h, "attn_q", sizes, groups=heads)
    latent, turned_k = layer.linears(h, "attn_kv_a_mqa", [rank, turned_size])
    latent = layer.norm(latent, "attn_kv_a_norm", eps=LATENT_EPSILON)

    # The cache turns the first values of a head. The latent vector is both key and value.
    q = layer.linear_by_head(q.reshape(tokens, heads, -1), "attn_k_b", rank)
    q = g.concat([turned_q.reshape(tokens, heads, -1), q], -1).reshape(tokens, -1)
    kv = g.concat([turned_k, latent], -1)
    cache = Kv(1, turned_size + rank, rope, value_dim=rank, latent=True)
    attended = layer.attend_in(cache, q, kv, None, scale=growth**2 / math.sqrt(key_size))
    mixed = attended.reshape(tokens, heads, rank)
    values = layer.linear_by_head(mixed, "attn_v_b", settings.count("attention.value_length_mla"))
    return layer.output(values.reshape(tokens, -1))


def translate(config: Settings) -> Keys:
    rank, turned_size = config.count("kv_lora_rank"), config.count("qk_rope_head_dim")
    keys = size_keys(config) | rope_keys(config, size=turned_size) | sigmoid_expert_keys(config)
    given = rope_settings(config)
    if given.get("rope_type") == "yarn" and (strength := given.number_or_none("mscale_all_dim")):
        keys["rope.scaling.yarn_log_multiplier"] = STRENGTH_UNIT * strength
        keys["rope.scaling.attn_factor"] *= yarn_magnitude(keys["rope.scaling.factor"])
    return keys | {
        "leading_dense_block_count": leading_dense_layers(config, "first_k_dense_replace"),
        "attention.head_count_kv": 1,
        "trueno.rope_interleave": bool(config.get("rope_interleave", True)),  # For adapters.
        "attention.q_lora_rank": config.count_or_zero("q_lora_rank"),
        "attention.kv_lora_rank": rank,
        "attention.key_length": rank + turned_size,
        "attention.value_length": rank,
        "attention.key_length_mla": config.count("qk_nope_head_dim") + turned_size,
        "attention.value_length_mla": config.count("v_head_dim"),
    }


def rearrange(tensors: Tensors, config: Settings) -> None:
    stack_experts(tensors, config)
    heads, plain_size = config.count("num_attention_heads"), config.count("qk_nope_head_dim")
    for name, _ in matching(tensors, r"kv_b_proj\.weight$"):
        both = tensors.pop(name)
        by_head = both.reshaped((heads, both.shape[0] // heads, both.shape[1]))
        keys = by_head.rows(slice(plain_size))
        tensors[name.replace("kv_b", "k_b")] = keys.map(np.transpose, keys.shape[:0:-1])
        tensors[name.replace("kv_b", "v_b")] = by_head.rows(slice(plain_size, None))
    if not config.get("rope_interleave", True):
        for name, tensor in matching(tensors, r"\.(q_proj|q_b_proj|kv_a_proj_with_mqa)\."):
            groups = 1 if "kv_a" in name else heads
            tensors[name] = _pair_neighbours(tensor, groups, config.count("qk_rope_head_dim"))


def _pair_neighbours(tensor: Tensor, heads: int, turned_size: int) -> Tensor:
    """The last rows of each head are turned, and here their two halves make the pairs."""
    order = np.arange(tensor.shape[0]).reshape(heads, -1)
    halves = order[:, -turned_size:].reshape(heads, 2, -1)
    order[:, -turned_size:] = halves.swapaxes(1, 2).reshape(heads, -1)
    return tensor.rows(order.ravel())


ARCHITECTURE = Architecture(
    "deepseek2", forward, MODEL_TYPES, translate, rearrange, NAMES, may_hold_head=True
)
