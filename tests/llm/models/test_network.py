"""A network describes a file exactly, or the file is refused by name."""

import numpy as np
import pytest

from tests.llm.test_synthetic import OPTIONS
from tests.support.models import real_model
from tests.support.reference import ReferenceModel
from trueno.core.errors import InvalidValueError, UnsupportedError
from trueno.llm.files.gguf_file import GgufFile
from trueno.llm.models.network import read_network
from trueno.llm.models.state import Kv
from trueno.llm.synthetic import write_random_model
from trueno.quant.quantize import quantize


@pytest.fixture
def file(tmp_path):
    return GgufFile.open(write_random_model(tmp_path / "m.gguf"))


def test_smollm2_has_its_published_sizes():
    found = read_network(file := GgufFile.open(real_model("smol-q4_k_m")))
    rotary = found.states[0].rotary
    assert rotary.frequencies == pytest.approx([1e5 ** (-i / 32) for i in range(32)])
    assert found.states == (Kv(3, 64, rotary),) * 30
    assert (found.vocab_size, found.trained_context, found.context) == (49152, 8192, 4096)
    assert (found.widest, found.products) == (1536, 134_479_872)
    assert found.weight_bytes == sum(tensor.nbytes for tensor in file.tensors.values())


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_rope_settings_give_the_rotations_of_the_reference(tmp_path, options):
    path = write_random_model(tmp_path / "m.gguf", **options)
    found = read_network(GgufFile.open(path)).states[1]
    rotations = found.rotary.magnitude * np.exp(
        1j * np.outer(range(4096), found.rotary.frequencies)
    )
    expected = ReferenceModel(path).rotations(4096, found.head_dim)
    np.testing.assert_allclose(rotations, expected, atol=1e-6)


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("general.architecture", "mamba", "architecture 'mamba'"),
        ("llama.rope.scaling.type", "dynamic", "RoPE scaling 'dynamic'"),
        ("llama.attention.value_length", 32, "value_length is 32, not 64"),
        ("llama.attention.causal", False, "bidirectional"),
        ("llama.block_count", 1, "'blk.1.attn_k.weight' has no place"),
    ],
)
def test_what_would_come_out_wrong_is_refused_by_name(file, key, value, cause):
    file.metadata[key] = value
    with pytest.raises(UnsupportedError, match=f"m.gguf: .*{cause}"):
        read_network(file)


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("block_count", None, "block_count is missing"),
        ("block_count", 3, "blk.2.attn_norm.weight is missing"),
        ("block_count", 2**31, "the limit is 1,024"),
        ("attention.head_count", 0, "head_count is 0"),
        ("attention.head_count", [4, 4, 4], r"head_count is \[4, 4, 4\]"),
        ("attention.head_count_kv", 3, "4 heads cannot share 3"),
        ("rope.dimension_count", 63, "not 63 values of a head of 64"),
        ("rope.scaling.type", "longrope", "rope_factors_long.weight is missing"),
        ("attention.layer_norm_rms_epsilon", float("nan"), "epsilon is nan"),
        (
            "feed_forward_length",
            256,
            r"ffn_gate.weight has shape \(512, 256\), expected \(256, 256",
        ),
        ("rope.freq_base", 1.0, "freq_base is 1.0"),
        ("rope.scaling.factor", -2.0, "factor is -2.0"),
    ],
)
def test_a_bad_value_is_named(file, key, value, cause):
    file.metadata[f"llama.{key}"] = value
    with pytest.raises(InvalidValueError, match=cause):
        read_network(file)


def test_every_tensor_but_the_output_matrix_is_needed(tmp_path):
    file = GgufFile.open(write_random_model(tmp_path / "m.gguf", architecture="qwen3", tied=True))
    for name, tensor in list(file.tensors.items()):
        del file.tensors[name]
        with pytest.raises(InvalidValueError, match=f"{name} is missing"):
            read_network(file)
        file.tensors[name] = tensor


@pytest.mark.parametrize(
    ("name", "values", "cause"),
    [
        ("blk.0.attn_q.bias", np.ones(128), r"shape \(128,\), expected \(256,\)"),
        ("rope_freqs.weight", np.zeros(32), "holds 0.0"),
        ("blk.0.attn_sinks.weight", np.ones(4), "attn_sinks"),
    ],
)
def test_a_bad_extra_tensor_is_named(file, name, values, cause):
    file.tensors[name] = quantize(values, "f32")
    with pytest.raises(InvalidValueError, match=cause):
        read_network(file)
