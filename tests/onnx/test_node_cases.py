"""At least 85% of ONNX's own node tests pass, and the rest are refused: none is wrong."""

import pytest

from tests.onnx.node_cases import node_cases, outcomes
from tests.support import targets


def assert_conforms(cases, device):
    found = outcomes(cases, device)
    print({kind: len(names) for kind, names in found.items()})
    assert found["wrong"] == {}
    assert len(found["passed"]) >= 0.85 * len(cases)


def test_all_on_numpy(host):
    assert_conforms(node_cases(), host)


@pytest.mark.parametrize(("target", "step"), [("native", 29), ("vulkan", 17), ("cuda", 401)])
def test_a_sample_on_each_backend(target, step):
    if not targets.select(target):
        pytest.skip(f"this machine has no {target}")
    assert_conforms(node_cases()[::step], targets.shared_device(target))


@pytest.mark.slow
@pytest.mark.timeout(7200)
@pytest.mark.parametrize("target", targets.select("native", "vulkan", "cuda"))
def test_all_on_each_backend(device):
    assert_conforms(node_cases(), device)
