"""`load`: from a file to a `Model` on a device."""

import os
from contextlib import suppress
from typing import Any

from trueno.backends.selection import given_or_default
from trueno.core.errors import InvalidValueError, OutOfMemoryError
from trueno.core.numbers import whole_number
from trueno.graph.cache import CACHE_DTYPES, ROPE_POSITIONS
from trueno.llm.encoder import Encoder
from trueno.llm.engine.engine import Engine
from trueno.llm.engine.pages import PagePool
from trueno.llm.engine.scheduler import Scheduler
from trueno.llm.engine.sizes import Room, bounds_for, largest_room, state_bytes
from trueno.llm.engine.states import States
from trueno.llm.engine.steps import Steps
from trueno.llm.files.gguf_file import GgufFile
from trueno.llm.files.reading import blaming
from trueno.llm.model import Model
from trueno.llm.models.memory import Need, fitting
from trueno.llm.models.network import read_network
from trueno.llm.sources import resolve_model
from trueno.llm.text.tokenizer import Tokenizer
from trueno.runtime.device import Device


def load(
    source: str | os.PathLike[str],
    device: Device | None = None,
    *,
    context: int | None = None,
    kv_dtype: str = "f16",
    quantize: str | None = None,
    cache_tokens: int | None = None,
    max_sequences: int | None = None,
    max_queue: int = 1024,
    progress: bool = False,
    warm: bool = False,
) -> Model | Any:
    """Load a GGUF file, or a safetensors folder or hub model, which is converted once.

    The result is a `Model`, or for BERT and XLM-RoBERTa an `Encoder`.

    `context` limits each sequence: 4,096 tokens by default, or the model's own limit if lower.
    `cache_tokens` sizes the KV pool that all sequences share, which otherwise follows the device's
    memory. Up to `max_sequences` (64) run at once, and up to `max_queue` more wait. `warm` compiles
    now all that requests can need.
    """
    for name, value, least in (
        ("context", context, 1),
        ("cache_tokens", cache_tokens, 1),
        ("max_sequences", max_sequences, 1),
        ("max_queue", max_queue, 0),
    ):
        if value is not None and not least <= whole_number(name, value) <= ROPE_POSITIONS:
            raise InvalidValueError(f"{name} must be {least} to {ROPE_POSITIONS:,}, not {value}")
    if kv_dtype not in CACHE_DTYPES:
        raise InvalidValueError(f"kv_dtype is {kv_dtype!r}; use one of {', '.join(CACHE_DTYPES)}")
    file = GgufFile.open(resolve_model(source, quantize, progress))
    network = read_network(file, context)
    if network.architecture.encodes:
        return Encoder(file, network, device, context)
    with blaming(file.path):
        tokenizer = Tokenizer.from_metadata(file.metadata)
        network.check_vocabulary(tokenizer.vocab_size)
    device, context = given_or_default(device), network.context
    least = state_bytes(
        network.states,
        context=context,
        cache_tokens=cache_tokens,
        max_sequences=max_sequences,
        kv_dtype=kv_dtype,
    )
    with fitting(Need(network.weight_bytes, least, context), device):
        weights = network.upload(device)
        bounds = bounds_for(network, device, max_sequences, max_queue)
        room = Room(network.states, kv_dtype, context, bounds.sequences, cache_tokens or context)
        states = States(device, room) if cache_tokens else _roomy_states(device, room)
        steps = Steps(network, weights, states, bounds)
        if warm:
            steps.warm(progress)
    pools = [PagePool(states.room.pages(window), window) for window in room.windows]
    name = str(file.metadata.get("general.name") or file.path.stem)
    return Model(name, tokenizer, context, Engine(steps, Scheduler(pools, bounds)), file.metadata)


def _roomy_states(device: Device, least: Room) -> States:
    """The device's size may be a guess, or others may have taken its memory."""
    with suppress(OutOfMemoryError):
        return States(device, largest_room(device, least))
    return States(device, least)
