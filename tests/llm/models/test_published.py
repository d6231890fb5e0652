"""Every family gives transformers' logits from the files that the current llama.cpp writes."""

import numpy as np
import pytest

import trueno
from tests.llm import encoders
from tests.llm.checkpoints import edit_json
from tests.llm.families import FAMILIES, IDS, Checkpoint, assert_exact, exact, rewritten
from tests.llm.published import published
from tests.llm.small import small
from tests.support import llama_cpp_source, targets
from trueno.core.errors import UnsupportedError
from trueno.llm.convert.weights import convert
from trueno.llm.files.gguf_file import GgufFile

CHANGES = {
    "llama": {"attention_bias": True},
    "qwen2": {},
    "qwen3": {"head_dim": 64},
    "mistral": {"sliding_window": 4000},  # The converter leaves its window out.
}
#: The converter can merge the experts of only these mixtures, and nothing of the second kind.
FUSED_EXPERTS = ("qwen3_5_moe_text", "qwen3_next", "gemma4_text, experts")
NEVER_MERGED = ("laguna", "lfm3", "deepseek_v3", "glm4_moe_lite")
QUICK = ("qwen3_5_text", "qwen3_5_moe_text")


def each_family(*left_out):
    families = [family for family in {**CHANGES, **FAMILIES} if family not in left_out]
    cases = [pytest.param(x, marks=[] if x in QUICK else [pytest.mark.slow]) for x in families]
    return pytest.mark.parametrize("family", cases)


@pytest.fixture
def saved(checkpoint, tmp_path, family):
    if family in CHANGES:
        return Checkpoint.of(tmp_path / "model", family, **CHANGES[family])
    return checkpoint(family)


def kinds_of_tensor(path):
    return {name.split(".")[2] for name in GgufFile.open(path).tensors if name.startswith("blk.")}


@each_family()
def test_the_converter_s_usual_layout_is_read(saved):
    assert_exact(saved, published(saved.folder))


@each_family(*NEVER_MERGED)
def test_the_converter_s_merged_layout_is_read(saved, family):
    flags = ["--fuse-qkv", "--fuse-gate-up-exps"] if family in FUSED_EXPERTS else ["--fuse-qkv"]
    path = published(saved.folder, *flags)
    assert "attn_v" not in kinds_of_tensor(path)  # A layer whose values are its keys stays apart.
    assert ("ffn_gate_up_exps" in kinds_of_tensor(path)) or family not in FUSED_EXPERTS
    assert_exact(saved, path)


def test_merged_matrices_are_cut_apart_while_they_are_quantized(checkpoint, tmp_path):
    merged = published(checkpoint("qwen3_5_text").folder, "--fuse-qkv", "--fuse-gate-up-exps")
    assert {"attn_qkv_gate", "ssm_beta_alpha"} <= kinds_of_tensor(merged)
    packed = convert(merged, tmp_path / "packed.gguf", "q4_k")
    with exact(packed) as model, exact(rewritten(packed, tmp_path / "f32.gguf", "f32")) as plain:
        np.testing.assert_allclose(
            model.logits_sync(IDS, 40), plain.logits_sync(IDS, 40), atol=2e-3
        )


def test_the_layers_without_rope_are_those_that_the_file_lists(tmp_path):
    saved = Checkpoint.of(tmp_path / "model", "smollm3", no_rope_layers=[0, 1, 1, 0])
    assert_exact(saved, published(saved.folder))


def test_weights_that_expect_rotated_inputs_are_refused(tmp_path):
    with pytest.raises(UnsupportedError, match="Hadamard"):
        trueno.llm.load(small(tmp_path, {"prism.hadamard.version": 1}))


def test_suppressed_tokens_are_never_drawn(tmp_path):
    saved = Checkpoint.of(tmp_path, "gemma4_text, experts")
    likeliest = np.argsort(-saved.logits(IDS)[-1]).tolist()
    edit_json(tmp_path / "generation_config.json", suppress_tokens=[*likeliest[:3], 10**6])
    with exact(saved.converted()) as model:
        assert model.generate_sync(IDS, max_tokens=1, ignore_eos=True).tokens == [likeliest[3]]
        assert np.isfinite(model.logits_sync(IDS[:2])).all()


@pytest.mark.slow
@pytest.mark.parametrize("flags", [(), ("--fuse-qkv",)])
def test_an_encoder_is_read(tmp_path, flags):
    model, tokenizer = encoders.save(tmp_path)
    text = "the llama is made of bread"
    expected = model(**tokenizer(text, return_tensors="pt")).last_hidden_state[0].mean(0).numpy()
    device = targets.shared_device("cpu", activations="f32")
    with trueno.llm.load(llama_cpp_source.convert(tmp_path, *flags), device) as encoder:
        found = encoder.embed_sync(text)
    np.testing.assert_allclose(found, expected / np.linalg.norm(expected), atol=1e-4)
