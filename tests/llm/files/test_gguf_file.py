"""The GGUF parser reads what others write, and names what is wrong with everything else."""

import gc
import random
import struct
import time
import tracemalloc
from contextlib import contextmanager
from dataclasses import replace

import gguf
import numpy as np
import psutil
import pytest

from tests.support import llama_cpp
from tests.support.models import real_model
from trueno.core.errors import FileAccessError, InvalidValueError, MissingFileError, TruenoError
from trueno.llm.files.gguf_file import GgufFile
from trueno.llm.models.network import read_network
from trueno.llm.synthetic import SHAPES, ModelShape, write_random_model

Kind = gguf.GGUFValueType


def string(text):
    return struct.pack("<Q", len(text)) + text.encode()


def key(name, kind, codes, *values):
    return string(name) + struct.pack(f"<I{codes}", kind, *values)


def tensor(name, sizes=(8,), kind=0, offset=0):
    return string(name) + struct.pack(f"<I{len(sizes)}QIQ", len(sizes), *sizes, kind, offset)


def file_of(keys=(), tensors=(), version=3, counts=None):
    counts = counts or (len(tensors), len(keys))
    start = b"GGUF" + struct.pack("<IQQ", version, *counts)
    return (start + b"".join([*keys, *tensors])).ljust(512, b"\0")


@contextmanager
def within(seconds, megabytes):
    gc.disable()  # A collection of what other tests left can take seconds.
    tracemalloc.start()
    start = time.thread_time()
    try:
        yield
        assert time.thread_time() - start < seconds
        assert tracemalloc.get_traced_memory()[1] < megabytes * 1e6
    finally:
        tracemalloc.stop()
        gc.enable()


def assert_same_tensors(file, reader):
    assert file.tensors.keys() == {expected.name for expected in reader.tensors}
    for expected in reader.tensors:
        found = file.tensors[expected.name]
        assert found.dtype == expected.tensor_type.name.lower()
        assert found.shape == tuple(reversed(expected.shape))
        assert found.data.tobytes() == expected.data.tobytes()


