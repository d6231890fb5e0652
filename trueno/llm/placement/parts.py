"""A model's weights and state, sorted into the parts that placement moves. No weight is read."""

import re
from collections import defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence
from math import prod

from trueno.core.numbers import round_up
from trueno.graph.ops.sampling import EDIT, TILE
from trueno.llm.engine.sampling import MOST_BIASES
from trueno.llm.engine.scheduler import StepLimits
from trueno.llm.engine.sizes import SHORT_CONTEXT, CacheBudget
from trueno.llm.models.network import Blueprint
from trueno.llm.models.state import SharedKv
from trueno.llm.placement.assignment import Assignment, Block, Demand, Sizes
from trueno.runtime.device import Device
from trueno.runtime.executor import executor_of
from trueno.runtime.memory import ALIGNMENT

_EMBEDDING, _OUTPUT = "token_embd.weight", "output.weight"
_FLOAT_BYTES = 4
#: The most that a step has alive at once: this many of a layer's widest result, of the residual
#: stream, and of the logits.
_WIDEST_COPIES, _RESIDUAL_COPIES, _LOGIT_COPIES = 3, 8, 4
#: Every plan has an input for its sequences' penalties. All have this many times the largest.
_EDIT_COPIES = 8


class Parts:
    """The keys of the weights in each part. They go by the names that GGUF gives every family."""

    def __init__(self, network: Blueprint, formats: Mapping[str, str]) -> None:
        """`formats` are those of the file's tensors, by name."""
        self.network, self._formats = network, formats
        #: The layers of a draft head follow these, and lie with the model's head.
        self.depth = network.depth
        self.tables: list[str] = []
        self.head: list[str] = []
        #: By layer.
        self.dense: dict[int, list[str]] = defaultdict(list)
        self.experts: dict[int, list[str]] = defaultdict(list)
        self.blocks = self._blocks()

        # An embedding that is the output matrix too is read whole for every token.
        tied = None if _OUTPUT in network.shapes else _EMBEDDING
        before_layers = []
        for key, weight in network.weights.items():
            found = re.match(r"blk\.(\d+)\.", weight.name)
            if found and (layer := int(found[1])) < self.depth:
                (self.experts if "_exps." in weight.name else self.dense)[layer].append(key)
            elif weight.name.endswith(_EMBEDDING) and weight.name != tied and not weight.cuts:
                self.tables.append(key)
            elif not self.dense and weight.name != tied:  # The pass reads it before any layer.
                before_layers.append(key)
            else:
                self.head.append(key)
        self.dense[0] += before_layers

    def dtype_of(self, key: str) -> str:
        weight = self.network.weights[key]
        return self._formats[weight.name] if weight.packed else "f32"

    def elements_in(self, keys: Iterable[str]) -> int:
        return sum(prod(self.network.weights[key].shape) for key in keys)

    def bytes_on(self, device: Device, keys: Iterable[str]) -> int:
        stored_bytes = executor_of(device).stored_bytes
        sizes = (stored_bytes(self.network.weights[key].shape, self.dtype_of(key)) for key in keys)
        return sum(round_up(size, ALIGNMENT) for size in sizes)

    def demand(self, devices: Sequence[Device], budget: CacheBudget, limits: StepLimits) -> Demand:
        def sizes(*groups: Iterable[str]) -> Sizes:
            keys = [key for group in groups for key in group]
            return tuple(self.bytes_on(device, keys) for device in devices)

        def state_of(layers: Container[int]) -> int:
            owners = enumerate(self.network.state_layers)
            return sum(budget.bytes_of_layer(number) for number, own in owners if own in layers)

        blocks = tuple(
            Block(
                layers,
                dense=sizes(*(self.dense[layer] for layer in layers)),
                experts=sizes(*(self.experts[layer] for layer in layers)),
                state=state_of(layers),
            )
            for layers in self.blocks
        )
        network = self.network
        width = network.shapes[_EMBEDDING][1]
        row = _WIDEST_COPIES * network.widest + _RESIDUAL_COPIES * width
        logits = _LOGIT_COPIES * _FLOAT_BYTES * round_up(network.vocab_size, TILE)
        edits = _EDIT_COPIES * EDIT.itemsize * (min(budget.context, SHORT_CONTEXT) + MOST_BIASES)
        return Demand(
            sizes(self.tables),
            blocks,
            sizes(self.head),
            head_state=state_of([layer for layer in network.state_layers if layer >= self.depth]),
            step=limits.rows * row * _FLOAT_BYTES,
            logits=limits.draws * (logits + edits),
        )

    def weight_places(self, assignment: Assignment) -> dict[str, int]:
        """The number of each weight's device, by its key."""
        places = dict.fromkeys(self.tables, assignment.tables)
        places |= dict.fromkeys(self.head, assignment.head)
        for number, layers in enumerate(self.blocks):
            for layer in layers:
                places |= dict.fromkeys(self.dense[layer], assignment.dense[number])
                places |= dict.fromkeys(self.experts[layer], assignment.experts[number])
        return places

    def state_places(self, assignment: Assignment) -> list[int]:
        """The number of each state's device."""
        pairs = zip(self.blocks, assignment.dense, strict=True)
        places = {layer: device for layers, device in pairs for layer in layers}
        return [places.get(layer, assignment.head) for layer in self.network.state_layers]

    def _blocks(self) -> list[range]:
        """A layer that reads another's keys and values joins it, and all between them."""
        layers = self.network.state_layers
        pairs = zip(layers, self.network.states, strict=True)
        owners = {own: layers[state.layer] for own, state in pairs if isinstance(state, SharedKv)}
        blocks: list[range] = []
        for layer in range(self.depth):
            first = layer
            while first > owners.get(layer, layer):
                first = blocks.pop().start
            blocks.append(range(first, layer + 1))
        return blocks
