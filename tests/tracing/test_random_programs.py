"""Random NumPy programs, which share and overwrite their arrays, against NumPy itself."""

from itertools import islice

import numpy as np
import pytest

from tests.support import targets
from tests.tracing.support import assert_as_numpy, has_wide_types
from trueno.core.errors import UnsupportedError


class Choices:
    """What a program draws its steps from. The same seed gives the same program."""

    def __init__(self, seed, inputs):
        self.rng, self.values = np.random.default_rng(seed), list(inputs)

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def slices(self, x):
        every = np.s_[:, ::-1, 1:, ::2, :-1]
        return tuple(self.pick(*(every if size > 1 else every[:2])) for size in x.shape)

    def fitting(self, x):
        """Another value, brought to a shape that broadcasts with that of `x`."""
        shape = [self.pick(size, size, 1) for size in x.shape]
        count = int(np.prod(shape))
        return np.tile(self.pick(*self.values).flatten(), count)[:count].reshape(shape)

    def alike(self, x):
        return self.fitting(x).astype(x.dtype)

    def index(self, size):
        """One that only the device knows."""
        return self.pick(*self.values).argmax() % size


def assign(x, key, make):
    x[key] = make(x[key])
    return x


def views(c):
    return [
        lambda x, axis: x[c.slices(x)],
        lambda x, axis: x.transpose(c.rng.permutation(x.ndim)),
        lambda x, axis: x.reshape(c.rng.permutation([*x.shape, 1][:4])),
        lambda x, axis: c.pick(np.ravel, np.flip)(x)[None],
        lambda x, axis: x[c.index(len(x))][None],
    ]


def writes(c):
    return [
        lambda x, axis: assign(x, c.slices(x), c.alike),
        lambda x, axis: assign(x, c.rng.permutation(len(x))[:2], c.alike),
        lambda x, axis: assign(x, x > c.alike(x), lambda old: x.min()),
        lambda x, axis: assign(x[c.index(len(x))], c.index(x.shape[1]), lambda old: -old)[None],
        lambda x, axis: np.maximum(x, c.alike(x), out=x),
    ]


def orderings(c):
    """Ties are everywhere, since the values are few."""
    return [
        lambda x, axis: np.sort(x, axis)[c.slices(x)],
        lambda x, axis: np.argsort(x, axis, kind="stable")[c.slices(x)].astype(x.dtype),
        lambda x, axis: c.pick(np.argmin, np.argmax)(x, axis, keepdims=True).astype(x.dtype),
        lambda x, axis: c.pick(np.min, np.max)(x, axis, keepdims=True),
        lambda x, axis: np.concatenate([x, np.roll(x, 3, axis)], axis),
        lambda x, axis: np.pad(x, (1, 0), c.pick("constant", "edge", "reflect")),
    ]


