import numpy as np

from tests.graph.ops.samples import sample
from trueno.graph.ops import pooling, words


@sample(pooling.MaxPool, pooling.ArgmaxPool, pooling.SumPool)
def pool(draw):
    axes = range(draw.of(1, 2, 3))
    size, stride, dilation = (tuple(draw.of(1, 2, 3) for _ in axes) for _ in range(3))
    padding = tuple((draw.of(0, 1), draw.of(0, 2)) for _ in axes)
    op = draw.record(size, stride, padding, dilation)
    shape = (*draw.shape(0, 1), *(reach + draw.of(0, 1, 6) for reach in op.reach))
    if draw.record is pooling.SumPool:
        return op, [draw.array(shape), op.averaging(shape, ((0, 0),) * len(axes))]
    return op, [draw.array(shape, draw.dtype(("f32", "i32")))]


@sample(words.Bitcast)
def bitcast(draw):
    x = draw.array(draw.shape())
    return words.Bitcast(), [x if draw.dtype(("f32", "i32")) == "f32" else x.view(np.int32)]


@sample(words.RoundFloat, tolerance=0)
def round_float(draw):
    op = draw.of(words.RoundFloat(), words.RoundFloat(3, 2.0**-6, 448.0, 448.0))
    shape = draw.shape(1)
    return op, [draw.array(shape) * np.float32(2) ** draw.array(shape, "i32").astype("f4") / 2**20]
