from tests.graph.ops.samples import sample
from trueno.check.cases.sampling import ROWS, operands
from trueno.graph.ops.sampling import Sample


@sample(Sample)
def draws(draw):
    columns = draw.of(1, 63, 257, 4099)
    return Sample(), [draw.array((ROWS, columns)), *operands(columns, draw.seed)]
