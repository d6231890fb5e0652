"""What the architectures share in translating a transformers checkpoint into GGUF's terms."""

import math
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import count, takewhile
from typing import Any

import numpy as np
from gguf.constants import ExpertGatingFuncType

from trueno.core.errors import InvalidValueError
from trueno.llm.files.reading import Settings, quoted
from trueno.llm.files.tensors import Tensor
from trueno.llm.models import rope
from trueno.llm.models.net import MAX_LAYERS

#: GGUF's keys without the architecture's name. An array among them becomes a tensor.
Keys = dict[str, Any]
Tensors = dict[str, Tensor]
#: Among the keys, which of an architecture's `variants` the file is.
VARIANT = "variant"

_ROPE_KEYS = {
    "default": (),
    "linear": (),
    "llama3": ("low_freq_factor", "high_freq_factor"),
    "longrope": ("short_factor", "long_factor", "attention_factor"),
    "proportional": (),
    "yarn": (
        *("beta_fast", "beta_slow", "truncate", "mscale", "mscale_all_dim"),
        *("attention_factor", "attn_factor", "extrapolation_factor", "finetuned"),
    ),
}
_COMMON_ROPE_KEYS = (
    *("rope_type", "type", "rope_theta", "partial_rotary_factor", "factor"),
    *("original_max_position_embeddings", "max_position_embeddings"),
)


def depth(config: Settings) -> int:
    if (layers := config.count("num_hidden_layers")) > MAX_LAYERS:
        raise InvalidValueError(f"num_hidden_layers is {layers:,}; the limit is {MAX_LAYERS:,}")
    return layers


def head_dim(config: Settings) -> int:
    usual = config.count("hidden_size") // config.count("num_attention_heads")
    return config.count("head_dim", usual)


def is_reranker(config: Settings) -> bool:
    """Whether the checkpoint ends in a classifier, which then must have one label."""
    classes = config.get("architectures", [])
    if not any(name.endswith("ForSequenceClassification") for name in classes):
        return False
    if (labels := len(config.get("id2label", "01"))) != 1:
        config.refuse(f"a classifier with {labels} labels is not supported: a reranker has one")
    return True


def size_keys(config: Settings, ffn: str = "intermediate_size", activation: str = "silu") -> Keys:
    config.insist(
        "hidden_act" if activation == "silu" else "hidden_activation",
        activation,
        "another activation",
    )
    config.insist("is_causal", True, "bidirectional attention")
    heads = config.count("num_attention_heads")
    return {
        "block_count": depth(config),
        "context_length": config.count("max_position_embeddings"),
        "embedding_length": config.count("hidden_size"),
        "feed_forward_length": config.count(ffn),
        "attention.head_count": heads,
        "attention.head_count_kv": config.count("num_key_value_heads", heads),
        "attention.key_length": head_dim(config),
        "attention.value_length": head_dim(config),
        "attention.layer_norm_rms_epsilon": config.number("rms_norm_eps", 1e-6),
        "vocab_size": config.count("vocab_size"),
    }


def layers_of(
    config: Settings, kind: str, usual: Callable[[int], object], others: Collection[str] = ()
) -> list[bool]:
    """Which layers are of `kind`. The rest are full attention, or of the `others` kinds.

    `usual` tells where there is no list.
    """
    kinds = config.get("layer_types")
    if kinds is None:
        return [bool(usual(number)) for number in range(depth(config))]
    if len(kinds) != depth(config):
        raise InvalidValueError(f"layer_types lists {len(kinds)} of {depth(config)} layers")
    for other in sorted(set(kinds) - {kind, *others, "full_attention", "attention"}):
        config.refuse(f"layers of the type {quoted(other)} are not supported")
    return [each == kind for each in kinds]


def period_of(pattern: list[bool]) -> int | None:
    """n if just every nth entry is false, 0 if none is, and None for any other pattern."""
    every = 0 if all(pattern) else pattern.index(False) + 1
    regular = [not every or number % every > 0 for number in range(1, len(pattern) + 1)]
    return every if pattern == regular else None


def window_keys(config: Settings, usual: Callable[[int], object] = lambda number: True) -> Keys:
    """`usual` tells which layers slide, if the config has a window but does not list them."""
    if config.get("sliding_window") is None:
        return {}
    pattern = layers_of(config, "sliding_attention", usual)
    period = period_of(pattern)
    return {
        "attention.sliding_window": config.count("sliding_window"),
        # llama.cpp reads a list for few architectures.
        "attention.sliding_window_pattern": pattern if period is None else period,
    }


def expert_keys(config: Settings, size: str, used: str = "num_experts_per_tok") -> Keys:
    return {
        "expert_count": config.count("num_experts", config.get("num_local_experts")),
        "expert_used_count": config.count(used),
        "expert_feed_forward_length": config.count(size),
    }


