import numpy as np

from tests.graph.ops.samples import sample
from trueno.graph.ops.attention import Attention, Rope
from trueno.graph.ops.delta import CausalConv, DeltaRule, Recurrence


@sample(Rope)
def rope(draw):
    x = draw.array((tokens := draw.of(1, 3, 65), 32))
    return Rope(2, style=draw.of("normal", "neox")), [x, draw.indices(tokens, 99, negative=False)]


@sample(Attention)
def attention(draw):
    q, keys = draw.array((draw.of(1, 3, 17), 32)), draw.of(17, 65)
    return Attention(2, 1, draw.of(True, False)), [q, *draw.array((2, keys, 16))]


def places(tokens):
    """From position 0, since each backend lays out a state in its own way."""
    return [np.arange(tokens, dtype=np.int32), np.int32([0])]


@sample(CausalConv, views=False)
def causal_conv(draw):
    tokens, channels, taps = draw.of(1, 3, 17), draw.of(1, 63, 257), draw.of(2, 4, 7, 16)
    history = np.zeros((1, taps - 1, channels), np.float32)
    inputs = [draw.array((tokens, channels)), draw.array((channels, taps)), history]
    return CausalConv(draw.of(False, True)), [*inputs, *places(tokens)]


@sample(Recurrence, views=False)
def recurrence(draw):
    tokens = draw.of(1, 3, 17)
    gates = draw.array((2 if draw.record is DeltaRule else 1, tokens, 4))
    weights = [draw.array((4,)), np.float32([-0.1, -0.5, -1, -4])]
    inputs = [draw.array((tokens, 112)) / 2, *gates, *weights, np.zeros((1, 4, 16, 12), np.float32)]
    return draw.record(2, draw.of(False, True)), [*inputs, *places(tokens)]
