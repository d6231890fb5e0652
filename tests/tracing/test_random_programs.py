"""Random NumPy programs. Their values are small whole numbers, so every backend must be exact."""

import numpy as np
import pytest

from tests.support import targets
from tests.tracing.support import assert_as_numpy


def random_program(seed, steps):
    def program(*inputs):
        rng, values = np.random.default_rng(seed), list(inputs)

        def pick(options):
            return options[rng.integers(len(options))]

        def any_slice(size):
            return pick(
                [np.s_[:], np.s_[::-1], np.s_[1:], np.s_[::2], np.s_[:-1]][: 5 if size > 1 else 2]
            )

        def fitting(x):
            """Another value, brought to a shape that broadcasts with that of `x`."""
            shape = [pick([size, size, 1]) for size in x.shape]
            return np.tile(pick(values).ravel(), int(np.prod(shape)))[: np.prod(shape)].reshape(
                shape
            )

        def assign(x, key):
            x[key] = fitting(x[key])
            return x

        def add_in_place(x):
            x += fitting(x).astype(x.dtype)
            return x

        makers = [
            lambda x, axis: pick([np.add, np.subtract, np.maximum])(x, fitting(x)),
            lambda x, axis: (x * fitting(x)) % 7,
            lambda x, axis: np.where(x > fitting(x), x // 2, -1),
            lambda x, axis: x.astype(pick([np.float32, np.float64, np.int32, np.int64])),
            lambda x, axis: x[tuple(map(any_slice, x.shape))],
            lambda x, axis: x.transpose(rng.permutation(x.ndim)),
            lambda x, axis: x.reshape(rng.permutation([*x.shape, 1][:4])),
            lambda x, axis: pick([np.sum, np.max, np.argmin])(x, axis, keepdims=True) % 11,
            lambda x, axis: pick([np.cumsum, np.sort])(x, axis) % 13,
            lambda x, axis: np.concatenate([x, np.roll(x, 3, axis)], axis),
            lambda x, axis: np.pad(x, (1, 0), pick(["constant", "edge", "reflect"])),
            lambda x, axis: np.take(x, fitting(x).ravel()[:4].astype(int) % x.shape[axis], axis),
            lambda x, axis: (x @ np.swapaxes(x, -1, -2)) % 9,
            lambda x, axis: assign(x.copy(), tuple(map(any_slice, x.shape))),
            lambda x, axis: assign(x.copy(), rng.permutation(len(x))[:2]),
            lambda x, axis: add_in_place(x.copy()),
        ]
        for _ in range(steps):
            x = values[-min(len(values), rng.geometric(0.6))]
            values.append(pick(makers)(x, int(rng.integers(x.ndim))))
        return [values[-1], *(value for value in values[2:-1] if rng.random() < 0.2)]

    return program


def check(device, seed):
    rng = np.random.default_rng(seed)
    shapes = [rng.choice([1, 3, 4, 8, 17], rng.integers(2, 4)) for _ in range(2)]
    inputs = rng.integers(-5, 6, shapes[0]), rng.integers(-5, 6, shapes[1]).astype(np.float32)
    assert_as_numpy(device, random_program(seed, 8), *inputs, tolerance=0)


def test_random_programs_agree_with_numpy(device):
    for seed in range({"cpu": 200, "wgpu": 15, "cuda": 3}[device.info.backend]):
        check(device, seed)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(15, 60))
def test_many_more_random_programs_agree_with_numpy(gpu_target, seed):
    check(targets.shared_device(gpu_target), seed)
