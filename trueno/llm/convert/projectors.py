"""The recipe for the tower of a checkpoint, which goes into a GGUF file of its own."""

from pathlib import Path
from typing import Any

from trueno.llm.convert.recipe import Recipe
from trueno.llm.files.checkpoint import PROCESSOR_FILES, read_json, well_formed
from trueno.llm.files.reading import Settings
from trueno.llm.models.translation import Keys, Tensors, rename
from trueno.llm.vision.catalog import TOWERS
from trueno.llm.vision.projector import TowerBlueprint
from trueno.llm.vision.tower import Configs, Tower

_BY_MODEL_TYPE = {kind: tower for tower in TOWERS.values() for kind in tower.model_types}
_SHARED_NAMES = {
    r"^model\.": "",
    r"^(visual|vision_tower|vision_model)\.(vision_model\.)?": "v.",
    r"^v\.(blocks|encoder\.layers|transformer\.layers)\.": "v.blk.",
    r"\.(self_attn|attention)\.([qkv])_proj\.": r".attn_\2.",
    r"\.(self_attn|attention)\.(o|out)_proj\.": ".attn_out.",
    r"\.(mlp|feed_forward)\.(gate|up|down)_proj\.": r".ffn_\2.",
    r"\.mlp\.(linear_)?fc1\.": ".ffn_up.",
    r"\.mlp\.(linear_)?fc2\.": ".ffn_down.",
    r"\.(norm1|layer_norm1|input_layernorm|attention_norm)\.": ".ln1.",
    r"\.(norm2|layer_norm2|pre_feedforward_layernorm|ffn_norm)\.": ".ln2.",
}


def tower_of(folder: Path) -> Tower | None:
    """That of a checkpoint, going by its config.json."""
    values = read_json(folder / "config.json")
    return (
        _BY_MODEL_TYPE.get(str(values.get("model_type"))) if values.get("vision_config") else None
    )


def projector_recipe(folder: Path, tower: Tower) -> Recipe:
    values = read_json(folder / "config.json")
    with well_formed("config.json"):
        parts = (values, values["vision_config"], values["text_config"], _processor(folder))
        configs = Configs(*map(Settings, parts))
        keys = tower.translate(configs) | _pixel_keys(configs.processor)
        keys["projection_dim"] = configs.text.count("hidden_size")
    metadata: dict[str, Any] = {
        "general.architecture": "clip",
        "general.type": "mmproj",
        "clip.has_vision_encoder": True,
        "clip.projector_type": tower.name,
    }
    for key, value in keys.items():
        if value is not None:
            metadata[f"clip.{key}" if key.startswith("use_") else f"clip.vision.{key}"] = value

    def arrange(stored: Tensors) -> Tensors:
        tensors = dict(stored)
        for pattern, replacement in (_SHARED_NAMES | dict(tower.names)).items():
            rename(tensors, pattern, replacement)
        tensors = {name: x for name, x in tensors.items() if name.startswith(("v.", "mm."))}
        with well_formed("the checkpoint"):
            tower.rearrange(tensors, configs)
        TowerBlueprint(metadata, {name: tensor.shape for name, tensor in tensors.items()})
        return tensors

    return Recipe(metadata, {}, arrange)


def _processor(folder: Path) -> dict[str, Any]:
    """transformers 5 has moved the first file's settings into the second."""
    alone, joint = (read_json(folder / name) for name in PROCESSOR_FILES)
    return alone | dict(joint.get("image_processor") or {})


def _pixel_keys(processor: Settings) -> Keys:
    processor.insist("do_resize", True, "a picture that is not resized")
    processor.insist("do_rescale", True, "a picture whose levels are not scaled")
    processor.insist("rescale_factor", 1 / 255, "another scale of a picture's levels")
    given = {key: processor.get(key) for key in ("image_mean", "image_std")}
    if processor.get("do_normalize") is False:
        given = {"image_mean": [0] * 3, "image_std": [1] * 3}
    keys = {key: [*map(float, values)] for key, values in given.items() if values}
    return keys | {"trueno.resample": processor.get("resample")}