def test_every_value_type_comes_back_as_plain_python(tmp_path):
    values = {
        Kind.UINT8: 255,
        Kind.INT8: -128,
        Kind.UINT16: 65535,
        Kind.INT16: -2,
        Kind.UINT32: 2**32 - 1,
        Kind.INT32: -3,
        Kind.UINT64: 2**64 - 1,
        Kind.INT64: -(2**63),
        Kind.FLOAT32: 0.25,
        Kind.FLOAT64: 0.1,
        Kind.BOOL: True,
        Kind.STRING: "\n🦙",
    }
    writer = gguf.GGUFWriter(tmp_path / "m.gguf", "llama")
    writer.add_custom_alignment(256)
    for kind, value in values.items():
        writer.add_key_value(kind.name, value, kind)
        writer.add_key_value(f"{kind.name}s", [value, value], Kind.ARRAY, kind)
    writer.add_tensor("a", np.arange(30, dtype=np.float16).reshape(2, 3, 5))
    writer.add_tensor("b", np.arange(7, dtype=np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()

    file = GgufFile.open(tmp_path / "m.gguf")
    for kind, value in values.items():
        assert repr(file.metadata[kind.name]) == repr(value)
        assert repr(file.metadata[f"{kind.name}s"]) == repr([value, value])
    assert_same_tensors(file, gguf.GGUFReader(file.path))


def test_a_file_from_llama_cpp_reads_as_the_gguf_package_reads_it():
    path = real_model("smol-q4_k_m")
    file, reader = GgufFile.open(path), gguf.GGUFReader(path)
    assert_same_tensors(file, reader)
    fields = {name: field for name, field in reader.fields.items() if not name.startswith("GGUF.")}
    assert file.metadata == {name: field.contents() for name, field in fields.items()}


def test_a_large_vocabulary_opens_quickly(tmp_path):
    shape = replace(SHAPES["tiny"], vocab_size=151_936)
    path = write_random_model(tmp_path / "m.gguf", shape, tied=True)
    start = time.process_time()
    assert len(GgufFile.open(path).metadata["tokenizer.ggml.tokens"]) == 151_936
    assert time.thread_time() - start < 1


def test_releasing_a_tensor_frees_its_memory_and_keeps_its_values():
    file = GgufFile.open(real_model("smol-q4_k_m"))
    data = file.tensors["token_embd.weight"].data
    total, before = data.sum(), psutil.Process().memory_info().rss
    file.release("token_embd.weight")
    if psutil.LINUX:
        assert before - psutil.Process().memory_info().rss > 0.9 * data.nbytes
    assert data.sum() == total
    with pytest.raises(InvalidValueError, match="no tensor 'nothing'"):
        file.release("nothing")


BAD_FILES = {
    "empty": b"",
    "HTML page": b"\n<!DOCTYPE html><html><body>Not found</body></html>",
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n",
    "safetensors": struct.pack("<Q", 9) + b'{"a": {}}',
    "starts with b'PK": b"PK\3\4" + bytes(100),
    "cut short": file_of()[:20],
    "version 1": file_of(version=1),
    "big-endian": file_of(version=3 << 24),
    "1,099,511,627,776 tensors": file_of(counts=(2**40, 0)),
    "1,099,511,627,776 metadata keys": file_of(counts=(0, 2**40)),
    "1,099,511,627,776 items": file_of([key("k", Kind.ARRAY, "IQ", Kind.UINT8, 2**40)]),
    "header runs to 4,000,049": file_of([key("k", Kind.ARRAY, "IQ", Kind.INT32, 10**6)]),
    "header runs to 513": file_of([key("k", Kind.ARRAY, "IQ", Kind.STRING, 10**6)]),
    "header runs to 1,099,511": file_of([key("k", Kind.STRING, "Q", 2**40)]),
    "nested arrays": file_of([key("k", Kind.ARRAY, "IQ", Kind.ARRAY, 1)]),
    "value type 99": file_of([key("k", 99, "")]),
    "key 'k' appears twice": file_of([key("k", Kind.UINT8, "B", 1)] * 2),
    "alignment is 0": file_of([key("general.alignment", Kind.UINT32, "I", 0)]),
    "alignment is 24": file_of([key("general.alignment", Kind.UINT32, "I", 24)]),
    "'a' appears twice": file_of(tensors=[tensor("a"), tensor("a", offset=32)]),
    "'a' and 'b' overlap": file_of(tensors=[tensor("a", (9,)), tensor("b", offset=32)]),
    "'a' is misaligned": file_of(tensors=[tensor("a", offset=4)]),
    "cut short.*'a' ends at": file_of(tensors=[tensor("a", (2**40, 2**40))]),
    "5 dimensions": file_of(tensors=[tensor("a", (1,) * 5)]),
    r"shape \(1099511627776, 0\)": file_of(tensors=[tensor("a", (0, 2**40))]),
    "whole q4_k blocks": file_of(tensors=[tensor("a", (32,), gguf.GGMLQuantizationType.Q4_K)]),
    "format Q8_K": file_of(tensors=[tensor("a", (256,), gguf.GGMLQuantizationType.Q8_K)]),
    "format 999": file_of(tensors=[tensor("a", kind=999)]),
}


@pytest.mark.parametrize("cause", BAD_FILES)
def test_a_bad_file_is_refused_at_once_with_its_cause(tmp_path, cause):
    path = tmp_path / "m.gguf"
    path.write_bytes(BAD_FILES[cause])
    with within(seconds=1, megabytes=1), pytest.raises(InvalidValueError) as caught:
        GgufFile.open(path)
    caught.match(f"m.gguf: .*{cause}")


def test_a_path_that_is_no_file_says_so(tmp_path):
    with pytest.raises(MissingFileError, match=r"absent\.gguf"):
        GgufFile.open(tmp_path / "absent.gguf")
    with pytest.raises(FileAccessError, match="not a regular file"):
        GgufFile.open(tmp_path)


@pytest.fixture
def parts(tmp_path):
    whole = write_random_model(tmp_path / "whole.gguf")
    llama_cpp.run("llama-gguf-split", "--split-max-tensors", 8, whole, tmp_path / "part")
    return sorted(tmp_path.glob("part-*-of-00003.gguf"))


def test_any_part_opens_the_whole_of_a_split_model(tmp_path, parts):
    assert len(parts) == 3
    whole = GgufFile.open(tmp_path / "whole.gguf")
    for part in parts:
        file = GgufFile.open(part)
        assert_same_tensors(file, gguf.GGUFReader(whole.path))
        assert read_network(file).states == read_network(whole).states


def test_a_missing_swapped_or_renamed_part_is_named(tmp_path, parts):
    parts[2].replace(parts[1])
    with pytest.raises(InvalidValueError, match=r"00002-of-00003\.gguf is not part 2 of 3"):
        GgufFile.open(parts[0])
    parts[1].unlink()
    with pytest.raises(MissingFileError, match="00002-of-00003"):
        GgufFile.open(parts[0])
    with pytest.raises(InvalidValueError, match="one of 3 parts"):
        GgufFile.open(parts[0].rename(tmp_path / "renamed.gguf"))


def mutate(rng, content, header_size):
    extremes = [0, 1, 2, 8, 9, 255, 2**31, 2**32 - 1, 0x7F800000, 0x7FC00000, 2**40, 2**64 - 1]
    for _ in range(rng.choice([1, 1, 1, 2, 4])):
        at = rng.randrange(header_size)
        match rng.randrange(8):
            case 0:
                del content[rng.randrange(len(content) + 1) :]
            case 1:
                content[at : at + rng.randrange(9)] = rng.randbytes(rng.randrange(9))
            case 2 | 3:
                size = rng.choice([1, 4, 8])
                content[at : at + size] = rng.choice(extremes).to_bytes(8, "little")[:size]
            case _:
                # Changing the type or value after a key gets past the parser more often.
                if (name := content.find(b"llama.", at)) > 8:
                    at = name + content[name - 8] + rng.choice([0, 4, 4, 4])
                    value = rng.choice([*extremes, rng.randrange(13), rng.getrandbits(32)])
                    content[at : at + 4] = value.to_bytes(8, "little")[:4]
    return content


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("cases", [2000, pytest.param(100_000, marks=pytest.mark.slow)])
def test_damaged_files_raise_only_trueno_errors(tmp_path, cases):
    path = tmp_path / "m.gguf"
    metadata = {
        **{f"tokenizer.ggml.{name}": None for name in ("token_type", "merges")},
        "tokenizer.ggml.tokens": ["a", "b"],
        "llama.rope.scaling.type": "yarn",
        "llama.rope.scaling.factor": 4.0,
        "llama.rope.scaling.original_context_length": 64,
    }
    shape = ModelShape("llama", 1, 32, 32, 2, 1, 16, 260)
    write_random_model(path, shape, dtype="q4_0", tied=True, rope_freqs=True, metadata=metadata)
    original, header_size = path.read_bytes(), gguf.GGUFReader(path).data_offset

    rng, accepted = random.Random(cases), 0
    for _ in range(cases):
        path.unlink()
        path.write_bytes(mutate(rng, bytearray(original), header_size))
        with within(seconds=1, megabytes=5):
            try:
                rotary = read_network(GgufFile.open(path)).states[0].rotary
            except TruenoError as error:
                assert str(error).isprintable()
                assert len(str(error)) < 1000
            else:
                assert np.isfinite([*rotary.frequencies, rotary.magnitude]).all()
                accepted += 1
    assert 0.05 < accepted / cases < 0.5
