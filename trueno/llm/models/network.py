"""A model's forward pass, checked against its file and ready to be written into graphs."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from math import prod
from typing import Any

import numpy as np

from trueno.core.errors import InvalidValueError
from trueno.graph.builder import ComputeGraph
from trueno.graph.handle import NodeId
from trueno.graph.value import Resident
from trueno.llm.files.companions import check_is_model
from trueno.llm.files.gguf_file import GgufFile
from trueno.llm.files.gguf_header import stored_bytes
from trueno.llm.files.reading import Settings, blaming, gathering, quoted
from trueno.llm.files.tensors import Floats
from trueno.llm.models.catalog import architecture_named
from trueno.llm.models.layers import MAX_LAYERS, Net, Step
from trueno.llm.models.rope import TABLES
from trueno.llm.models.trace import Description, Trace
from trueno.quant.host import Shape
from trueno.runtime.buffer import Buffer
from trueno.runtime.device import Device

DEFAULT_CONTEXT = 4096
SUPPRESSED = "tokenizer.ggml.suppress_tokens"


class Blueprint:
    """What a model is made of, found by running its forward pass once without any weights.

    `has` tells which optional tensors there are. `tables` are those that RoPE is made from.
    """

    def __init__(
        self,
        metadata: Mapping[str, Any],
        vocab_size: int,
        has: Callable[[str], bool],
        tables: Mapping[str, Floats] | None = None,
        context: int | None = None,
    ) -> None:
        check_is_model(metadata)
        self.architecture = architecture_named(metadata["general.architecture"])
        prefix = f"{self.architecture.name}."
        own = {key: value for key, value in metadata.items() if key.startswith(prefix)}
        settings = Settings(own, prefix)
        self.vocab_size, self.trained_context = vocab_size, settings.count("context_length")
        self.context = context or min(DEFAULT_CONTEXT, self.trained_context)
        types = Settings(metadata).count("tokenizer.ggml.token_type_count", 1)
        self._model = Description(settings, vocab_size, self.context, has, tables or {}, types)

        with gathering() as refusals:
            g = ComputeGraph()
            trace = Trace(g, replace(self._model, settings=replace(settings, refusals=refusals)))
            is_causal = not self.architecture.encodes
            otherwise = "bidirectional attention" if is_causal else "causal attention in an encoder"
            trace.model.settings.insist("attention.causal", is_causal, otherwise)
            if "prism.hadamard.version" in metadata:
                refusals.append("weights that expect a Hadamard transform are not supported")
            tokens, positions, segments = (g.add_leaf(1, "i32") for _ in range(3))
            self.architecture.forward(Net(trace, Step(tokens, positions, None, segments)))
        self.shapes, self.weights, self._spare = trace.shapes, trace.weights, tuple(trace.spare)
        #: One for each layer.
        self.states = tuple(trace.states)
        self.products, self.widest = trace.products, trace.widest
        self._suppressed = _suppressed_tokens(metadata, vocab_size)

    def check(self, shapes: Mapping[str, Shape]) -> None:
        """Refuse a missing or misshapen tensor, and any that the forward pass would ignore."""
        for name, expected in self.shapes.items():
            if name not in shapes:
                raise InvalidValueError(f"tensor {name} is missing")
            # llama.cpp stores a matrix of one row as a vector.
            if expected not in (shapes[name], (1, *shapes[name])):
                raise InvalidValueError(
                    f"tensor {name} has shape {shapes[name]}, expected {expected}"
                )
        if unused := [n for n in shapes.keys() - self.shapes if not n.startswith(self._spare)]:
            self._model.settings.refuse(
                f"tensor {quoted(min(unused))} has no place in trueno's "
                f"{len(self.states)}-layer {self.architecture.name} model"
            )

    def check_vocabulary(self, tokens: int) -> None:
        if tokens != self.vocab_size:
            raise InvalidValueError(
                f"the tokenizer has {tokens} tokens but the embedding has {self.vocab_size} rows"
            )

    def bytes_in(self, formats: Mapping[str, str]) -> int:
        """The size of the weights on a device, when the file's tensors have these formats."""
        return sum(
            stored_bytes(formats[w.name], w.shape) if w.packed else 4 * prod(w.shape)
            for w in self.weights.values()
        )

    def forward(
        self,
        g: ComputeGraph,
        weights: Mapping[str, Resident],
        tokens: NodeId,
        positions: NodeId,
        views: Sequence[Any],
        rows: NodeId | None = None,
        segments: NodeId | None = None,
    ) -> NodeId:
        """The logits of `tokens`, or only of those at `rows`. `views` are of each layer's state."""
        trace = Trace(g, self._model, weights, views)
        return self.architecture.forward(Net(trace, Step(tokens, positions, rows, segments)))

    def drawable(self, g: ComputeGraph, logits: NodeId) -> NodeId:
        """`logits` for sampling: the tokens that the file says never to draw are ruled out."""
        if not self._suppressed:
            return logits
        bias = np.zeros(self.vocab_size, np.float32)
        bias[self._suppressed] = -np.inf
        return g.add(logits, g.constant(bias))


