"""A PyTorch module gives on a device what it gives in PyTorch."""

import numpy as np
import pytest
import torch
import transformers
from torch import nn

import trueno
from tests.onnx.support import launched
from trueno.core.errors import InvalidTypeError, UnsupportedError

DYNAMIC = torch.export.Dim.DYNAMIC
pytestmark = pytest.mark.filterwarnings("ignore")


def assert_agrees(network, module, **inputs):
    with torch.no_grad():
        expected = module.eval()(**{name: torch.from_numpy(x) for name, x in inputs.items()})
    (found,) = network.run_sync(inputs).values()
    np.testing.assert_allclose(
        found, expected.numpy(), 0, 1e-5 * float(expected.abs().max()), strict=True
    )


class Encoder(nn.Module):
    def __init__(self, layers):
        super().__init__()
        config = transformers.BertConfig(
            vocab_size=50,
            hidden_size=64,
            num_attention_heads=2,
            intermediate_size=128,
            num_hidden_layers=layers,
        )
        self.bert = transformers.BertModel(config, add_pooling_layer=False)

    def forward(self, ids, mask):
        return self.bert(ids, mask).last_hidden_state


def test_a_transformer_takes_any_length_and_a_layer_is_few_launches(wgpu, rng):
    torch.manual_seed(0)
    module, sizes = Encoder(2), {0: DYNAMIC, 1: DYNAMIC}
    examples = {"ids": torch.ones(2, 7, dtype=torch.long), "mask": np.ones((2, 7), np.int64)}
    network = trueno.onnx.from_torch(module, examples, wgpu, dict.fromkeys(examples, sizes))
    assert module.training and [x.name for x in network.inputs] == ["ids", "mask"]
    for batch, length in ((3, 12), (1, 33)):
        mask = (np.arange(length) < rng.integers(2, length, (batch, 1))).astype(np.int64)
        assert_agrees(network, module, ids=rng.integers(50, size=(batch, length)), mask=mask)
    labels = launched(network)
    first, second = (n for n, label in enumerate(labels) if label == "attention")
    assert second - first <= 10


def test_a_convolutional_network_in_training_mode_is_exported_for_inference(wgpu, normal):
    torch.manual_seed(0)
    module = nn.Sequential(
        nn.Conv2d(3, 8, 3, padding=1, padding_mode="reflect"),
        nn.BatchNorm2d(8),
        nn.Hardswish(),
        nn.AvgPool2d(3, 2, 1, ceil_mode=True),
        nn.Dropout(),
        nn.GroupNorm(2, 8),
        nn.Upsample(scale_factor=2, mode="bilinear"),
        nn.PixelShuffle(2),
    )
    module(torch.randn(4, 3, 8, 8) + 3)
    network = trueno.onnx.from_torch(module, torch.zeros(2, 3, 8, 10), device=wgpu)
    assert_agrees(network, module, input=normal(2, 3, 8, 10))


def test_what_cannot_be_exported_is_refused(host):
    class Branching(nn.Module):
        def forward(self, x):
            return x + 1 if x.sum() > 0 else x

    with pytest.raises(
        UnsupportedError, match=r"PyTorch cannot export Branching: .*data-dependent"
    ):
        trueno.onnx.from_torch(Branching(), torch.ones(2), host)
    with pytest.raises(InvalidTypeError, match=r"takes a torch\.nn\.Module, not function"):
        trueno.onnx.from_torch(lambda x: x, torch.ones(2), host)


def test_a_module_that_pytorch_exports_wrongly_is_refused(host):
    summing = nn.AvgPool2d(2, divisor_override=1)
    with pytest.raises(UnsupportedError, match=r"export of AvgPool2d .* has 1 in place of 4"):
        trueno.onnx.from_torch(summing, torch.ones(1, 1, 2, 2), host)


def test_the_comparison_takes_flags_nested_results_and_random_numbers(host):
    class Nested(nn.Module):
        def forward(self, x, noisy, pair):
            y = x.mul_(2) + pair[0]
            return {"y": y + torch.rand_like(y) if noisy else y, "rest": (None, pair[1].argmax())}

    x, pair = torch.arange(3.0), (torch.ones(3), torch.tensor([1.0, 5, 2]))
    for noisy in (False, True):
        network = trueno.onnx.from_torch(Nested(), {"pair": pair, "x": x, "noisy": noisy}, host)
        assert len(network.inputs) == 3
    assert x.tolist() == [0, 1, 2]
