"""Qwen4's preview: Qwen3.5's mixture with three new parts, all written in plain array ops.

- *Hyper-connections.* There are several residual streams. Each branch reads a gated mean of them,
  and adds its result to each with a weight.
- *Sparse attention.* A small indexer scores groups of earlier tokens, and only the best are seen.
- *An n-gram table.* One layer looks up hashes of the last few tokens, and adds what it finds.
"""

import math
from collections.abc import Sequence
from functools import partial, reduce
from itertools import accumulate, count, islice

import numpy as np

from trueno.core.errors import InvalidValueError, UnsupportedError
from trueno.graph.cache import Rotary
from trueno.graph.handle import NodeId
from trueno.graph.op import Tensor as Array
from trueno.llm.files.gguf_header import WideIntegers
from trueno.llm.files.reading import Settings
from trueno.llm.files.tensors import Tensor
from trueno.llm.models.architecture import Architecture
from trueno.llm.models.families import qwen35, qwen35moe
from trueno.llm.models.layers import Layer
from trueno.llm.models.net import Net
from trueno.llm.models.parameters import Parameters
from trueno.llm.models.state import Recurrent
from trueno.llm.models.translation import Keys, Tensors, add_one, drop, flatten_kernels, matching

DEFAULTS = qwen35.DEFAULTS | {
    "partial_rotary_factor": 1,
    "hc_count": 4,
    "hc_lowrank": 320,
    "ple_conv_kernel_size": 4,
    "ngram_size": 3,
    "heads_per_ngram": 8,
    "ngram_vocab_size_base": 20_000_000,
    "seed": 1234,
}
_MIXERS = {
    "attn_hyper_connection": "hc_attn",
    "mlp_hyper_connection": "hc_ffn",
    "hyper_connection_mixer": "output_hc",
}
_MIXER_PARTS = {
    "hc_norm": "norm",
    "input_mix_weight_down": "down",
    "input_mix_weight_up": "up",
    "block_inject_weight": "inject",
}
NAMES = qwen35.NAMES | {
    **{f"{a}.{b}": f"{x}_{y}" for a, x in _MIXERS.items() for b, y in _MIXER_PARTS.items()},
    **{f"self_attn.indexer.{part}_proj": f"indexer.{part}_proj" for part in "qk"},
    **{f"self_attn.indexer.{part}_layernorm": f"indexer.{part}_norm" for part in "qk"},
    **{f"ple.{part}_proj": f"ple_{part}" for part in ("key", "value")},
    **{f"ple.{part}": f"ple_{part}" for part in ("norm_key", "norm_query", "norm_conv", "conv1d")},
    "ngram_table": "per_layer_token_embd",
}
#: The checkpoint's names for the numbers of the hash.
_HASH_KEYS = {
    "layer_multipliers": "ple.layer_multipliers",
    "ngram_heads_offsets": "ple.head_offsets",
    "ngram_heads_vocab_sizes": "ple.head_vocab_sizes",
}
#: Not every GPU has 64-bit integers, so a hash is worked out in digits of six bits. A digit times
#: a token, or times a head's number of rows, then fits 32.
_DIGIT_BITS, _DIGITS, _MOST_TOKENS, _MOST_HEAD_ROWS = 6, 11, 2**24, 2**25


def forward(net: Net) -> NodeId:
    if net.trace.pictures:
        raise UnsupportedError("pictures are not supported with sparse attention")
    rope, recurrent = net.rope("neox"), qwen35.recurrent_layers(net)
    streams = np.tile(net.embed()[:, None], (1, net.settings.count("hyper_connection.count"), 1))
    for layer in net.layers():
        if layer.number in net.settings.get("ple.layers", []):
            streams = streams + from_ngram_table(net, layer, streams)
        mixer = gated_delta if recurrent[layer.number] else partial(sparse_attention, net, rope)
        streams = with_branch(layer, streams, "hc_attn", mixer)
        streams = with_branch(layer, streams, "hc_ffn", qwen35moe.experts)
    return net.logits(mixed(net, each_normed(net, streams, "output_hc_norm"), "output_hc"), None)


def each_normed(owner: Parameters, streams: Array, name: str) -> Array:
    """`streams` is (tokens, streams, width), and each stream has its own gain."""
    tokens, number, width = streams.shape
    normed = owner.norm_by(streams.reshape(tokens, -1), None, width)
    return normed * owner.tensor(f"{name}.weight", number * width)


def mixed(owner: Parameters, normed: Array, name: str) -> Array:
    settings = owner.trace.model.settings
    number, rank = (settings.count(f"hyper_connection.{key}") for key in ("count", "low_rank"))
    narrow = (owner.linear(normed, f"{name}_down", rank) / number).silu()
    gates = owner.linear(narrow, f"{name}_up", normed.shape[1]).sigmoid()
    return (gates * normed).reshape(len(normed), number, -1).mean(axis=1)


