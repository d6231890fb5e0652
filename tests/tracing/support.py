import copy

import numpy as np

import trueno
from trueno.runtime.element_types import types_on
from trueno.tracing import trees


def has_wide_types(device):
    return "f64" in types_on(device)


def tolerance_for(device, dtype):
    if dtype == np.float16:
        return 1e-3
    return 1e-12 if dtype == np.float64 and has_wide_types(device) else 2e-5


def assert_as_numpy(device, function, *args, tolerance=None, jitted=None):
    """The same structure, shapes, dtypes and values, and the same effect on the arguments."""
    ours, theirs = copy.deepcopy(args), copy.deepcopy(args)
    with np.errstate(all="ignore"):
        expected = function(*theirs), theirs
    jitted = jitted or trueno.jit(function, device=device, float32=not has_wide_types(device))
    found = jitted(*ours), ours
    assert trees.mapped(np.isscalar, found) == trees.mapped(np.isscalar, expected)
    for got, wanted in zip(trees.leaves(found), trees.leaves(expected), strict=True):
        if (dtype := np.asarray(wanted).dtype).kind == "f":
            limit = tolerance_for(device, dtype) if tolerance is None else tolerance
            np.testing.assert_allclose(got, wanted, limit, limit, strict=True)
        else:
            np.testing.assert_array_equal(got, wanted, strict=True)
