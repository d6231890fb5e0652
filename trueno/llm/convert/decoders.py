"""The recipe for a checkpoint of any architecture in the catalog."""

import re
from pathlib import Path
from typing import Any

import numpy as np

from trueno.core.errors import InvalidValueError
from trueno.llm.convert.mixes import KEPT
from trueno.llm.convert.recipe import Recipe
from trueno.llm.convert.sentence_modules import (
    dense_tensors,
    frame_keys,
    has_pooling,
    sentence_keys,
)
from trueno.llm.convert.vocabulary import translate_vocabulary
from trueno.llm.files.checkpoint import read_json, well_formed
from trueno.llm.files.reading import Settings, gathering, quoted
from trueno.llm.files.tensors import Tensor, packed_floats
from trueno.llm.models.architecture import Architecture
from trueno.llm.models.catalog import ARCHITECTURES
from trueno.llm.models.encoders import RERANK_TEMPLATE, SCORER
from trueno.llm.models.names import gguf_name
from trueno.llm.models.network import SUPPRESSED, Blueprint
from trueno.llm.models.translation import VARIANT, Keys, Tensors, is_reranker

_BY_MODEL_TYPE = {kind: each for each in ARCHITECTURES.values() for kind in each.model_types}
_WRAPPERS = {kind: each for each in ARCHITECTURES.values() for kind in each.wrappers}
_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"
_ANSWERS = ("yes", "no")
_SHARED_WITH_WRAPPER = (
    "quantization_config",
    "bos_token_id",
    "eos_token_id",
    "tie_word_embeddings",
    "vision_config",
)
_SAMPLING = {
    "temperature": "temp",
    "repetition_penalty": "penalty_repeat",
    **{name: name for name in ("top_k", "top_p", "min_p")},
}


def decoder_recipe(folder: Path, values: dict[str, Any]) -> Recipe:
    """`values` are those of config.json."""
    with gathering() as refusals:
        with well_formed("config.json"):
            config = Settings(_text_settings(values), refusals=refusals)
            method = config.get("quantization_config", {}).get("quant_method")
            if not _is_readable(config.get("quantization_config", {})):
                config.refuse(
                    "a checkpoint that is already quantized is not supported: "
                    f"quant_method is {quoted(method)}"
                )
            if found := _BY_MODEL_TYPE.get(config.get("model_type")):
                architecture, keys = found, found.translate(config)
            else:
                config.refuse(
                    f"the model type {quoted(config.get('model_type'))} is not supported "
                    f"(trueno has {', '.join(sorted(_BY_MODEL_TYPE))})"
                )
        vocab_size = config.count("vocab_size")
        vocabulary = translate_vocabulary(folder, dict(config.values), vocab_size)
    architecture = ARCHITECTURES[keys.pop(VARIANT, architecture.name)]
    reranks = _is_reranker(folder, architecture, config)
    encodes = reranks or architecture.encodes or has_pooling(folder)
    if encodes:
        with gathering() as refusals:
            own = Settings(config.values, refusals=refusals)
            keys |= sentence_keys(folder, own, keys["context_length"], reranks)
        vocabulary |= frame_keys(folder, vocabulary)
    if reranks:
        keys["classifier.output_labels"] = ["score"] if is_reranker(config) else list(_ANSWERS)
        vocabulary[RERANK_TEMPLATE] = architecture.rerank_template
    tables = {
        name: Tensor.of(packed_floats(keys.pop(name)))
        for name in [name for name, value in keys.items() if isinstance(value, np.ndarray)]
    }
    metadata = {"general.architecture": architecture.name, **vocabulary}
    metadata |= {f"{architecture.name}.{key}": value for key, value in keys.items()}
    advice = Settings(read_json(folder / "generation_config.json"))
    metadata |= _sampling_keys(advice)
    if advice.get("suppress_tokens"):
        metadata[SUPPRESSED] = advice.get("suppress_tokens")

    def arrange(stored: Tensors) -> Tensors:
        tensors = _text_tensors(stored, is_wrapped=values["model_type"] in _WRAPPERS)
        if reranks:
            tensors[SCORER] = _scorer(tensors, vocabulary["tokenizer.ggml.tokens"])
        if encodes:
            tensors |= dense_tensors(folder)
        if _HEAD in tensors or not encodes:
            _untie(tensors, config.get("tie_word_embeddings"))
        with well_formed("the checkpoint"):
            architecture.rearrange(tensors, config)
        tensors = under_gguf_names(tensors, architecture) | tables
        head = f"blk.{keys['block_count']}.nextn.eh_proj.weight"
        if architecture.may_hold_head and head in tensors:
            for key, value in _keys_with_head(keys).items():
                metadata[f"{architecture.name}.{key}"] = value
        shapes = {name: tensor.shape for name, tensor in tensors.items()}
        blueprint = Blueprint(metadata, vocab_size, shapes.__contains__, shapes=shapes)
        blueprint.check(shapes)
        # An embedder keeps its output matrix, so that it can still run as a language model.
        wanted = [*blueprint.shapes, *tensors.keys() & {"output.weight"}]
        return {name: tensors[name] for name in wanted}

    known = {*tables, *([] if config.get("tie_word_embeddings") else ["output.weight"])}
    shapes = Blueprint(metadata, vocab_size, known.__contains__).shapes
    packed = {name: KEPT for name in shapes if method == KEPT and name.endswith("_exps.weight")}
    return Recipe(metadata, shapes, arrange, packed)


