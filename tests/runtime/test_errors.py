"""Bad input is refused when it is queued, by name, and leaves the batch as it was."""

import numpy as np
import pytest

import trueno


def zeros(batch, *shape, dtype=None):
    return batch.upload(np.zeros(shape), dtype)


CASES = {
    "mul_mat: x has 1536 columns but w has 896": lambda b: b.mul_mat(
        zeros(b, 1536), zeros(b, 2, 896)
    ),
    r"mul_mat: w has shape \(4,\)": lambda b: b.mul_mat(zeros(b, 4), zeros(b, 4)),
    r"add: shapes \(3,\) and \(4,\) do not broadcast": lambda b: b.add(zeros(b, 3), zeros(b, 4)),
    "matmul: .* has 3 columns but .* has 4 rows": lambda b: b.matmul(
        zeros(b, 2, 3), zeros(b, 4, 2)
    ),
    "dot: needs two vectors": lambda b: b.dot(zeros(b, 3), zeros(b, 4)),
    "sum: axis 2 is out of range": lambda b: b.sum(zeros(b, 3, 4), 2),
    "axis must be a whole number": lambda b: b.sum(zeros(b, 3, 4), 0.5),
    "max: .* has no values": lambda b: b.max(zeros(b, 0)),
    "softmax: x has shape": lambda b: b.softmax(zeros(b)),
    "rms_norm: x has 4 columns but gamma": lambda b: b.rms_norm(zeros(b, 4), zeros(b, 3)),
    "rms_norm: eps must be": lambda b: b.rms_norm(zeros(b, 4), zeros(b, 4), -1),
    'get_rows: ids is f32; create it with dtype="i32"': lambda b: b.get_rows(
        zeros(b, 2, 2), zeros(b, 1)
    ),
    "relu: needs f32 or f64, but an input is f16": lambda b: b.relu(zeros(b, 2, dtype="f16")),
    "rope: x has 10 columns, which do not divide into 4 heads": lambda b: b.rope(
        zeros(b, 1, 10), zeros(b, 1, dtype="i32"), 4
    ),
    "rope: style is 'gptj'": lambda b: b.rope(
        zeros(b, 1, 8), zeros(b, 1, dtype="i32"), style="gptj"
    ),
    "rope: .* has 2 tokens but positions": lambda b: b.rope(
        zeros(b, 2, 8), zeros(b, 3, dtype="i32")
    ),
    "attention: 3 heads cannot share 2": lambda b: b.attention(
        zeros(b, 1, 6), k := zeros(b, 1, 4), k, 3, 2
    ),
    "attention: heads have 600 values; the limit is 576": lambda b: b.attention(
        *[zeros(b, 1, 600)] * 3
    ),
    "attention: mask .* does not broadcast": lambda b: b.attention(
        *[zeros(b, 2, 4)] * 3, mask=zeros(b, 2, 2, 2)
    ),
    "attention: cache is 'yes'": lambda b: b.attention(*[zeros(b, 2, 4)] * 3, cache="yes"),
    "reshape: .* has 6 values": lambda b: b.reshape(zeros(b, 6), (4, -1)),
    "transpose: axes .* must name each axis": lambda b: b.transpose(zeros(b, 2, 3), (0, 0)),
    "slice: step must not be 0": lambda b: b.slice(zeros(b, 3), step=0),
    "concat: .* differ outside axis 0": lambda b: b.concat([zeros(b, 2, 3), zeros(b, 2, 4)]),
    "concat: takes 1 to": lambda b: b.concat([]),
    "gelu: approximate is 'fast'": lambda b: b.gelu(zeros(b, 1), "fast"),
    "factor must be a number, not '2'": lambda b: b.scale(zeros(b, 1), "2"),
    "factor must be a number, not BufferId": lambda b: b.scale(zeros(b, 1), zeros(b, 1)),
    "unknown dtype 'q4_k'.*trueno.quantize": lambda b: zeros(b, 256, dtype="q4_k"),
    "i32 holds whole numbers": lambda b: b.upload([1.5], "i32"),
    "out of range for i32": lambda b: b.upload([2**31], "i32"),
    "expected real numbers": lambda b: b.upload([1j]),
    "cannot read list as an array": lambda b: b.upload([[1], [2, 3]]),
    r"has shape \(3,\), but the data has \(4,\)": lambda b: b.write(zeros(b, 3), np.zeros(4)),
    "write: takes an id from upload": lambda b: b.write(b.relu(zeros(b, 3)), np.zeros(3)),
    "expected a Buffer": lambda b: b.import_buffer(np.zeros(3)),
    "expected a PipelineCache": lambda b: b.execute_with_cache_sync({}),
}


@pytest.mark.parametrize("message", CASES)
def test_bad_input_is_named(message):
    batch = trueno.GpuCommandBatch(trueno.open_device("cpu"))
    good = batch.relu(batch.upload([-1, 2]))
    with pytest.raises(ValueError, match=message) as caught:
        CASES[message](batch)
    assert isinstance(caught.value, trueno.TruenoError)
    assert "\n" not in str(caught.value)
    batch.execute_sync()
    assert batch.read_sync(good).tolist() == [0, 2]
