"""Converts a safetensors model to GGUF, so that the rest of trueno has one loader."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from trueno.core.errors import FileAccessError, InvalidValueError
from trueno.core.optional import require
from trueno.llm.convert.config import ModelConfig, translate_config
from trueno.llm.convert.gguf_writer import write_model
from trueno.llm.convert.mixes import file_type
from trueno.llm.convert.vocabulary import translate_vocabulary
from trueno.llm.files.checkpoint import StoredTensor, read_json, read_tensors, well_formed
from trueno.llm.files.hub import Repository, Source, local_path
from trueno.llm.files.reading import blaming
from trueno.llm.models.architecture import ROPE_STYLES, ModelShape
from trueno.quant.array import QuantizedArray
from trueno.quant.formats import FORMATS
from trueno.quant.k_quants import Floats
from trueno.quant.quantize import quantize as pack

CONVERTER_VERSION = 1
"""Raise this when the output changes, so that cached conversions are made again."""

_TENSOR_NAME = re.compile(r"(?:model\.)?(?:layers\.(\d+)\.)?(.+)\.(weight|bias)")
_GGUF_NAMES = {
    "embed_tokens": "token_embd",
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
    "norm": "output_norm",
    "lm_head": "output",
}
_NORM_BEFORE = {
    **dict.fromkeys(("attn_q", "attn_k", "attn_v"), "attn_norm"),
    **dict.fromkeys(("ffn_gate", "ffn_up"), "ffn_norm"),
}


def convert(
    source: Source, out: str | os.PathLike[str], quantize: str | None = None, progress: bool = False
) -> Path:
    """Write the safetensors model in a folder, or on the hub, to the GGUF file `out`.

    `quantize` is a format that `trueno.quantize` writes, or "q4_k_m"; the default is "f16".
    `out` appears whole or not at all. `progress` draws bars on stderr.
    """
    kind, target = file_type(quantize), Path(os.path.expanduser(out))
    if os.path.isdir(target):
        raise FileAccessError(f"cannot write {target}: it is a folder")
    folder = local_path(source)
    if folder is None and ":" not in str(source):
        folder = fetch_checkpoint(Repository.find(str(source)), progress)
    if folder is None or not folder.is_dir():
        raise InvalidValueError(
            f"convert takes a safetensors model's folder, but {source} is a file"
        )
    convert_folder(folder, target, kind, model_name(source), progress)
    return target


def fetch_checkpoint(repository: Repository, progress: bool) -> Path:
    """A model that would be refused is refused before its weights are downloaded."""
    folder = repository.fetch_settings()
    with blaming(repository.name):
        _read_settings(folder)
    repository.fetch_weights(folder, progress)
    return folder


def model_name(source: Source) -> str:
    return os.path.basename(os.path.abspath(source))


def convert_folder(folder: Path, out: Path, kind: str, name: str, progress: bool) -> None:
    with blaming(folder):
        config, vocabulary = _read_settings(folder)
        model, tensors = config.shape, _rename(read_tensors(folder), config)
        shapes = {name: tensor.array.shape for name, tensor in tensors.items()}
        if config.rope_divisors is not None:
            shapes["rope_freqs.weight"] = config.rope_divisors.shape
        model.check_tensors(shapes)
        shapes = {slot.name: slot.shape for slot in model.tensor_slots() if slot.name in shapes}
        metadata = {"general.name": name, **config.metadata, **vocabulary}

        total = sum(prod(tensor.array.shape) for tensor in tensors.values())
        with _progress_bar(f"Converting to {kind}", total, progress) as advance:

            def produce(name: str, dtype: str) -> QuantizedArray:
                if name == "rope_freqs.weight":
                    return pack(config.rope_divisors, dtype)
                with blaming(f"tensor {name}"):
                    packed = _repack(tensors[name], dtype, _importance(name, tensors), advance)
                return _pair_for_rope(name, packed, model)

            write_model(out, model, kind, metadata, shapes, produce)


def _read_settings(folder: Path) -> tuple[ModelConfig, dict[str, Any]]:
    settings = read_json(folder / "config.json", required=True)
    with well_formed("config.json"):
        config = translate_config(settings)
    return config, translate_vocabulary(folder, settings, config.shape.vocab_size)


def _rename(tensors: dict[str, StoredTensor], config: ModelConfig) -> dict[str, StoredTensor]:
    """The tensors under GGUF's names. An unknown one keeps its own, and is refused by it later."""
    renamed = {}
    for name, tensor in tensors.items():
        if (match := _TENSOR_NAME.fullmatch(name)) and match[2] in _GGUF_NAMES:
            block = f"blk.{match[1]}." if match[1] else ""
            renamed[f"{block}{_GGUF_NAMES[match[2]]}.{match[3]}"] = tensor
        elif not name.endswith("rotary_emb.inv_freq"):  # Old checkpoints store this derived table.
            renamed[name] = tensor
    if config.tied and "output.weight" in renamed:
        renamed.setdefault("token_embd.weight", renamed.pop("output.weight"))
    elif config.tied is False and "output.weight" not in renamed:
        raise InvalidValueError("tensor lm_head.weight is missing, and the embedding is not tied")
    return renamed


def _importance(name: str, tensors: dict[str, StoredTensor]) -> Floats | None:
    """How large the input of each column is likely to be, judged by the norm just before it."""
    *block, projection, role = name.split(".")
    is_output = name == ("output.weight" if "output.weight" in tensors else "token_embd.weight")
    norm = "output_norm" if is_output else _NORM_BEFORE.get(projection)
    if norm is None or role != "weight":
        return None
    energy = np.square(tensors[".".join([*block, norm, "weight"])].array.dequantize())
    if not 0 < (typical := energy.mean()) < np.inf:
        return None
    # A small gain may only be taming a channel that is huge, so no column is given up.
    importance: Floats = energy / typical + 0.1
    return importance


def _repack(
    tensor: StoredTensor, dtype: str, importance: Floats | None, advance: Callable[[int], object]
) -> QuantizedArray:
    shape = tensor.array.shape
    packed, filled = np.empty(FORMATS[dtype].nbytes(shape), np.uint8), 0
    for values in tensor.chunks():
        if not np.isfinite(values).all():
            raise InvalidValueError(f"it holds {values[~np.isfinite(values)][0]}")
        chunk = pack(values, dtype, importance=importance)
        packed[filled : filled + chunk.nbytes] = chunk.data.ravel()
        filled += chunk.nbytes
        advance(values.size)
    return QuantizedArray.from_bytes(packed, dtype, shape)


def _pair_for_rope(name: str, tensor: QuantizedArray, model: ModelShape) -> QuantizedArray:
    """transformers pairs a head's outputs i and i + d/2; GGUF's llama wants them side by side."""
    if ROPE_STYLES[model.architecture] == "neox" or not re.search(r"attn_[qk]", name):
        return tensor
    halves = tensor.data.reshape(tensor.shape[0] // model.head_dim, 2, model.head_dim // 2, -1)
    return QuantizedArray.from_bytes(halves.swapaxes(1, 2), tensor.dtype, tensor.shape)


@contextmanager
def _progress_bar(title: str, total: int, shown: bool) -> Iterator[Callable[[int], object]]:
    if not shown:
        yield lambda done: None
        return
    tqdm = require("tqdm", "a progress bar").tqdm
    with tqdm(desc=title, total=total, unit=" weights", unit_scale=True) as bar:
        yield bar.update
