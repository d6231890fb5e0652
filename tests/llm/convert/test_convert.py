"""A converted model computes what transformers computes, and llama.cpp opens it."""

import shutil

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from safetensors.numpy import load_file, save_file

import trueno
from tests.llm import vocabularies
from tests.llm.checkpoints import (
    VOCAB_SIZE,
    edit_json,
    save_model,
)
from tests.support import llama_cpp, targets
from tests.support.models import checkpoint, real_model
from tests.support.reference import PROSE, mean_kl, perplexity, reference_logits
from trueno.core.errors import FileAccessError, InvalidValueError, TruenoError, UnsupportedError
from trueno.llm.convert.mixes import FILE_TYPES
from trueno.llm.convert.weights import convert
from trueno.llm.files.gguf_file import GgufFile
from trueno.llm.models.network import read_network

TEXT = vocabularies.AWKWARD_TEXT.partition("naïve")[0] + "é 🦙 zebra"
IDS = np.random.default_rng(0).integers(0, VOCAB_SIZE, 50).tolist()


def rope(rope_type, **settings):
    parameters = {"rope_type": rope_type, "rope_theta": 5e4, "factor": 4.0, **settings}
    return {"rope_parameters": parameters, "max_position_embeddings": 256}


ORIGINAL = {"original_max_position_embeddings": 64}
MODELS = {
    "llama": {},
    "llama, tied, bf16": {"tie_word_embeddings": True, "dtype": "bfloat16"},
    "llama with biases": {"attention_bias": True, "mlp_bias": True},
    "llama 3": rope("llama3", low_freq_factor=1.0, high_freq_factor=4.0, **ORIGINAL),
    "linear": rope("linear"),
    "mistral, f16": {"model_type": "mistral", "dtype": "float16", "head_dim": 32},
    "qwen2, sharded": {"model_type": "qwen2", "shard_size": "100KB"},
    "qwen2 with yarn": {"model_type": "qwen2", **rope("yarn", **ORIGINAL)},
    "yarn with a magnitude": rope("yarn", attention_factor=0.9, **ORIGINAL),
    "qwen3": {"model_type": "qwen3", "head_dim": 32},
}


@pytest.fixture
def folder(tmp_path):
    save_model(tmp_path / "model")
    return tmp_path / "model"


def converted(folder, kind=None):
    return GgufFile.open(convert(folder, folder.parent / "out.gguf", kind))


@pytest.mark.parametrize("settings", MODELS.values(), ids=MODELS)
def test_logits_match_transformers(tmp_path, settings):
    model = save_model(tmp_path / "model", **settings)
    file = converted(tmp_path / "model", "f32")
    ids, from_llama_cpp = llama_cpp.logits(file.path, TEXT)
    expected = model(torch.tensor([ids])).logits[0].numpy()
    np.testing.assert_allclose(reference_logits(file.path, ids), expected, atol=2e-4)
    assert mean_kl(expected, from_llama_cpp) < 1e-4
    assert read_network(file).vocab_size == VOCAB_SIZE
    assert ("output.weight" in file.tensors) != model.config.tie_word_embeddings


def test_the_older_layout_of_rope_settings_means_the_same(tmp_path):
    save_model(folder := tmp_path / "model", **rope("yarn", **ORIGINAL))
    expected = read_network(converted(folder)).states
    scaling = {"type": "yarn", "factor": 4, **ORIGINAL}
    edit_json(folder / "config.json", rope_parameters=None, rope_theta=50000, rope_scaling=scaling)
    assert read_network(converted(folder)).states == expected


def logits(source, ids, context=64):
    device = targets.shared_device("cpu", activations="f32")
    with trueno.llm.load(source, device, context=context, kv_dtype="f32") as model:
        return model.logits_sync(ids, chunk=32)


def replace_tensors(folder, **changes):
    tensors = load_file(folder / "model.safetensors") | changes
    (folder / "model.safetensors").unlink()
    save_file({k: v for k, v in tensors.items() if v is not None}, folder / "model.safetensors")


