"""The recipe for an encoder's checkpoint."""

from pathlib import Path
from typing import Any

from trueno.llm.convert.decoders import under_gguf_names
from trueno.llm.convert.recipe import Recipe
from trueno.llm.convert.sentence_modules import dense_tensors, frame_keys, sentence_keys
from trueno.llm.convert.vocabulary import translate_vocabulary
from trueno.llm.files.checkpoint import well_formed
from trueno.llm.files.reading import Settings, gathering
from trueno.llm.models.catalog import ARCHITECTURES
from trueno.llm.models.encoders import SCORER
from trueno.llm.models.network import Blueprint
from trueno.llm.models.translation import Tensors, is_reranker

_ENCODERS = {
    kind: each for each in ARCHITECTURES.values() if each.encodes for kind in each.model_types
}


def is_encoder(values: dict[str, Any]) -> bool:
    return str(values.get("model_type")) in _ENCODERS


def encoder_recipe(folder: Path, values: dict[str, Any]) -> Recipe:
    """`values` are those of config.json."""
    architecture = _ENCODERS[values["model_type"]]
    with gathering() as refusals:
        defaults = architecture.model_types[values["model_type"]]
        config = Settings({**defaults, **values}, refusals=refusals)
        with well_formed("config.json"):
            keys, reranks = architecture.translate(config), is_reranker(config)
        keys |= sentence_keys(folder, config, keys["context_length"], reranks)
        vocab_size = config.count("vocab_size")
        metadata = translate_vocabulary(folder, values, vocab_size)
        metadata |= frame_keys(folder, metadata)
    metadata["tokenizer.ggml.token_type_count"] = config.count("type_vocab_size", 1)
    metadata["general.architecture"] = architecture.name
    metadata |= {f"{architecture.name}.{key}": value for key, value in keys.items()}

    def arrange(stored: Tensors) -> Tensors:
        architecture.rearrange(stored, config)
        tensors = under_gguf_names(stored, architecture) | dense_tensors(folder)
        shapes = {name: tensor.shape for name, tensor in tensors.items()}
        Blueprint(metadata, vocab_size, shapes.__contains__, shapes=shapes).check(shapes)
        return tensors

    head = {"cls.weight", SCORER} if reranks else set()
    return Recipe(metadata, Blueprint(metadata, vocab_size, head.__contains__).shapes, arrange)
