"""Random models are valid models, and the NumPy reference computes them as llama.cpp does."""

from dataclasses import replace
from math import prod

import numpy as np
import pytest

from tests.support import llama_cpp
from tests.support.reference import PROSE, mean_kl, reference_logits
from trueno.core.errors import TruenoError
from trueno.llm.files.gguf_file import GgufFile
from trueno.llm.models.network import read_network
from trueno.llm.synthetic import SHAPES, write_random_model
from trueno.quant.formats import FORMATS

TEXT = PROSE[:200]


def scaled(architecture, **keys):
    metadata = {f"{architecture}.rope.scaling.{key}": value for key, value in keys.items()}
    return {"architecture": architecture, "metadata": metadata}


OPTIONS = {
    "llama": {},
    "tied": {"tied": True},
    "biases": {"biases": True},
    "rope_freqs": {"rope_freqs": True},
    "qwen2": {"architecture": "qwen2"},
    "qwen3": {"architecture": "qwen3", "shape": replace(SHAPES["tiny"], head_dim=128)},
    "linear": scaled("llama", type="linear", factor=4.0),
    "old linear": {"metadata": {"llama.rope.scale_linear": 2.0}},
    "unscaled": scaled("llama", type="none", factor=4.0),
    "yarn": scaled("qwen2", type="yarn", factor=4.0, original_context_length=256),
    "yarn in full": {
        "rope_freqs": True,
        **scaled("llama", type="yarn", factor=8.0, attn_factor=0.8),
    },
}


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_the_reference_agrees_with_llama_cpp(tmp_path, options):
    path = write_random_model(tmp_path / "m.gguf", dtype="f32", **options)
    ids, expected = llama_cpp.logits(path, TEXT)
    # llama.cpp attends in f16.
    np.testing.assert_allclose(reference_logits(path, ids), expected, atol=0.03)
    assert 1 < expected.std() < 4


@pytest.mark.parametrize("dtype", [*FORMATS, "q4_k_m"])
def test_llama_cpp_runs_every_format(tmp_path, dtype):
    path = write_random_model(tmp_path / "m.gguf", dtype=dtype)
    ids, expected = llama_cpp.logits(path, TEXT)
    assert mean_kl(reference_logits(path, ids), expected) < 6e-3
    matrices = {t.dtype for t in GgufFile.open(path).tensors.values() if len(t.shape) == 2}
    assert matrices == ({"q4_k", "q6_k"} if dtype == "q4_k_m" else {dtype})


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"biases": True}, "blk.1.ffn_down.bias"),
        ({"head_norms": True}, "blk.1.attn_k_norm.weight"),
        ({"rope_freqs": True}, "rope_freqs.weight"),
        ({"architecture": "qwen2"}, "blk.1.attn_v.bias"),
        ({"tied": True}, "output.weight"),
    ],
)
def test_an_option_decides_whether_its_tensors_exist(tmp_path, options, name):
    plain = GgufFile.open(write_random_model(tmp_path / "plain.gguf"))
    varied = GgufFile.open(write_random_model(tmp_path / "varied.gguf", **options))
    assert name in plain.tensors.keys() ^ varied.tensors.keys()
    assert len(read_network(varied).states) == 2


def test_the_seed_decides_the_bytes(tmp_path):
    a, b, c = (write_random_model(tmp_path / "m.gguf", seed=n).read_bytes() for n in (1, 1, 2))
    assert a == b != c


def test_the_vocabulary_merges_letters_and_has_control_tokens(tmp_path):
    path = write_random_model(tmp_path / "m.gguf")
    tokens = GgufFile.open(path).metadata["tokenizer.ggml.tokens"]
    pieces = [tokens[i] for i in llama_cpp.tokenize(path, "<|im_start|>to a<|im_end|>")]
    assert pieces == ["<|im_start|>", "to", "Ġa", "<|im_end|>"]
    assert len(set(tokens)) == 512


@pytest.mark.parametrize(("name", "weights"), [("qwen2.5-1.5b", 1.544e9), ("llama-2-7b", 6.607e9)])
def test_presets_have_the_size_of_their_namesakes(name, weights):
    assert sum(map(prod, SHAPES[name].tensor_shapes().values())) == pytest.approx(weights, rel=1e-3)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"shape": "huge"}, "'huge'"),
        ({"architecture": "gpt2"}, "'gpt2'"),
        ({"dtype": "q9"}, "'q9'"),
        ({"shape": replace(SHAPES["tiny"], vocab_size=100)}, "not 100"),
        ({"metadata": {"key": {}}}, "dict"),
    ],
)
def test_bad_options_are_named_and_leave_no_file(tmp_path, options, cause):
    with pytest.raises(TruenoError, match=cause):
        write_random_model(tmp_path / "m.gguf", **options)
    assert not list(tmp_path.iterdir())


def test_mean_kl_is_the_textbook_divergence():
    p, q = np.array([[0.5, 0.5], [0.9, 0.1]]), np.array([[0.25, 0.75], [0.9, 0.1]])
    assert mean_kl(np.log(p) + 3, np.log(q)) == pytest.approx(np.log(4 / 3) / 4)
