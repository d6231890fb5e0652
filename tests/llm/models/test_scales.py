"""llama.cpp writes NVFP4 with a factor beside each matrix, or one for each expert."""

import re

import gguf
import numpy as np
import pytest

from tests.llm.families import IDS, exact
from tests.support import targets
from trueno.llm.convert.gguf_writer import write_model
from trueno.llm.files.gguf_file import GgufFile
from trueno.llm.files.tensors import packed_floats
from trueno.quant.random import random_weights


def written(path, metadata, tensors):
    formats = {name: tensor.dtype for name, tensor in tensors.items()}
    shapes = {name: tensor.shape for name, tensor in tensors.items()}
    write_model(path, "f32", metadata, formats, shapes, tensors.__getitem__)
    return path


@pytest.mark.parametrize("target", targets.select("native"))
@pytest.mark.parametrize("family", ["qwen3_5_moe_text", "nemotron_h, experts", "mistral"])
def test_factors_give_the_logits_of_the_weights_that_they_scale(
    checkpoint, tmp_path, rng, family, target
):
    file = GgufFile.open(checkpoint(family).converted())
    scaled, plain = dict(file.tensors), dict(file.tensors)
    for name, tensor in file.tensors.items():
        stem, shape = name.removesuffix(".weight"), tensor.shape
        if len(shape) < 2 or shape[-1] % 64 or re.search("embd|gate_inp|norm", name):
            continue
        factors = rng.uniform(0.5, 2, shape[:-2] or 1) / 100 / shape[-1] ** 0.5
        scaled[name] = random_weights(rng, "nvfp4", shape, 100)
        scaled[f"{stem}.scale"] = scaled[f"{stem}.input_scale"] = packed_floats(factors)
        values = gguf.dequantize(scaled[name].data, gguf.GGMLQuantizationType.NVFP4)
        plain[name] = packed_floats((values * factors[:, None, None]).reshape(shape))
    assert "output.scale" in scaled
    logits = []
    for name, tensors in {"scaled": scaled, "plain": plain}.items():
        with exact(written(tmp_path / f"{name}.gguf", file.metadata, tensors), target) as model:
            logits.append(model.logits_sync(IDS))
    np.testing.assert_allclose(*logits, atol=2e-4)
