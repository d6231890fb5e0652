"""What a family's forward pass is given: the embedding, the layers and the output matrix."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import cast

import numpy as np

from trueno.core.errors import InvalidValueError
from trueno.graph.cache import Rotary
from trueno.graph.handle import NodeId
from trueno.llm.files.reading import Settings
from trueno.llm.models.layers import Layer, head_dim_of
from trueno.llm.models.parameters import Parameters
from trueno.llm.models.rope import scaled_rope
from trueno.llm.models.trace import Trace

MAX_LAYERS = 1024


@dataclass(frozen=True)
class Step:
    """The inputs of a pass. `rows` picks the tokens that need logits, if not all do."""

    tokens: NodeId
    positions: NodeId
    rows: NodeId | None = None
    #: For an encoder, which text of a pair each token belongs to.
    segments: NodeId | None = None
    #: All positions are below this, if it is less than the context.
    reach: int | None = None


class Net(Parameters):
    #: What a draft head goes on from. `logits` sets it.
    hidden: NodeId

    def __init__(self, trace: Trace, step: Step) -> None:
        super().__init__(trace, "")
        self.step, self.settings = step, trace.model.settings
        self.reach, self.vocab_size = step.reach or trace.model.context, trace.model.vocab_size
        self.token_types = trace.model.token_types
        self.width = self.settings.count("embedding_length")
        self.blocks, self.depth = self.settings.count("block_count"), depth_of(self.settings)
        self._numbers = range(self.depth)
        trace.spare += [f"blk.{number}." for number in range(self.depth, self.blocks)]

    def embed(self, scale: float = 1) -> NodeId:
        """The first layer's input. A picture's rows take the place of tokens, unscaled."""
        x = self.look_up("token_embd", self.width)
        x = x if scale == 1 else x * scale
        if not (pictures := self.trace.pictures):
            return x
        return cast(NodeId, np.where(pictures.is_picture, pictures.rows[:, : self.width], x))

    def look_up(self, name: str, size: int) -> NodeId:
        table = self.tensor(f"{name}.weight", self.vocab_size, size, packed=True)
        return self.g.get_rows(table, self.step.tokens)

    def with_deepstack(self, x: NodeId, number: int) -> NodeId:
        """A layer's result, plus what a picture's rows have for that layer after the embedding."""
        start, pictures = (number + 1) * self.width, self.trace.pictures
        if not pictures or start >= pictures.rows.shape[-1]:
            return x
        return self.g.add(x, pictures.rows[:, start : start + self.width])

    def layers(self, period: int = 0, first_is_global: bool = False) -> Iterator[Layer]:
        """If the file has a window, one layer in `period` does without it, unless it says how."""
        windowed = self.settings.count_or_zero("attention.sliding_window") > 0
        pattern = self.pattern("attention.sliding_window_pattern", period, first_is_global)
        for number in self._numbers:
            yield self._layer(number, windowed and pattern[number])

    def pattern(self, key: str, period: int, from_first: bool = False) -> list[bool]:
        """A flag for each block: the key's list, or all but every nth for the key's number n.

        Those are the last of each n or, `from_first`, the first. A draft head's is off.
        """
        value = self.settings.get(key, period)
        if isinstance(value, list) and len(value) >= self.depth:
            flags = [bool(flag) for flag in value]
        elif value == 0:
            flags = [True] * self.depth
        else:
            every = self.settings.count(key, period)
            odd_one = 0 if from_first else every - 1
            flags = [number % every != odd_one for number in range(self.depth)]
        return flags + [False] * (self.blocks - len(flags))

    def rope(
        self,
        style: str,
        whole_pairs: bool = True,
        head_dim: int | None = None,
        magnitude: float | None = None,
    ) -> Rotary:
        """The style "normal" pairs a head's neighbours, and "neox" its two halves."""
        head_dim = head_dim or head_dim_of(self.settings_of(0))
        return scaled_rope(self.trace, style, head_dim, whole_pairs, magnitude)

    def logits(self, x: NodeId, norm: str | None = "output_norm") -> NodeId:
        """The last norm, and the output matrix, for which the embedding may stand in."""
        self.hidden = x
        x = x if self.step.rows is None else self.g.get_rows(x, self.step.rows)
        h = self.norm(x, norm) if norm else x
        self.trace.products += self.vocab_size * self.width
        matrix = self.tensor(self.output_matrix, self.vocab_size, self.width, packed=True)
        logits = self.scaled(self.g.mul_mat(h, matrix), "output")
        return self.adapted([logits], h, "output", [self.vocab_size])[0]

    @property
    def output_matrix(self) -> str:
        return "output.weight" if self.has("output.weight") else "token_embd.weight"

    def _layer(self, number: int, sliding: bool) -> Layer:
        return Layer(self.trace, number, self.settings_of(number), sliding)

    def settings_of(self, number: int) -> Settings:
        own = {
            key: value[number]
            for key, value in self.settings.values.items()
            if isinstance(value, list) and len(value) == self.blocks
        }
        return replace(self.settings, values={**self.settings.values, **own})


def depth_of(settings: Settings) -> int:
    """The model's own layers. Any further blocks are a draft head's."""
    blocks = settings.count("block_count")
    if blocks > MAX_LAYERS:
        raise InvalidValueError(f"block_count is {blocks:,}; the limit is {MAX_LAYERS:,}")
    return blocks - min(settings.count_or_zero("nextn_predict_layers"), blocks - 1)
