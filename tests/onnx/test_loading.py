"""Models come from paths, bytes and messages. What is damaged or lacking is refused by name."""

import subprocess
import sys

import numpy as np
import onnx
import pytest

import trueno
from tests.onnx.support import model
from trueno.core.errors import (
    InvalidTypeError,
    InvalidValueError,
    MissingFileError,
    MissingPackageError,
    UnsupportedError,
)

WEIGHT = np.arange(600, dtype=np.float32).reshape(3, 200)


def linear():
    return model("(float[n,3] x) => (float[n,200] y) { y = MatMul(x, w) }", w=WEIGHT)


def assert_works(source, device):
    found = trueno.onnx.load(source, device).run_sync({"x": [[1, 0, 2]]})
    np.testing.assert_array_equal(found["y"], [WEIGHT[0] + 2 * WEIGHT[2]])


def with_external_data(folder, location="weights.bin"):
    """The weights are in weights.bin, and the model says that they are at `location`."""
    folder.mkdir(exist_ok=True)
    onnx.save(
        linear(), path := folder / "m.onnx", save_as_external_data=True, location="weights.bin"
    )
    saved = onnx.load(path, load_external_data=False)
    saved.graph.initializer[0].external_data[0].value = location
    path.write_bytes(saved.SerializeToString())
    return path


def test_every_kind_of_source(host, tmp_path):
    onnx.save(linear(), path := tmp_path / "plain.onnx")
    for source in (linear(), path.read_bytes(), path, str(path), with_external_data(tmp_path)):
        assert_works(source, host)


def test_inputs_and_outputs_are_described(host):
    network = trueno.onnx.load(linear(), host)
    assert network.inputs == (trueno.onnx.TensorInfo("x", ("n", 3), np.dtype(np.float32)),)
    assert "(x: float32[n, 3]) -> (y: float32[n, 200])" in repr(network)


def test_a_name_on_the_hub_brings_its_external_data(host, tmp_path, monkeypatch):
    with_external_data(tmp_path / "onnx")
    asked = []

    def download(repo, file):
        asked.append((repo, file))
        return tmp_path / file

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    assert_works("org/repo/onnx/m.onnx", host)
    assert asked == [("org/repo", "onnx/m.onnx"), ("org/repo", "onnx/weights.bin")]

    monkeypatch.chdir(tmp_path)
    for mistyped in ("onnx/old/m.onnx", "m.onnx", "./a/b/m.onnx"):
        with pytest.raises(MissingFileError, match="no such file"):
            trueno.onnx.load(mistyped, host)
    assert len(asked) == 2


def test_all_that_lacks_is_named_at_once(host):
    lacking = model(
        """(string[2] s, bool c, float[2] x) => (float[2] y) {
            t = StringConcat(s, s)
            u = local.Unheard(x)
            y = If(c) <then_branch = a () => (float[2] p) { p = ImageDecoder(u) },
                       else_branch = b () => (float[2] q) { q = Relu <unheard = 1> (x) }>
        }"""
    )
    with pytest.raises(UnsupportedError) as refusal:
        trueno.onnx.load(lacking, host)
    names = "ImageDecoder; Relu with the attribute unheard; StringConcat; "
    names += "local.Unheard; tensors of STRING"
    assert str(refusal.value).endswith(names)


@pytest.mark.parametrize(("opset", "message"), [(6, "Add of opset 6"), (999, "has opset 999")])
def test_an_opset_with_other_meanings_is_refused(host, opset, message):
    with pytest.raises(UnsupportedError, match=message):
        trueno.onnx.load(model("(float[2] x) => (float[2] y) { y = Add(x, x) }", opset), host)


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("y = Add(x, z)", "reads 'z' before anything makes it"),
        ("y = Add(x)", "Add node 'y' has the inputs"),
        ("y = Concat(x, x)", "needs axis as INT"),
        ('y = Softmax <axis = "last"> (x)', "needs axis as INT"),
        ("y = Cast <to = 99> (x)", "99 is no element type"),
    ],
)
def test_a_malformed_graph_is_refused_as_it_loads(host, nodes, message):
    with pytest.raises(InvalidValueError, match=message):
        trueno.onnx.load(model(f"(float[2] x) => (float[2] y) {{ {nodes} }}"), host)


def test_a_file_cut_anywhere_is_refused(host):
    made = linear()
    del made.opset_import[1]
    content = made.SerializeToString()
    for size in (*range(60), *range(60, len(content), 97), *range(len(content) - 60, len(content))):
        with pytest.raises(InvalidValueError, match="damaged, cut short or no ONNX model"):
            trueno.onnx.load(content[:size], host)


def test_changed_bytes_give_a_result_or_an_error_of_ours(host, rng):
    content = model(
        """(float[1,2,4] x) => (float[1,2,2] y) {
            c = Conv <pads = [1, 1]> (x, w)
            p = MaxPool <kernel_shape = [2], strides = [2]> (c)
            h = HardSwish(p)
            y = Reshape(h, shape)
        }""",
        w=np.ones((2, 2, 3), np.float32),
        shape=[1, 2, -1],
    ).SerializeToString()
    refused = 0
    for _ in range(600):
        changed = bytearray(content)
        changed[rng.integers(len(content))] = rng.integers(256)
        try:
            trueno.onnx.load(changed, host).run_sync({"x": np.ones((1, 2, 4))})
        except trueno.TruenoError:
            refused += 1
    assert refused > 300


@pytest.mark.parametrize(
    "location", ["../weights.bin", "..\\weights.bin", "C:/w", "", "ABSOLUTE", "link"]
)
def test_external_data_stays_inside_the_folder(host, tmp_path, location):
    (outside := tmp_path / "weights.bin").write_bytes(WEIGHT.tobytes())
    path = with_external_data(tmp_path / "model", location.replace("ABSOLUTE", str(outside)))
    (path.parent / "link").symlink_to(outside)
    with pytest.raises(InvalidValueError, match="outside the model's folder"):
        trueno.onnx.load(path, host)


def test_external_data_that_is_short_or_absent(host, tmp_path):
    path = with_external_data(tmp_path)
    with pytest.raises(InvalidValueError, match="load the model by its path"):
        trueno.onnx.load(path.read_bytes(), host)
    (tmp_path / "weights.bin").write_bytes(bytes(100))
    with pytest.raises(
        InvalidValueError, match=r"2,400 bytes from 0 on in weights\.bin, which has 100"
    ):
        trueno.onnx.load(path, host)
    (tmp_path / "weights.bin").unlink()
    with pytest.raises(MissingFileError, match=r"weights\.bin"):
        trueno.onnx.load(path, host)


def test_a_source_of_another_kind(host):
    with pytest.raises(InvalidTypeError, match="a path, bytes or a ModelProto, not int"):
        trueno.onnx.load(3, host)


def test_the_extra_is_named_and_not_imported_before_its_use(monkeypatch):
    code = "import sys, trueno; trueno.onnx.load; print({'onnx', 'ml_dtypes'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(MissingPackageError, match="onnx extra"):
        trueno.onnx.load("m.onnx")
