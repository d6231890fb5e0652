"""`trueno inspect` tells what `load` will do, without the weights."""

import io
import re

import gguf
import huggingface_hub
import numpy as np
import pytest

import trueno
from tests.llm.checkpoints import edit_json, save_model
from tests.llm.test_sources import hub  # noqa: F401
from tests.support import targets
from trueno.core.errors import OutOfMemoryError
from trueno.llm.files import hub as hub_module
from trueno.llm.inspection import inspect
from trueno.llm.synthetic import ModelShape, write_random_model


def test_the_figure_is_what_a_loaded_model_takes(cli, tiny):
    done = cli("inspect", tiny, "--context", 2048, "--kv-dtype", "f32")
    assert (done.status, done.out.splitlines()[-1]) == (0, f"{tiny} will run.")
    assert "2 with full attention" in done.out
    need = inspect(tiny, 2048, "f32").need
    assert need.state == 2 * 2048 * 2 * 2 * 64 * 4
    assert str(need) in done.out
    assert "context must be 1 to" in cli("inspect", tiny, "--context", 0).err
    with targets.open_target("vulkan") as device:
        settings = {"context": 2048, "cache_tokens": 2048, "kv_dtype": "f32"}
        with trueno.llm.load(tiny, device, **settings):
            assert device.stats.bytes_in_use == pytest.approx(need.weights + need.state, rel=0.01)


def test_load_gives_the_same_figure_when_the_model_cannot_fit(tmp_path):
    path = write_random_model(
        tmp_path / "m.gguf", ModelShape("llama", 16, 32, 32, 64, 64, 128, 260)
    )
    need = inspect(path, 2**24).need
    assert str(need).startswith("8,192.0")
    with trueno.open_device("cpu") as device:
        with pytest.raises(OutOfMemoryError, match=re.escape(str(need))):
            trueno.llm.load(path, device, context=2**24)
        assert device.stats.bytes_in_use == 0


def test_a_model_that_does_not_fit_this_machine_will_not_run(cli, tiny, monkeypatch):
    monkeypatch.setenv("TRUENO_MEMORY_LIMIT", "1 GiB")
    done = cli("inspect", tiny, "--context", 4_000_000, "--backend", "cpu")
    assert done.status == 1 and "it will not fit here" in done.out and "will run" not in done.out
    assert cli("inspect", tiny, "--context", 4000, "--backend", "cpu").status == 0


def test_a_checkpoint_on_the_hub_is_judged_by_its_settings(cli, hub):  # noqa: F811
    save_model(hub.published, hidden_size=256, tie_word_embeddings=True)
    remote, local = (inspect(source, quantize="q4_k_m") for source in ("acme/model", "published"))
    assert remote.need == local.need
    assert not [name for name in hub.requests if name.endswith(".safetensors")]


def test_all_reasons_are_given_for_a_checkpoint(cli, tmp_path):
    save_model(tmp_path)
    changes = {"hidden_act": "relu", "quantization_config": {"quant_method": "awq"}}
    edit_json(tmp_path / "config.json", rope_scaling={"type": "dynamic"}, **changes)
    edit_json(tmp_path / "tokenizer.json", normalizer={"type": "Nmt"})
    done = cli("inspect", tmp_path)
    reasons = [line for line in done.out.splitlines() if line.startswith("- ")]
    assert done.status == 1
    for reason, cause in zip(reasons, ["'awq'", "'relu'", "'dynamic'", "'Nmt'"], strict=True):
        assert cause in reason


def test_all_reasons_are_given_for_a_gguf_file(cli, tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "m.gguf", "mamba")
    writer.add_tokenizer_model("rwkv")
    writer.add_token_list(list("abcd"))
    kind = gguf.GGMLQuantizationType.Q8_K
    writer.add_tensor("token_embd.weight", np.zeros((4, 292), np.uint8), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    done = cli("inspect", tmp_path / "m.gguf")
    assert done.status == 1
    assert re.search(r"will not run:\n- .*Q8_K.*\n- .*'mamba'.*\n- .*'rwkv'", done.out)


def test_only_the_header_of_a_gguf_on_the_hub_is_read(hub, monkeypatch):  # noqa: F811
    path = write_random_model(hub.published / "m-Q4_K_M.gguf")

    class Remote(io.BytesIO):
        size, positions = path.stat().st_size, []

        def close(self):
            self.positions.append(self.tell())

    def open_remote(self, address):
        assert address == f"acme/model@{hub.revision}/{path.name}"
        return Remote(path.read_bytes())

    monkeypatch.setattr(huggingface_hub.HfFileSystem, "open", open_remote)
    monkeypatch.setattr(hub_module, "_FIRST_READ_BYTES", 1000)
    assert inspect("acme/model:Q4_K_M").need == inspect(path).need
    assert hub.requests == ["acme/model"]
    assert 1000 < Remote.positions[0] < 2 * gguf.GGUFReader(path).data_offset


def test_the_placement_is_shown_and_is_the_one_that_run_takes(cli, tmp_path):
    shape = ModelShape("llama", 12, 256, 512, 4, 2, 64, 512)
    path = write_random_model(tmp_path / "m.gguf", shape, dtype="f32")
    flags = ["--device", "CPU:native, cpu", "--memory-limit", "24MiB", "--context", 64]
    shown, ran = (
        cli("inspect", path, *flags),
        cli("run", path, "-p", "a", "--max-tokens", 2, *flags),
    )
    assert (shown.status, ran.status) == (0, 0), ran.err
    (line,) = [line for line in ran.err.splitlines() if line.startswith("Placed")]
    holdings = re.findall(r"layers \d+-11, the output|the embedding, layers 0-\d+", line)
    assert len(holdings) == 2 and all(held in shown.out for held in holdings)
    assert "'gpu' is not one of wgpu, cuda, cpu" in cli("run", path, "--device", "gpu,cpu").err
    assert "takes the place of --backend" in cli("inspect", path, *flags, "--backend", "cpu").err
