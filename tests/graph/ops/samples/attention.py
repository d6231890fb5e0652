import numpy as np

from tests.graph.ops.samples import sample
from trueno.graph.ops.attention import Attention, Rope
from trueno.graph.ops.delta import GatedDelta


@sample(Rope)
def rope(draw):
    x = draw.array((tokens := draw.of(1, 3, 65), 32))
    return Rope(2, style=draw.of("normal", "neox")), [x, draw.indices(tokens, 99, negative=False)]


@sample(Attention)
def attention(draw):
    q, keys = draw.array((draw.of(1, 3, 17), 32)), draw.of(17, 65)
    return Attention(2, 1, draw.of(True, False)), [q, *draw.array((2, keys, 16))]


@sample(GatedDelta, views=False)
def gated_delta(draw):
    """From position 0, since each backend lays out a state in its own way."""
    tokens = draw.of(1, 3, 17)
    x, gates = draw.array((tokens, 112)), draw.array((2, tokens, 4))
    weights = [draw.array((112, 4)), draw.array((4,)), np.float32([-0.1, -0.5, -1, -4])]
    state = [np.zeros(shape, np.float32) for shape in ((1, 3, 112), (1, 4, 16, 12))]
    places = [np.arange(tokens, dtype=np.int32), np.int32([0])]
    return GatedDelta(2), [x, *gates, *weights, *state, *places]
