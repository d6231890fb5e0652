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
from trueno.graph.ops.sampling import LARGEST
from trueno.graph.value import Resident
from trueno.llm.files.companions import check_is_model
from trueno.llm.files.gguf_file import GgufFile
from trueno.llm.files.gguf_header import stored_bytes
from trueno.llm.files.reading import Settings, blaming, gathering, quoted
from trueno.llm.files.tensors import Floats
from trueno.llm.models.architecture import Architecture
from trueno.llm.models.catalog import architecture_named
from trueno.llm.models.encoders import EncoderNet
from trueno.llm.models.heads import Head, HeadNet, Target, frequent_tokens, holds_head
from trueno.llm.models.net import MAX_LAYERS, Net, Step, depth_of
from trueno.llm.models.rope import LONG_DIVISORS, TABLES
from trueno.llm.models.state import SharedKv
from trueno.llm.models.trace import Description, Pictures, Trace
from trueno.quant.host import Shape
from trueno.runtime.buffer import Buffer
from trueno.runtime.device import Device

DEFAULT_CONTEXT = 4096
#: Where the keys and tensors of a draft head from a file of its own go among the model's.
DRAFT_ARCHITECTURE, DRAFT_PREFIX = "trueno.draft.architecture", "draft."
SUPPRESSED = "tokenizer.ggml.suppress_tokens"


class Blueprint:
    """What a model is made of, found by running its forward pass once without any weights.

    `has` tells which optional tensors there are. `tables` are those that RoPE is made from.
    `shapes` are those of the tensors, if they are at hand.
    """

    def __init__(
        self,
        metadata: Mapping[str, Any],
        vocab_size: int,
        has: Callable[[str], bool],
        tables: Mapping[str, Floats] | None = None,
        context: int | None = None,
        shapes: Mapping[str, Shape] | None = None,
    ) -> None:
        if "general.architecture" not in metadata:
            raise InvalidValueError("general.architecture is missing")
        self.architecture = architecture_named(metadata["general.architecture"])
        settings = _settings_of(self.architecture, metadata)
        self.is_causal = not self.architecture.encodes
        if self.is_causal and settings.get("trueno.pooling", settings.get("pooling_type")):
            self.architecture = replace(self.architecture, encodes=True, may_hold_head=False)
            self.is_causal = bool(settings.get("attention.causal", True))
        self.vocab_size, self.trained_context = vocab_size, settings.count("context_length")
        #: The longest context that changes no result. LongRoPE's frequencies go by the context.
        self.own_context = self.trained_context
        if has(LONG_DIVISORS):
            self.own_context = min(DEFAULT_CONTEXT, self.trained_context)
        self.context = context or min(DEFAULT_CONTEXT, self.trained_context)
        types = Settings(metadata).count("tokenizer.ggml.token_type_count", 1)
        self._model = Description(
            settings, vocab_size, self.context, has, tables or {}, types, shapes=shapes or {}
        )
        self._suppressed = _suppressed_tokens(metadata, vocab_size)

        with gathering() as refusals:
            if "prism.hadamard.version" in metadata:
                refusals.append("weights that expect a Hadamard transform are not supported")
            trace = self._survey(replace(settings, refusals=refusals))
        self.products, self.expert_products = trace.products, trace.expert_products
        self.head = self._head(metadata, trace)
        self.shapes, self.weights, self._spare = trace.shapes, trace.weights, tuple(trace.spare)
        #: What the layers remember, in their order, and then the head's layers.
        self.states = tuple(trace.states)
        #: The block that keeps each of the `states`. A head's come after the model's `depth`.
        self.state_layers, self.depth = tuple(trace.state_layers), depth_of(settings)
        self.widest, self.width = trace.widest, settings.count("embedding_length")
        #: The values that it takes from a tower for each of a picture's tokens.
        self.picture_row_size = self.width * (1 + settings.count_or_zero("n_deepstack_layers"))

    def _survey(self, settings: Settings) -> Trace:
        g = ComputeGraph()
        trace = Trace(g, replace(self._model, settings=settings))
        is_causal = self.is_causal
        otherwise = "bidirectional attention" if is_causal else "causal attention in an encoder"
        settings.insist("attention.causal", is_causal, otherwise)
        tokens, positions, segments = (g.add_leaf(1, "i32") for _ in range(3))
        step = Step(tokens, positions, None, segments)
        if self.architecture.drafts_for:
            hidden = g.add_leaf((1, settings.count("embedding_length_out")))
            target = Target(hidden, hidden, tuple(range(self.vocab_size)), states=None)
            net: Net = HeadNet(trace, step, target, has_own_file=True)
        else:
            net = self._net(trace, step)
        #: The values in a row of the result.
        self.result_size = self.architecture.forward(net).shape[-1]
        return trace

    def _net(self, trace: Trace, step: Step) -> Net:
        if self.architecture.encodes:
            return EncoderNet(trace, step, self.is_causal)
        return Net(trace, step)

    def _head(self, metadata: Mapping[str, Any], trace: Trace) -> Head | None:
        """Its tensors and states are added to those of the `trace`."""
        if DRAFT_ARCHITECTURE in metadata:
            architecture = architecture_named(metadata[DRAFT_ARCHITECTURE])
            settings = _settings_of(architecture, metadata)
            description = replace(self._model, settings=settings, prefix=DRAFT_PREFIX)
        elif self.architecture.may_hold_head and holds_head(self._model):
            architecture, description = self.architecture, self._model
        else:
            return None
        ids = frequent_tokens(metadata, self.vocab_size)
        head = Head(architecture.forward, description, self._model, tuple(trace.states), ids)
        g, own = trace.g, replace(trace, model=description, products=0)
        hidden = g.add_leaf((1, self._model.settings.count("embedding_length")))
        with blaming("the draft head"):
            head.run(own, Step(g.add_leaf(1, "i32"), g.add_leaf(1, "i32")), hidden, hidden)
        # The blocks of a head in a file of its own count from 0 again.
        first, depth = len(head.model_states), depth_of(self._model.settings)
        trace.state_layers[first:] = range(depth, depth + len(trace.states) - first)
        head.keeps_state = not isinstance(trace.states[-1], SharedKv)
        head.products, trace.widest = own.products, own.widest
        return head

    def check(self, shapes: Mapping[str, Shape]) -> None:
        """Refuse a missing or misshapen tensor, and any that the forward pass would ignore."""
        if unused := check_tensors(self.shapes, shapes, self._spare):
            self._model.settings.refuse(
                f"tensor {quoted(unused)} has no place in trueno's "
                f"{self.depth}-layer {self.architecture.name} model"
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
        reach: int | None = None,
    ) -> NodeId:
        """The logits of `tokens`, or only of those at `rows`. `views` are of the `states`.

        All positions are below `reach`, which is the context unless it is given.
        """
        step = Step(tokens, positions, rows, segments, reach)
        return self.architecture.forward(self._net(Trace(g, self._model, weights, views), step))

    def forward_with_hidden(
        self,
        g: ComputeGraph,
        weights: Mapping[str, Resident],
        tokens: NodeId,
        positions: NodeId,
        views: Sequence[Any],
        rows: NodeId | None = None,
        reach: int | None = None,
        pictures: Pictures | None = None,
    ) -> tuple[NodeId, NodeId]:
        """Also the residual stream of all `tokens`, from which the `head` starts."""
        trace = Trace(g, self._model, weights, views, pictures)
        net = Net(trace, Step(tokens, positions, rows, None, reach))
        return self.architecture.forward(net), net.hidden

    def drawable(self, g: ComputeGraph, logits: NodeId) -> NodeId:
        """`logits` for sampling: the tokens that the file says never to draw are ruled out."""
        if not self._suppressed:
            return logits
        bias = np.zeros(self.vocab_size, np.float32)
        bias[self._suppressed] = -LARGEST
        return g.add(logits, g.constant(bias))


