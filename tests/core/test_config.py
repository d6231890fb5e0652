import dataclasses
import os
import pickle
import random
import time
import tracemalloc

import numpy as np
import pytest

from trueno.core.config import Config, resolve_config
from trueno.core.errors import TruenoError

SAMPLE = """\
# Café laptop
backend = "wgpu"
adapter = "Vulkan"
require_gpu = true
activations = "f32"
fuse = false
"""
SAMPLE_CONFIG = Config("wgpu", "Vulkan", require_gpu=True, activations="f32", fuse=False)


@pytest.fixture(autouse=True)
def empty_environment(monkeypatch):
    for variable in [name for name in os.environ if name.startswith("TRUENO_")]:
        monkeypatch.delenv(variable)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "trueno.toml"


def test_defaults_are_the_documented_ones():
    defaults = ("auto", None, False, "int8", True, True, False, None, False)
    assert dataclasses.astuple(resolve_config()) == defaults


@pytest.mark.parametrize(
    ("key", "typed", "clean"),
    [
        ("backend", "CUDA", "cuda"),
        ("backend", " wgpu ", "wgpu"),
        ("activations", "F32\r", "f32"),
        ("require_gpu", "yes", True),
        ("require_gpu", " TRUE", True),
        ("require_gpu", 1, True),
        ("fuse", "off", False),
        ("graph_replay", np.False_, False),
        ("adapter", "0", 0),
        ("adapter", " 12 ", 12),
        ("adapter", np.int64(1), 1),
        ("adapter", "4090", "4090"),
        ("adapter", 4090, "4090"),
        ("adapter", " RTX 4090 ", "RTX 4090"),
    ],
)
def test_a_loosely_typed_value_reads_as_the_clean_one(key, typed, clean, monkeypatch, path):
    monkeypatch.setenv(f"TRUENO_{key.upper()}", str(typed))
    path.write_text(f'{key.upper()} = "{str(typed).rstrip()}"')
    for config in (Config(**{key: typed}), resolve_config(), Config.from_file(path)):
        assert repr(getattr(config, key)) == repr(clean)


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_file_reads_the_same_however_it_was_saved(encoding, newline, path):
    path.write_text(SAMPLE, encoding=encoding, newline=newline)
    assert Config.from_file(path) == SAMPLE_CONFIG


def test_an_argument_beats_a_variable_which_beats_the_file(monkeypatch, path):
    path.write_text(SAMPLE)
    monkeypatch.setenv("TRUENO_CONFIG", str(path))
    assert resolve_config() == SAMPLE_CONFIG
    monkeypatch.setenv("TRUENO_BACKEND", "cuda")
    assert resolve_config(backend=None).backend == "cuda"
    assert resolve_config("cpu") == dataclasses.replace(SAMPLE_CONFIG, backend="cpu")
    assert resolve_config(Config("cpu"), backend="auto").backend == "auto"
    assert resolve_config(adapter="").adapter is None


def test_a_config_beats_variables_only_in_the_fields_it_was_given(monkeypatch):
    monkeypatch.setenv("TRUENO_BACKEND", "cpu")
    monkeypatch.setenv("TRUENO_FUSE", "no")
    config = Config(fuse=True)
    for same in (config, pickle.loads(pickle.dumps(config))):
        assert resolve_config(same) == Config("cpu", fuse=True)


def test_empty_variables_and_those_that_are_not_settings_change_nothing(monkeypatch):
    monkeypatch.setenv("TRUENO_BACKEND", "")
    monkeypatch.setenv("TRUENO_CACHE", "somewhere")
    monkeypatch.setenv("TRUENO_TEST_CACHE", "elsewhere")
    assert resolve_config() == Config()


