import numpy as np

from tests.graph.ops.samples import sample
from trueno.graph.ops.paged import RecallRows, StoreRows


def pages_of(draw, size):
    return draw.array((1, 3, 16 * size)).view(np.int32)


@sample(StoreRows, views=False)
def store_rows(draw):
    """What it writes is checked by the models that read it back."""
    tokens, size = draw.of(1, 3, 17), draw.of(8, 40, 264)
    slots = draw.rng.permutation(50)[:tokens].astype(np.int32) - 1
    return StoreRows(), [draw.array((tokens, size)), pages_of(draw, size), slots]


@sample(RecallRows)
def recall_rows(draw):
    return RecallRows(), [pages_of(draw, draw.of(8, 40)), draw.indices(draw.shape(1, 2), 60)]
