"""A PyTorch module on whatever GPU there is, for any number of images.

It needs the `torch` extra:  python examples/torch_module.py
"""

import torch
from torch import nn

import trueno

module = nn.Sequential(
    nn.Conv2d(3, 16, 3, padding=1),
    nn.BatchNorm2d(16),
    nn.ReLU(),
    nn.MaxPool2d(2),
    nn.Flatten(),
    nn.Linear(16 * 8 * 8, 10),
).eval()

any_batch = ({0: torch.export.Dim.DYNAMIC},)
net = trueno.onnx.from_torch(module, (torch.randn(2, 3, 16, 16),), dynamic_shapes=any_batch)

images = torch.randn(5, 3, 16, 16)
before = net.device.stats.launches
(logits,) = net.run_sync({"input": images}).values()
launches = net.device.stats.launches - before
same = torch.allclose(torch.from_numpy(logits), module(images), atol=1e-4)
print(f"{logits.shape} in {launches} launches; as in PyTorch: {same}")
