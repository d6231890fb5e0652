"""SmolLM2, as llama.cpp quantizes it, and Granite, against the manual's limits of accuracy."""

from functools import cache

import numpy as np
import pytest
import torch
import transformers

import trueno
from tests.support import llama_cpp, targets
from tests.support.models import checkpoint, real_model
from tests.support.reference import PROSE, mean_kl, reference_logits
from trueno.llm.convert.weights import convert

slow = pytest.mark.slow
#: The manual states these. The simulator is too slow for the whole text.
PROSE_TOKENS, SIMULATED_TOKENS = 289, 32
FILES = ["smol-q4_k_m", "smolwide-q4_k_m", "smolwide-qwen2-q4_k_m"]
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


@cache
def prose(name):
    ids = llama_cpp.tokenize(real_model(name), PROSE)
    assert len(ids) == PROSE_TOKENS
    return ids, reference_logits(real_model(name), ids)


def assert_exact(target, name, count=None, chunk=1):
    ids, expected = prose(name)
    device = targets.shared_device(target, activations="f32")
    with trueno.llm.load(real_model(name), device, context=512, kv_dtype="f32") as model:
        error = np.abs(model.logits_sync(ids[:count], chunk) - expected[:count]).max()
    print(f"{name} on {target}: largest error {error:.1e}")
    assert error <= 2e-3


def assert_close_by_default(target, name, count=None):
    ids, expected = prose(name)
    with trueno.llm.load(real_model(name), targets.shared_device(target), context=512) as model:
        for chunk in (1, 64):
            divergence = mean_kl(expected[:count], model.logits_sync(ids[:count], chunk))
            print(f"{name} on {target} in chunks of {chunk}: mean KL {divergence:.1e}")
            assert divergence <= 6e-3


@pytest.mark.parametrize(
    ("target", "name", "count"),
    [
        ("native", "smolwide-q4_k_m", None),
        *(pytest.param("vulkan", name, None, marks=slow) for name in FILES),
        pytest.param("cuda", "smolwide-q4_k_m", SIMULATED_TOKENS, marks=slow),
    ],
)
def test_real_models_meet_both_limits(target, name, count):
    assert_exact(target, name, count)
    assert_close_by_default(target, name, count)


@slow
@pytest.mark.parametrize(
    ("target", "count"), [("vulkan", None), ("cuda", 8), ("cpu", None), ("native", None)]
)
@pytest.mark.parametrize("kind", ["q5_k_m", "q3_k_m", "q2_k", "iq4_xs"])
def test_other_quantizations_meet_the_float32_limit(target, kind, count):
    assert_exact(target, f"smolwide-{kind}", count, chunk=8)


def test_logits_match_llama_cpps():
    path = real_model("smol-q4_k_m")
    ids, expected = llama_cpp.logits(path, PROSE[:200])
    assert len(ids) >= 32  # Below that, llama.cpp itself rounds activations.
    with trueno.llm.load(path, targets.shared_device("vulkan"), context=512) as model:
        assert model.tokenizer.encode(PROSE[:200]) == ids
        assert mean_kl(expected, model.logits_sync(ids, chunk=64)) <= 6e-3
        done = model.generate_sync(QUESTION)
    assert "Paris" in done.text
    assert done.finish_reason == "stop"


@slow
def test_granite_gives_transformers_ids_and_logits(tmp_path):
    folder = checkpoint("ibm-granite/granite-4.0-350m")
    ids = transformers.AutoTokenizer.from_pretrained(folder).encode(PROSE)
    original = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        expected = original(torch.tensor([ids[:64]])).logits[0].numpy()
    path = convert(folder, tmp_path / "granite.gguf")
    device = targets.shared_device("vulkan", activations="f32")
    with trueno.llm.load(path, device, context=512, kv_dtype="f32") as model:
        assert model.tokenizer.encode_prompt(PROSE) == ids
        for count, chunk in ((8, 1), (64, 64)):
            error = np.abs(model.logits_sync(ids[:count], chunk) - expected[:count]).max()
            print(f"granite in chunks of {chunk}: largest error {error:.1e}")
            assert error <= 2e-3
