"""What sentence-transformers keeps beside a checkpoint: prompts, pooling and Dense modules."""

import json
from pathlib import Path
from typing import Any

from gguf.constants import PoolingType

from trueno.llm.convert.tokenizer_json import Json, steps
from trueno.llm.files.checkpoint import (
    DENSE_FOLDERS,
    read_bytes,
    read_json,
    read_tensors,
    well_formed,
)
from trueno.llm.files.reading import Settings, quoted
from trueno.llm.models.encoders import FIRST_DENSE
from trueno.llm.models.translation import Keys, Tensors

_POOLING_FOLDER = "1_Pooling"
_POOLINGS: dict[str, Keys] = {
    "mean": {"pooling_type": PoolingType.MEAN.value},
    "cls": {"pooling_type": PoolingType.CLS.value},
    "lasttoken": {"pooling_type": PoolingType.LAST.value},
    "max": {"trueno.pooling": "max"},
}
_OLDER_NAMES = {"mean_tokens": "mean", "cls_token": "cls", "max_tokens": "max"}


def has_pooling(folder: Path) -> bool:
    return "Pooling" in _modules(folder)[0]


def sentence_keys(folder: Path, config: Settings, positions: int, reranks: bool) -> Keys:
    with well_formed("the settings of sentence-transformers"):
        own = read_json(folder / "sentence_bert_config.json")
        usual = read_json(folder / "tokenizer_config.json").get("model_max_length")
        most = own.get("max_seq_length") or usual or positions
        keys = {
            "trueno.max_tokens": int(min(most, positions)),
            "trueno.lowercase": bool(own.get("do_lower_case")),
        }
        if reranks:
            return keys | {"pooling_type": PoolingType.RANK.value}
        return keys | _prompt_keys(folder, config) | _output_keys(folder, config)


def dense_tensors(folder: Path) -> Tensors:
    """Under GGUF's names."""
    return {
        name.replace("linear", f"dense_{number}"): tensor
        for number, path in enumerate(_dense_paths(folder), FIRST_DENSE)
        for name, tensor in read_tensors(folder / path).items()
    }


def frame_keys(folder: Path, vocabulary: Json) -> Json:
    """The tokens around a text, where the kind of vocabulary does not settle them."""
    if vocabulary["tokenizer.ggml.model"] in ("bert", "t5"):
        return {}
    keys: Json = {}
    with well_formed("the tokenizer"):
        for step in steps(read_json(folder / "tokenizer.json"), "post_processor"):
            if "single" in step:
                for role, item in {"bos": step["single"][0], "eos": step["single"][-1]}.items():
                    keys[f"add_{role}_token"] = "SpecialToken" in item
                    if "SpecialToken" in item:
                        token = step["special_tokens"][item["SpecialToken"]["id"]]
                        keys[f"{role}_token_id"] = token["ids"][0]
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()}


def _modules(folder: Path) -> tuple[list[str], list[str]]:
    """The kind of each, and its folder."""
    listed = folder / "modules.json"
    with well_formed("modules.json"):
        modules = json.loads(read_bytes(listed)) if listed.exists() else []
        return [m["type"].rpartition(".")[2] for m in modules], [m["path"] for m in modules]


def _dense_paths(folder: Path) -> list[str]:
    return [path for kind, path in zip(*_modules(folder), strict=True) if kind == "Dense"]


def _prompt_keys(folder: Path, config: Settings) -> Keys:
    settings = read_json(folder / "config_sentence_transformers.json")
    prompts = {str(name): str(text) for name, text in (settings.get("prompts") or {}).items()}
    default = settings.get("default_prompt_name")
    pooling = read_json(folder / _POOLING_FOLDER / "config.json")
    if pooling.get("include_prompt") is False:
        if default and prompts[default]:
            config.refuse("a default prompt that the pooling leaves out is not supported")
        return {}
    return {
        "trueno.prompts": json.dumps(prompts) if prompts else None,
        "trueno.default_prompt": default,
    }


def _output_keys(folder: Path, config: Settings) -> Keys:
    """A bare checkpoint gets what sentence-transformers gives it: the mean, not normalized."""
    kinds, paths = _modules(folder)
    for kind in sorted(set(kinds) - {"Transformer", "Pooling", "Dense", "Normalize"}):
        config.refuse(f"the sentence-transformers module {quoted(kind)} is not supported")
    if "Normalize" in kinds[:-1]:
        config.refuse("a sentence-transformers module after Normalize is not supported")
    mode = "mean"
    if "Pooling" in kinds:
        if (path := paths[kinds.index("Pooling")]) != _POOLING_FOLDER:
            config.refuse(f"pooling settings in {quoted(path)} are not supported")
        mode = _pooling_mode(read_json(folder / _POOLING_FOLDER / "config.json", required=True))
    if mode not in _POOLINGS:
        config.refuse(f"the pooling mode {quoted(mode)} is not supported")
    keys = _POOLINGS.get(mode, {}) | {"trueno.normalize": "Normalize" in kinds}
    for number, path in enumerate(_dense_paths(folder), FIRST_DENSE):
        if path not in DENSE_FOLDERS:
            config.refuse(f"a Dense module in {quoted(path)} is not supported")
        else:
            keys |= _dense_keys(folder / path, f"dense_{number}", config)
    return keys


def _dense_keys(folder: Path, name: str, config: Settings) -> Keys:
    settings = Settings(read_json(folder / "config.json", required=True))
    activation = settings.get("activation_function", "Tanh").rpartition(".")[2]
    if activation not in ("Identity", "Tanh"):
        config.refuse(f"a Dense module with the activation {quoted(activation)} is not supported")
    if settings.get("use_residual"):
        config.refuse("a Dense module with a residual is not supported")
    return {
        f"{name}_feat_in": settings.count("in_features"),
        f"{name}_feat_out": settings.count("out_features"),
        f"trueno.{name}_tanh": activation == "Tanh",
    }


def _pooling_mode(settings: dict[str, Any]) -> str:
    """Several modes, whose vectors would be joined, come back joined too."""
    flags = (key.removeprefix("pooling_mode_") for key, on in settings.items() if on is True)
    older = [_OLDER_NAMES.get(flag, flag) for flag in flags if flag != "include_prompt"]
    modes = settings.get("pooling_mode") or older
    return modes if isinstance(modes, str) else "+".join(modes)
