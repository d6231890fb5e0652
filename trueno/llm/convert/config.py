"""Translates a transformers config.json into GGUF's terms."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trueno.core.errors import InvalidValueError, UnsupportedError
from trueno.llm.files.reading import Settings, quoted
from trueno.llm.models.architecture import ModelShape
from trueno.llm.models.hyperparameters import (
    DEFAULT_ROPE_BASE,
    YARN_FAST_TURNS,
    YARN_SLOW_TURNS,
    rope_frequencies,
    yarn_magnitude,
)

_ARCHITECTURES = {"llama": "llama", "mistral": "llama", "qwen2": "qwen2", "qwen3": "qwen3"}


@dataclass(frozen=True)
class ModelConfig:
    shape: ModelShape
    metadata: dict[str, Any]
    tied: bool | None  # None when the config doesn't say.
    rope_divisors: NDArray[np.float64] | None


def translate_config(values: dict[str, Any]) -> ModelConfig:
    config = Settings(values)
    if (model_type := config.get("model_type")) not in _ARCHITECTURES:
        raise UnsupportedError(
            f"the model type {quoted(model_type)} is not supported; use {', '.join(_ARCHITECTURES)}"
        )
    architecture = _ARCHITECTURES[model_type]
    config.insist("hidden_act", "silu", "another activation")
    config.insist("quantization_config", None, "a checkpoint that is already quantized")

    # transformers 5 gathers under `rope_parameters` what earlier versions kept in two places.
    parameters = config.get("rope_parameters", {})
    scaling = config.get("rope_scaling") or parameters
    rope = Settings({**values, **parameters, **scaling})
    rope.insist("partial_rotary_factor", 1, "partial rotary embedding")
    base = rope.number("rope_theta", DEFAULT_ROPE_BASE, above=1)
    width, heads = config.count("hidden_size"), config.count("num_attention_heads")
    head_dim = config.count("head_dim", 128 if model_type == "qwen3" else width // heads)
    context = config.count("max_position_embeddings")

    keys: dict[str, Any] = {
        "attention.layer_norm_rms_epsilon": config.number("rms_norm_eps", 1e-6),
        "rope.freq_base": base,
    }
    divisors = None
    match scaling.get("rope_type", scaling.get("type", "default")):
        case "default":
            pass
        case "linear":
            keys |= {"rope.scaling.type": "linear", "rope.scaling.factor": rope.number("factor")}
        case "yarn":
            original = rope.count("original_max_position_embeddings", context)
            keys |= _yarn_keys(rope, original)
            context = max(context, min(int(original * rope.number("factor")), 2**31))
        case "llama3" if architecture == "llama":
            divisors = _llama3_divisors(rope, rope_frequencies(base, head_dim))
        case other:
            raise UnsupportedError(
                f"the RoPE scaling {quoted(other)} is not supported for {model_type}"
            )

    # Attention over everything equals a sliding window only for as long as all of it fits.
    if config.get("use_sliding_window", model_type == "mistral"):
        context = min(context, config.count("sliding_window", context))

    shape = ModelShape(
        architecture=architecture,
        layers=config.count("num_hidden_layers"),
        width=width,
        ffn_width=config.count("intermediate_size"),
        heads=heads,
        kv_heads=config.count("num_key_value_heads", heads),
        head_dim=head_dim,
        vocab_size=config.count("vocab_size"),
        trained_context=context,
    )
    metadata = {f"{architecture}.{key}": value for key, value in keys.items()}
    return ModelConfig(shape, metadata, config.get("tie_word_embeddings"), divisors)


def _yarn_keys(rope: Settings, original_context: int) -> dict[str, Any]:
    rope.insist("beta_fast", YARN_FAST_TURNS, "a custom YaRN ramp")
    rope.insist("beta_slow", YARN_SLOW_TURNS, "a custom YaRN ramp")
    rope.insist("truncate", True, "a custom YaRN ramp")
    rope.insist("mscale_all_dim", 0, "a custom YaRN magnitude")
    factor = rope.number("factor")
    usual = yarn_magnitude(factor)
    return {
        "rope.scaling.type": "yarn",
        "rope.scaling.factor": factor,
        "rope.scaling.original_context_length": original_context,
        # The config's factor replaces the usual magnitude, whereas GGUF's multiplies it.
        "rope.scaling.attn_factor": rope.number("attention_factor", usual) / usual,
    }


def _llama3_divisors(rope: Settings, frequencies: NDArray[np.float64]) -> NDArray[np.float64]:
    """Llama 3 slows the pairs that turn seldom in the original context, and blends in between."""
    seldom, often = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    if often < seldom:
        raise InvalidValueError(f"high_freq_factor {often} is below low_freq_factor {seldom}")
    turns = frequencies * rope.count("original_max_position_embeddings") / math.tau
    return 1 / np.interp(turns, (seldom, often), (1 / rope.number("factor"), 1))