def sigmoid_expert_keys(config: Settings) -> Keys:
    """The mixture of DeepSeek-V3, which several other families took over with its names."""
    config.insist("scoring_func", "sigmoid", "another score for the experts")
    config.insist("moe_layer_freq", 1, "a mixture in only some layers")
    return {
        "expert_count": config.count("n_routed_experts", config.get("num_local_experts")),
        "expert_used_count": config.count("num_experts_per_tok"),
        "expert_feed_forward_length": config.count("moe_intermediate_size"),
        "expert_shared_count": config.count_or_zero("n_shared_experts"),
        "expert_gating_func": ExpertGatingFuncType.SIGMOID.value,
        "expert_group_count": config.count("n_group", 1),
        "expert_group_used_count": config.count("topk_group", 1),
        "expert_weights_scale": config.number("routed_scaling_factor", 1),
        "expert_weights_norm": bool(config.get("norm_topk_prob", True)),
    }


def leading_dense_layers(config: Settings, key: str) -> int:
    """From the list of the layers' kinds if there is one, and else from `key`."""
    if (kinds := config.get("mlp_layer_types")) is None:
        return config.count_or_zero(key)
    return len(list(takewhile(lambda kind: kind == "dense", kinds)))


def kv_heads_where(attends: Sequence[bool], keys: Keys) -> Keys:
    """A hybrid's file marks its other kinds of layer by giving them no KV heads."""
    heads = keys["attention.head_count_kv"]
    return {"attention.head_count_kv": [heads if flag else 0 for flag in attends]}


def local_rope_keys(config: Settings, partial: bool = False) -> Keys:
    """Those of the windowed layers, in the families that give them a RoPE of their own."""
    given = rope_settings(config, "sliding_attention")
    given.insist("rope_type", "default", "scaled RoPE in windowed layers")
    return {f"{key}_swa": value for key, value in rope_keys(config, given, partial=partial).items()}


def rope_settings(config: Settings, layer_type: str | None = None) -> Settings:
    """transformers 5 gathers under `rope_parameters` what earlier versions kept in three places."""
    parameters = config.get("rope_parameters", {})
    if layer_type:
        parameters = parameters.get(layer_type) or {}
    scaling = {} if layer_type == "sliding_attention" else config.get("rope_scaling", {})
    outer = {key: config.get(key) for key in ("rope_theta", "partial_rotary_factor")}
    values = {**outer, **parameters, **scaling}
    source = scaling or parameters
    values["rope_type"] = source.get("rope_type", source.get("type", "default"))
    if original := config.get("original_max_position_embeddings"):
        values["original_max_position_embeddings"] = original
    return replace(config, values=values)


