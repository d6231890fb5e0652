"""Published networks match ONNX Runtime within 2e-3 of the largest value, at two sizes each."""

import numpy as np
import pytest

import trueno
from tests.onnx.real import DOWNLOADED, oracle, real_network
from tests.onnx.support import assert_matches, checked, launched
from tests.support import targets

TOLERANCE = 2e-3


def sentences(rng, batch, length):
    mask = np.arange(length) < np.linspace(length, 3, batch)[:, None]
    ids = rng.integers(1000, 20_000, (batch, length))
    return {"input_ids": ids, "attention_mask": mask.astype(np.int64), "token_type_ids": ids % 2}


def test_minilm_by_its_name_on_the_hub(wgpu, rng):
    network = trueno.onnx.load("/".join(DOWNLOADED["minilm"]), wgpu)
    expected = oracle(real_network("minilm"))
    for inputs in (sentences(rng, 1, 16), sentences(rng, 3, 11)):
        assert_matches(network.run_sync(inputs), expected(inputs), TOLERANCE)
        layers = [n for n, label in enumerate(launched(network)) if label == "attention"]
        assert len(layers) == 6 and np.diff(layers).max() <= 10


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "shapes"),
    [
        ("resnet", [(1, 3, 224, 224), (2, 3, 96, 131)]),
        ("vit", [(1, 3, 224, 224), (2, 3, 224, 224)]),
        ("whisper", [(1, 80, 3000), (2, 80, 3000)]),
    ],
)
@pytest.mark.parametrize("target", targets.select("native", "vulkan"))
def test_exported_networks(device, normal, name, shapes):
    key = "input_features" if name == "whisper" else "pixel_values"
    runs = ({key: normal(*shape)} for shape in shapes)
    checked(real_network(name), device, *runs, tolerance=TOLERANCE)


@pytest.mark.slow
@pytest.mark.parametrize("target", targets.select("native", "vulkan"))
def test_speech_whose_length_depends_on_the_data(device, rng):
    no_noise = np.float32([0, 1, 0])
    runs = (
        {"input": rng.integers(3, 60, (1, n)), "input_lengths": np.array([n]), "scales": no_noise}
        for n in (9, 14)
    )
    checked(real_network("piper"), device, *runs, tolerance=TOLERANCE)
