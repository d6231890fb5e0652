"""Random uses of each op, for test_records.py. A map needs none: its record says enough.

A sample takes a `Draw` and returns the op and its inputs, as arrays or `QuantizedArray`s.
"""

import importlib
import pkgutil

import numpy as np

SAMPLES = {}
SIZES = (1, 2, 3, 4, 8, 17, 63, 65, 257)


def sample(*records, tolerance=2e-5, views=True):
    """`views=False` is for an op whose inputs must be leaves, such as one that writes to them."""

    def enter(function):
        SAMPLES.update(dict.fromkeys(records, (function, tolerance, views)))
        return function

    return enter


class Draw:
    def __init__(self, record, seed):
        self.record, self.seed = record, seed
        self.rng = np.random.default_rng([seed, *record.name.encode()])

    def of(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def dtype(self, choices=("f32", "i32", "bool")):
        """They take turns, so that a few seeds meet them all."""
        turns = [name for name in ("f32", "i32", "bool") if name in choices]
        return turns[self.seed % len(turns)]

    def shape(self, fewest=0, most=3, empty=False):
        rank = self.rng.integers(fewest, most + 1)
        while np.prod(shape := [self.of(*SIZES) for _ in range(rank)]) > 20_000:
            pass
        if empty and rank and self.rng.random() < 0.1 < self.seed:
            shape[self.rng.integers(rank)] = 0
        return tuple(shape)

    def broadcasting(self, count):
        """Shapes that broadcast together."""
        full = self.shape(1, empty=True)
        others = [
            tuple(self.of(size, size, 1) for size in full[self.rng.integers(len(full) + 1) :])
            for _ in range(count - 1)
        ]
        return [(full, *others)[n] for n in self.rng.permutation(count)]

    def axis(self, shape):
        return int(self.rng.integers(-len(shape), len(shape)))

    def array(self, shape, dtype="f32"):
        if dtype == "f32":
            return np.asarray(self.rng.standard_normal(shape), np.float32)
        values = np.asarray(self.rng.integers(-9, 40, shape), np.int32)
        return values if dtype == "i32" else np.asarray(values > 15)

    def indices(self, shape, size, negative=True):
        return np.asarray(self.rng.integers(-size * negative, size, shape), np.int32)


for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
