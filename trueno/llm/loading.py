"""`load`: from a file to a `Model` on a device."""

import gc
import os
import sys
from collections.abc import Sequence
from functools import partial
from typing import Any

from trueno.backends.selection import DeviceChain
from trueno.core.errors import InvalidValueError, OutOfMemoryError
from trueno.core.numbers import whole_number
from trueno.core.sizes import parse_size
from trueno.graph.cache import CACHE_DTYPES, ROPE_POSITIONS
from trueno.llm.encoder import DecoderEncoder, Encoder
from trueno.llm.engine.engine import Engine
from trueno.llm.engine.plans import Planner
from trueno.llm.engine.scheduler import Scheduler
from trueno.llm.engine.sizes import (
    SHORT_CONTEXT,
    CacheBudget,
    default_host_bytes,
    least_budget,
)
from trueno.llm.engine.states import DeviceState
from trueno.llm.engine.steps import StepRunner
from trueno.llm.files.gguf_file import GgufFile
from trueno.llm.files.reading import blaming
from trueno.llm.model import Model
from trueno.llm.models.memory import Need
from trueno.llm.models.network import Network, read_network
from trueno.llm.opening import open_model, open_projector, without_pooling
from trueno.llm.placement.layout import Layout, Placer
from trueno.llm.placement.parts import Parts
from trueno.llm.placement.weights import Weights
from trueno.llm.text.tokenizer import Tokenizer
from trueno.llm.tuning import choose_tiles
from trueno.llm.vision.projector import Projector
from trueno.runtime.device import Device


def load(
    source: str | os.PathLike[str],
    device: Device | Sequence[Device] | DeviceChain | None = None,
    *,
    context: int | None = None,
    kv_dtype: str = "f16",
    quantize: str | None = None,
    cache_tokens: int | None = None,
    max_sequences: int | None = None,
    max_queue: int = 1024,
    host_cache: int | str | None = None,
    draft: str | os.PathLike[str] | None = None,
    lora: str | os.PathLike[str] | None = None,
    projector: str | os.PathLike[str] | None = None,
    image_tokens: int | None = None,
    progress: bool = False,
    warm: bool = False,
) -> Model | Any:
    """Load a GGUF file, or a safetensors folder or hub model, which is converted once.

    The result is a `Model`, or for an embedder or a reranker an `Encoder`.

    A list of devices is filled in its order, and one device is never left. Without `device`, under
    `backend="auto"`, a model that is too large for the GPU spreads to other cards and the CPU.

    `context` limits each sequence. By default it is the model's own, or as much of that as memory
    holds. All sequences share a KV pool, which takes memory as it is used, or `cache_tokens` at
    once. Prefixes that leave a GPU's pool may take `host_cache` of the host's memory. Up to
    `max_sequences` (64) run at once, and up to `max_queue` more wait. `warm` compiles now all that
    requests can need. `draft` names the model's draft head, unless that is in or beside its file.
    `lora` names an adapter: a PEFT folder or hub name, or a GGUF file.

    `projector` names the GGUF file of the model's tower for pictures, unless that is beside the
    model's. A picture is shrunk until it has at most `image_tokens` (4,096).
    """
    for name, value, lowest in (
        ("context", context, 1),
        ("cache_tokens", cache_tokens, 1),
        ("max_sequences", max_sequences, 1),
        ("max_queue", max_queue, 0),
        ("image_tokens", image_tokens, 1),
    ):
        if value is not None and not lowest <= whole_number(name, value) <= ROPE_POSITIONS:
            raise InvalidValueError(f"{name} must be {lowest} to {ROPE_POSITIONS:,}, not {value}")
    host_bytes = None if host_cache is None else _host_bytes(host_cache)
    if kv_dtype not in CACHE_DTYPES:
        raise InvalidValueError(f"kv_dtype is {kv_dtype!r}; use one of {', '.join(CACHE_DTYPES)}")
    file = open_model(source, quantize, progress, draft, lora)
    network, chain = read_network(file, context), DeviceChain.of(device)
    as_model = partial(
        _model,
        projector=open_projector(projector, file.path, network, image_tokens, progress),
        chain=chain,
        context=context,
        kv_dtype=kv_dtype,
        cache_tokens=cache_tokens,
        max_sequences=max_sequences,
        max_queue=max_queue,
        host_bytes=host_bytes,
        progress=progress,
        warm=warm,
    )
    if not network.architecture.encodes:
        return as_model(file, network)
    if not network.is_causal:
        return Encoder(file, network, chain.first, context)

    def load_decoder() -> Model:
        plain = without_pooling(file)
        return as_model(plain, read_network(plain, context))

    return DecoderEncoder(file, network, chain.first, context, load_decoder)


