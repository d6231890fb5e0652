import copy

import numpy as np

import trueno
from trueno.tracing import trees


def assert_as_numpy(device, function, *args, tolerance=2e-5):
    """The same structure, shapes, dtypes and values, and the same effect on the arguments."""
    ours, theirs = copy.deepcopy(args), copy.deepcopy(args)
    with np.errstate(all="ignore"):
        expected = function(*theirs), theirs
    found = trueno.jit(function, device=device)(*ours), ours
    assert trees.mapped(lambda x: 0, found) == trees.mapped(lambda x: 0, expected)
    for got, wanted in zip(trees.leaves(found), trees.leaves(expected), strict=True):
        if np.asarray(wanted).dtype.kind == "f":
            np.testing.assert_allclose(got, wanted, tolerance, tolerance, strict=True)
        else:
            np.testing.assert_array_equal(got, wanted, strict=True)
