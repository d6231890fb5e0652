from tests.graph.ops.samples import sample
from trueno.graph.ops.attention import Attention, Rope


@sample(Rope)
def rope(draw):
    x = draw.array((tokens := draw.of(1, 3, 65), 32))
    return Rope(2, style=draw.of("normal", "neox")), [x, draw.indices(tokens, 99, negative=False)]


@sample(Attention)
def attention(draw):
    q, keys = draw.array((draw.of(1, 3, 17), 32)), draw.of(17, 65)
    return Attention(2, 1, draw.of(True, False)), [q, *draw.array((2, keys, 16))]
