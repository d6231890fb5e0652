from tests.graph.ops.samples import sample
from trueno.graph.ops.convolution import Conv
from trueno.graph.ops.experts import Experts, Route, ScoredRoute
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


@sample(Conv, tolerance=5e-5)
def conv(draw):
    axes, groups = range(draw.of(1, 2, 3)), draw.of(1, 3)
    window, channels = [draw.of(1, 2, 3) for _ in axes], draw.of(1, 4)
    stride, dilation = (tuple(draw.of(1, 2) for _ in axes) for _ in range(2))
    padding = tuple((draw.of(0, 2), draw.of(-1, 0, 1)) for _ in axes)
    x = draw.array((draw.of(1, 2), groups * channels, *(draw.of(6, 9) for _ in axes)))
    w = draw.array((groups * draw.of(1, 7), channels, *window))
    return Conv(stride, padding, dilation, groups, draw.of(False, True)), [x, w]


@sample(Route)
def route(draw):
    logits = draw.array(draw.shape(1))
    return Route(min(logits.shape[-1], 3), draw.of(False, True)), [logits]


@sample(ScoredRoute)
def scored_route(draw):
    groups, size = draw.of(1, 3, 8), draw.of(2, 5, 33)
    logits, bias = draw.array((*draw.shape(0, 1), groups * size)), draw.array((groups * size,))
    used, score = draw.of(1, groups), draw.of("softmax", "sigmoid")
    op = ScoredRoute(2, draw.of(False, True), score, groups, used, 2.5)
    return op, [logits, bias] if draw.of(False, True) else [logits]


@sample(Experts, tolerance=5e-5)
def experts(draw):
    tokens, (count, width, hidden) = draw.shape(0, 1), (draw.of(1, 3, 8, 17) for _ in range(3))
    stacks = [draw.array((count, *x)) / 4 for x in [(hidden, width)] * 2 + [(width, hidden)]]
    biases = [draw.array(stack.shape[:2]) for stack in stacks] * draw.of(0, 1)
    chosen = [draw.indices((*tokens, 2), count, negative=False), draw.array((*tokens, 2))]
    return Experts(), [draw.array((*tokens, width)), *chosen, *stacks, *biases]
