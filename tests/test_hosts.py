"""What differs between Linux, macOS and Windows. `test_platforms.py` also runs this under Wine,
where there is no conftest and no plugin."""

import _thread
import mmap
import multiprocessing
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest

import trueno
from tests.support import targets
from trueno.backends.cpu.reference import NumpyDriver
from trueno.core.files import atomic_path
from trueno.core.host import host_memory_bytes
from trueno.llm.synthetic import write_random_model

TEXT = "naïve 日本語 🦙"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("hosts") / "Zoë's 模型 folder"
    path.mkdir()
    return path


@pytest.fixture(scope="module")
def model(folder):
    return write_random_model(folder / "tiny é.gguf")


def write(path, content):
    with atomic_path(path) as partial:
        partial.write_bytes(content)


def softmax(x, backend):
    with trueno.open_device(backend) as device:
        batch = trueno.GpuCommandBatch(device)
        y = batch.softmax(batch.upload(x))
        batch.execute_sync()
        return batch.read_sync(y)


def test_a_tensor_larger_than_the_hosts_memory_is_refused():
    assert 2**30 < host_memory_bytes() < 2**44
    g = trueno.ComputeGraph()
    g.output("y", g.relu(g.input("x", (host_memory_bytes() // 2**20, 2**20))))
    with trueno.open_device("cpu") as device, pytest.raises(MemoryError):
        device.compile(g)


def test_the_cpu_runs_native_code():
    with trueno.open_device("cpu") as device:
        assert device.info.name.startswith("native")


def test_any_text_passes_through_pipes_and_paths(model, folder):
    with trueno.open_device("cpu") as device, trueno.llm.load(model, device) as loaded:
        expected = loaded.generate_sync([{"role": "user", "content": TEXT}], max_tokens=24).text
    assert not expected.isascii()
    # Windows gives pipes a code page by itself. These variables make Linux and macOS do likewise.
    legacy = {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    done = subprocess.run(
        [sys.executable, "-m", "trueno", "chat", model, "--backend=cpu", "--max-tokens=24"],
        input=f"{TEXT}\n".encode(),
        capture_output=True,
        env=os.environ | legacy | {"TRUENO_CACHE": str(folder)},
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.decode().splitlines() == f"{expected}\n".splitlines()


def test_a_mapped_file_is_replaced_or_kept_whole(tmp_path):
    path = tmp_path / "model"
    write(path, b"old")
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapped:
        write(path, b"old")
        if os.name == "nt":
            with pytest.raises(trueno.TruenoError, match="in use; close the models"):
                write(path, b"new")
        assert mapped[:] == path.read_bytes() == b"old"
    assert os.listdir(tmp_path) == ["model"]


def test_a_file_that_is_open_for_a_moment_is_replaced(tmp_path):
    path = tmp_path / "tuning"
    write(path, b"old")
    with path.open("rb") as reader:
        threading.Timer(0.02, reader.close).start()
        write(path, b"new")
    assert path.read_bytes() == b"new"


def test_a_closed_models_file_can_be_replaced(tmp_path):
    path = write_random_model(tmp_path / "m.gguf")
    with trueno.open_device("cpu") as device:
        with trueno.llm.load(path, device) as first:
            before = first.logits_sync([1, 2])
        with trueno.llm.load(write_random_model(path, seed=1), device) as second:
            assert not np.allclose(second.logits_sync([1, 2]), before)


@pytest.mark.parametrize("waiting_for", ["a batch", "a model"])
def test_ctrl_c_ends_a_wait_for_the_device(model, monkeypatch, waiting_for):
    """`interrupt_main` wakes no thread that waits for a lock, which is how Windows behaves."""
    released, submit = threading.Event(), NumpyDriver.submit

    def stuck(*arguments, **options):
        monkeypatch.undo()
        time.sleep(0.3)
        _thread.interrupt_main()
        timed_out.append(not released.wait(20))
        return submit(*arguments, **options)

    with trueno.open_device("cpu") as device, trueno.llm.load(model, device) as loaded:
        batch, timed_out = trueno.GpuCommandBatch(device), []
        batch.relu(batch.upload([1, -2]))
        monkeypatch.setattr(NumpyDriver, "submit", stuck)
        with pytest.raises(KeyboardInterrupt):
            batch.execute_sync() if waiting_for == "a batch" else loaded.generate_sync("a")
        released.set()
        assert len(loaded.generate_sync("a", max_tokens=2, ignore_eos=True).tokens) == 2
    assert timed_out == [False]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_gpu_works_in_a_spawned_process_and_errors_come_back():
    x = np.random.default_rng(0).standard_normal((3, 70)).astype(np.float32)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        found = pool.submit(softmax, x, targets.a_gpu_backend()).result()
        with pytest.raises(trueno.TruenoError, match="Voodoo"):
            pool.submit(softmax, x, "Voodoo").result()
    np.testing.assert_allclose(found, np.exp(x) / np.exp(x).sum(1, keepdims=True), rtol=1e-5)
