"""Draft heads: small networks that guess a model's next tokens from its hidden state."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from gguf.constants import TokenType
from numpy.typing import NDArray

from trueno.core.errors import InvalidValueError
from trueno.graph.builder import ComputeGraph
from trueno.graph.handle import NodeId
from trueno.graph.value import Resident
from trueno.llm.models.net import Net, Step, depth_of
from trueno.llm.models.parameters import Parameters
from trueno.llm.models.state import Kv, LayerState
from trueno.llm.models.trace import Description, Selection, Trace, Weight

#: Vocabularies are in order of frequency. Reading all of a large one's output matrix would cost a
#: guess far more than the head itself does.
FREQUENT_TOKENS = 32_768


@dataclass(frozen=True)
class Target:
    """What a head is given of its model: for each row, a state and the token that follows it."""

    hidden: NodeId
    embedded: NodeId
    #: The ids to guess among.
    tokens: tuple[int, ...]
    #: Those of the model's layers. None if the head is only being converted.
    states: Sequence[LayerState] | None


class HeadNet(Net):
    """Turns a family's own forward pass into that of the head in its file.

    Such a head is one more block, whose input is made from the `target`. A head in a file of its
    own has all of that file's blocks.
    """

    def __init__(self, trace: Trace, step: Step, target: Target, has_own_file: bool) -> None:
        super().__init__(trace, step)
        self.target = target
        self._numbers = range(self.blocks) if has_own_file else range(self.depth, self.depth + 1)
        self._own = Parameters(trace, f"blk.{self.depth}.nextn.")

    def embed(self, scale: float = 1) -> NodeId:
        embedded = self._own.norm(self.target.embedded, "enorm")
        hidden = self._own.norm(self.target.hidden, "hnorm")
        return self._own.linear(self.g.concat([embedded, hidden], -1), "eh_proj", self.width)

    def logits(self, x: NodeId, norm: str | None = "output_norm") -> NodeId:
        """Those of the target's `tokens` alone."""
        if self._own.has("shared_head_norm.weight"):
            self.hidden = self._own.norm(x, "shared_head_norm")
        else:
            self.hidden = self.norm(x, norm) if norm else x
        count = len(self.target.tokens)
        cuts = (Selection(self.target.tokens),) if count < self.vocab_size else ()
        name, stored = self.prefix + self.output_matrix, (self.vocab_size, self.width)
        matrix = self.trace.use(Weight(name, stored, (count, self.width), True, cuts))
        self.trace.products += count * self.width
        return self.scaled(self.g.mul_mat(self.hidden, matrix), "output")

    def layer_with(self, cache: Kv) -> int:
        """The model's last layer that keeps such a cache."""
        if self.target.states is None:
            return 0
        found = [number for number, state in enumerate(self.target.states) if state == cache]
        if not found:
            raise InvalidValueError("its attention fits none of the model's layers")
        return found[-1]


@dataclass
class Head:
    """A row has the model's hidden state at a position, and the token at the next one.

    Its logits guess the token after that.
    """

    pass_of_head: Callable[[Net], NodeId]
    description: Description
    model: Description
    model_states: Sequence[LayerState]
    ids: tuple[int, ...]
    #: Whether it has a cache of its own, in which each guess takes the next position. Otherwise it
    #: reads the model's, and stays at the last position there.
    keeps_state: bool = False
    #: The multiply-adds of one guess.
    products: int = 0

    @cached_property
    def tokens(self) -> NDArray[np.int32]:
        """The id that each of its logits stands for."""
        return np.array(self.ids, np.int32)

    def start(self, g: ComputeGraph, weights: Mapping[str, Resident], hidden: NodeId) -> NodeId:
        """The `hidden` of a first guess, from the model's residual stream."""
        return Parameters(Trace(g, self.model, weights), "").norm(hidden, "output_norm")

    def forward(
        self,
        g: ComputeGraph,
        weights: Mapping[str, Resident],
        tokens: NodeId,
        hidden: NodeId,
        positions: NodeId,
        views: Sequence[Any],
    ) -> tuple[NodeId, NodeId]:
        """The logits, and the `hidden` of the next guess. `views` are of all the states."""
        trace = Trace(g, self.description, weights, views[len(self.model_states) :])
        step = Step(tokens, positions)
        return self.run(trace, step, hidden, Net(Trace(g, self.model, weights), step).embed())

    def run(
        self, trace: Trace, step: Step, hidden: NodeId, embedded: NodeId
    ) -> tuple[NodeId, NodeId]:
        target = Target(hidden, embedded, self.ids, self.model_states)
        net = HeadNet(trace, step, target, has_own_file=bool(self.description.prefix))
        return self.pass_of_head(net), net.hidden


def holds_head(model: Description) -> bool:
    """Some files count a head's block, and leave out its tensors."""
    depth = depth_of(model.settings)
    is_counted = depth < model.settings.count("block_count")
    return is_counted and model.has(f"blk.{depth}.nextn.eh_proj.weight")


def frequent_tokens(metadata: Mapping[str, Any], vocab_size: int) -> tuple[int, ...]:
    """The first ids, and those that come late though they are common: markers and characters."""
    first = range(min(FREQUENT_TOKENS, vocab_size))
    texts, kinds = (metadata.get(f"tokenizer.ggml.{key}") for key in ("tokens", "token_type"))
    if not isinstance(texts, list) or not isinstance(kinds, list):
        return tuple(first)
    later = range(len(first), min(len(texts), len(kinds), vocab_size))
    return (*first, *(i for i in later if _is_common(str(texts[i]), kinds[i])))


def _is_common(text: str, kind: object) -> bool:
    if kind in (TokenType.CONTROL, TokenType.USER_DEFINED):
        return "unused" not in text and "reserved" not in text
    return len(text) == 1 and (text.isascii() or text == "\u2581")