@pytest.mark.parametrize(
    "ramp",
    [
        {"beta_fast": 4.0, "beta_slow": 0.5},
        {"truncate": False},
        {"mscale": 2.0, "mscale_all_dim": 0.5},
    ],
    ids=str,
)
def test_all_of_yarn_matches_transformers(tmp_path, ramp):
    model = save_model(tmp_path / "model", head_dim=32, **rope("yarn", **ORIGINAL, **ramp))
    found = logits(converted(tmp_path / "model", "f32").path, IDS)
    np.testing.assert_allclose(found, model(torch.tensor([IDS])).logits[0], atol=2e-3)


def test_attn_factor_multiplies_the_magnitude_as_in_llama_cpp(tmp_path):
    usual = 1 + 0.1 * np.log(4)
    model = save_model(tmp_path / "model", **rope("yarn", attention_factor=0.8 * usual, **ORIGINAL))
    changes = {"attention_factor": None, "attn_factor": 0.8}
    edit_json(tmp_path / "model" / "config.json", rope_parameters=changes)
    ids, from_llama_cpp = llama_cpp.logits(path := converted(tmp_path / "model", "f32").path, TEXT)
    expected = model(torch.tensor([ids])).logits[0].numpy()
    np.testing.assert_allclose(logits(path, ids, 256), expected, atol=2e-3)
    assert mean_kl(expected, from_llama_cpp) < 1e-4


@pytest.mark.parametrize("stored", ["both", "copies", "head"])
def test_a_tied_config_gives_way_to_the_tensors_as_in_transformers(folder, stored):
    edit_json(folder / "config.json", tie_word_embeddings=True)
    head = load_file(folder / "model.safetensors")["lm_head.weight"]
    if stored != "both":
        replace_tensors(
            folder, **{"model.embed_tokens.weight": head if stored == "copies" else None}
        )
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    file = converted(folder, "f32")
    expected = model(torch.tensor([IDS])).logits[0].detach()
    np.testing.assert_allclose(logits(file.path, IDS), expected, atol=2e-3)
    assert ("output.weight" in file.tensors) == (stored == "both")


def test_an_f16_gguf_quantizes_as_its_checkpoint_does(tmp_path):
    save_model(folder := tmp_path / "model", "qwen2", dtype="float16", hidden_size=256)
    direct, half = converted(folder, "q4_k_m"), convert(folder, tmp_path / "half.gguf")
    file = GgufFile.open(convert(half, tmp_path / "small.gguf", "q4_k_m"))
    assert (file.metadata, file.types) == (direct.metadata, direct.types)
    for name, tensor in direct.tensors.items():
        np.testing.assert_array_equal(file.tensors[name].data, tensor.data)
    with pytest.raises(UnsupportedError, match=r"already quantized \(token_embd.weight is q4_k"):
        convert(file.path, tmp_path / "again.gguf", "q8_0")
    with pytest.raises(InvalidValueError, match="is the source"):
        convert(half, half, "q8_0")


@pytest.mark.parametrize("kind", FILE_TYPES)
def test_llama_cpp_runs_every_type(tmp_path, kind):
    model = save_model(tmp_path / "model", intermediate_size=256)
    file = converted(tmp_path / "model", kind.upper())
    ids, logits = llama_cpp.logits(file.path, TEXT)
    assert mean_kl(model(torch.tensor([ids])).logits[0].numpy(), logits) < 0.2
    assert file.tensors["blk.0.ffn_down.weight"].dtype == kind.removesuffix("_m")
    assert file.tensors["output_norm.weight"].dtype == "f32"


def formats(path):
    return {name: tensor.dtype for name, tensor in GgufFile.open(path).tensors.items()}


