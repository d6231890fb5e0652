"""What a run of the benchmarks covers, and at what size."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from trueno.core.files import cache_directory
from trueno.llm.synthetic import SHAPES, write_random_model
from trueno.quant.formats import FORMATS

_MIB = 2**20
# As the published files of these shapes are: the type, and whether the embedding is the output.
_RECIPES = {"qwen2.5-1.5b": ("q4_k_m", True), "llama-2-7b": ("q4_0", False)}


@dataclass(frozen=True)
class Scale:
    """The defaults are for a real GPU."""

    #: Weights to take in turn: several times the largest cache.
    rotation_bytes: int = 512 * _MIB
    #: Trips through them in one submit.
    passes: int = 8
    matrix: tuple[int, int] = (14_336, 4096)
    gemv_formats: Sequence[str] = tuple(FORMATS)
    gemm_formats: Sequence[str] = ("f32", "f16", "q4_0", "q8_0", "q4_k", "q6_k")
    gemm_tokens: int = 512
    #: A GEMM reads each weight for many tokens, so caches matter less and a few matrices do.
    gemm_matrices: int = 8
    decode_tokens: int = 128
    prompts: Sequence[int] = (64, 512)
    contexts: Sequence[int] = (128, 1024, 8192)
    sequences: Sequence[int] = (1, 4, 8)
    #: Each figure is the median of this many, after a warm-up.
    samples: int = 5
    shapes: Sequence[str] = tuple(_RECIPES)

    @staticmethod
    def of(*, software: bool, quick: bool) -> "Scale":
        scale = Scale()
        if quick:
            scale = Scale(
                gemv_formats=("f16", "q4_0", "q8_0", "q4_k", "q6_k"),
                gemm_formats=("q4_k",),
                decode_tokens=32,
                samples=3,
                shapes=("qwen2.5-1.5b",),
            )
        if software:
            scale = replace(
                scale,
                rotation_bytes=(128 if quick else 256) * _MIB,
                passes=1,
                matrix=(8960, 1536),
                gemm_tokens=64,
                gemm_matrices=2,
                decode_tokens=16,
                prompts=(64,) if quick else scale.prompts,
                shapes=("tiny",),
            )
        return scale


class ModelFile(NamedTuple):
    name: str
    path: Path


@dataclass(frozen=True)
class Plan:
    scale: Scale
    sections: Collection[str]
    models: Sequence[ModelFile] = ()

    def wants(self, *sections: str) -> bool:
        return any(section in self.sections for section in sections)


def generated_model(shape: str) -> ModelFile:
    """Random weights in a real model's shape. The file is kept, since gigabytes take a while."""
    dtype, tied = _RECIPES.get(shape, ("q4_k_m", False))
    path = cache_directory() / "models" / f"random-{shape}-{dtype}.gguf"
    if not path.exists():
        write_random_model(path, SHAPES[shape], dtype=dtype, tied=tied)
    return ModelFile(f"{shape}-{dtype} (generated)", path)
