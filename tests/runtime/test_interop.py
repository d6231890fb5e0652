import numpy as np
import pytest

from tests.support import targets

# A GPU machine without a network may have no PyTorch; everywhere else it is required.
if targets.HARDWARE_ONLY:
    pytest.importorskip("torch")
import torch


class OnlyDlpack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


class OnlyArrayProtocol:
    def __init__(self, array):
        self.array = array

    def __array__(self, dtype=None, copy=None):
        return self.array


SOURCES = {
    "dlpack": OnlyDlpack,
    "array protocol": OnlyArrayProtocol,
    "memoryview": memoryview,
    "torch": torch.tensor,
    "torch, transposed": lambda x: torch.tensor(x.T.copy()).T,
    "torch, with gradients": lambda x: torch.tensor(x, requires_grad=True),
    "torch, bfloat16": lambda x: torch.tensor(x).bfloat16(),
}


@pytest.mark.parametrize("source", SOURCES)
def test_upload_takes_other_libraries_arrays(device, rng, source):
    x = rng.integers(-99, 99, (3, 5)).astype(np.float32)
    assert np.array_equal(device.upload(SOURCES[source](x)).read_sync(), x)


def test_a_buffer_is_array_like(device, normal):
    x = normal(3, 5)
    buffer = device.upload(x)
    assert np.array_equal(np.asarray(buffer), x)
    assert np.asarray(buffer, np.float64).dtype == np.float64
    assert np.array_equal(np.from_dlpack(buffer, device="cpu"), x)
    assert np.array_equal(device.upload(buffer).read_sync(), x)
    with pytest.raises(ValueError, match="without a copy"):
        np.asarray(buffer, copy=False)
