"""`quantize` and `random_weights`, judged by gguf's decoders and llama.cpp's encoders."""

import tracemalloc

import gguf
import numpy as np
import pytest

from tests.support import llama_cpp
from trueno.core.errors import InvalidTypeError, InvalidValueError, UnsupportedError
from trueno.llm.files.gguf_file import GgufFile
from trueno.llm.synthetic import write_random_model
from trueno.quant.formats import FORMATS
from trueno.quant.quantize import WRITABLE_FORMATS, quantize
from trueno.quant.random import random_weights

# The RMS error on standard normal values, a few percent above what ggml's encoders reach.
ERRORS = {
    "f32": 0,
    "f16": 2.2e-4,
    "bf16": 1.8e-3,
    "q4_0": 0.09,
    "q4_1": 0.082,
    "q5_0": 0.045,
    "q5_1": 0.04,
    "q8_0": 0.0056,
    "q4_k": 0.074,
    "q6_k": 0.0182,
}
QUANTIZED = [name for name in WRITABLE_FORMATS if FORMATS[name].is_quantized]

pytestmark = pytest.mark.filterwarnings("error")


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def rms(x):
    return np.sqrt(np.mean(np.square(x, dtype=np.float64)))


def round_trip(x, dtype):
    return gguf.dequantize(quantize(x, dtype).data, FORMATS[dtype].ggml_type)


@pytest.mark.parametrize("dtype", WRITABLE_FORMATS)
@pytest.mark.parametrize("scale", [0.02, 1, 1e4])
def test_the_error_is_as_small_as_the_format_allows(dtype, scale):
    x = normal(3, 67, 512) * scale  # More than one chunk, and not a whole number of them.
    assert rms(round_trip(x, dtype) - x) <= ERRORS[dtype] * scale


@pytest.mark.parametrize("dtype", ["q4_k", "q6_k"])
def test_the_k_search_is_as_good_as_llama_cpp(tmp_path, dtype):
    source = write_random_model(tmp_path / "f32.gguf", dtype="f32")
    llama_cpp.run("llama-quantize", "--pure", source, tmp_path / "out.gguf", dtype.upper())
    x, theirs = (
        GgufFile.open(path).tensors["blk.0.ffn_up.weight"]
        for path in (source, tmp_path / "out.gguf")
    )
    assert theirs.dtype == dtype
    x = x.dequantize()
    assert rms(round_trip(x, dtype) - x) <= 1.01 * rms(theirs.dequantize() - x)


@pytest.mark.parametrize("dtype", ["q4_k", "q6_k"])
def test_important_columns_are_kept_more_exactly(dtype):
    x = normal(200, 768)  # Chunks begin in the middle of a row.
    important = np.random.default_rng(1).random(768) < 0.03
    errors = quantize(x, dtype, importance=1 + 50 * important).dequantize() - x
    assert rms(errors[:, important]) < 0.6 * ERRORS[dtype]
    assert rms(errors) < 1.3 * ERRORS[dtype]


@pytest.mark.parametrize("dtype", QUANTIZED)
@pytest.mark.parametrize("value", [0, 1, -1, 0.37, -250, 60_000])
def test_a_constant_survives(dtype, value):
    np.testing.assert_allclose(round_trip(np.full(256, value), dtype), value, rtol=1e-3)


@pytest.mark.parametrize("dtype", QUANTIZED)
@pytest.mark.parametrize("offset", [-5, 5])
def test_values_of_one_sign_survive(dtype, offset):
    x = normal(8, 256) + offset
    assert rms(round_trip(x, dtype) - x) < 4 * ERRORS[dtype]


@pytest.mark.parametrize("dtype", QUANTIZED)
def test_a_lone_value_survives_among_zeros(dtype):
    x = np.diag(normal(256))
    np.testing.assert_allclose(round_trip(x, dtype), x, rtol=2e-3, atol=2e-3)


@pytest.mark.parametrize("dtype", ["q4_k", "q6_k"])
def test_k_formats_keep_their_precision_with_subnormal_scales(dtype):
    x = normal(32, 256) * 1e-4
    assert rms(round_trip(x, dtype) - x) < 1.1e-4 * ERRORS[dtype]


