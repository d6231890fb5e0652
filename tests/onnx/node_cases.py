"""Runs ONNX's own node tests, from the installed package, and sorts the outcomes.

`python -m tests.onnx.node_cases TARGET [PATTERN]` lists those that do not pass.
`python -m tests.onnx.node_cases --pin` writes the list of those that do, after a change of ops.
"""

import re
import sys
import warnings
from collections import defaultdict
from functools import cache
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
from onnx.backend.test.loader import load_model_tests

import trueno
from trueno.core.errors import OutOfRangeError, UnsupportedError
from trueno.onnx.elements import is_float

PINNED = Path(__file__).with_name("passing_cases.txt")


def pinned():
    """The version of onnx that the list was made with, and the names of the cases that pass."""
    version, *names = PINNED.read_text("utf-8").split()
    return version, set(names)


@cache
def node_cases():
    """Those whose inputs and outputs are all tensors."""
    with warnings.catch_warnings(action="ignore"):
        cases = load_model_tests(kind="node")
    return [
        case
        for case in cases
        if all(
            x.type.HasField("tensor_type")
            for x in (*case.model.graph.input, *case.model.graph.output)
        )
    ]


def as_array(x):
    return onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else np.asarray(x)


def verdict(found, expected, case):
    if (found.shape, found.dtype) != (expected.shape, expected.dtype):
        return "wrong", f"{found.dtype}{found.shape} for {expected.dtype}{expected.shape}"
    if np.array_equal(found, expected):
        return "passed", ""
    if not is_float(expected.dtype):
        return "wrong", f"{found.ravel()[:8]} for {expected.ravel()[:8]}"
    # ONNX's own runner allows bfloat16 two of its steps.
    rtol = max(case.rtol, 2**-6) if expected.dtype == ml_dtypes.bfloat16 else case.rtol
    step = {2: 4 * float(ml_dtypes.finfo(expected.dtype).eps), 1: 0}.get(expected.itemsize, 1e-5)
    found, expected = found.astype(np.float64), expected.astype(np.float64)
    if np.allclose(found, expected, rtol, case.atol, equal_nan=True):
        return "passed", ""
    largest = abs(expected[np.isfinite(expected)]).max(initial=0)
    off = ~np.isclose(found, expected, rtol, case.atol, equal_nan=True)
    kind = "rounded" if np.allclose(found, expected, 0, step * largest, equal_nan=True) else "wrong"
    return (
        kind,
        f"{off.sum()}/{off.size}: {found[off][:3]} for {expected[off][:3]}, of {largest:.3g}",
    )


def outcome(case, device):
    """One of these, and a detail:

    - "passed": within the test's own tolerance;
    - "rounded": outside it, but within 1e-5 of the largest value, or four steps of a 16-bit type;
    - "random": the expected values are those of one NumPy seed;
    - "refused": by an error that names what is lacking;
    - "wrong": anything else.
    """
    try:
        network = trueno.onnx.load(case.model, device=device)
        verdicts = []
        for inputs, outputs in case.data_sets:
            given = {
                x.name: as_array(data)
                for x, data in zip(case.model.graph.input, inputs, strict=True)
            }
            found = network.run_sync(given).values()
            verdicts += (verdict(x, as_array(y), case) for x, y in zip(found, outputs, strict=True))
    except (UnsupportedError, OutOfRangeError) as error:
        is_named = isinstance(error, UnsupportedError) or re.search("in (32|64) bits", str(error))
        return "refused" if is_named else "wrong", str(error)
    except Exception as error:
        return "wrong", f"{type(error).__name__}: {error}"
    if "bernoulli" in case.name:
        return "random", ""
    return max(verdicts, key=lambda pair: ("passed", "rounded", "wrong").index(pair[0]))


def outcomes(cases, device):
    found = defaultdict(dict)
    for case in cases:
        kind, detail = outcome(case, device)
        found[kind][case.name] = detail
    return found


def pin(device):
    names = sorted(outcomes(node_cases(), device)["passed"])
    PINNED.write_text("\n".join([onnx.__version__, *names, ""]), "utf-8")


def show(device, pattern=""):
    chosen = [case for case in node_cases() if re.search(pattern, case.name)]
    for kind, cases in outcomes(chosen, device).items():
        print(f"{kind}: {len(cases)} of {len(chosen)}")
        for name, detail in cases.items() if kind != "passed" else ():
            print(f"  {name}: {detail}")


if __name__ == "__main__":
    from tests.support import targets

    targets.prepare()
    if sys.argv[1] == "--pin":
        pin(targets.shared_device("cpu"))
    else:
        show(targets.shared_device(sys.argv[1]), *sys.argv[2:])
