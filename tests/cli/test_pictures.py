import io
import sys

import pytest

from tests.cli.support import ON_CPU, library_answer
from tests.llm.towers import SeeingCheckpoint, asking, picture

CAT, DOG = picture(90, 150), picture(60, 40)


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    return SeeingCheckpoint.of(tmp_path_factory.mktemp("seeing"), "qwen3_vl")


@pytest.fixture(autouse=True)
def pictures(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    CAT.save("my cat.png")
    DOG.save("dog.png")


def typed(monkeypatch, *lines):
    monkeypatch.setattr(sys, "stdin", io.StringIO("".join(f"{line}\n" for line in lines)))


def test_convert_writes_both_files_and_run_takes_pictures(cli, seeing, monkeypatch):
    assert "wrote mmproj-m.gguf" in cli("convert", seeing.folder, "m.gguf").err
    typed(monkeypatch)
    flags = ("--image", "my cat.png", "--image", "dog.png", "--max-tokens", 6, *ON_CPU)
    expected = library_answer("m.gguf", [asking(CAT, DOG, "What?")], max_tokens=6)
    assert cli("run", "m.gguf", "What?", *flags)[:2] == (0, expected)
    missing = cli("run", "m.gguf", "What?", "--image", "bird.png")
    assert missing.status and "bird.png" in missing.err


def test_a_chat_keeps_its_pictures_in_later_turns_and_in_its_file(cli, seeing, monkeypatch):
    path, flags = seeing.converted(), ("--max-tokens", 6, *ON_CPU)
    turns = [asking(CAT, "One")]
    turns.append({"role": "assistant", "content": library_answer(path, turns, max_tokens=6)})
    second = library_answer(path, [*turns, asking("Two")], max_tokens=6)
    typed(monkeypatch, f"/image {path}", "/image 'my cat.png'", "One", "/save chat.json")
    done = cli("chat", path, *flags)
    assert done.out == f"{turns[1]['content']}\n" and "not a PNG" in done.err
    typed(monkeypatch, "/load chat.json", "Two")
    assert cli("chat", path, *flags).out == f"{second}\n"


def test_rm_removes_a_converted_tower_too(cli, seeing, tmp_path):
    assert cli("pull", seeing.folder, "--name", "eye").status == 0
    assert len(list((tmp_path / "cache/models").glob("*.gguf"))) == 2
    assert cli("rm", "eye").status == 0
    assert not list((tmp_path / "cache/models").glob("*.[gj]*"))
