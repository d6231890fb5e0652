"""Element types and storage formats are two tables."""

import numpy as np

import trueno
from trueno.core.dtypes import DTYPES
from trueno.quant.formats import FORMATS, element_type, is_packed


def test_a_name_means_an_element_type_or_a_packed_format_and_never_both():
    assert [name for name in DTYPES if is_packed(name)] == []
    assert [name for name in FORMATS if not is_packed(name)] == ["f32"]
    assert {element_type(name).name for name in FORMATS} == {"f32"}


def test_every_element_type_comes_back_from_a_device_as_itself():
    with trueno.open_device("cpu") as device:
        for name, dtype in DTYPES.items():
            values = np.array([0, 1, 1], dtype.numpy)
            found = device.upload(values, name).read_sync()
            np.testing.assert_array_equal(found, values, strict=True)
