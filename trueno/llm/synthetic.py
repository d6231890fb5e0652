"""Random models of any size, for benchmarks and tests that cannot download a real one."""

import math
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import count, islice, product
from pathlib import Path
from typing import Any

import numpy as np
from gguf.constants import ExpertGatingFuncType, TokenType
from gguf.vocab import bytes_to_unicode

from trueno.core.errors import InvalidValueError
from trueno.llm.convert.gguf_writer import write_model
from trueno.llm.convert.mixes import MIX, choose_formats
from trueno.llm.models.catalog import architecture_named
from trueno.llm.models.network import Blueprint
from trueno.quant.array import QuantizedArray
from trueno.quant.formats import weight_format
from trueno.quant.host import Shape
from trueno.quant.quantize import quantize
from trueno.quant.random import random_weights

__all__ = ["SHAPES", "ModelShape", "write_random_model"]


@dataclass(frozen=True)
class ModelShape:
    architecture: str
    layers: int
    width: int
    ffn_width: int
    heads: int
    kv_heads: int
    head_dim: int
    vocab_size: int
    trained_context: int = 4096
    #: Further GGUF keys, without the architecture's name: "expert_count", for one. With
    #: "nextn_predict_layers", a draft head comes after the `layers`.
    settings: Mapping[str, Any] = field(default_factory=dict, hash=False)

    @property
    def metadata(self) -> dict[str, Any]:
        name = architecture_named(self.architecture).name
        keys = {
            "block_count": self.layers + self.settings.get("nextn_predict_layers", 0),
            "context_length": self.trained_context,
            "embedding_length": self.width,
            "feed_forward_length": self.ffn_width,
            "attention.head_count": self.heads,
            "attention.head_count_kv": self.kv_heads,
            "attention.key_length": self.head_dim,
            "attention.value_length": self.head_dim,
            "attention.layer_norm_rms_epsilon": 1e-5,
            "rope.dimension_count": self.head_dim,
            "rope.freq_base": 1e4 if name == "llama" else 1e6,
            "vocab_size": self.vocab_size,
            **self.settings,
        }
        return {"general.architecture": name} | {f"{name}.{k}": v for k, v in keys.items()}

    def tensor_shapes(self, *optional: str) -> dict[str, Shape]:
        """Those that the model needs, and those of its optional ones whose names end so."""
        return Blueprint(
            self.metadata, self.vocab_size, lambda name: name.endswith(optional)
        ).shapes


_EXPERTS = {"expert_count": 32, "expert_used_count": 8, "expert_feed_forward_length": 768}
_DELTA_LAYERS = {
    "ssm.conv_kernel": 4,
    "ssm.group_count": 16,
    "ssm.state_size": 128,
    "ssm.time_step_rank": 16,
    "ssm.inner_size": 2048,
    "rope.dimension_count": 64,
    "rope.dimension_sections": [11, 11, 10, 0],
}
_LATENT_LAYERS = {
    "attention.q_lora_rank": 768,
    "attention.kv_lora_rank": 512,
    "attention.value_length": 512,
    "attention.key_length_mla": 256,
    "attention.value_length_mla": 256,
    "rope.dimension_count": 64,
    "leading_dense_block_count": 1,
    "expert_count": 16,
    "expert_used_count": 4,
    "expert_shared_count": 1,
    "expert_feed_forward_length": 1536,
    "expert_gating_func": ExpertGatingFuncType.SIGMOID.value,
    "expert_weights_norm": True,
}
_MAMBA_LAYERS = {
    "attention.head_count_kv": [0, 0, 0, 0, 0, 4, 0, 0, 0, 0],
    "ssm.conv_kernel": 4,
    "ssm.group_count": 1,
    "ssm.state_size": 128,
    "ssm.time_step_rank": 48,
    "ssm.inner_size": 3072,
    "rope.scaling.finetuned": False,
}
_SHORT_CONVOLUTIONS = {"attention.head_count_kv": [0, 0, 8] * 3, "shortconv.l_cache": 3}
SHAPES = {
    # architecture, layers, width, FFN width, heads, KV heads, head size, vocabulary, context
    "tiny": ModelShape("llama", 2, 256, 512, 4, 2, 64, 512, 4096),
    "qwen2.5-1.5b": ModelShape("qwen2", 28, 1536, 8960, 12, 2, 128, 151_936, 32_768),
    "llama-2-7b": ModelShape("llama", 32, 4096, 11_008, 32, 32, 128, 32_000, 4096),
    # A few layers of Qwen3-30B-A3B, with a quarter of its experts, and a few of Qwen3.5-0.8B.
    "mixture": ModelShape("qwen3moe", 6, 2048, 768, 32, 4, 128, 32_000, 32_768, _EXPERTS),
    "hybrid": ModelShape("qwen35", 12, 1024, 3584, 8, 2, 256, 32_000, 32_768, _DELTA_LAYERS),
    # A few layers of GLM-4.7-Flash, with a quarter of its experts, of Granite 4 H 1B and of LFM2.
    "latent": ModelShape("deepseek2", 4, 2048, 10_240, 20, 1, 576, 32_000, 32_768, _LATENT_LAYERS),
    "mamba": ModelShape("granitehybrid", 10, 1536, 4096, 12, 4, 128, 32_000, 32_768, _MAMBA_LAYERS),
    "convolutions": ModelShape(
        "lfm2", 9, 2048, 8192, 32, 8, 64, 32_000, 32_768, _SHORT_CONVOLUTIONS
    ),
}