def with_branch(layer: Layer, streams: Array, name: str, branch: qwen35.Branch) -> Array:
    number, rank = streams.shape[1], layer.settings.count("hyper_connection.low_rank")
    layer.allow_merged(f"{name}_down_inject", **{f"{name}_down": rank, f"{name}_inject": number})
    normed = each_normed(layer, streams, f"{name}_norm")
    h = mixed(layer, normed, name)
    weights = 2 * (layer.linear(normed, f"{name}_inject", number) / number).sigmoid()
    return streams + branch(layer, h)[:, None] * weights[..., None]


def gated_delta(layer: Layer, h: NodeId) -> NodeId:
    return qwen35.gated_delta(layer, h, is_silu=layer.settings.get("ssm.output_gate") == "silu")


def sparse_attention(net: Net, rope: Rotary, layer: Layer, h: NodeId) -> NodeId:
    if not (ratio := layer.settings.count_or_zero("attention.compress_ratios")):
        layer.settings.refuse(f"layer {layer.number} attends, but its compress ratio is 0")
    q, k, v, gate = qwen35.attention_inputs(layer, h)
    tokens, positions = len(h), net.step.positions
    q = turned(q.reshape(tokens, layer.heads, -1), positions, rope)
    k = turned(k.reshape(tokens, layer.kv_heads, -1), positions, rope)
    wanted = chosen_positions(net, rope, layer, h, ratio or 1)
    layer.trace.widest = max(layer.trace.widest, layer.heads * wanted.shape[1])

    # Axes: token, KV head, the heads that share it, position, a head's values. Each product is
    # summed as it is made, so the gathered keys and values take no memory.
    def recalled(x: Array) -> Array:
        rows = layer.recall(x.reshape(tokens, -1), wanted)
        return rows.reshape(tokens, -1, layer.kv_heads, 1, layer.head_dim).transpose(0, 2, 3, 1, 4)

    q = q.reshape(tokens, layer.kv_heads, -1, 1, layer.head_dim)
    scores = (q * recalled(k)).sum(axis=-1) * layer.head_dim**-0.5
    is_seen = (wanted <= positions[:, None])[:, None, None]
    weights = hidden_unless(is_seen, scores).softmax()
    attended = (weights[..., None] * recalled(v)).sum(axis=-2)
    return layer.output(attended.reshape(tokens, -1) * gate.sigmoid())


