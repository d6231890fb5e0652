"""The recipe for an encoder's checkpoint, with what sentence-transformers keeps beside it."""

import json
from pathlib import Path
from typing import Any

from gguf.constants import PoolingType

from trueno.llm.convert.decoders import under_gguf_names
from trueno.llm.convert.recipe import Recipe
from trueno.llm.convert.vocabulary import translate_vocabulary
from trueno.llm.files.checkpoint import read_bytes, read_json, well_formed
from trueno.llm.files.reading import Settings, gathering, quoted
from trueno.llm.models.families import bert
from trueno.llm.models.network import Blueprint
from trueno.llm.models.translation import Keys, Tensors

_POOLING_FOLDER = "1_Pooling"
_POOLINGS: dict[str, Keys] = {
    "mean": {"pooling_type": PoolingType.MEAN.value},
    "cls": {"pooling_type": PoolingType.CLS.value},
    "max": {"trueno.pooling": "max"},
}
_OLDER_NAMES = {"mean_tokens": "mean", "cls_token": "cls", "max_tokens": "max"}


def is_encoder(values: dict[str, Any]) -> bool:
    return values.get("model_type") in list(bert.ARCHITECTURE.model_types)


def encoder_recipe(folder: Path, values: dict[str, Any]) -> Recipe:
    """`values` are those of config.json."""
    architecture = bert.ARCHITECTURE
    with gathering() as refusals:
        defaults = architecture.model_types[values["model_type"]]
        config = Settings({**defaults, **values}, refusals=refusals)
        with well_formed("config.json"):
            keys, reranks = architecture.translate(config), bert.is_reranker(config)
        with well_formed("the settings of sentence-transformers"):
            keys |= _input_keys(folder, config, keys["context_length"])
            keys |= (
                {"pooling_type": PoolingType.RANK.value}
                if reranks
                else _output_keys(folder, config)
            )
        vocab_size = config.count("vocab_size")
        metadata = translate_vocabulary(folder, values, vocab_size)
    metadata["tokenizer.ggml.token_type_count"] = config.count("type_vocab_size")
    metadata["general.architecture"] = architecture.name
    metadata |= {f"{architecture.name}.{key}": value for key, value in keys.items()}

    def arrange(stored: Tensors) -> Tensors:
        architecture.rearrange(stored, config)
        tensors = under_gguf_names(stored, architecture)
        shapes = {name: tensor.shape for name, tensor in tensors.items()}
        blueprint = Blueprint(metadata, vocab_size, shapes.__contains__, shapes=shapes)
        blueprint.check(shapes)
        return tensors

    head = {"cls.weight", bert.SCORER} if reranks else set()
    return Recipe(metadata, Blueprint(metadata, vocab_size, head.__contains__).shapes, arrange)


def _input_keys(folder: Path, config: Settings, positions: int) -> Keys:
    prompts = read_json(folder / "config_sentence_transformers.json")
    if (name := prompts.get("default_prompt_name")) and prompts["prompts"][name]:
        config.refuse(f"the default prompt {quoted(name)} is not supported")
    own = read_json(folder / "sentence_bert_config.json")
    usual = read_json(folder / "tokenizer_config.json").get("model_max_length")
    return {
        "trueno.max_tokens": int(min(own.get("max_seq_length") or usual or positions, positions)),
        "trueno.lowercase": bool(own.get("do_lower_case")),
    }


def _output_keys(folder: Path, config: Settings) -> Keys:
    """A bare checkpoint gets what sentence-transformers gives it: the mean, not normalized."""
    listed = folder / "modules.json"
    modules = json.loads(read_bytes(listed)) if listed.exists() else []
    kinds = [module["type"].rpartition(".")[2] for module in modules]
    for kind in sorted(set(kinds) - {"Transformer", "Pooling", "Normalize"}):
        config.refuse(f"the sentence-transformers module {quoted(kind)} is not supported")
    mode = "mean"
    if "Pooling" in kinds:
        if (path := modules[kinds.index("Pooling")]["path"]) != _POOLING_FOLDER:
            config.refuse(f"pooling settings in {quoted(path)} are not supported")
        mode = _pooling_mode(read_json(folder / _POOLING_FOLDER / "config.json", required=True))
    if mode not in _POOLINGS:
        config.refuse(f"the pooling mode {quoted(mode)} is not supported")
    return _POOLINGS.get(mode, {}) | {"trueno.normalize": "Normalize" in kinds}


def _pooling_mode(settings: dict[str, Any]) -> str:
    """Several modes, whose vectors would be joined, come back joined too."""
    flags = (key.removeprefix("pooling_mode_") for key, on in settings.items() if on is True)
    older = [_OLDER_NAMES.get(flag, flag) for flag in flags if flag != "include_prompt"]
    modes = settings.get("pooling_mode") or older
    return modes if isinstance(modes, str) else "+".join(modes)
