from tests.graph.ops.samples import sample
from trueno.graph.ops.products import GetRows, Matmul, MulMat


@sample(Matmul, MulMat, tolerance=5e-5)
def product(draw):
    a, rows = draw.array(draw.shape(1)), draw.of(1, 3, 65)
    shape = (rows, a.shape[-1]) if draw.record is MulMat else (a.shape[-1], rows)
    return draw.record(), [a, draw.array(shape)]


@sample(GetRows)
def get_rows(draw):
    w = draw.array(draw.shape(2, 2))
    return GetRows(), [w, draw.indices(draw.shape(0, 1), len(w), negative=False)]
