import numpy as np
import pytest

import trueno
from tests.support.guards import assert_close, compute


@pytest.mark.parametrize("runs", [[3], [1, 1, 1]], ids=["together", "one by one"])
def test_an_f16_cache_holds_what_is_too_large_as_its_largest_value(device, normal, runs):
    """As infinities, these would make every later result NaN."""
    q, k, v = normal(3, 64), normal(3, 64), normal(3, 64)
    k[0, 5], v[0, :2] = 1e6, (7e4, -1e9)
    q[:, 5] = 1
    cache, first = trueno.KvCache(device, 16, kv_heads=1, head_dim=64, frequencies=[0] * 32), 0
    for count in runs:

        def build(b, rows=slice(first, first + count)):
            view = cache.at(b.upload(range(3)[rows], "i32"))
            return b.attention(*(b.upload(x[rows]) for x in (q, k, v)), heads=1, cache=view)

        result, first = compute(device, build), first + count
    assert_close(result[-1], v[0].clip(-65504, 65504).astype(np.float16), 1e-3)