def _text_settings(values: dict[str, Any]) -> dict[str, Any]:
    """Those of the text model, with their defaults filled in."""
    if wrapped := _WRAPPERS.get(values.get("model_type", "")):
        outer = {key: values[key] for key in _SHARED_WITH_WRAPPER if key in values}
        inner = {"model_type": next(iter(wrapped.model_types)), **values["text_config"]}
        values = outer | inner | {key: value for key, value in outer.items() if value}
    elif (head := _BY_MODEL_TYPE.get(values.get("model_type", ""))) and head.drafts_for:
        values = {**values["text_config"], **values}
    architecture = _BY_MODEL_TYPE.get(kind := values.get("model_type", ""))
    return {**architecture.model_types[kind], **values} if architecture else values


def _is_readable(quantization: dict[str, Any]) -> bool:
    """MXFP4 is kept as it is, and FP8 and NVFP4 are widened."""
    if quantization.get("quant_method") == "compressed-tensors":
        groups = quantization["config_groups"].values()
        are_floats = all(group["weights"]["type"] == "float" for group in groups)
        return are_floats and not quantization.get("transform_config")
    return not quantization or quantization.get("quant_method") in (KEPT, "fp8", "modelopt")


def _is_reranker(folder: Path, architecture: Architecture, config: Settings) -> bool:
    """The published ones are plain language models, which only their name tells apart."""
    # In the hub client's cache, the name is two folders up.
    place = folder.parents[1] if folder.parent.name == "snapshots" else folder.resolve()
    is_named = "reranker" in place.name.lower()
    return bool(architecture.rerank_template) and (is_named or is_reranker(config))


def _scorer(tensors: Tensors, tokens: list[str]) -> Tensor:
    """A classifier's own row, or the output matrix's rows for the two answers."""
    if "model.score.weight" in tensors:
        return tensors.pop("model.score.weight")
    with well_formed("the reranker"):
        answers = np.array([tokens.index(answer) for answer in _ANSWERS])
        return tensors.get(_HEAD, tensors[_EMBEDDING]).rows(answers)


def _sampling_keys(advice: Settings) -> dict[str, Any]:
    """What generation_config.json recommends, under llama.cpp's names."""
    keys: dict[str, Any] = {
        f"general.sampling.{key}": float(value)
        for name, key in _SAMPLING.items()
        if type(value := advice.get(name)) in (int, float) and 0 <= value < 2**31
    }
    if "general.sampling.top_k" in keys:
        keys["general.sampling.top_k"] = int(keys["general.sampling.top_k"])
    return keys if advice.get("do_sample") else keys | {"general.sampling.temp": None}


def _text_tensors(stored: Tensors, is_wrapped: bool) -> Tensors:
    """Those of the text model, named as in a checkpoint that holds nothing else."""
    tensors = {}
    for name, tensor in stored.items():
        if is_wrapped and not re.search(
            r"(language|text)_model\.|^(model\.)?mtp\.|^lm_head\.", name
        ):
            continue
        bare = re.sub(r"^((language_|text_)?model\.)+", "", name)
        if not bare.endswith("rotary_emb.inv_freq"):  # Old checkpoints store this derived table.
            tensors[bare if bare.startswith("lm_head.") else f"model.{bare}"] = tensor
    return tensors


def _untie(tensors: Tensors, tied: bool | None) -> None:
    """As in transformers, a stored output matrix counts whatever the config says."""
    if _HEAD not in tensors:
        if tied is False:
            raise InvalidValueError(f"tensor {_HEAD} is missing, and the embedding is not tied")
    elif tied and (_EMBEDDING not in tensors or _are_equal(tensors[_HEAD], tensors[_EMBEDDING])):
        tensors[_EMBEDDING] = tensors.pop(_HEAD)


def _are_equal(first: Tensor, second: Tensor) -> bool:
    pairs = zip(first.pieces(), second.pieces(), strict=True)
    return first.shape == second.shape and all(np.array_equal(a.data, b.data) for a, b in pairs)


def under_gguf_names(tensors: Tensors, architecture: Architecture) -> Tensors:
    renamed: Tensors = {}
    for name, tensor in tensors.items():
        new = gguf_name(name, architecture.names)
        if renamed.setdefault(new, tensor) is not tensor:
            raise InvalidValueError(f"tensor {quoted(name)} is a second {new}")
    return renamed


def _keys_with_head(keys: Keys) -> Keys:
    """The head is one more block, which attends to the whole context."""
    changed: Keys = {"block_count": keys["block_count"] + 1, "nextn_predict_layers": 1}
    if recurrent := keys.get("attention.recurrent_layers"):
        changed["attention.recurrent_layers"] = [*recurrent, False]
    return changed
