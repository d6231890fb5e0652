"""`load`: from a file to a `Model` on a device."""

import os
from typing import Any

from trueno.backends.selection import given_or_default
from trueno.core.errors import InvalidValueError
from trueno.graph.cache import PAGE_TOKENS, ROPE_POSITIONS
from trueno.graph.node import whole_number
from trueno.llm.encoder import Encoder
from trueno.llm.engine.engine import Engine
from trueno.llm.engine.pages import PagePool
from trueno.llm.engine.scheduler import Bounds, Scheduler
from trueno.llm.engine.steps import Steps
from trueno.llm.files.gguf_file import GgufFile
from trueno.llm.files.reading import blaming
from trueno.llm.model import Model
from trueno.llm.models.network import DEFAULT_CONTEXT, read_network
from trueno.llm.sources import resolve_model
from trueno.llm.text.tokenizer import Tokenizer
from trueno.runtime.device import Device
from trueno.runtime.memory import ceil_div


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
    `cache_tokens` sizes the KV pool that all sequences share. Up to `max_sequences` run at once,
    and up to `max_queue` more wait.
    """
    for name, value, least in (
        ("context", context, 1),
        ("cache_tokens", cache_tokens, 1),
        ("max_sequences", max_sequences, 1),
        ("max_queue", max_queue, 0),
    ):
        if value is not None and not least <= whole_number(name, value) <= ROPE_POSITIONS:
            raise InvalidValueError(f"{name} must be {least} to {ROPE_POSITIONS:,}, not {value}")
    if kv_dtype not in ("f16", "f32"):
        raise InvalidValueError(f"kv_dtype is {kv_dtype!r}; use 'f16' or 'f32'")
    file = GgufFile.open(resolve_model(source, quantize, progress))
    network = read_network(file, context)
    if network.architecture.encodes:
        return Encoder(file, network, device, context)
    with blaming(file.path):
        tokenizer = Tokenizer.from_metadata(file.metadata)
        if tokenizer.vocab_size != network.vocab_size:
            raise InvalidValueError(
                f"the tokenizer has {tokenizer.vocab_size} tokens "
                f"but the embedding has {network.vocab_size} rows"
            )
    context = network.context
    max_sequences = max_sequences or 8
    cache_tokens = cache_tokens or max(context, min(context * max_sequences, DEFAULT_CONTEXT))
    pool = PagePool(ceil_div(cache_tokens, PAGE_TOKENS))
    steps = Steps(
        given_or_default(device),
        network,
        context=context,
        pool_pages=pool.size,
        kv_dtype=kv_dtype,
    )
    name = str(file.metadata.get("general.name") or file.path.stem)
    rows = (max(steps.most_tokens(kind), max_sequences) for kind in ("prompt", "score"))
    bounds = Bounds(max_sequences, max_queue, next(rows), next(rows), max(64, max_sequences), 8)
    return Model(name, tokenizer, context, Engine(steps, Scheduler([pool], bounds)), file.metadata)