@pytest.mark.parametrize(("width", "ffn_width", "tied"), [(256, 96, False), (64, 48, True)])
def test_the_mix_falls_back_as_llama_cpp_does(tmp_path, width, ffn_width, tied):
    sizes = {"hidden_size": width, "intermediate_size": ffn_width}
    save_model(folder := tmp_path / "model", tie_word_embeddings=tied, **sizes)
    llama_cpp.run("llama-quantize", converted(folder).path, tmp_path / "theirs.gguf", "Q4_K_M")
    assert formats(converted(folder, "q4_k_m").path) == formats(tmp_path / "theirs.gguf")


def assert_as_good(ours, theirs):
    assert formats(ours) == formats(theirs)
    ids, logits = llama_cpp.logits(ours, PROSE)
    their_ids, their_logits = llama_cpp.logits(theirs, PROSE)
    assert ids == their_ids
    assert perplexity(ids, logits) < 1.02 * perplexity(ids, their_logits)


@pytest.mark.slow
def test_smollm2_is_as_good_as_from_llama_quantize(tmp_path):
    ours = convert(checkpoint(), tmp_path / "ours.gguf", "q4_k_m")
    assert_as_good(ours, real_model("smol-q4_k_m"))


def save_widened_smollm2(folder):
    """The checkpoint behind the "smolwide" models: 576 columns padded to 768, and 192 to 256."""
    shutil.copytree(checkpoint(), folder, ignore=shutil.ignore_patterns("*.safetensors"))
    sizes = {"hidden_size": 768, "num_attention_heads": 12, "num_key_value_heads": 4}
    edit_json(folder / "config.json", rms_norm_eps=0.75e-5, **sizes)
    tensors = {}
    for name, tensor in safetensors.torch.load_file(checkpoint() / "model.safetensors").items():
        values = tensor.float().numpy()
        padded = np.pad(values, [(0, n // 3 if n in (576, 192) else 0) for n in values.shape])
        tensors[name] = padded * 0.75**0.5 if values.ndim == 1 else padded.astype(np.float16)
    save_file(tensors, folder / "model.safetensors")


@pytest.mark.slow
def test_the_widened_smollm2_is_as_good_as_from_llama_quantize(tmp_path):
    save_widened_smollm2(tmp_path / "wide")
    ours = convert(tmp_path / "wide", tmp_path / "ours.gguf", "q4_k_m")
    assert_as_good(ours, real_model("smolwide-q4_k_m"))


def test_columns_after_a_large_norm_gain_are_quantized_more_finely(tmp_path):
    save_model(folder := tmp_path / "model", hidden_size=256)
    tensors = load_file(folder / "model.safetensors")
    tensors["model.layers.1.post_attention_layernorm.weight"] = np.tile(
        np.float32([9] + [1] * 31), 8
    )
    (folder / "model.safetensors").unlink()
    save_file(tensors, folder / "model.safetensors")
    found = converted(folder, "q4_k").tensors["blk.1.ffn_up.weight"].dequantize()
    errors = found - tensors["model.layers.1.mlp.up_proj.weight"]
    assert errors[:, ::32].std() < 0.6 * errors.std()


def test_progress_goes_to_stderr_and_only_on_request(folder, capsys):
    capsys.readouterr()
    convert(folder, folder / "out.gguf")
    assert capsys.readouterr() == ("", "")
    convert(folder, folder / "out.gguf", progress=True)
    printed = capsys.readouterr()
    assert not printed.out
    assert printed.err.endswith("Converting to f16: 100%\n")
    assert printed.err.count("\n") <= 5
    assert "\r" not in printed.err


def assert_refused(folder, cause, error=TruenoError):
    out = folder.parent / "out" / "m.gguf"
    out.parent.mkdir(exist_ok=True)
    out.write_text("the earlier file")
    with pytest.raises(error, match=cause) as caught:
        convert(folder, out)
    assert "\n" not in str(caught.value)
    assert [path.read_text() for path in out.parent.iterdir()] == ["the earlier file"]


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("config", {"model_type": "mamba"}, "model type 'mamba'"),
        ("config", {"hidden_act": "gelu"}, "'gelu'"),
        ("config", {"quantization_config": {"bits": 4}}, "already quantized"),
        ("config", {"rope_scaling": {"type": "dynamic"}}, "RoPE scaling 'dynamic'"),
        ("config", rope("linear", attn_factor=0.9), "RoPE setting 'attn_factor'"),
        ("config", rope("yarn", alpha=2, short_mscale=1.2), "'alpha'.*; .*'short_mscale'"),
        ("config", {"hidden_act": "relu", "is_causal": False}, "'relu'.*; bidirectional"),
        ("config", {"partial_rotary_factor": 0.5}, "partial rotary"),
        ("config", rope("yarn", extrapolation_factor=0.5), "extrapolation_factor is 0.5"),
        ("tokenizer", {"normalizer": {"type": "Lowercase"}}, "'Lowercase'"),
    ],
)
def test_what_would_come_out_wrong_is_refused_by_name(folder, name, changes, cause):
    edit_json(folder / f"{name}.json", **changes)
    assert_refused(folder, cause, UnsupportedError)


@pytest.mark.parametrize(
    ("name", "damage", "cause"),
    [
        ("config.json", None, "config.json: No such file"),
        ("config.json", lambda _: b"[1", "config.json is malformed"),
        ("config.json", lambda old: old.replace(b"96", b"128"), r"ffn_gate.* shape \(96, 64\)"),
        ("tokenizer.json", None, "no tokenizer.json or tokenizer.model"),
        ("tokenizer.json", lambda old: old.replace(b'"merges"', b'"m"'), "'merges' is missing"),
        ("model.safetensors", None, "no model.safetensors"),
        ("model.safetensors", lambda old: old[:-100], "cut short"),
        ("model.safetensors", lambda _: b"version https://git-lfs.github.com", "LFS pointer"),
    ],
)
def test_a_damaged_folder_is_named(folder, name, damage, cause):
    if damage:
        (folder / name).write_bytes(damage((folder / name).read_bytes()))
    else:
        (folder / name).unlink()
    assert_refused(folder, cause)


@pytest.mark.parametrize(
    ("name", "values", "cause"),
    [
        ("lm_head.weight", None, "lm_head.weight is missing"),
        ("model.norm.weight", np.full(64, np.nan, "f4"), "output_norm.weight: it holds nan"),
        ("model.norm.weight", np.ones(64, "i1"), "'I8'"),
        ("lm_head.weight", np.full((VOCAB_SIZE, 64), 1e5, "f4"), "100000 overflows f16"),
        ("model.vision.weight", np.ones(3, "f4"), "'model.vision.weight' has no place"),
    ],
)
def test_a_bad_tensor_is_named(folder, name, values, cause):
    replace_tensors(folder, **{name: values})
    assert_refused(folder, cause)


def test_a_shard_outside_the_folder_is_not_read(folder):
    (folder / "model.safetensors").rename(folder.parent / "model.safetensors")
    edit_json(folder / "model.safetensors.index.json", weight_map={"a": "../model.safetensors"})
    assert_refused(folder, "outside its folder")


def test_bad_arguments_are_named(folder):
    with pytest.raises(UnsupportedError, match=r"'q5_k_m'.*q4_k_m"):
        convert(folder, folder / "out.gguf", "q5_k_m")
    with pytest.raises(FileAccessError, match="is a folder"):
        convert(folder, folder)
    with pytest.raises(FileAccessError, match="cannot write"):
        convert(folder, folder / "config.json" / "out.gguf")
    with pytest.raises(InvalidValueError, match="name its folder"):
        convert(folder / "model.safetensors", folder / "out.gguf")


def test_the_recommended_sampling_is_kept(folder):
    def kept():
        return {k[17:]: v for k, v in converted(folder).metadata.items() if ".sampling." in k}

    edit_json(folder / "generation_config.json", temperature=0.5, top_k=20, repetition_penalty=2)
    assert kept() == {"top_k": 20, "penalty_repeat": 2}
    edit_json(folder / "generation_config.json", do_sample=True, top_k="many")
    assert kept() == {"temp": 0.5, "penalty_repeat": 2}