def test_a_config_is_frozen_and_hashable():
    assert {Config("CPU"), Config("cpu")} == {Config("cpu")}
    with pytest.raises(dataclasses.FrozenInstanceError):
        Config().backend = "cpu"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"backend": "metal"}, "auto, wgpu, cuda, cpu, not 'metal'"),
        ({"backend": 3}, "auto, wgpu, cuda, cpu, not 3"),
        ({"activations": "f16"}, "int8, f32, not 'f16'"),
        ({"fuse": "maybe"}, "fuse must be true.* or false.*, not 'maybe'"),
        ({"fuse": 2}, "not 2"),
        ({"adapter": -1}, "index from 0.*not -1"),
        ({"adapter": "-1"}, "index from 0.*not '-1'"),
        ({"adapter": True}, "not True"),
        ({"adapter": 1.5}, "not 1.5"),
        ({"bakend": "cpu"}, "'bakend'.* backend, adapter, require_gpu"),
    ],
)
@pytest.mark.parametrize("make", [Config, resolve_config])
def test_a_bad_setting_is_named_beside_the_valid_ones(make, settings, message):
    with pytest.raises(ValueError, match=message) as caught:
        make(**settings)
    assert isinstance(caught.value, TruenoError)


@pytest.mark.parametrize(
    ("variable", "message"),
    [("TRUENO_BACKEND", "TRUENO_BACKEND must be"), ("TRUENO_BAKEND", "BAKEND.*TRUENO_BACKEND")],
)
def test_a_bad_variable_is_named(variable, message, monkeypatch):
    monkeypatch.setenv(variable, "metal")
    with pytest.raises(TruenoError, match=message):
        resolve_config()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        pytest.param("fuse = true\nbackend = wgpu", "not valid TOML.*line 2", id="unquoted"),
        pytest.param("[device]\nfuse = true", "unknown setting 'device'", id="table"),
        pytest.param("fuse = true\nFUSE = false", "fuse is set twice", id="twice"),
        pytest.param("fuse = " + "[" * 5000, "nested too deeply", id="arrays"),
        pytest.param("a." * 5000 + "a = 1", "nested too deeply", id="keys"),
        pytest.param("adapter = 0x" + "f" * 5000, "huge number", id="number"),
        pytest.param("#" * 100_000, "too large", id="size"),
    ],
)
def test_a_bad_file_is_named_with_the_cause(content, message, path):
    path.write_text(content)
    with pytest.raises(TruenoError, match=rf"trueno\.toml: .*{message}"):
        Config.from_file(path)


def test_a_missing_file_is_an_error_not_the_defaults(monkeypatch, path):
    monkeypatch.setenv("TRUENO_CONFIG", str(path))
    with pytest.raises(FileNotFoundError, match=r"trueno\.toml") as caught:
        resolve_config()
    assert isinstance(caught.value, TruenoError)


def damaged(content: bytes, rng: random.Random) -> bytes:
    pieces = b"[ ] {a= } \" ''' = a. \\u \\ud800 \n \0 \xff\xfe 9 0x -1 nan 1979-05-27 #".split(
        b" "
    )
    for _ in range(rng.randint(1, 4)):
        at = rng.choice([rng.randrange(len(content) + 1), content.find(b"= ") + 2])
        piece = rng.choice([rng.choice(pieces), rng.randbytes(1), b""])
        repeats = rng.choices([1, 3, 200, 5000], [80, 15, 4, 1])[0]
        content = content[:at] + piece * repeats + content[at + rng.choice([0, 1, 6]) :]
    return content


@pytest.mark.parametrize("cases", [1500, pytest.param(100_000, marks=pytest.mark.slow)])
def test_a_damaged_file_loads_or_raises_one_line_in_bounded_time_and_memory(cases, path):
    rng = random.Random(cases)
    refused = 0
    tracemalloc.start()
    try:
        for _ in range(cases):
            path.write_bytes(damaged(SAMPLE.encode(), rng))
            start = time.process_time()
            try:
                Config.from_file(path)
            except TruenoError as error:
                refused += 1
                assert "\n" not in str(error)
            assert time.process_time() - start < 5
        assert tracemalloc.get_traced_memory()[1] < 20e6
    finally:
        tracemalloc.stop()
    assert 0 < refused < cases