_CONTROL_TOKENS = ("<|im_start|>", "<|im_end|>")
_LETTERS = "etaoinshrdlcumwfgypbvkjxqz"  # By frequency, so that even a few merges apply to English.
_CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\n' + message['content'] + '<|im_end|>\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)


def write_random_model(
    path: str | os.PathLike[str],
    shape: ModelShape | str = "tiny",
    *,
    architecture: str | None = None,
    dtype: str = MIX,
    tied: bool = False,
    biases: bool | None = None,
    head_norms: bool = False,
    rope_freqs: bool = False,
    metadata: Mapping[str, Any] | None = None,
    seed: int = 0,
) -> Path:
    """Write a random model whose activations stay near 1 and whose logits are near ±2.

    `shape` may name one of `SHAPES`, and `architecture` overrides its own. `dtype` is any weight
    format, or "q4_k_m". qwen3 always has `head_norms`. qwen2 has `biases` by default; they go on
    Q, K and V, and for llama on every projection of a layer. `metadata` adds or replaces keys,
    given in full ("llama.rope.scaling.type"); None removes one.
    """
    if isinstance(shape, str):
        if shape not in SHAPES:
            raise InvalidValueError(f"unknown model shape {shape!r}; use {', '.join(SHAPES)}")
        shape = SHAPES[shape]
    model = replace(shape, architecture=architecture or shape.architecture)
    family = model.architecture

    # Every Mamba-2 layer has this bias, and llama.cpp may insist on it.
    extras = ["ssm_conv1d.bias"] if tied else ["ssm_conv1d.bias", "output.weight"]
    if model.settings.get("nextn_predict_layers"):
        extras += ["nextn.eh_proj.weight", "nextn.shared_head_norm.weight"]
    if rope_freqs:
        extras += ["rope_freqs.weight"]
    if head_norms:
        extras += ["q_norm.weight", "k_norm.weight"]
    if biases or (biases is None and family == "qwen2"):
        extras += [".bias"] if family == "llama" else ["q.bias", "k.bias", "v.bias"]
    shapes = dict(sorted(model.tensor_shapes(*extras).items(), key=lambda item: _place(item[0])))
    keys = {"general.name": f"random {family}", **model.metadata, **_vocabulary(model.vocab_size)}
    kind = MIX if dtype.lower() == MIX else weight_format(dtype).name
    formats, rng = choose_formats(shapes, kind), np.random.default_rng(seed)

    def produce(name: str) -> QuantizedArray:
        return _random_tensor(rng, name, formats[name], shapes[name])

    write_model(Path(path), kind, {**keys, **(metadata or {})}, formats, shapes, produce)
    return Path(path)


def _place(name: str) -> tuple[float, bool, bool]:
    """A layer's norms come first. The order decides which model a seed gives."""
    if name.startswith("blk."):
        return int(name.split(".")[1]), "norm" not in name, "_q_" in name or "_k_" in name
    return math.inf if name.startswith("output") else -1, False, False


def _random_tensor(rng: np.random.Generator, name: str, dtype: str, shape: Shape) -> QuantizedArray:
    if name == "rope_freqs.weight":
        return quantize(np.sort(rng.uniform(1, 8, shape)), dtype)
    if name.endswith("ssm_a"):  # Rates of decay.
        return quantize(-rng.uniform(0.01, 1, shape), dtype)
    if "norm" in name or name.endswith("scale"):
        return quantize(rng.uniform(0.5, 1.5, shape), dtype)
    if name.endswith(".bias"):
        return random_weights(rng, dtype, shape, std=0.3)
    gain = 1 if name.startswith("blk.") else 2
    return random_weights(rng, dtype, shape, std=gain / shape[-1] ** 0.5)


def _vocabulary(size: int) -> dict[str, Any]:
    """The 256 bytes, the control tokens, then ever longer runs of letters, each with its merge."""
    symbols = bytes_to_unicode()
    tokens = [*(symbols[byte] for byte in range(256)), *_CONTROL_TOKENS]
    if size <= len(tokens):
        raise InvalidValueError(f"a vocabulary needs more than {len(tokens)} tokens, not {size}")
    words = list(islice(_letter_runs(space=symbols[ord(" ")]), size - len(tokens)))
    kinds = [
        TokenType.CONTROL if t in _CONTROL_TOKENS else TokenType.NORMAL for t in tokens + words
    ]
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": tokens + words,
        "tokenizer.ggml.token_type": [kind.value for kind in kinds],
        "tokenizer.ggml.merges": [f"{word[:-1]} {word[-1]}" for word in words],
        "tokenizer.ggml.bos_token_id": tokens.index("<|im_start|>"),
        "tokenizer.ggml.eos_token_id": tokens.index("<|im_end|>"),
        "tokenizer.ggml.add_bos_token": False,
        "tokenizer.chat_template": _CHATML,
    }


def _letter_runs(space: str) -> Iterator[str]:
    for length in count(1):
        yield from map("".join, product(space + _LETTERS, *[_LETTERS] * length))