def chosen_positions(net: Net, rope: Rotary, layer: Layer, h: NodeId, ratio: int) -> Array:
    """Those of the best whole groups, and of the unfinished one. Some lie after the token's own."""
    heads, size, budget = (
        layer.settings.count(f"attention.indexer.{key}")
        for key in ("head_count", "key_length", "top_k")
    )
    tokens, positions, groups = len(h), net.step.positions, max(net.reach // ratio, 1)
    q = layer.norm(layer.linear(h, "indexer.q_proj", heads * size), "indexer.q_norm", size)
    q = turned(q.reshape(tokens, heads, size), positions, rope)
    # Every token gets the key of the group that would end with it.
    k = convolved(layer, layer.linear(h, "indexer.k_proj", size), np.full((size, ratio), 1 / ratio))
    k = turned(layer.norm(k, "indexer.k_norm")[:, None], positions - (ratio - 1), rope)

    ends = np.arange(groups, dtype=np.int32) * ratio + ratio - 1
    all_ends: Array = np.broadcast_to(layer.g.constant(ends, "i32"), (tokens, groups))
    keys = layer.recall(k[:, 0], all_ends)
    layer.trace.widest = max(layer.trace.widest, heads * groups)
    scores = (q[:, :, None] * keys[:, None]).sum(axis=-1).relu().sum(axis=1)
    scores = hidden_unless(ends <= positions[:, None], scores)
    best: Array = layer.g.topk(scores, min(max(budget // ratio, 1), groups))[1]

    whole = (positions[:, None] + 1) // ratio
    best = np.where(best < whole, best, whole + 1)
    within = np.arange(ratio, dtype=np.int32)
    return (np.concatenate([best, whole], axis=1)[..., None] * ratio + within).reshape(tokens, -1)


def hidden_unless(is_seen: Array, scores: Array) -> Array:
    return np.where(is_seen, scores, -1e30)


def turned(x: Array, positions: Array, rope: Rotary) -> Array:
    """RoPE on (tokens, heads, size)."""
    angles = positions.astype(np.float32)[:, None, None] * np.array(rope.frequencies, np.float32)
    cos, sin = np.cos(angles) * rope.magnitude, np.sin(angles) * rope.magnitude
    a, b = (x[..., half] for half in rope.halves)
    rest = x[..., 2 * len(rope.frequencies) :]
    return np.concatenate([a * cos - b * sin, a * sin + b * cos, rest], axis=-1)


def convolved(layer: Layer, x: Array, kernel: Array) -> Array:
    """`kernel` is (channels, taps)."""
    if isinstance(kernel, np.ndarray):
        kernel = layer.g.constant(kernel.astype(np.float32))
    channels, taps = kernel.shape
    if taps == 1:
        return x * kernel[:, 0]
    state = Recurrent((taps - 1, channels))
    return layer.keep(state, x.shape, lambda view: layer.g.causal_conv(x, kernel, state=view))


def from_ngram_table(net: Net, layer: Layer, streams: Array) -> Array:
    tokens, number, width = streams.shape
    size, rows = net.settings.count("embedding_length_per_layer_input"), ngram_rows(net, layer)
    name = "per_layer_token_embd.weight"  # A file may pad it with unused rows.
    needed = net.settings.get("ple.head_offsets")[-1] + net.settings.get("ple.head_vocab_sizes")[-1]
    table = net.tensor(name, max(net.rows_of(name, needed), needed), size, packed=True)
    found = layer.g.get_rows(table, rows.reshape(-1)).reshape(tokens, -1)

    key = layer.linear(found, "ple_key", number * width).reshape(streams.shape)
    match = each_normed(layer, key, "ple_norm_key") * each_normed(layer, streams, "ple_norm_query")
    match = match.reshape(streams.shape).sum(axis=-1, keepdims=True) / math.sqrt(width)
    gates = (np.sqrt(np.maximum(abs(match), 1e-6)) * np.sign(match)).sigmoid()
    values = gates * layer.linear(found, "ple_value", width)[:, None]

    # The taps are `ngram_size` tokens apart, so zeros go between them.
    taps, apart = layer.settings.count("ple.conv_kernel"), layer.settings.count("ple.ngram_size")
    kernel = layer.tensor("ple_conv1d.weight", number * width, taps)[..., None]
    spread = np.pad(kernel, [(0, 0), (0, 0), (apart - 1, 0)]).reshape(len(kernel), -1)
    normed = each_normed(layer, values, "ple_norm_conv")
    return values + convolved(layer, normed, spread[:, apart - 1 :]).silu().reshape(streams.shape)


def ngram_rows(net: Net, layer: Layer) -> Array:
    """(tokens, heads): xor(token * multiplier, over a head's n-gram) % its size + its offset."""
    length, each = (net.settings.count(f"ple.{key}") for key in ("ngram_size", "heads_per_ngram"))
    lengths = 2 + np.arange((length - 1) * each) // each
    multipliers = _numbers(net.settings, "ple.layer_multipliers", length, 2**63 // net.vocab_size)
    sizes = _numbers(net.settings, "ple.head_vocab_sizes", len(lengths), _MOST_HEAD_ROWS)
    offsets = _numbers(net.settings, "ple.head_offsets", len(lengths), 2**31 - _MOST_HEAD_ROWS)
    if net.vocab_size >= _MOST_TOKENS:
        net.settings.refuse(f"an n-gram table takes fewer than {_MOST_TOKENS:,} tokens")

    is_used = np.arange(length)[:, None] < lengths
    tokens = np.where(is_used, _last_tokens(net, layer, length)[..., None], 0)
    remainder: Array = 0
    for digit in reversed(_digits_of_products(tokens, np.array(multipliers)[:, None])):
        joined = reduce(np.bitwise_xor, (digit[:, back] for back in range(length)))
        remainder = (remainder * 2**_DIGIT_BITS + joined) % np.array(sizes, np.int32)
    return remainder + np.array(offsets, np.int32)


def _last_tokens(net: Net, layer: Layer, length: int) -> Array:
    """Each token, and those before it. All from the last end of a text backwards are that end."""
    # One is added, since a sequence's history starts as zeros.
    own = np.tile((net.step.tokens + 1).astype(np.float32)[:, None], (1, length))
    recent = convolved(layer, own, np.eye(length)[::-1]).astype(np.int32) - 1
    end = net.settings.count_or_zero("ple.eos_token_id")
    tokens, has_ended = [net.step.tokens[:, None]], False
    for back in range(1, length):
        token = recent[:, back : back + 1]
        has_ended = (token < 0) | np.equal(token, end) | has_ended
        tokens.append(np.where(has_ended, end, token))
    return np.concatenate(tokens, axis=1)


def _digits_of_products(tokens: Array, multipliers: Array) -> list[Array]:
    """The lowest comes first."""
    digits, carry, mask = [], 0, 2**_DIGIT_BITS - 1
    for place in range(_DIGITS):
        total = tokens * ((multipliers >> (place * _DIGIT_BITS)) & mask).astype(np.int32) + carry
        digits.append(total & mask)
        carry = total >> _DIGIT_BITS
    return digits


def _numbers(settings: Settings, key: str, length: int, most: int) -> Sequence[int]:
    values = settings.get(key)
    is_list = isinstance(values, list) and len(values) == length
    if not (is_list and all(type(x) is int and 0 <= x <= most for x in values)):
        raise InvalidValueError(f"{key} must be {length} whole numbers from 0 to {most:,}")
    return list(values)


def translate(config: Settings) -> Keys:
    config.insist("indexer_kv_heads", 1, "an indexer with several key heads")
    keys = qwen35moe.translate(config, others=["indexed_attention"])
    gate = config.get("output_gate_type", "silu")
    if gate not in ("silu", "sigmoid"):
        config.refuse(f"the output gate {gate!r} is not supported")
    ratio = config.count("indexer_compress_ratio")
    return keys | {
        "expert_weights_norm": bool(config.get("norm_topk_prob", True)),
        "ssm.output_gate": gate,
        "hyper_connection.count": config.count("hc_count"),
        "hyper_connection.low_rank": config.count("hc_lowrank"),
        "attention.indexer.head_count": config.count("indexer_n_heads"),
        "attention.indexer.key_length": config.count("indexer_head_dim"),
        "attention.indexer.top_k": config.count("indexer_budget"),
        "attention.compress_ratios": [ratio] * keys["block_count"],
        **ngram_keys(config),
    }


def ngram_keys(config: Settings) -> Keys:
    if not (layers := config.get("ple_layer_ids")):
        return {}
    if len(layers) > 1:
        config.refuse("an n-gram table in more than one layer is not supported")
    length, each = config.count("ngram_size"), config.count("heads_per_ngram")
    heads, end = (length - 1) * each, config.get("eos_token_id")
    first = min(config.count("ngram_vocab_size_base"), _MOST_HEAD_ROWS)
    sizes = WideIntegers(islice(filter(_is_prime, count(first)), heads))
    choices = max((2**63 - 1) // config.count("vocab_size") // 2, 1)
    draws = (_split_mix(config.count_or_zero("seed"), n) for n in range(length))
    return {
        "ple.layers": [layers[0] - 1],
        "ple.ngram_size": length,
        "ple.heads_per_ngram": each,
        "ple.conv_kernel": config.count("ple_conv_kernel_size"),
        "ple.eos_token_id": end[0] if isinstance(end, list) else int(end),
        "ple.layer_multipliers": WideIntegers(2 * (draw % choices) + 1 for draw in draws),
        "ple.head_offsets": WideIntegers(accumulate(sizes[:-1], initial=0)),
        "ple.head_vocab_sizes": sizes,
        "embedding_length_per_layer_input": (
            config.count("ple_embed_dim", config.count("hidden_size")) // heads
        ),
    }


def _is_prime(number: int) -> bool:
    return number > 1 and all(number % factor for factor in range(2, math.isqrt(number) + 1))


def _split_mix(seed: int, n: int) -> int:
    """The draw that transformers takes for multiplier n, from the generator SplitMix64."""
    value = (seed + (n + 2) * 0x9E3779B97F4A7C15) % 2**64
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        value = (value ^ (value >> shift)) * factor % 2**64
    return value ^ (value >> 31)


def rearrange(tensors: Tensors, config: Settings) -> None:
    drop(tensors, r"^model\.mtp\.")  # Its draft head is of another kind than Qwen3.5's.
    qwen35moe.rearrange(tensors, config)
    add_one(tensors, r"ple\.norm_\w+\.weight$")
    flatten_kernels(tensors, r"ple\.conv1d")
    queries = config.count("indexer_n_heads") * config.count("indexer_head_dim")
    for name, _ in matching(tensors, r"index_qk_proj\.weight$"):
        both = tensors.pop(name)
        tensors[name.replace("index_qk", "q")] = both.rows(slice(queries))
        tensors[name.replace("index_qk", "k")] = both.rows(slice(queries, None))
    for stored, key in _HASH_KEYS.items():
        for name, _ in matching(tensors, rf"ple_embedding\.{stored}$"):
            if tensors.pop(name).integers != ngram_keys(config)[key]:
                raise UnsupportedError(f"{name} is not what config.json makes it")
    # The table comes in shards, whose numbers sort by length first.
    shards = sorted(dict(matching(tensors, r"\.ngram_embedding\.")), key=lambda x: (len(x), x))
    if shards:
        tensors["model.ngram_table.weight"] = Tensor.joined(list(map(tensors.pop, shards)))


ARCHITECTURE = Architecture(
    "qwen4exp", forward, {"qwen4_exp_text": DEFAULTS}, translate, rearrange, NAMES, ("qwen4_exp",)
)
