"""Every family that takes pictures computes what transformers computes."""

import json
import shutil

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

import trueno
from tests.llm.checkpoints import edit_json
from tests.llm.families import exact, rewritten
from tests.llm.published import published
from tests.llm.towers import TOWERS, TWO_PICTURES, asking, picture
from tests.support import llama_cpp_source, targets
from tests.support.reference import mean_kl
from trueno.llm.convert.weights import convert
from trueno.llm.files.companions import projector_name
from trueno.llm.files.gguf_file import GgufFile
from trueno.llm.model import engine_of
from trueno.llm.vision.pictures import Size
from trueno.llm.vision.tower import ROW
from trueno.runtime.executor import executor_of


def assert_sees_exactly(saved, path, target="cpu", **options):
    ids, expected = saved.seen(TWO_PICTURES)
    assert 1 < expected.std() < 4
    with exact(path, target, context=1024, **options) as model:
        assert model.tokenizer.encode_prompt(TWO_PICTURES) == ids
        # Chunks of this size end inside both pictures.
        np.testing.assert_allclose(model.logits_sync(TWO_PICTURES, chunk=14), expected, atol=2e-3)
        # The last token decodes, in a step of its own.
        last = model.logits_sync(TWO_PICTURES, chunk=len(ids) - 1)
        np.testing.assert_allclose(last, expected, atol=2e-3)


def _cases():
    """The native CPU always. Other targets compile many kernels, so one family stands for all."""
    for target in targets.select("cpu", "native", "vulkan", "vulkan-gpu-tiles", "cuda"):
        for family in TOWERS:
            is_quick = target == "native" or (target, family) == ("cuda", "qwen3_vl")
            yield pytest.param(target, family, marks=[] if is_quick else [pytest.mark.slow])


@pytest.mark.parametrize(("target", "family"), list(_cases()))
def test_two_pictures_give_the_tokens_and_logits_of_transformers(checkpoint, target, family):
    saved = checkpoint(family)
    assert_sees_exactly(saved, saved.converted(), target)


#: llama.cpp's converter has no keys for these. Real models have the assumed values.
UNWRITTEN_KEYS = ("image_min_pixels", "image_max_pixels", "tokens", "padding_token", "both_ways")


def as_published(source, folder, family):
    """A copy in the spelling of the real checkpoints, which transformers no longer saves."""
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.gguf"))
    tensors = load_file(folder / "model.safetensors")
    if family == "gemma3":
        tensors = {
            n.replace("vision_tower.", "vision_tower.vision_model."): x for n, x in tensors.items()
        }
    if family == "qwen3_vl_moe":
        tensors |= {n: x.mT.contiguous() for n, x in tensors.items() if ".experts." in n}
    if family == "idefics3":
        text = json.loads((folder / "config.json").read_bytes())["text_config"]
        edit_json(
            folder / "config.json", text_config=text | {"architectures": ["VLlama3ForCausalLM"]}
        )
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.mark.parametrize(
    "family", [pytest.param(x, marks=[pytest.mark.slow] * (x != "qwen3_vl")) for x in TOWERS]
)
def test_the_files_of_llama_cpps_converter_are_read(checkpoint, tmp_path, family):
    saved = checkpoint(family)
    own = GgufFile.open(projector_name(saved.converted())).metadata
    keys = {k.removeprefix("clip."): v for k, v in own.items() if k.endswith(UNWRITTEN_KEYS)}
    if family == "mistral3":
        keys["vision.trueno.merger_epsilon"] = own["clip.vision.trueno.merger_epsilon"]
    folder = as_published(saved.folder, tmp_path / "model", family)
    theirs = llama_cpp_source.convert(folder, "--mmproj")
    projector = rewritten(theirs, tmp_path / "mmproj.gguf", **keys)
    # For Gemma's text it wants another vocabulary, which would lack the pictures' tokens.
    model = saved.converted() if "gemma" in family else published(folder)
    assert_sees_exactly(saved, model, "native", projector=projector)
    # trueno's own converter takes the published spelling too.
    assert_sees_exactly(saved, convert(folder, tmp_path / "own.gguf", "f32"), "native")


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3", "gemma4, small", "mistral3", "idefics3"])
def test_the_default_settings_meet_the_limit_of_divergence(checkpoint, family):
    path = checkpoint(family).converted("q4_k_m")
    with exact(path, context=1024) as model:
        expected = model.logits_sync(TWO_PICTURES, chunk=64)
    with trueno.llm.load(path, targets.shared_device("native"), context=1024) as model:
        assert 0 < mean_kl(expected, model.logits_sync(TWO_PICTURES, chunk=64)) <= 6e-3


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma4", "mistral3", "idefics3"])
def test_pictures_of_any_size_get_the_tokens_of_transformers(checkpoint, rng, family):
    saved = checkpoint(family)
    sizes = [(1, 1), (1, 70), (150, 2), (64, 64), *rng.integers(8, 400, (20, 2)).tolist()]
    with exact(saved.converted()) as model:
        for size in sizes:
            chat = [asking(picture(*size))]
            assert (
                model.tokenizer.encode_prompt(chat) == saved.inputs(chat)["input_ids"][0].tolist()
            )


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma4", "mistral3", "idefics3"])
def test_image_tokens_bounds_a_picture_of_any_size(checkpoint, rng, family):
    with exact(checkpoint(family).converted()) as model:
        projector = engine_of(model).runner.tower.projector
    sizes = [(1, 199), (4000, 21), *rng.integers(50, 9000, (60, 2)).tolist()]
    for size in sizes:
        for most in (4, 9, 30):
            fit = projector.tower.fit(projector.settings, Size(*size), most)
            assert 0 < fit.spelling.count(ROW) <= most, size


@pytest.mark.parametrize("family", ["qwen3_5", "gemma4", "mistral3"])
@pytest.mark.parametrize(
    "target",
    [pytest.param(x, marks=pytest.mark.slow) for x in targets.select("native", "vulkan", "cuda")],
)
def test_a_new_size_compiles_nothing(checkpoint, device, monkeypatch, family):
    """Only a picture of eight tokens or fewer would: so few rows have their own kernels."""
    with trueno.llm.load(checkpoint(family).converted("q8_0"), device, warm=True) as model:
        model.generate_sync([asking(picture(90, 150), "What?")], max_tokens=3)
        driver, compiled = executor_of(device).driver, []
        build = driver.compile
        monkeypatch.setattr(driver, "compile", lambda x: compiled.append(x.name) or build(x))
        for size in [(70, 120), (200, 210), (100, 300), (97, 95)]:
            model.generate_sync([asking(picture(*size), "And this?")], max_tokens=3)
        assert (compiled, model.stats.pictures) == ([], 5)
