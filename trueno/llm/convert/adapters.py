"""Reads a LoRA adapter, as PEFT saves it or as llama.cpp converts it, in a model's own terms."""

import math
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NoReturn

from trueno.core.errors import InvalidValueError, UnsupportedError
from trueno.llm.files.checkpoint import read_json, read_safetensors, well_formed
from trueno.llm.files.gguf_file import GgufFile
from trueno.llm.files.reading import Settings, gathering, quoted
from trueno.llm.files.tensors import Floats
from trueno.llm.models.architecture import Architecture
from trueno.llm.models.layers import head_dim_of
from trueno.llm.models.names import gguf_name
from trueno.llm.models.net import depth_of
from trueno.llm.models.parameters import LORA_A, LORA_B

PEFT_FILES = PEFT_CONFIG, PEFT_WEIGHTS = ("adapter_config.json", "adapter_model.safetensors")
#: Settings under which the result is more than the model plus the product of two factors.
_REFUSED_SETTINGS = (
    *("modules_to_save", "trainable_token_indices", "target_parameters", "layer_replication"),
    *("lora_bias", "fan_in_fan_out", "alora_invocation_tokens", "arrow_config"),
)
#: These ways to start an adapter take its first value out of the model's own weights.
_CHANGES_THE_MODEL = ("pissa", "olora", "corda", "loftq", "lora_ga")
_PEFT_NAME = re.compile(r"(?:base_model\.model\.)?(?P<module>.*)\.lora_(?P<factor>[AB])\.weight")
_OTHER_MEDIA = re.compile(
    r"\.(visual|vision_tower|audio_tower|multi_modal_projector|embed_vision)\."
)


@dataclass(frozen=True)
class Factors:
    """What an adapter adds to one matrix: b @ a. It stands in for the matrix in `rearrange`."""

    name: str
    a: Floats
    b: Floats

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.b), self.a.shape[1]

    def rows(self, chosen: Any) -> "Factors":
        return replace(self, b=self.b[chosen])

    def columns(self, chosen: Any) -> "Factors":
        return replace(self, a=self.a[:, chosen])

    def __getattr__(self, operation: str) -> NoReturn:
        raise UnsupportedError(f"an adapter of {quoted(self.name)} is not supported")


def gguf_adapter(file: GgufFile, architecture: Architecture) -> dict[str, Factors]:
    """By the GGUF name of each matrix."""
    settings = Settings(file.metadata)
    if settings.get("general.type") != "adapter":
        raise InvalidValueError("this is not an adapter")
    if (made_for := settings.get("general.architecture")) != architecture.name:
        raise InvalidValueError(f"it was made for {quoted(made_for)}, not for {architecture.name}")
    settings.insist("adapter.type", "lora", "another kind of adapter")
    settings.insist("adapter.alora.invocation_tokens", None, "an adapter that a token switches on")
    pairs: dict[str, dict[str, Floats]] = {}
    for name, tensor in file.tensors.items():
        if not name.endswith((LORA_A, LORA_B)):
            raise UnsupportedError(f"tensor {quoted(name)} is not one of LoRA's factors")
        pairs.setdefault(name.rpartition(".")[0], {})[name[-1].upper()] = tensor.dequantize()
    alpha = settings.number_or_none("adapter.lora.alpha")
    found = {name: _factors(name, pair) for name, pair in pairs.items()}
    return {n: replace(f, b=f.b * (alpha / len(f.a) if alpha else 1)) for n, f in found.items()}


def peft_adapter(folder: Path, architecture: Architecture, model: Settings) -> dict[str, Factors]:
    """The same, with the rows and columns in the order that conversion gives the `model`'s."""
    config = read_json(folder / PEFT_CONFIG, required=True)
    _refuse_variants(config)
    pairs: dict[str, dict[str, Floats]] = {}
    for name, tensor in read_safetensors(folder, [PEFT_WEIGHTS]).items():
        if _OTHER_MEDIA.search(name):
            continue
        if not (parts := _PEFT_NAME.fullmatch(name)):
            raise UnsupportedError(
                f"tensor {quoted(name)} is not one of LoRA's factors of a matrix"
            )
        pairs.setdefault(parts["module"], {})[parts["factor"]] = tensor.array.dequantize()
    matrices: dict[str, Any] = {}
    with well_formed("the adapter"):
        for module, pair in pairs.items():
            factors = _factors(module, pair)
            scaled = replace(factors, b=factors.b * _scale(config, module, len(factors.a)))
            bare = re.sub(r"^(model\.|language_model\.)+", "", module)
            matrices[f"{bare}.weight" if architecture.encodes else f"model.{bare}.weight"] = scaled
        architecture.rearrange(matrices, _config_of(architecture, model))
    return {
        gguf_name(name, architecture.names): factors
        for name, factors in matrices.items()
        if isinstance(factors, Factors)
    }


def _refuse_variants(config: dict[str, Any]) -> None:
    with gathering() as refusals:
        settings = Settings(config, refusals=refusals)
        settings.insist("peft_type", "LORA", "another kind of adapter")
        settings.insist("bias", "none", "an adapter that trains biases")
        for key, value in config.items():
            is_variant = key.startswith("use_") and key != "use_rslora"
            if value and (is_variant or key in _REFUSED_SETTINGS):
                settings.refuse(f"the adapter's setting {key} is not supported")
        if str(start := config.get("init_lora_weights")).startswith(_CHANGES_THE_MODEL):
            settings.refuse(f"init_lora_weights {quoted(start)} is not supported")


def _factors(name: str, pair: dict[str, Floats]) -> Factors:
    a, b = pair.get("A"), pair.get("B")
    if a is None or b is None:
        raise InvalidValueError(f"{quoted(name)} has only one of its two factors")
    if a.ndim != 2 or b.ndim != 2 or not 0 < len(a) == b.shape[1]:
        raise InvalidValueError(f"{quoted(name)} has factors of {b.shape} and {a.shape}")
    return Factors(name, a, b)


def _scale(config: dict[str, Any], module: str, rank: int) -> float:
    patterns = (config.get("alpha_pattern") or {}).items()
    own = (alpha for pattern, alpha in patterns if re.fullmatch(rf"(.*\.)?({pattern})", module))
    alpha = float(next(own, config["lora_alpha"]))
    return alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)


def _config_of(architecture: Architecture, model: Settings) -> Settings:
    """What `rearrange` reads of a config.json, from the keys of the converted model."""
    value_heads = model.count("ssm.time_step_rank", 1)
    latent_key = model.count_or_zero("attention.key_length_mla")
    heads = model.get("attention.head_count")
    return Settings(
        {
            **next(iter(architecture.model_types.values()), {}),
            "model_type": next(iter(architecture.model_types), None),
            "num_hidden_layers": depth_of(model),
            "hidden_size": model.count("embedding_length"),
            "num_attention_heads": max(heads) if isinstance(heads, list) else heads,
            "head_dim": None if latent_key else head_dim_of(model),
            "num_local_experts": model.count_or_zero("expert_count"),
            "linear_num_key_heads": model.get("ssm.group_count"),
            "linear_key_head_dim": model.get("ssm.state_size"),
            "linear_num_value_heads": value_heads,
            "linear_value_head_dim": model.count_or_zero("ssm.inner_size") // value_heads,
            "qk_rope_head_dim": model.get("rope.dimension_count"),
            "qk_nope_head_dim": latent_key - model.count_or_zero("rope.dimension_count"),
            "rope_interleave": model.get("trueno.rope_interleave"),
        }
    )
