"""Those of ONNX's own node tests that are pinned pass, and none of the others is wrong."""

import onnx
import pytest

from tests.onnx.node_cases import node_cases, outcomes, pinned
from tests.support import targets


def assert_conforms(cases, device):
    """Gives the names of those that pass."""
    found, (_, names) = outcomes(cases, device), pinned()
    assert found["wrong"] == {}
    lost = {
        name: f"{kind}: {detail}"
        for kind in found.keys() - {"passed"}
        for name, detail in found[kind].items()
        if name in names
    }
    assert lost == {}
    assert names.intersection(found["passed"])
    return set(found["passed"])


def test_all_on_numpy_and_a_sample_on_each_backend(host):
    """As one test, since ONNX takes longer to make the cases than a sample takes to run."""
    passed, (version, names) = assert_conforms(node_cases(), host), pinned()
    if version == onnx.__version__:
        assert passed == names, "run `python -m tests.onnx.node_cases --pin`"
    steps = {"native": 29, "vulkan": 17, "cuda": 401}
    for target in targets.select(*steps):
        assert_conforms(node_cases()[:: steps[target]], targets.shared_device(target))


@pytest.mark.slow
@pytest.mark.timeout(7200)
@pytest.mark.parametrize("target", targets.select("native", "vulkan", "cuda"))
def test_all_on_each_backend(device):
    assert_conforms(node_cases(), device)
