import math
import re
import runpy
import wave
from pathlib import Path

import numpy as np
import onnx
import pytest
from huggingface_hub import hf_hub_download

from tests.onnx.real import oracle, real_network
from tests.support import CACHE

EXAMPLES = Path(__file__).parent.parent / "examples"
everywhere = pytest.mark.parametrize("backend", ["cpu", "wgpu", "cuda"])


@pytest.fixture
def run(capsys, monkeypatch):
    def run_example(name, backend, *arguments):
        monkeypatch.setenv("TRUENO_BACKEND", backend)
        monkeypatch.setattr("sys.argv", [name, *arguments])
        monkeypatch.setattr("trueno.backends.selection._default_devices", {})
        runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
        return capsys.readouterr().out

    return run_example


@everywhere
def test_first_batch(run, backend):
    assert run("first_batch", backend) == "[2.5 4.5 0.5 8.5]\n[10.5 12.5 14.5 16.5]\n"


def test_every_backend(run):
    found = re.findall(
        r"\((\w+)[^(]*\): (\d) launches, norm ([\d.]+)", run("every_backend", "auto")
    )
    assert {row[:2] for row in found} == {("cuda", "1"), ("wgpu", "1"), ("cpu", "2"), ("cpu", "4")}
    assert [float(row[2]) for row in found] == pytest.approx(
        [float(found[-1][2])] * len(found), 0.01
    )


@everywhere
def test_numpy_function(run, backend):
    ours, numpys = map(float, re.findall(r"\d+\.\d+", run("numpy_function", backend)))
    assert ours == pytest.approx(numpys, abs=0.01) and 40 < ours < 60


@everywhere
def test_custom_kernel(run, backend):
    expected = sum(x + math.sin(2 * x) ** 2 / 2 for x in (0.5, 1))
    assert run("custom_kernel", backend) == f"{expected:.4f} in 3 launches\n"


@everywhere
def test_replace_mul_mat(run, backend):
    printed = run("replace_mul_mat", backend)
    assert printed.startswith("[[ 3. 12.]]\n2 launches")
    assert "naive_mul_mat" in printed


def test_embeddings_find_the_closest_document(run, monkeypatch):
    monkeypatch.setenv("TRUENO_CACHE", str(CACHE / "trueno"))
    assert "Llamas" in run("embeddings", "cpu", "South American wildlife").splitlines()[0]


def test_onnx_model(run):
    same, alike, other = (float(line[:4]) for line in run("onnx_model", "cpu").splitlines()[-3:])
    assert same == 1 and alike > 0.6 > other


@pytest.mark.filterwarnings("ignore")
def test_torch_module(run):
    assert re.search(
        r"\(5, 10\) in [34] launches; as in PyTorch: True", run("torch_module", "wgpu")
    )


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_transcribe_hears_what_onnx_runtime_hears(run, tmp_path, monkeypatch):
    # "Hello world" in Piper's phonemes, with its padding after each.
    phonemes = [1, 20, 59, 24, 120, 27, 100, 3, 35, 120, 62, 122, 24, 17, 10]
    ids = np.array([[*(n for phoneme in phonemes for n in (phoneme, 0)), 2]])
    inputs = {"input": ids, "input_lengths": np.array([ids.size]), "scales": np.float32([0, 1, 0])}
    (sound,) = oracle(real_network("piper"))(inputs).values()
    with wave.open(str(tmp_path / "speech.wav"), "wb") as file:
        file.setparams((1, 2, 22_050, 0, "NONE", ""))
        file.writeframes((sound / abs(sound).max() * 20_000).astype("<i2").tobytes())
    printed = run("transcribe", "cpu", str(tmp_path / "speech.wav"))
    assert "world" in printed.lower()

    class Peer:
        def __init__(self, name):
            path = hf_hub_download(*name.replace("/onnx", " onnx").split())
            self._run, self.outputs = oracle(path), onnx.load(path).graph.output

        def run_sync(self, inputs, on_device):
            return self._run({name: np.asarray(x) for name, x in inputs.items()})

    monkeypatch.setattr("trueno.onnx.load", Peer)
    assert run("transcribe", "cpu", str(tmp_path / "speech.wav")) == printed
