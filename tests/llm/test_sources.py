"""Every way to name a model ends at a GGUF file, with no work done twice."""

import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import numpy as np
import pytest

import trueno
from tests.llm.checkpoints import edit_json, save_model
from tests.support import llama_cpp, targets
from tests.support.reference import PROSE, mean_kl, reference_logits
from trueno.core.errors import (
    FileAccessError,
    InvalidValueError,
    MissingFileError,
    MissingPackageError,
)
from trueno.llm import sources
from trueno.llm.convert.gguf_writer import write_model
from trueno.llm.convert.weights import convert
from trueno.llm.files.gguf_file import GgufFile
from trueno.llm.files.hub import Repository, hub_name, local_path
from trueno.llm.inspection import inspect
from trueno.llm.models.catalog import ARCHITECTURES
from trueno.llm.sources import resolve_model
from trueno.llm.synthetic import write_random_model

STORED = Path(__file__).parent / "stored"


class FakeHub:
    """Serves the folder `published` as acme/model, through a cache like the real client's."""

    def __init__(self, root: Path) -> None:
        self.published, self.cache = root / "published", root / "hub-cache"
        self.published.mkdir()
        self.revision, self.online = "a" * 40, True
        self.requests: list[str] = []

    def request(self, what):
        self.requests.append(what)
        if not self.online:
            raise ConnectionError("no route\nto host")

    def model_info(self, name, timeout, revision=None):
        self.request(f"{name}@{revision}" if revision else name)
        if name != "acme/model":
            error = OSError("not found")
            error.response = SimpleNamespace(status_code=404)
            raise error
        files = [path for path in self.published.rglob("*") if path.is_file()]
        names = [path.relative_to(self.published).as_posix() for path in files]
        siblings = [SimpleNamespace(rfilename=name) for name in names]
        return SimpleNamespace(sha=self.revision, siblings=siblings)

    def hf_hub_download(self, name, filename, revision):
        path = self.cache / revision / filename
        if not path.exists():
            self.request(filename)
            path.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(self.published / filename, path)
        return str(path)


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    fake = FakeHub(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TRUENO_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(huggingface_hub, "model_info", fake.model_info)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", fake.hf_hub_download)
    return fake


@pytest.fixture
def folder(hub):
    save_model(hub.published, shard_size="300KB")
    return hub.published


def identity(path):
    return path, path.stat().st_ino, path.stat().st_ctime_ns


def test_a_gguf_path_is_used_as_it_is(tmp_path):
    path = write_random_model(tmp_path / "m.gguf")
    assert resolve_model(path) == resolve_model(str(path)) == path
    with pytest.raises(InvalidValueError, match=r"'q8_0' applies to safetensors"):
        resolve_model(path, "q8_0")


def test_a_folder_is_converted_once_for_each_type(tmp_path, folder):
    first = identity(path := resolve_model(folder, "q8_0"))
    assert path.is_relative_to(tmp_path / "cache")
    assert path.read_bytes() == convert(folder, "direct.gguf", "q8_0").read_bytes()
    assert GgufFile.open(resolve_model(folder)).tensors["output.weight"].dtype == "f16"
    assert identity(resolve_model("published", " Q8_0")) == first


def test_a_change_to_the_folder_or_the_converter_converts_again(folder, monkeypatch):
    original = resolve_model(folder).read_bytes()
    edit_json(folder / "config.json", rms_norm_eps=0.5)
    assert (edited := resolve_model(folder).read_bytes()) != original

    shard = max(folder.glob("*.safetensors"))
    shard.write_bytes(shard.read_bytes()[:-4] + bytes(4))
    assert resolve_model(folder).read_bytes() != edited

    before = identity(resolve_model(folder))
    monkeypatch.setattr(sources, "CONVERTER_VERSION", -1)
    assert identity(resolve_model(folder)) != before


@pytest.mark.parametrize(
    "damage", [lambda _: b"", lambda old: old[:-9], lambda old: old[:-1] + b"!"]
)
@pytest.mark.parametrize("suffix", [".gguf", ".json"])
def test_a_damaged_cache_is_rebuilt(folder, damage, suffix):
    path = resolve_model(folder)
    expected, victim = path.read_bytes(), path.with_suffix(suffix)
    victim.write_bytes(damage(victim.read_bytes()))
    os.utime(victim, (0, 0))  # A coarse clock could hide so quick an edit.
    assert resolve_model(folder).read_bytes() == expected


def test_a_cache_that_was_only_copied_is_kept(folder):
    os.utime(path := resolve_model(folder), (0, 0))
    before = identity(path)
    assert identity(resolve_model(folder)) == before


def test_a_hub_model_is_converted_once_and_then_works_offline(hub, folder):
    for name in ("pytorch_model.bin", "consolidated.safetensors"):
        (folder / name).write_text("a second copy of the weights")
    first = identity(resolve_model("acme/model"))
    assert not {"pytorch_model.bin", "consolidated.safetensors"} & set(hub.requests)
    assert first[0].read_bytes() == convert("acme/model", "direct.gguf").read_bytes()
    shutil.rmtree(hub.cache)
    for hub.online in (True, False):
        assert identity(resolve_model("acme/model")) == first


def test_an_unsupported_model_is_refused_before_its_weights_are_fetched(hub, folder):
    edit_json(folder / "config.json", model_type="mamba")
    with pytest.raises(NotImplementedError, match="acme/model: the model type 'mamba'"):
        resolve_model("acme/model")
    assert not [name for name in hub.requests if name.endswith(".safetensors")]


def test_a_new_revision_replaces_the_old_conversion(hub, folder):
    resolve_model("acme/model")
    edit_json(folder / "config.json", max_position_embeddings=99)
    hub.revision = "b" * 40
    path = resolve_model("acme/model")
    assert GgufFile.open(path).metadata["llama.context_length"] == 99
    assert list(path.parent.glob("*.gguf")) == [path]


@pytest.fixture
def gguf_repository(hub, tmp_path):
    for name in ("m-Q4_K_M", "m-Q4_K", "m.IQ4_XS", "m-bf16", "m-f16", "mmproj-f16"):
        (hub.published / f"{name}.gguf").write_text(name)
    (hub.published / "Q8_0").mkdir()
    whole = write_random_model(tmp_path / "whole.gguf", dtype="q8_0")
    llama_cpp.run(
        "llama-gguf-split", "--split-max-tensors", 8, whole, hub.published / "Q8_0/m-Q8_0"
    )


@pytest.mark.parametrize(
    ("tag", "name"),
    [("q4_k_m", "m-Q4_K_M"), ("Q4_K", "m-Q4_K"), ("F16", "m-f16"), ("m.IQ4_XS.gguf", "m.IQ4_XS")],
)
def test_a_tag_fetches_just_that_gguf_and_its_projector(hub, gguf_repository, tag, name):
    assert resolve_model(f"acme/model:{tag}").read_text() == name
    assert hub.requests == ["acme/model", f"{name}.gguf", "mmproj-f16.gguf"]


LISTING = (
    *("big-model-Q8_0", "eagle3-m-Q8_0", "mtp-m-Q8_0", "dflash-m-Q8_0", "MTP/m-Q8_0"),
    *("mmproj-Q8_0", "m-MTP-Q6_K", "m-UD-Q4_K_XL", "m-UD-IQ2_M", "model-IQ2_M"),
    *("m-mxfp4", "m-MXFP4_MOE", "m-NVFP4_MOE", "imatrix"),
)


@pytest.mark.parametrize(
    ("tag", "name"),
    [
        ("Q8_0", "big-model-Q8_0"),
        ("Q6_K", "m-MTP-Q6_K"),
        ("UD-Q4_K_XL", "m-UD-Q4_K_XL"),
        ("Q4_K_XL", "m-UD-Q4_K_XL"),
        ("IQ2_M", "model-IQ2_M"),
        ("ud-iq2_m", "m-UD-IQ2_M"),
        ("MXFP4", "m-mxfp4"),
        ("MXFP4_MOE", "m-MXFP4_MOE"),
        ("NVFP4", "m-NVFP4_MOE"),
        ("mtp-m-Q8_0.gguf", "mtp-m-Q8_0"),
    ],
)
def test_a_type_names_the_model_and_none_of_its_companions(hub, tag, name):
    (hub.published / "MTP").mkdir()
    for each in LISTING:
        (hub.published / f"{each}.gguf").write_text(each)
    assert Repository.find("acme/model").fetch_gguf(tag, progress=False).read_text() == name


def test_a_model_s_draft_head_is_fetched_with_it(hub):
    for name in ("m-Q8_0", "mtp-m-F16", "mtp-m-Q8_0", "eagle3-m-Q8_0"):
        (hub.published / f"{name}.gguf").write_text(name)
    resolve_model("acme/model:Q8_0")
    assert hub.requests == ["acme/model", "m-Q8_0.gguf", "mtp-m-Q8_0.gguf"]


def test_an_earlier_conversion_is_made_again_only_if_it_lacks_something(folder, monkeypatch):
    monkeypatch.setattr(sources, "CONVERTER_VERSION", 2)
    before = identity(resolve_model(folder))
    monkeypatch.setattr(sources, "CONVERTER_VERSION", 3)
    assert identity(resolve_model(folder)) == before
    monkeypatch.setitem(ARCHITECTURES, "llama", replace(ARCHITECTURES["llama"], converted_since=3))
    assert identity(resolve_model(folder)) != before


@pytest.mark.parametrize(
    "source",
    [
        "acme/model@refs/pr/1",
        "hf.co/acme/model/tree/refs%2Fpr%2F1",
        "https://huggingface.co/acme/model/blob/refs/pr/1/config.json",
    ],
)
def test_a_pull_request_is_a_revision(hub, folder, source):
    assert resolve_model(source).name.startswith("model@refs-pr-1-")
    assert hub.requests[0] == "acme/model@refs/pr/1"


def write_companion(path, architecture, kind):
    write_model(
        path, "f32", {"general.architecture": architecture, "general.type": kind}, {}, {}, 0
    )
    return path


def test_a_folder_stands_for_its_one_gguf_model(tmp_path):
    (folder := tmp_path / "download").mkdir()
    path = write_random_model(folder / "m-Q4_K_M.gguf")
    write_companion(folder / "mmproj-F16.gguf", "clip", "mmproj")
    (folder / "config.json").write_text("{}")
    assert resolve_model(folder) == path
    assert not inspect(folder).problems

    write_random_model(folder / "m-Q8_0.gguf", dtype="q8_0")
    with pytest.raises(InvalidValueError, match=r"several models.*m-Q4_K_M.gguf, m-Q8_0.gguf$"):
        resolve_model(folder)


@pytest.mark.parametrize(
    ("architecture", "kind", "said"),
    [
        ("clip", "mmproj", "a projector"),
        ("clip", "model", "a projector"),
        ("llama", "adapter", "an adapter"),
        ("eagle3", "model", "a draft head"),
    ],
)
def test_a_companion_that_is_loaded_alone_says_what_it_is(tmp_path, architecture, kind, said):
    path = write_companion(tmp_path / "alone.gguf", architecture, kind)
    with pytest.raises(InvalidValueError, match=f"alone.gguf: this is {said}"):
        trueno.llm.load(path)
    assert said in inspect(path).problems[0]


STALLED_WRITER = """
import sys
from pathlib import Path
from trueno.llm.convert.gguf_writer import write_model

def stall(name):
    print("writing", flush=True)
    sys.stdin.read()

keys = {"general.architecture": "llama"}
write_model(Path(sys.argv[1]), "f32", keys, {"tensor": "f32"}, {"tensor": (8,)}, stall)
"""


def test_a_conversion_removes_what_a_killed_one_left_and_nothing_else(folder, tmp_path):
    models = tmp_path / "cache" / "models"
    command = [sys.executable, "-c", STALLED_WRITER, models / "other.gguf"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        assert writer.stdout.readline().strip() == b"writing"
        resolve_model(folder, "q8_0")
        writer.kill()
    assert len(list(models.glob(".*.part"))) == 1
    resolve_model(folder, "f16")
    assert not list(models.glob(".*.part"))


def test_a_split_gguf_is_fetched_whole_and_then_works_offline(hub, gguf_repository):
    for hub.online in (True, False):
        assert len(GgufFile.open(resolve_model("acme/model:Q8_0")).tensors) == 21


@pytest.mark.parametrize("source", ["acme/model", "acme/model:Q4"])
def test_a_missing_tag_lists_those_there_are(gguf_repository, source):
    with pytest.raises(MissingFileError, match=r"BF16, F16, IQ4_XS, Q4_K, Q4_K_M, Q8_0$"):
        resolve_model(source)


@pytest.mark.parametrize(
    "source",
    [
        "",
        "model",
        "m.gguf",
        "models/m.gguf",
        "./a/b",
        "/a/b",
        "a/b/c",
        "https://huggingface.co/datasets/acme/model",
        "https://example.com/acme/model",
        "published/typo",
        Path("a/b"),
    ],
)
def test_a_mistyped_path_says_so_and_stays_off_the_hub(hub, source):
    with pytest.raises(MissingFileError, match="no such file"):
        resolve_model(source)
    assert not hub.requests


def test_hub_failures_take_one_line(hub):
    with pytest.raises(MissingFileError, match=r"acme/typo is neither a local path.*404"):
        resolve_model("acme/typo")
    hub.online = False
    with pytest.raises(FileAccessError, match="cannot fetch acme/model from the hub: no route to"):
        resolve_model("acme/model")


def test_a_missing_package_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(MissingPackageError, match=r"huggingface_hub package.*llm extra"):
        resolve_model("acme/model")


@pytest.mark.parametrize(
    ("address", "name"),
    [
        ("https://huggingface.co/acme/model", "acme/model"),
        (" hf.co/acme/model/ ", "acme/model"),
        ("hf.co/acme/model:Q4_K_M", "acme/model:Q4_K_M"),
        ("https://www.huggingface.co/acme/model/tree/main?library=x#files", "acme/model"),
        ("https://huggingface.co/acme/model/discussions/3", "acme/model"),
        ("https://huggingface.co/acme/model/blob/main/config.json", "acme/model"),
        ("https://huggingface.co/acme/model/tree/main/Q8_0", "acme/model:Q8_0"),
        ("https://huggingface.co/acme/model?show_file_info=a%2Fm.gguf", "acme/model:a/m.gguf"),
        ("https://hf.co/acme/model/resolve/v2/m.gguf?download=true", "acme/model@v2:m.gguf"),
    ],
)
def test_an_address_on_the_hub_is_a_name(address, name):
    assert (local_path(address), hub_name(address)) == (None, name)


def test_a_file_s_page_fetches_that_file_at_that_revision(hub, gguf_repository):
    path = resolve_model("https://huggingface.co/acme/model/blob/v2/m-Q4_K.gguf")
    assert path.read_text() == "m-Q4_K"
    assert hub.requests == ["acme/model@v2", "m-Q4_K.gguf", "mmproj-f16.gguf"]


def test_a_model_s_page_shares_the_conversion_of_its_name(folder):
    first = identity(resolve_model("acme/model"))
    assert identity(resolve_model("https://huggingface.co/acme/model/tree/main")) == first


@pytest.mark.parametrize("source", ["published", "acme/model"])
def test_an_index_left_beside_a_single_file_is_ignored(hub, source):
    save_model(hub.published)
    shards = {"lm_head.weight": "model-00001-of-00002.safetensors"}
    edit_json(hub.published / "model.safetensors.index.json", weight_map=shards)
    assert len(GgufFile.open(resolve_model(source)).tensors) == 21


def test_a_log_gets_a_line_for_each_download_and_no_bars(hub, folder, capsys, monkeypatch):
    def download(*arguments, **options):
        assert huggingface_hub.utils.are_progress_bars_disabled()
        return hub.hf_hub_download(*arguments, **options)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    capsys.readouterr()
    resolve_model("acme/model", progress=True)
    lines = capsys.readouterr().err.splitlines()
    shards = sorted(path.name for path in folder.glob("*.safetensors"))
    assert lines[: len(shards)] == [f"Downloading {name} of acme/model" for name in shards]
    assert len(lines) <= len(shards) + 5


@pytest.fixture
def released(tmp_path):
    """trueno 0.1's cache of acme/model as q8_0: a Mistral with a window of 16 tokens."""
    shutil.copytree(STORED / "version-1", tmp_path / "cache" / "models")
    return next((tmp_path / "cache" / "models").glob("*.gguf"))


def test_what_the_first_release_converted_still_opens_offline(hub, folder, released):
    Repository.find("acme/model")
    hub.online, ids, stored = False, list(range(300, 316)), released.read_bytes()
    with pytest.warns(UserWarning, match="earlier trueno's conversion of acme/model"):
        device = targets.shared_device("cpu", activations="f32")
        model = trueno.llm.load("acme/model", device, quantize="q8_0", kv_dtype="f32")
    np.testing.assert_allclose(model.logits_sync(ids), reference_logits(released, ids), atol=2e-3)
    assert released.read_bytes() == stored


def test_what_the_first_release_converted_is_made_again_from_its_source(folder, released):
    assert resolve_model("acme/model", "q8_0") == released
    assert released.read_bytes() == convert("acme/model", "direct.gguf", "q8_0").read_bytes()


def test_a_window_that_the_first_release_stored_as_the_context_is_not_passed(released):
    with pytest.warns(UserWarning, match="context of 16 tokens, not 64.*sliding window"):
        model = trueno.llm.load(released, targets.shared_device("cpu"), context=64)
    with pytest.raises(InvalidValueError, match="context holds 16"):
        model.logits_sync(range(50))


@pytest.mark.filterwarnings("ignore:using an earlier trueno's conversion")
def test_what_the_second_release_converted_still_opens_offline(hub, folder, tmp_path):
    """trueno 0.2's cache of acme/model as q8_0: a Qwen3.5."""
    models = shutil.copytree(STORED / "version-2", tmp_path / "cache" / "models")
    path = next(models.glob("*.gguf"))
    Repository.find("acme/model")
    hub.online, stored = False, path.read_bytes()
    ids, expected = llama_cpp.logits(path, PROSE[:100])
    device = targets.shared_device("cpu", activations="f32")
    with trueno.llm.load("acme/model", device, quantize="q8_0", kv_dtype="f32") as model:
        assert model.tokenizer.encode_prompt(PROSE[:100]) == ids
        assert mean_kl(expected, model.logits_sync(ids, chunk=64)) < 1e-3
    assert path.read_bytes() == stored
