import numpy as np
import pytest

from trueno.quant import layout
from trueno.quant.formats import FORMATS
from trueno.quant.random import random_weights


@pytest.mark.parametrize("dtype", [name for name, form in FORMATS.items() if form.is_quantized])
def test_chunks_and_threads_do_not_change_the_order(rng, monkeypatch, dtype):
    """The op tests hold the order itself, on matrices of one chunk."""
    weights = random_weights(rng, dtype, (77, 1024))
    blocks, whole = weights.data.copy(), layout.pack(weights)
    monkeypatch.setattr(layout, "_CHUNK_GROUPS", 128)
    monkeypatch.setattr(layout, "_CACHED_WORDS", 64)
    monkeypatch.setattr(layout, "_exchanges", layout._exchanges.__wrapped__)
    assert np.array_equal(layout.pack(weights), whole)
    assert np.array_equal(weights.data, blocks)