def rope_keys(
    config: Settings,
    given: Settings | None = None,
    *,
    size: int | None = None,
    partial: bool = False,
    others: tuple[str, ...] = (),
) -> Keys:
    """The keys for `given`, by default the config's own `rope_settings`, on heads of `size`.

    `partial` allows turning only part of a head. `others` are keys that the caller deals with.
    """
    given, size = given or rope_settings(config), size or head_dim(config)
    if (kind := given.get("rope_type")) not in _ROPE_KEYS:
        given.refuse(f"the RoPE scaling {quoted(kind)} is not supported")
        return {}
    for key in sorted(given.values.keys() - {*_COMMON_ROPE_KEYS, *_ROPE_KEYS[kind], *others}):
        if given.get(key) is not None:
            given.refuse(f"the RoPE setting {quoted(key)} is not supported with the type {kind!r}")
    if not partial and kind != "proportional":
        given.insist("partial_rotary_factor", 1, "partial rotary embedding in this family")

    base = given.number("rope_theta", rope.DEFAULT_BASE, above=1)
    turned = int(size * given.number("partial_rotary_factor", 1))
    context = config.count("max_position_embeddings")
    original = given.count("original_max_position_embeddings", context)
    keys: Keys = {"rope.freq_base": base, "rope.dimension_count": turned}
    match kind:
        case "linear":
            keys |= {"rope.scaling.type": kind, "rope.scaling.factor": given.number("factor")}
        case "llama3":
            keys[rope.DIVISORS] = _llama3_divisors(given, rope.plain_frequencies(base, turned))
        case "proportional":  # All pairs are spaced as usual, but the later ones stand still.
            divisors = np.where(np.arange(size // 2) < turned // 2, given.number("factor", 1), 1e30)
            keys |= {"rope.dimension_count": size, rope.DIVISORS: divisors}
        case "longrope":
            keys |= _longrope_keys(given, context, original)
        case "yarn":
            keys |= _yarn_keys(given, context, original)
    return keys


def axial_rope_keys(config: Settings, usual_sections: list[int], partial: bool = False) -> Keys:
    """The sections share a head among a picture's axes. In text, all have the same position."""
    given = rope_settings(config)
    return {
        **rope_keys(config, given, partial=partial, others=("mrope_section", "mrope_interleaved")),
        "rope.dimension_sections": [*given.get("mrope_section", usual_sections), 0][:4],
    }


def _llama3_divisors(given: Settings, frequencies: rope.Doubles) -> rope.Doubles:
    """Llama 3 slows the pairs that turn seldom in the original context, and blends in between."""
    seldom, often = given.number("low_freq_factor"), given.number("high_freq_factor")
    if often < seldom:
        raise InvalidValueError(f"high_freq_factor {often} is below low_freq_factor {seldom}")
    turns = frequencies * given.count("original_max_position_embeddings") / math.tau
    return 1 / np.interp(turns, (seldom, often), (1 / given.number("factor"), 1))


def _longrope_keys(given: Settings, context: int, original: int) -> Keys:
    factor = max(given.number("factor", context / original), 1)
    usual = math.sqrt(1 + math.log(factor, max(original, 2)))
    return {
        "rope.scaling.type": "longrope",
        "rope.scaling.original_context_length": original,
        "rope.scaling.attn_factor": given.number("attention_factor", usual),
        rope.SHORT_DIVISORS: np.array(given.values["short_factor"], float),
        rope.LONG_DIVISORS: np.array(given.values["long_factor"], float),
    }


def _yarn_keys(given: Settings, context: int, original: int) -> Keys:
    given.insist("extrapolation_factor", 1, "a partly applied YaRN ramp")
    factor = given.number("factor", context / original)
    usual = magnitude = rope.yarn_magnitude(factor)
    if (up := given.number_or_none("mscale")) and (down := given.number_or_none("mscale_all_dim")):
        magnitude = rope.yarn_magnitude(factor, up) / rope.yarn_magnitude(factor, down)
    # `attention_factor` replaces the magnitude, whereas `attn_factor` multiplies it, as in GGUF.
    magnitude = given.number("attention_factor", magnitude) * given.number("attn_factor", 1)
    return {
        "context_length": max(context, min(int(original * factor), 2**31)),
        "rope.scaling.type": "yarn",
        "rope.scaling.factor": factor,
        "rope.scaling.original_context_length": original,
        "rope.scaling.attn_factor": magnitude / usual,
        "rope.scaling.yarn_beta_fast": given.number_or_none("beta_fast"),
        "rope.scaling.yarn_beta_slow": given.number_or_none("beta_slow"),
        "rope.scaling.yarn_truncate": bool(given.get("truncate", True)),
    }


def matching(tensors: Mapping[str, Tensor], pattern: str) -> Iterator[tuple[str, Tensor]]:
    """The tensors with `pattern` in their names. The caller may change `tensors` meanwhile."""
    return iter([(name, tensor) for name, tensor in tensors.items() if re.search(pattern, name)])


def pair_neighbours(tensors: Tensors, config: Settings) -> None:
    """transformers pairs a head's outputs i and i + d/2, but "normal" RoPE pairs neighbours."""
    for name, tensor in matching(tensors, r"self_attn\.[qk]_(proj|norm)\."):
        halves = np.arange(tensor.shape[0]).reshape(-1, 2, head_dim(config) // 2)
        tensors[name] = tensor.rows(halves.swapaxes(1, 2).ravel())


def rename(tensors: Tensors, pattern: str, replacement: str) -> None:
    for name, _ in matching(tensors, pattern):
        tensors[re.sub(pattern, replacement, name)] = tensors.pop(name)


def add_one(tensors: Tensors, pattern: str) -> None:
    """For norms that a checkpoint stores as their gain less one."""
    for name, tensor in matching(tensors, pattern):
        tensors[name] = tensor.map(lambda gain: gain + 1)


def drop(tensors: Tensors, pattern: str) -> None:
    for name, _ in matching(tensors, pattern):
        del tensors[name]


def flatten_kernels(tensors: Tensors, pattern: str) -> None:
    """A convolution of each channel alone is (channels, 1, taps), and in GGUF (channels, taps)."""
    for name, tensor in matching(tensors, pattern):
        tensors[name] = tensor.reshaped((tensor.shape[0], tensor.shape[-1]))


def split_gate_up(tensors: Tensors) -> None:
    for name, tensor in matching(tensors, r"gate_up_proj\.weight$"):
        half = tensors.pop(name).shape[-2] // 2
        tensors[name.replace("gate_up", "gate")] = tensor.rows(slice(half))
        tensors[name.replace("gate_up", "up")] = tensor.rows(slice(half, None))


def stack_experts(tensors: Tensors, config: Settings) -> None:
    """GGUF has one tensor for the gates of a layer's experts, one for up, and one for down."""
    for first, _ in matching(tensors, r"\.experts\.0\."):
        names = (first.replace(".experts.0.", f".experts.{number}.") for number in count())
        experts = [tensors.pop(name) for name in takewhile(tensors.__contains__, names)]
        tensors[first.replace(".experts.0.", ".experts.")] = Tensor.stack(experts)
    rename(tensors, r"(experts\.\w+_proj)$", r"\1.weight")
    split_gate_up(tensors)