def _model(
    file: GgufFile,
    network: Network,
    *,
    projector: Projector | str,
    chain: DeviceChain,
    context: int | None,
    kv_dtype: str,
    cache_tokens: int | None,
    max_sequences: int | None,
    max_queue: int,
    host_bytes: int | None,
    progress: bool,
    warm: bool,
) -> Model:
    with blaming(file.path):
        tokenizer = Tokenizer.from_metadata(file.metadata, projector)
        network.check_vocabulary(tokenizer.vocab_size)
    if context is None and network.own_context > network.context:
        network = read_network(file, network.own_context)
    least = least_budget(
        network.states,
        context=min(context or max(cache_tokens or 0, SHORT_CONTEXT), network.context),
        cache_tokens=cache_tokens,
        max_sequences=max_sequences,
        kv_dtype=kv_dtype,
    )
    formats = {name: tensor.dtype for name, tensor in file.tensors.items()}
    placer = Placer(Parts(network, formats), chain, least, max_sequences, max_queue)
    try:
        layout, weights, engine = _allocate(file, network, placer, host_bytes)
        if progress and layout.devices != (chain.first,):
            print(f"Placed {layout.placement.summary}", file=sys.stderr, flush=True)
        weights.read(progress)
        choose_tiles(weights.buffers.values(), network.states, may_time=warm, shown=progress)
        if warm:
            engine.runner.warm(progress)
    except OutOfMemoryError as error:
        need = Need(network.weight_bytes, least.nbytes, least.context)
        advice = _advice(least, max_sequences, chain)
        raise OutOfMemoryError(f"the model needs {need}, but {error}; {advice}") from None
    if isinstance(projector, Projector):
        engine.runner.add_tower(projector, chain)
    name = str(file.metadata.get("general.name") or file.path.stem)
    return Model(name, tokenizer, layout, engine, file.metadata)


def _allocate(
    file: GgufFile, network: Network, placer: Placer, host_bytes: int | None
) -> tuple[Layout, Weights, Engine]:
    """All that the model takes on its devices. A device may have less than it said."""
    while True:
        layout = placer.layout()
        try:
            return layout, *_allocate_as(layout, file, network, placer.parts, host_bytes)
        except OutOfMemoryError as error:
            cause = str(error)
        gc.collect()  # The error's frames refer to each other, and hold all that was allocated.
        if not placer.retreat(layout):
            raise OutOfMemoryError(cause)


def _allocate_as(
    layout: Layout, file: GgufFile, network: Network, parts: Parts, host_bytes: int | None
) -> tuple[Weights, Engine]:
    first, weights = layout.devices[0], Weights(file, parts, layout)
    pools = layout.budget.pools(default_host_bytes(first) if host_bytes is None else host_bytes)
    state = DeviceState(first, layout.states, layout.budget, [x.allocated for x in pools.all])
    planner = Planner(layout.devices, weights.visits(), layout.visits.rows)
    runner = StepRunner(network, weights.buffers, state, layout.limits, planner)
    if planner.is_split:
        runner.reserve()
    return weights, Engine(runner, Scheduler(pools, layout.limits))


def _host_bytes(size: int | str) -> int:
    nbytes = parse_size(size) if isinstance(size, str) else whole_number("host_cache", size)
    if nbytes is None or nbytes < 0:
        raise InvalidValueError(f"host_cache must be bytes or a size such as '4 GiB', not {size!r}")
    return nbytes


def _advice(least: CacheBudget, max_sequences: int | None, chain: DeviceChain) -> str:
    """Names the settings that made the need as large as it is."""
    settings = ["cache_tokens (--cache-tokens)" if least.is_reserved else "context"]
    if max_sequences and least.snapshot_bytes:
        settings.append("max_sequences (--max-sequences)")
    advice = f"use a smaller {', '.join(settings)} or quantization"
    if all(device.info.backend != "cpu" for device in chain.devices()):
        advice += (
            ', or let the CPU take the rest: device=[gpu, trueno.open_device("cpu")], '
            f"or --device {chain.first.info.backend},cpu"
        )
    return advice