class Network(Blueprint):
    """The model in a GGUF file."""

    def __init__(self, file: GgufFile, context: int | None = None) -> None:
        check_is_model(file.metadata)
        shapes = {name: tensor.shape for name, tensor in file.tensors.items()}
        with np.errstate(invalid="ignore"):
            tables = {n: file.tensors[n].dequantize() for n in shapes if n.endswith(TABLES)}
        context = _trusted_context(file, context)
        blocks = file.metadata.get(f"{file.metadata.get('general.architecture')}.block_count")
        if isinstance(blocks, int) and len(shapes) < blocks <= MAX_LAYERS:
            raise InvalidValueError(f"block_count is {blocks}, but there are {len(shapes)} tensors")
        super().__init__(
            file.metadata, vocab_size_of(shapes), shapes.__contains__, tables, context, shapes
        )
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


def check_tensors(
    wanted: Mapping[str, Shape], stored: Mapping[str, Shape], spare: tuple[str, ...]
) -> str | None:
    """Refuse a missing or misshapen tensor. The result is one that is neither wanted nor spare."""
    for name, expected in wanted.items():
        if name not in stored:
            raise InvalidValueError(f"tensor {name} is missing")
        # llama.cpp stores a matrix of one row as a vector.
        if expected not in (stored[name], (1, *stored[name])):
            raise InvalidValueError(f"tensor {name} has shape {stored[name]}, expected {expected}")
    return min(
        (name for name in stored.keys() - wanted if not name.startswith(spare)), default=None
    )


def vocab_size_of(shapes: Mapping[str, Shape]) -> int:
    if len(shape := shapes.get("token_embd.weight", ())) != 2:
        raise InvalidValueError("tensor token_embd.weight is missing or is not a matrix")
    return shape[0]


def _settings_of(architecture: Architecture, metadata: Mapping[str, Any]) -> Settings:
    prefix = f"{architecture.name}."
    return Settings({key: metadata[key] for key in metadata if key.startswith(prefix)}, prefix)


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
