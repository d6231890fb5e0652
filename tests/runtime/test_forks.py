"""A process may fork at any time, and a backend's package may be broken."""

import subprocess
import sys

import pytest

from trueno.llm.synthetic import write_random_model


def printed_by(code):
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks by default")
def test_a_child_that_is_forked_while_a_thread_compiles_can_open_a_device():
    code = """
import itertools, os, signal, threading, numpy as np, trueno
os.environ["TRUENO_BACKEND"] = "cpu"
started = threading.Event()

def compile_for_ever():
    for n in itertools.count(2):
        trueno.jit(lambda x: np.tanh(x).reshape(n, -1).sum(0))(np.ones(3 * n, np.float32))
        started.set()

threading.Thread(target=compile_for_ever, daemon=True).start()
started.wait()
for _ in range(3):
    if (child := os.fork()) == 0:
        signal.alarm(60)
        with trueno.open_device() as device:
            own = trueno.jit(lambda x: x * 2, device=device)(np.float32([1]))
        print(own + trueno.jit(lambda x: x + 1)(np.float32([4])), flush=True)
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
os._exit(0)
"""
    assert printed_by(code) == ["[7.]"] * 3


@pytest.mark.parametrize("error", ["ImportError", "OSError", "RuntimeError"])
def test_a_backend_whose_package_does_not_import_is_listed_as_unavailable(error, tmp_path):
    for package in ("wgpu", "cupy", "llvmlite"):
        (tmp_path / f"{package}.py").write_text(f"raise {error}('{package} is broken')")
    code = f"""
import sys, warnings
sys.path.insert(0, {str(tmp_path)!r})
import trueno
found = trueno.list_devices()
print([info.name for info in found], trueno.open_device().info.name)
print(*found.unavailable.values(), sep="\\n")
"""
    devices, cuda, wgpu = printed_by(code)
    assert devices == "['NumPy'] NumPy"
    assert "cupy is broken" in cuda and "wgpu is broken" in wgpu


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks by default")
def test_a_model_in_a_forked_child_says_so_even_if_it_was_generating(tmp_path):
    code = f"""
import os, signal, trueno
model = trueno.llm.load({str(write_random_model(tmp_path / "m.gguf"))!r}, trueno.open_device("cpu"))
pieces = model.stream_sync("a", max_tokens=3000, ignore_eos=True)
next(pieces)
if (child := os.fork()) == 0:
    signal.alarm(60)
    try:
        model.generate_sync("b")
    except trueno.TruenoError as error:
        print(type(error).__name__, error, flush=True)
    model.close()
    os._exit(0)
assert os.waitpid(child, 0)[1] == 0
pieces.close()
print(len(model.generate_sync("b", max_tokens=2, ignore_eos=True).tokens))
"""
    refusal, count = printed_by(code)
    assert refusal.startswith("StateError a device does not survive fork()") and count == "2"
