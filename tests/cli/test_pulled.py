"""`pull`, `list` and `rm`, and the short names that they manage."""

import shutil

import huggingface_hub
import pytest

import trueno
from tests.cli.support import ON_CPU, library_answer, user
from tests.llm.checkpoints import edit_json, save_model
from tests.llm.test_sources import hub  # noqa: F401
from trueno.llm.files.pulled import all_pulled, find_pulled


@pytest.fixture
def published(hub, tiny, monkeypatch):  # noqa: F811
    """acme/model, with a GGUF file in two types."""
    for kind in ("Q4_K_M", "Q8_0"):
        shutil.copy(tiny, hub.published / f"model-{kind}.gguf")
    monkeypatch.setattr(
        huggingface_hub, "try_to_load_from_cache", lambda _, name, **__: str(hub.published / name)
    )
    return hub


def test_a_pulled_model_runs_by_its_short_name_without_the_hub(cli, published, tiny):
    assert cli("pull", "acme/model:Q4_K_M")[:2] == (0, "model\n")
    published.requests.clear()
    answer = library_answer(tiny, [user("Hi")], max_tokens=4)
    assert cli("run", "Model", "-p", "Hi", "--max-tokens", 4, *ON_CPU).out == answer
    assert library_answer("model", [user("Hi")], max_tokens=4) == answer
    assert cli("inspect", "model").status == 0 and not published.requests
    row = cli("list").out.splitlines()[1].split()
    assert (row[:3], row[-1]) == (["model", "generator", "q4_k"], "acme/model:Q4_K_M")


def test_a_name_is_never_taken_from_another_model(cli, published, tiny):
    pulled = [cli("pull", f"acme/model:{kind}").out for kind in ("Q4_K_M", "Q8_0", "Q4_K_M")]
    assert pulled == ["model\n", "model:q4_k\n", "model\n"]
    assert "is another model" in cli("pull", tiny, "--name", "MODEL").err
    assert "cannot name a model" in cli("pull", tiny, "--name", "../x").err
    assert cli("pull", "model").out == "model\n" and len(all_pulled()) == 2


def test_rm_deletes_a_download_once_no_other_name_needs_it(cli, published):
    for name in ("a", "b"):
        cli("pull", "acme/model:Q8_0", "--name", name)
    file = find_pulled("a").path
    assert cli("rm", "a", "c").status == 1 and len(all_pulled()) == 2
    assert "stays for b" in cli("rm", "a").err and file.exists()
    assert "freed" in cli("rm", "acme/model:Q8_0").err and not file.exists()
    assert cli("list").out == ""


def test_rm_deletes_a_conversion_but_never_the_users_own_files(cli, tiny, tmp_path):
    save_model(folder := tmp_path / "My Model")
    assert cli("pull", folder, "--quantize", "q8_0").out == "my-model\n"
    assert cli("pull", tiny).out == "tiny\n"
    assert cli("rm", "my-model", "tiny").status == 0
    assert tiny.exists() and (folder / "model.safetensors").exists()
    assert not list((tmp_path / "cache/models").iterdir())


def test_a_model_that_will_not_run_is_not_downloaded(cli, hub):  # noqa: F811
    save_model(hub.published)
    edit_json(hub.published / "config.json", hidden_act="relu")
    done = cli("pull", "acme/model")
    assert done.status == 1 and "relu" in done.err and not all_pulled()
    assert not [name for name in hub.requests if name.endswith(".safetensors")]


def test_a_lost_file_or_a_damaged_record_says_to_pull_again(cli, published, tmp_path):
    cli("pull", "acme/model:Q8_0")
    find_pulled("model").path.unlink()
    assert "missing" in cli("list").out
    with pytest.raises(trueno.TruenoError, match="trueno pull model"):
        trueno.llm.load("model")
    assert cli("pull", "model").status == 0 and find_pulled("model").path.exists()
    (tmp_path / "cache/pulled/model.json").write_text("{")
    assert "is damaged" in cli("list").err
    assert cli("pull", "acme/model:Q8_0").out == "model\n"