class Network(Blueprint):
    """The model in a GGUF file."""

    def __init__(self, file: GgufFile, context: int | None = None) -> None:
        check_is_model(file.metadata)
        shapes = {name: tensor.shape for name, tensor in file.tensors.items()}
        with np.errstate(invalid="ignore"):
            tables = {name: file.tensors[name].dequantize() for name in TABLES if name in shapes}
        context = _trusted_context(file, context)
        blocks = file.metadata.get(f"{file.metadata.get('general.architecture')}.block_count")
        if isinstance(blocks, int) and len(shapes) < blocks <= MAX_LAYERS:
            raise InvalidValueError(f"block_count is {blocks}, but there are {len(shapes)} tensors")
        super().__init__(file.metadata, vocab_size_of(shapes), shapes.__contains__, tables, context)
        self.check(shapes)
        self.weight_bytes = self.bytes_in({name: t.dtype for name, t in file.tensors.items()})
        self._file = file

    def upload(self, device: Device) -> dict[str, Buffer]:
        """The `weights` of `forward`."""
        buffers = {}
        for key, weight in self.weights.items():
            buffers[key] = device.upload(weight.extract(self._file.tensors[weight.name]))
            self._file.release(weight.name)
        return buffers


def read_network(file: GgufFile, context: int | None = None) -> Network:
    with blaming(file.path):
        return Network(file, context)


def vocab_size_of(shapes: Mapping[str, Shape]) -> int:
    if len(shape := shapes.get("token_embd.weight", ())) != 2:
        raise InvalidValueError("tensor token_embd.weight is missing or is not a matrix")
    return shape[0]


def _suppressed_tokens(metadata: Mapping[str, Any], vocab_size: int) -> list[int]:
    """As in llama.cpp, an id outside the vocabulary is passed over."""
    ids = metadata.get(SUPPRESSED, [])
    if not isinstance(ids, list) or not all(type(token) is int for token in ids):
        raise InvalidValueError(f"{SUPPRESSED} is {quoted(ids)}, not a list of token ids")
    return [token for token in ids if 0 <= token < vocab_size]


def _trusted_context(file: GgufFile, context: int | None) -> int | None:
    """trueno 0.1 stored a sliding window as the context length, so past that it may be wrong."""
    keys, name = file.metadata, file.metadata.get("general.architecture")
    is_from_first_converter = (
        "general.type" not in keys  # llama.cpp has written this for longer than the next two.
        and {f"{name}.vocab_size", f"{name}.attention.key_length"} <= keys.keys()
        and keys.get("general.name") != f"random {name}"
    )
    limit = keys.get(f"{name}.context_length")
    if not (is_from_first_converter and context and type(limit) is int and 0 < limit < context):
        return context
    warnings.warn(
        f"{file.path} gets a context of {limit:,} tokens, not {context:,}: trueno 0.1 converted "
        "it, and that length may stand for a sliding window. Convert it again to go further.",
        stacklevel=2,
    )
    return limit
