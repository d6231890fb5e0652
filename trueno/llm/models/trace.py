"""One run of an architecture's forward pass, and a record of all that it asked for."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from trueno.graph.builder import ComputeGraph
from trueno.graph.handle import NodeId
from trueno.graph.value import Resident
from trueno.llm.files.reading import Settings
from trueno.llm.files.tensors import Floats
from trueno.llm.models.state import LayerState
from trueno.quant.array import QuantizedArray
from trueno.quant.host import Shape

Bytes = NDArray[np.uint8]


@dataclass(frozen=True)
class Description:
    """What a forward pass may know of a model. None of it needs the weights."""

    #: The keys under the architecture's name.
    settings: Settings
    vocab_size: int
    context: int
    #: Whether the file holds a tensor.
    has: Callable[[str], bool]
    #: The values of the small tensors that are used on the host.
    tables: Mapping[str, Floats]
    #: How many segments of an input an encoder tells apart.
    token_types: int = 1
    #: How the names of its tensors start, if they come from a file beside the model's.
    prefix: str = ""
    #: Those of the file's tensors, where they are known. A few sizes have no key.
    shapes: Mapping[str, Shape] = field(default_factory=dict)


class Cut(NamedTuple):
    """Rows `start` to `stop` of every `period` rows: one of the matrices that a tensor fuses."""

    start: int
    stop: int
    period: int

    def apply(self, rows: Bytes) -> Bytes:
        groups = rows.reshape(-1, self.period, rows.shape[-1])
        return groups[:, self.start : self.stop]

    def __str__(self) -> str:
        return f"[{self.start}:{self.stop}]"


class Selection(NamedTuple):
    """The rows of an output matrix that a draft head guesses among."""

    ids: tuple[int, ...]

    def apply(self, rows: Bytes) -> Bytes:
        return rows[list(self.ids)]

    def __str__(self) -> str:
        return f"[{len(self.ids)} rows]"


@dataclass(frozen=True)
class Weight:
    """A tensor of the file, or a cut of one, as the device holds it."""

    name: str
    stored_shape: Shape
    shape: Shape
    #: Products read any weight format. Everything else takes float32.
    packed: bool
    #: Each applies to the rows that the one before it leaves.
    cuts: tuple[Cut | Selection, ...] = ()
    #: Whether the last two axes of a float32 tensor change places, so that no step has to do that.
    is_transposed: bool = False

    @property
    def key(self) -> str:
        return self.name + "".join(map(str, self.cuts))

    def extract(self, tensor: QuantizedArray) -> QuantizedArray | Floats:
        if self.is_transposed:
            return np.ascontiguousarray(tensor.dequantize().mT)
        data = tensor.data
        # What is not packed is cut only if it is a bias, which has one value for each row.
        rows = prod(tensor.shape[:-1] if self.packed else tensor.shape)
        for cut in self.cuts:
            data = cut.apply(data.reshape(-1, tensor.nbytes // rows))
        array = QuantizedArray.from_bytes(data, tensor.dtype, self.shape)
        return array if self.packed else array.dequantize()


class BothWays(Enum):
    """Where a picture's tokens also see those that follow them in the picture."""

    NOWHERE = "nowhere"
    IN_WINDOWS = "in the layers that have a window"
    IN_ALL_LAYERS = "in all layers"
    PAST_WINDOWS = "in all layers, and no window hides the picture's earlier tokens"


@dataclass(frozen=True)
class Pictures:
    """The further inputs of a step that has a picture's tokens, or whose angles one has shifted."""

    #: (tokens, 1), and true for a picture's.
    is_picture: NodeId
    #: What the tower gave for each token. Those of text have zeros.
    rows: NodeId
    #: One for each token, end to end. See `graph/cache.py`.
    places: NodeId
    both_ways: BothWays

    def are_seen_whole(self, is_windowed: bool) -> bool:
        if self.both_ways is BothWays.IN_WINDOWS:
            return is_windowed
        return self.both_ways is not BothWays.NOWHERE


@dataclass
class Trace:
    """With no `buffers`, a survey: inputs stand in for the weights and for the layers' memories."""

    g: ComputeGraph
    model: Description
    buffers: Mapping[str, Resident] | None = None
    #: One for each of the `states` that the pass will declare.
    views: Sequence[Any] = ()
    pictures: Pictures | None = None

    weights: dict[str, Weight] = field(default_factory=dict)
    #: The shapes of the tensors that the pass reads, whether on the device or on the host.
    shapes: dict[str, Shape] = field(default_factory=dict)
    #: How the names of tensors begin that files may hold to no purpose.
    spare: list[str] = field(default_factory=list)
    states: list[LayerState] = field(default_factory=list)
    #: The number of the layer that keeps each.
    state_layers: list[int] = field(default_factory=list)
    #: For one token: the multiply-adds, and those of them that are in routed experts.
    products: int = 0
    expert_products: int = 0
    #: The values in a token's widest result of a layer.
    widest: int = 1

    def use(self, weight: Weight) -> NodeId:
        self.weights[weight.key], self.shapes[weight.name] = weight, weight.stored_shape
        if self.buffers is None:
            return self.g.add_leaf(weight.shape)
        return self.g.constant(self.buffers[weight.key])

    def table(self, name: str, size: int) -> Floats | None:
        """The values of an optional vector, if they are at hand and as many as they should be."""
        name = self.model.prefix + name
        if self.model.has(name):
            self.shapes[name] = (size,)
        values = self.model.tables.get(name)
        return values if values is not None and values.shape == (size,) else None
