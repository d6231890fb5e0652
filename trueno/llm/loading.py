"""`load`: from a file to a `Model` on a device."""

import os
from typing import Any

from trueno.backends.selection import given_or_default
from trueno.core.errors import InvalidValueError
from trueno.core.numbers import whole_number
from trueno.core.sizes import parse_size
from trueno.graph.cache import CACHE_DTYPES, ROPE_POSITIONS
from trueno.llm.encoder import Encoder
from trueno.llm.engine.engine import Engine
from trueno.llm.engine.scheduler import Scheduler
from trueno.llm.engine.sizes import (
    DEFAULT_SEQUENCES,
    SHORT_CONTEXT,
    CacheBudget,
    default_host_bytes,
    largest_budget,
    least_budget,
    limits_for,
)
from trueno.llm.engine.states import DeviceState
from trueno.llm.engine.steps import StepRunner
from trueno.llm.files.reading import blaming
from trueno.llm.model import Model
from trueno.llm.models.memory import Need, fitting
from trueno.llm.models.network import read_network
from trueno.llm.opening import open_model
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
    host_cache: int | str | None = None,
    draft: str | os.PathLike[str] | None = None,
    progress: bool = False,
    warm: bool = False,
) -> Model | Any:
    """Load a GGUF file, or a safetensors folder or hub model, which is converted once.

    The result is a `Model`, or for BERT and XLM-RoBERTa an `Encoder`.

    `context` limits each sequence. By default it is the model's own, or as much of that as memory
    holds. All sequences share a KV pool, which takes memory as it is used, or `cache_tokens` at
    once. Prefixes that leave a GPU's pool may take `host_cache` of the host's memory. Up to
    `max_sequences` (64) run at once, and up to `max_queue` more wait. `warm` compiles now all that
    requests can need. `draft` names the model's draft head, unless that is in or beside its file.
    """
    for name, value, least in (
        ("context", context, 1),
        ("cache_tokens", cache_tokens, 1),
        ("max_sequences", max_sequences, 1),
        ("max_queue", max_queue, 0),
    ):
        if value is not None and not least <= whole_number(name, value) <= ROPE_POSITIONS:
            raise InvalidValueError(f"{name} must be {least} to {ROPE_POSITIONS:,}, not {value}")
    host_bytes = None if host_cache is None else _host_bytes(host_cache)
    if kv_dtype not in CACHE_DTYPES:
        raise InvalidValueError(f"kv_dtype is {kv_dtype!r}; use one of {', '.join(CACHE_DTYPES)}")
    file = open_model(source, quantize, progress, draft)
    network = read_network(file, context)
    if network.architecture.encodes:
        return Encoder(file, network, device, context)
    with blaming(file.path):
        tokenizer = Tokenizer.from_metadata(file.metadata)
        network.check_vocabulary(tokenizer.vocab_size)
    device = given_or_default(device)
    if context is None and network.own_context > network.context:
        network = read_network(file, network.own_context)
    least = least_budget(
        network.states,
        context=min(context or max(cache_tokens or 0, SHORT_CONTEXT), network.context),
        cache_tokens=cache_tokens,
        max_sequences=max_sequences,
        kv_dtype=kv_dtype,
    )
    limits = limits_for(network, device, max_sequences or DEFAULT_SEQUENCES, max_queue)
    need = Need(network.weight_bytes, least.nbytes, least.context)
    with fitting(need, device, _advice(least, max_sequences)):
        weights = network.upload(device)
        budget = largest_budget(device, least, network.context, limits.sequences)
        pools = budget.pools(default_host_bytes(device) if host_bytes is None else host_bytes)
        state = DeviceState(device, budget, [pool.allocated for pool in pools.all])
        runner = StepRunner(network, weights, state, limits)
        if warm:
            runner.warm(progress)
    name = str(file.metadata.get("general.name") or file.path.stem)
    engine = Engine(runner, Scheduler(pools, limits))
    return Model(name, tokenizer, budget.context, engine, file.metadata)


def _host_bytes(size: int | str) -> int:
    nbytes = parse_size(size) if isinstance(size, str) else whole_number("host_cache", size)
    if nbytes is None or nbytes < 0:
        raise InvalidValueError(f"host_cache must be bytes or a size such as '4 GiB', not {size!r}")
    return nbytes


def _advice(least: CacheBudget, max_sequences: int | None) -> str:
    """Names the settings that made the need as large as it is."""
    settings = ["cache_tokens (--cache-tokens)" if least.is_reserved else "context"]
    if max_sequences and least.snapshot_bytes:
        settings.append("max_sequences (--max-sequences)")
    return f"use a smaller {', '.join(settings)} or quantization"
