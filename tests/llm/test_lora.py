"""An adapter gives PEFT's logits, beside the model's own weights in any format."""

import copy

import numpy as np
import peft
import pytest
import torch

import trueno
from tests.llm.checkpoints import edit_json
from tests.llm.families import IDS, Checkpoint, exact
from tests.llm.published import published
from tests.support import llama_cpp_source, targets
from tests.support.reference import mean_kl
from trueno.core.errors import InvalidValueError, UnsupportedError

slow = pytest.mark.slow


def save_adapter(saved, folder, targets="all-linear", **settings):
    """PEFT's logits with a random adapter, which is saved in `folder`."""
    config = peft.LoraConfig(r=6, lora_alpha=9, target_modules=targets, **settings)
    model = peft.get_peft_model(copy.deepcopy(saved.model), config).eval().requires_grad_(False)
    torch.manual_seed(1)
    for name, weight in model.named_parameters():
        if "lora_" in name:
            weight.copy_(torch.randn_like(weight) * 0.05)
    model.save_pretrained(folder, save_embedding_layers=False)
    logits = model(input_ids=torch.tensor([IDS]), use_cache=False).logits[0].numpy()
    assert np.abs(logits - saved.logits(IDS)).max() > 0.5
    return logits


def assert_adapted(path, adapter, expected, target="cpu"):
    with exact(path, target, lora=adapter) as model:
        np.testing.assert_allclose(model.logits_sync(IDS[:4]), expected[:4], atol=2e-3)
        np.testing.assert_allclose(model.logits_sync(IDS, chunk=16), expected, atol=2e-3)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    saved, folder = (
        Checkpoint.of(tmp_path_factory.mktemp("llama"), "llama"),
        tmp_path_factory.mktemp("lora"),
    )
    return saved, folder, save_adapter(saved, folder)


@pytest.mark.parametrize(
    "target",
    [
        pytest.param(name, marks=[] if name in ("cpu", "native") else [slow])
        for name in targets.select("cpu", "native", "vulkan", "cuda")
    ],
)
def test_a_peft_folder_gives_peft_s_logits(llama, target):
    saved, folder, expected = llama
    assert_adapted(saved.converted(), folder, expected, target)


def test_an_adapter_works_beside_quantized_weights(llama):
    saved, folder, expected = llama
    device = targets.shared_device("native")
    with trueno.llm.load(saved.converted("q8_0"), device, lora=folder) as model:
        assert mean_kl(expected, model.logits_sync(IDS, chunk=16)) < 6e-3


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("phi3", {"use_rslora": True}),
        ("qwen3_5_text", {"rank_pattern": {"out_proj": 3}, "alpha_pattern": {"q_proj": 20}}),
        ("granitemoehybrid", {"targets": ["input_linear", "k_proj", "lm_head"]}),
    ],
)
def test_the_factors_follow_the_matrices_that_conversion_rearranges(tmp_path, family, settings):
    saved = Checkpoint.of(tmp_path / "model", family)
    expected = save_adapter(saved, tmp_path / "lora", **settings)
    assert_adapted(saved.converted(), tmp_path / "lora", expected)


@slow
def test_llama_cpp_s_adapter_works_on_its_merged_model(llama):
    saved, folder, expected = llama
    script = "convert_lora_to_gguf.py"
    adapter = llama_cpp_source.convert(folder, "--base", saved.folder, script=script)
    assert_adapted(published(saved.folder, "--fuse-qkv"), adapter, expected)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"init_lora_weights": "pissa_niter_4"}, "pissa"),
        ({"peft_type": "IA3"}, "peft_type is 'IA3'"),
    ],
)
def test_a_setting_that_trueno_lacks_is_refused_by_name(llama, tmp_path, changes, cause):
    edit_json(tmp_path / "adapter_config.json", **changes)
    with pytest.raises(UnsupportedError, match=cause):
        exact(llama[0].converted(), lora=tmp_path)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [({"intermediate_size": 64}, "lora_b has shape"), ({"num_hidden_layers": 1}, "no place")],
)
def test_an_adapter_for_another_model_is_refused(llama, tmp_path, changes, cause):
    other = Checkpoint.of(tmp_path, "llama", **changes).converted()
    with pytest.raises(InvalidValueError, match=f"the adapter .* does not fit f32.gguf.*{cause}"):
        exact(other, lora=llama[1])
    with pytest.raises(InvalidValueError, match="not an adapter"):
        exact(other, lora=other)
