"""Passes that give each text of a batch a vector or a score, and keep nothing between steps.

A step is (texts, tokens), whose padding has the position -1. A decoder's own forward pass runs in
this way too, if its file names a pooling.
"""

from collections.abc import Callable
from itertools import count, takewhile
from typing import Any

import numpy as np
from gguf.constants import PoolingType

from trueno.core.errors import UnsupportedError
from trueno.graph.handle import NodeId
from trueno.llm.files.reading import Settings, quoted
from trueno.llm.models.layers import Layer
from trueno.llm.models.net import Net, Step
from trueno.llm.models.rope import turning
from trueno.llm.models.state import Kv, LayerState
from trueno.llm.models.trace import Trace
from trueno.quant.host import Shape

#: The last matrix of a reranker.
SCORER = "cls.output.weight"
#: The key of the prompt in which a decoder judges a {query} and a {document}.
RERANK_TEMPLATE = "tokenizer.chat_template.rerank"
#: Dense modules are numbered as sentence-transformers lists them, after the model and its pooling.
FIRST_DENSE = 2
_POOLINGS = {
    PoolingType.NONE: "mean",
    PoolingType.MEAN: "mean",
    PoolingType.CLS: "cls",
    PoolingType.LAST: "last",
    "max": "max",  # GGUF has no number for it.
}


class EncoderLayer(Layer):
    def __init__(self, net: "EncoderNet", trace: Trace, *arguments: Any) -> None:
        super().__init__(trace, *arguments)
        self._net = net

    def attend_in(
        self, cache: Kv, q: NodeId, k: NodeId, v: NodeId | None, **options: Any
    ) -> NodeId:
        """Within each text. A `mask` among the options must hide the padding itself."""
        places = np.arange(q.shape[-2])
        if cache.rotary.frequencies:
            q, k = map(turning(self.g, cache.rotary, cache.head_dim, places), (q, k))
        window = self.settings.count("attention.sliding_window") if self.sliding else None
        if self._net.is_causal:  # Padding comes last, so no token sees it.
            options |= {"window": window}
        else:
            options = {"causal": False, "mask": self._net.mask(window), **options}
        return self.g.attention(q, k, v, self.heads, cache.kv_heads, **options)

    def keep(self, state: LayerState, shape: Shape, op: Callable[[Any], NodeId]) -> NodeId:
        raise UnsupportedError("an embedder with recurrent layers or shared keys is not supported")


class EncoderNet(Net):
    def __init__(self, trace: Trace, step: Step, is_causal: bool) -> None:
        super().__init__(trace, step)
        self.is_causal = is_causal

    def mask(self, window: int | None) -> NodeId:
        """Which keys a token sees. A window reaches half its size to each side."""
        is_token: NodeId = (self.step.positions >= 0)[..., None, None, :]
        length = self.step.positions.shape[-1]
        if window is None or length <= window // 2:
            return is_token
        places = self.g.constant(np.arange(length, dtype=np.int32), "i32")
        is_near: NodeId = is_token & (abs(places[:, None] - places) <= window // 2)
        return is_near

    def logits(self, x: NodeId, norm: str | None = "output_norm") -> NodeId:
        """In place of a decoder's logits, each text's vector or score."""
        self.ignore("output.weight")
        x = self.norm(x, norm) if norm else x
        if self.settings.get("pooling_type") != PoolingType.RANK:
            return embedding(self, x)
        answers = len(self.settings.get("classifier.output_labels", ["score"]))
        scores = self.linear(pooled(self, x, "last"), "cls.output", answers)
        # With two answers, the score is how far "yes" is ahead of "no".
        result: NodeId = scores if answers == 1 else scores[..., :1] - scores[..., 1:2]
        return result

    def _layer(self, number: int, sliding: bool) -> Layer:
        return EncoderLayer(self, self.trace, number, self.settings_of(number), sliding)


def pooling_of(settings: Settings, key: str = "pooling_type") -> str:
    """A file that says nothing gets the mean."""
    given = settings.get("trueno.pooling", settings.get(key, PoolingType.NONE))
    if not isinstance(given, int | str) or given not in _POOLINGS:
        settings.refuse(f"the pooling type {quoted(given)} is not supported")
        return "mean"
    return _POOLINGS[given]


def pooled(net: Net, x: NodeId, pooling: str) -> Any:
    """One row for each text."""
    if pooling == "cls":
        return x[..., 0, :]
    positions = net.step.positions[..., None]
    if pooling == "max":
        return np.where(positions >= 0, x, -1e30).max(-2)
    if pooling == "last":
        return np.where(positions >= positions.max(-2, keepdims=True), x, 0).sum(-2)
    return np.where(positions >= 0, x, 0).sum(-2) / (positions >= 0).astype(np.float32).sum(-2)


def embedding(net: Net, x: NodeId) -> NodeId:
    """What sentence-transformers does after the model: pool, project and normalize."""
    vector: NodeId = pooled(net, x, pooling_of(net.settings))
    names = (f"dense_{number}" for number in count(FIRST_DENSE))
    for name in takewhile(lambda name: net.has(f"{name}.weight"), names):
        size = net.settings.count(f"{name}_feat_out", net.rows_of(f"{name}.weight", net.width))
        vector = net.linear(vector, name, size)
        if net.settings.get(f"trueno.{name}_tanh"):
            vector = net.g.tanh(vector)
    if net.settings.get("trueno.normalize", True):
        vector = vector / net.g.sqrt((vector * vector).sum(-1, keepdims=True)).clip(1e-12)
    return vector
