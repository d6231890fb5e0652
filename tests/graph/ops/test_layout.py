import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes

import trueno
from tests.support.guards import apply, compute

shapes = array_shapes(min_dims=1, max_dims=5, max_side=5)


@settings(max_examples=15)
@given(shape=shapes, data=st.data())
def test_transpose_is_numpys(device, normal, shape, data):
    x, axes = normal(*shape), data.draw(st.none() | st.permutations(range(-len(shape), 0)))
    assert np.array_equal(apply(device, "transpose", x, axes=axes), x.transpose(axes))


@settings(max_examples=25)
@given(shape=shapes, data=st.data())
def test_slice_is_pythons(device, normal, shape, data):
    x, axis = normal(*shape), data.draw(st.integers(0, len(shape) - 1))
    start, stop = (data.draw(st.none() | st.integers(-6, 6)) for _ in range(2))
    step = data.draw(st.integers(1, 3))
    expected = x[(slice(None),) * axis + (slice(start, stop, step),)]
    result = apply(device, "slice", x, start=start, stop=stop, step=step, axis=axis)
    assert np.array_equal(result, expected)


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_concat(device, normal, axis):
    parts = [normal(*np.where(np.arange(3) == axis % 3, n, (3, 5, 4))) for n in (1, 0, 65, 3)]
    result = compute(device, lambda b: b.concat([b.upload(part) for part in parts], axis))
    assert np.array_equal(result, np.concatenate(parts, axis))


@pytest.mark.parametrize("shape", [(1, 3), (63, 65), (257, 1)])
def test_copy_reshape_and_transpose_keep_every_bit(device, rng, shape):
    x = rng.integers(-(2**31), 2**31, shape, np.int32)
    assert np.array_equal(apply(device, "copy", x), x)
    assert np.array_equal(apply(device, "transpose", x), x.T)
    assert np.array_equal(apply(device, "reshape", x, shape=(-1, 1)), x.reshape(-1, 1))


def test_arrays_without_elements_give_numpys_results(device):
    none, ones = np.zeros((0, 32)), np.ones((4, 32))

    def build(b):
        x, y, ids = b.upload(none), b.upload(ones), b.upload([], "i32")
        packed, flat = b.upload(trueno.quantize(ones, "q8_0")), b.reshape(x, 0)
        return [
            *(b.relu(x), b.add(x, x), b.softmax(x), b.transpose(x), b.max(x, 1), b.copy(x)),
            *(b.mul_mat(x, packed), b.mul_mat(y, x), b.get_rows(packed, ids), b.rope(x, ids)),
            *(b.attention(x, y, y), b.attention(y, x, x), b.sum(x, 0), b.dot(flat, flat)),
            *(b.matmul(b.transpose(x), x), b.mul_mat(b.transpose(x), b.transpose(x))),
        ]

    shapes = [(0, 32)] * 3 + [(32, 0), (0,), (0, 32), (0, 4), (4, 0), (0, 32), (0, 32), (0, 32)]
    shapes += [(4, 32), (32,), (), (32, 32), (32, 32)]
    for result, shape in zip(compute(device, build), shapes, strict=True):
        assert np.array_equal(result, np.zeros(shape))
