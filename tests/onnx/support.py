"""Small models from ONNX's text format, and their comparison with ONNX Runtime."""

import numpy as np
import onnx
import onnx.parser

import trueno
from tests.onnx.real import oracle
from trueno.onnx.network import programs_of


def model(text, opset=20, **constants):
    """`text` is a graph without its name. `constants` become its initializers."""
    domains = '"local": 1, "com.microsoft": 1' if "com.microsoft" in text else '"local": 1'
    made = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["": {opset}, {domains}]> test {text}'
    )
    made.graph.initializer.extend(
        onnx.numpy_helper.from_array(np.asarray(x), name) for name, x in constants.items()
    )
    return made


def assert_matches(found, expected, tolerance=1e-5):
    """Within `tolerance` of the largest value, with the same names, shapes and dtypes."""
    assert list(found) == list(expected)
    for name, wanted in expected.items():
        limit = tolerance * abs(wanted).max(initial=0) if wanted.dtype.kind == "f" else 0
        np.testing.assert_allclose(found[name], wanted, 0, limit, err_msg=name, strict=True)


def checked(made, device, *runs, tolerance=1e-5):
    """The network, after it has matched ONNX Runtime on each dict of inputs."""
    network, expected = trueno.onnx.load(made, device), oracle(made)
    for inputs in runs:
        assert_matches(network.run_sync(inputs), expected(inputs), tolerance)
    return network


def launched(network):
    """The labels of the last run's launches."""
    return [launch.label for plan in programs_of(network).latest for launch in plan.launches]
