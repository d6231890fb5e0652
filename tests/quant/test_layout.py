import numpy as np
import pytest

from trueno.quant import bit_axes, layout
from trueno.quant.formats import FORMATS
from trueno.quant.random import random_weights


@pytest.mark.parametrize("dtype", [name for name, form in FORMATS.items() if form.is_quantized])
def test_chunks_and_threads_do_not_change_the_order(rng, monkeypatch, dtype):
    """The op tests hold the order itself, on matrices of one chunk."""
    weights = random_weights(rng, dtype, (77, 1024))
    blocks, whole = weights.data.copy(), layout.pack(weights)
    monkeypatch.setattr(layout, "_CHUNK_GROUPS", 128)
    monkeypatch.setattr(bit_axes, "_CACHED_WORDS", 64)
    assert np.array_equal(layout.pack(weights), whole)
    assert np.array_equal(weights.data, blocks)


def test_bits_are_transposed_as_numpy_transposes_them(rng):
    stored = {"a": 2, "b": 8, "c": 4, "d": 2, "e": 4}
    rows = rng.integers(256, size=(5, 64), dtype=np.uint8)
    bits = np.unpackbits(rows, bitorder="little").reshape(5, *stored.values())
    for _ in range(20):
        order = rng.permutation(len(stored))
        expected = np.packbits(bits.transpose(0, *(order + 1)), bitorder="little")
        transposition = bit_axes.BitTransposition(stored, [list(stored)[n] for n in order])
        assert np.array_equal(transposition(rows).ravel(), expected)