@pytest.mark.parametrize("dtype", QUANTIZED)
@pytest.mark.parametrize("scale", [1e-10, 1e-19, 1e-38, 1e-44])
def test_values_too_small_for_a_scale_become_zero(dtype, scale):
    assert not round_trip(normal(4, 256) * scale, dtype).any()


@pytest.mark.parametrize("dtype", ["f16", "bf16", *QUANTIZED])
def test_a_value_too_large_is_an_error_not_an_infinity(dtype):
    x = normal(2, 256)
    x[1, 7] = -3.4e38
    with pytest.raises(InvalidValueError, match=rf"3.4e\+38 overflows {dtype}"):
        quantize(x, dtype)


@pytest.mark.parametrize("dtype", WRITABLE_FORMATS)
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_only_float_formats_hold_non_finite_values(dtype, value):
    x = normal(2, 256)
    x[1, 7] = value
    if dtype in QUANTIZED:
        with pytest.raises(InvalidValueError, match=f"has {value}"):
            quantize(x, dtype)
    else:
        np.testing.assert_equal(round_trip(x, dtype)[1, 7], value)


@pytest.mark.parametrize("dtype", ["f32", "q4_k"])
def test_any_layout_gives_the_bytes_of_the_contiguous_array(dtype):
    x = normal(4, 256).astype(np.float16)
    expected = quantize(x.astype(np.float32), dtype).data
    for variant in (x, x.astype(">f8"), np.asfortranarray(x), x.repeat(2, 1)[:, ::2], x.tolist()):
        np.testing.assert_array_equal(quantize(variant, dtype).data, expected)


def test_the_result_shares_no_memory_with_the_input():
    x = normal(2, 32)
    assert not np.shares_memory(quantize(x, "f32").data, x)


@pytest.mark.parametrize(
    ("shape", "dtype"), [((), "f16"), ((3,), "bf16"), ((0, 256), "q4_k"), ((2, 0), "q8_0")]
)
def test_scalars_and_empty_arrays_keep_their_shape(shape, dtype):
    values = quantize(np.full(shape, 2), dtype).dequantize()
    np.testing.assert_array_equal(values, np.full(shape, 2, np.float32), strict=True)


def test_memory_does_not_grow_with_the_matrix():
    x = normal(2048, 2048).astype(np.float16)
    tracemalloc.start()
    packed = quantize(x, "q4_k")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < packed.nbytes + 5e6


@pytest.mark.parametrize("dtype", sorted(FORMATS.keys() - WRITABLE_FORMATS))
def test_a_read_only_format_is_refused_by_name(dtype):
    with pytest.raises(UnsupportedError, match=f"{dtype} can be read but not written"):
        quantize(normal(256), dtype)


def test_bad_input_is_named():
    with pytest.raises(InvalidValueError, match=r"multiple of 256.*576"):
        quantize(normal(4, 576), "q4_k")
    with pytest.raises(InvalidValueError, match=r"importance has shape \(3,\)"):
        quantize(normal(4, 256), "q4_k", importance=[1, 2, 3])
    with pytest.raises(InvalidValueError, match=r"positive.*holds 0"):
        quantize(normal(4, 256), "q4_k", importance=np.arange(256))
    with pytest.raises(InvalidTypeError, match="real numbers"):
        quantize(["a"], "f16")


@pytest.mark.parametrize("dtype", FORMATS)
@pytest.mark.parametrize("std", [0.02, 3])
def test_random_weights_have_the_spread_asked_for(dtype, std):
    def draw(seed):
        return random_weights(np.random.default_rng(seed), dtype, (3, 65, 512), std).dequantize()

    values = draw(1)
    assert values.shape == (3, 65, 512)
    assert abs(values.mean()) < 0.06 * std
    assert values.std() == pytest.approx(std, rel=0.06)
    assert np.array_equal(values, draw(1))
    assert not np.array_equal(values, draw(2))


@pytest.mark.parametrize("dtype", FORMATS)
def test_random_weights_may_be_empty(dtype):
    assert random_weights(np.random.default_rng(0), dtype, (0, 256)).shape == (0, 256)
