"""Generated models with dense random weights, against a NumPy pass that llama.cpp confirms."""

from dataclasses import replace

import numpy as np
import pytest

import trueno
from tests.support import targets
from tests.support.reference import mean_kl, reference_logits
from trueno.llm.synthetic import SHAPES, write_random_model
from trueno.quant.formats import FORMATS
from trueno.runtime.executor import executor_of

IDS = np.random.default_rng(1).integers(0, 512, 40).tolist()
YARN = {"type": "yarn", "factor": 4.0, "original_context_length": 256}
VARIANTS = {
    "llama": {"biases": True, "rope_freqs": True},
    "qwen2": {"architecture": "qwen2", "tied": True},
    "qwen3": {"architecture": "qwen3", "shape": replace(SHAPES["tiny"], head_dim=128)},
}
SCALINGS = {"linear": {"type": "linear", "factor": 4.0}, "yarn": YARN}
EXACT = {"kv_dtype": "f32", "context": 64}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    return {
        name: write_random_model(folder / f"{name}.gguf", **how) for name, how in VARIANTS.items()
    }


@pytest.mark.parametrize("name", VARIANTS)
def test_float32_logits_match_the_reference(exact_device, files, name):
    model, expected = (
        trueno.llm.load(files[name], exact_device, **EXACT),
        reference_logits(files[name], IDS),
    )
    np.testing.assert_allclose(model.logits_sync(IDS[:20]), expected[:20], atol=2e-3)
    np.testing.assert_allclose(model.logits_sync(IDS, chunk=27), expected, atol=2e-3)


@pytest.mark.parametrize("name", VARIANTS)
async def test_default_logits_stay_close_to_the_reference(device, files, name):
    model, expected = trueno.llm.load(files[name], device), reference_logits(files[name], IDS)
    assert mean_kl(expected[:20], await model.logits(IDS[:20], chunk=1)) < 6e-3
    assert mean_kl(expected, await model.logits(IDS, chunk=27)) < 6e-3


@pytest.mark.parametrize("name", SCALINGS)
def test_scaled_rope_matches_the_reference(gpu_target, tmp_path, name):
    metadata = {f"llama.rope.scaling.{key}": value for key, value in SCALINGS[name].items()}
    path = write_random_model(tmp_path / "m.gguf", metadata=metadata, **VARIANTS["llama"])
    model = trueno.llm.load(path, targets.shared_device(gpu_target, activations="f32"), **EXACT)
    np.testing.assert_allclose(model.logits_sync(IDS), reference_logits(path, IDS), atol=2e-3)


@pytest.mark.parametrize(
    "dtype",
    [name if name == "f16" else pytest.param(name, marks=pytest.mark.slow) for name in FORMATS],
)
def test_a_model_in_one_format(gpu, tmp_path, dtype):
    path = write_random_model(tmp_path / "m.gguf", dtype=dtype)
    assert (
        mean_kl(reference_logits(path, IDS[:8]), trueno.llm.load(path, gpu).logits_sync(IDS[:8]))
        < 6e-3
    )


@pytest.mark.parametrize("name", VARIANTS)
@pytest.mark.parametrize(("context", "per_layer"), [(1024, 5), (4096, 6)])
def test_a_decode_step_is_one_submit_of_a_few_launches(gpu, files, name, context, per_layer):
    model = trueno.llm.load(files[name], gpu, context=context)
    with targets.tiled(gpu):
        model.generate_sync([1], max_tokens=2, ignore_eos=True)
    before = gpu.stats
    model.generate_sync([2], max_tokens=20, ignore_eos=True)
    after = gpu.stats
    assert after.submits - before.submits == 20
    # Q, K and V with their biases and results are more buffers than some platforms allow.
    per_layer += name != "qwen3" and executor_of(gpu).limits.buffers_per_kernel < 11
    assert after.launches - before.launches == 20 * (2 * per_layer + 4)
    assert after.compilations == before.compilations


def test_greedy_decoding_follows_the_reference(exact_device, files):
    model = trueno.llm.load(files["llama"], exact_device, **EXACT)
    done = model.generate_sync(IDS[:1], max_tokens=24, ignore_eos=True)
    assert (
        done.tokens
        == reference_logits(files["llama"], IDS[:1] + done.tokens[:-1]).argmax(-1).tolist()
    )
    assert done.finish_reason == "length"


@pytest.mark.slow
def test_a_long_prompt_is_fed_in_bounded_submits(gpu, files, rng):
    ids = rng.integers(0, 512, 2100).tolist()
    model = trueno.llm.load(files["llama"], gpu)
    before = gpu.stats.submits
    logits = model.logits_sync(ids, chunk=len(ids))
    assert gpu.stats.submits - before == 5
    assert mean_kl(reference_logits(files["llama"], ids)[-60:], logits[-60:]) < 6e-3