def small_whole_numbers(c):
    """Every type holds these exactly."""
    return [
        lambda x, axis: c.pick(np.add, np.subtract, np.maximum)(x, c.fitting(x)),
        lambda x, axis: (x * c.fitting(x)) % 7,
        lambda x, axis: np.where(x > c.fitting(x), x // 2, -1),
        lambda x, axis: x.astype(c.pick(np.float32, np.float64, np.int32, np.int64)),
        lambda x, axis: x.sum(axis, keepdims=True) % 11,
        lambda x, axis: x.cumsum(axis) % 13,
        lambda x, axis: np.take(x, c.fitting(x).ravel()[:4].astype(int) % x.shape[axis], axis),
        lambda x, axis: (x @ np.swapaxes(x, -1, -2)) % 9,
        lambda x, axis: np.add(x, c.alike(x), out=x),
    ]


def wrapping_integers(c):
    ufuncs = np.add, np.subtract, np.multiply, np.floor_divide, np.remainder, np.bitwise_xor
    return [
        lambda x, axis: c.pick(*ufuncs)(x, c.alike(x)),
        lambda x, axis: c.pick(*ufuncs)(x, c.alike(x), out=x),
        lambda x, axis: c.pick(np.negative, np.abs, np.invert, np.square)(x),
        lambda x, axis: c.pick(np.left_shift, np.right_shift)(x, c.alike(x) & 15),
        lambda x, axis: x.astype(c.pick(np.int8, np.uint8, np.int16, np.int32)).astype(x.dtype),
        lambda x, axis: c.pick(np.sum, np.prod)(x, axis, x.dtype, keepdims=True),
        lambda x, axis: x.cumsum(axis, x.dtype),
        lambda x, axis: x @ np.swapaxes(x, -1, -2),
    ]


def smooth_functions(c):
    """Of values near 1, and with slopes near 1, so that no step magnifies an error much."""
    return [
        lambda x, axis: c.pick(np.sin, np.cos, np.tanh, np.arctan, np.arcsinh)(x),
        lambda x, axis: c.pick(np.log, np.log1p, np.sqrt, np.cbrt)(1 + x * x),
        lambda x, axis: c.pick(np.exp, np.expm1, np.exp2)(-abs(x)),
        lambda x, axis: c.pick(np.add, np.multiply, np.hypot, np.logaddexp)(x, c.fitting(x)) / 2,
        lambda x, axis: x / (1 + abs(c.fitting(x))) ** 1.5,
        lambda x, axis: c.pick(np.mean, np.var, np.median)(x, axis, keepdims=True),
        lambda x, axis: x @ np.swapaxes(x, -1, -2) / x.size,
        lambda x, axis: x.cumsum(axis) / x.shape[axis],
        lambda x, axis: assign(x, c.slices(x), c.alike),
    ]


def random_program(seed, *families):
    def program(*inputs):
        c = Choices(seed, inputs)
        steps = [step for family in families for step in family(c)]
        for _ in range(8):
            x = c.values[-min(len(c.values), c.rng.geometric(0.6))]
            c.values.append(c.pick(*steps)(x, int(c.rng.integers(x.ndim))))
        return [c.values[-1], *(value for value in c.values[2:-1] if c.rng.random() < 0.3)]

    return program


def near_the_edges(rng, dtype, shape):
    limits = np.iinfo(dtype)
    edges = [limits.min, limits.min + 1, limits.max - 1, limits.max, limits.max // 2 + 1, 0, 1, 3]
    return rng.choice(np.array(edges, dtype), shape)


def check(device, kind, seed):
    rng = np.random.default_rng(seed)
    shapes = [rng.choice([1, 3, 4, 8, 17], rng.integers(2, 4)) for _ in range(2)]
    families, tolerance = [views, writes, orderings], 0
    if kind == "whole numbers":
        first, second = (rng.integers(-5, 6, shape) for shape in shapes)
        inputs = [first, np.asfortranarray(second, np.float32)]
        families.append(small_whole_numbers)
    elif kind == "edges of integers":
        wide = [np.int64, np.int64, np.uint32] if has_wide_types(device) else []
        dtypes = [np.int8, np.uint8, np.int16, np.int32, *wide]
        inputs = [near_the_edges(rng, dtypes[seed % len(dtypes)], shape) for shape in shapes]
        families.append(wrapping_integers)
    elif kind == "edges of floats":
        dtype = np.float64 if has_wide_types(device) and seed % 2 else np.float32
        limits = np.finfo(dtype)
        edges = [np.inf, -np.inf, limits.max, -limits.max, limits.tiny, 0, 1, 1 + limits.eps]
        inputs = [rng.choice(np.array(edges, dtype), shape) for shape in shapes]
    else:
        inputs = [rng.standard_normal(shape) for shape in shapes]
        families, tolerance = [views, smooth_functions], None
    try:
        assert_as_numpy(device, random_program(seed, *families), *inputs, tolerance=tolerance)
    except UnsupportedError as error:
        assert "may share memory" in str(error)
        return False
    return True


KINDS = ["whole numbers", "edges of integers", "edges of floats", "smooth functions"]


@pytest.mark.parametrize("kind", KINDS)
def test_random_programs_agree_with_numpy(device, kind):
    count = (
        40 if targets.is_numpy(device) else {"cpu": 4, "wgpu": 3, "cuda": 1}[device.info.backend]
    )
    ran = (seed for seed in range(count + count // 4 + 1) if check(device, kind, seed))
    assert len(list(islice(ran, count))) == count, "too many are refused"


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4, 10))
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", targets.select("native", "vulkan", "cuda"))
def test_many_more_random_programs_agree_with_numpy(name, kind, seed):
    check(targets.shared_device(name), kind, seed)
