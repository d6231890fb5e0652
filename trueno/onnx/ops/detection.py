"""Non-maximum suppression."""

import numpy as np

from trueno.graph.op import Tensor
from trueno.graph.rules import require
from trueno.onnx.ops.indexing import true_places
from trueno.onnx.ops.table import Call, Int, op, take, take_along

_MOST_PAIRS = 2**31 - 2**20
# Rounds between two looks at whether anything still changes. Real scenes settle within them.
_ROUNDS = 4


@op("NonMaxSuppression")
def non_max_suppression(
    call: Call,
    boxes: Tensor,
    scores: Tensor,
    most: Int | None = None,
    most_overlap: Tensor = None,
    least_score: Tensor = None,
    *,
    center_point_box: int,
) -> Tensor:
    """Each round keeps the boxes that no better one of the last round's overlaps. That ends at
    what the usual walk from the best box down keeps, and needs no thread to wait for another."""
    least = -np.inf if least_score is None else least_score.reshape(())
    count = int(call.trace.known((scores > least).sum(-1).max())[0]) if scores.size and most else 0
    if not count or most is None:
        return np.zeros((0, 3), np.int64)
    images, classes, _ = scores.shape
    require(
        images * classes * count**2 <= _MOST_PAIRS,
        f"{count:,} boxes pass the score threshold, which makes too many pairs; raise it",
    )
    order = np.argsort(-scores, kind="stable")[..., :count]
    passes = np.take_along_axis(scores, order, -1) > least
    chosen = take_along(boxes[:, None], order[..., None], 2)
    a, b = chosen[..., :2], chosen[..., 2:]
    low, high = (a - b / 2, a + b / 2) if center_point_box else (np.minimum(a, b), np.maximum(a, b))
    area, ranks = (high - low).prod(-1), np.arange(count)

    common = 1.0
    for start, end in ((low[..., n, None], high[..., n, None]) for n in range(2)):
        common = common * np.maximum(np.minimum(end, end.mT) - np.maximum(start, start.mT), 0)
    overlap = common / (area[..., None] + area[..., None, :] - common)
    limit = 0.0 if most_overlap is None else most_overlap.reshape(())
    hides = (common > 0) & (overlap > limit) & (call.handle(ranks)[:, None] > ranks)

    kept, is_settled = passes, np.array(False)
    while not is_settled:
        for _ in range(_ROUNDS):
            before, kept = kept, passes & ~(hides & kept[..., None, :]).any(-1)
        (is_settled,) = call.trace.known(np.equal(before, kept).all(), keeping=(hides, kept))
    places = true_places(call, (kept & (np.cumsum(kept, -1) <= min(most, count))).ravel())
    rows = places // count
    return np.stack([rows // classes, rows % classes, take(order.ravel(), places)], -1)
