"""`Encoder`: a model that turns texts into vectors, or a query and documents into scores."""

import asyncio
import json
import threading
from collections.abc import Callable, Iterable
from typing import Any, Self, SupportsIndex, TypeAlias

import numpy as np
from numpy.typing import NDArray

from trueno.backends.selection import given_or_default
from trueno.core.errors import InvalidValueError, StateError, UnsupportedError
from trueno.core.numbers import whole_number
from trueno.llm.engine.encoding import EncoderRunner, TextBatch
from trueno.llm.files.checkpoint import well_formed
from trueno.llm.files.gguf_file import GgufFile
from trueno.llm.files.reading import Settings, blaming, quoted
from trueno.llm.model import Model
from trueno.llm.models.encoders import RERANK_TEMPLATE, SCORER
from trueno.llm.models.network import Network
from trueno.llm.text.framing import Framing, TemplateFraming
from trueno.llm.text.tokenizer import Tokenizer
from trueno.runtime.device import Device
from trueno.runtime.worker import finished

Floats: TypeAlias = NDArray[np.float32]
#: One text, or several, each of which may be token ids instead.
Texts: TypeAlias = str | Iterable[str | Iterable[SupportsIndex]]


class Encoder:
    """What `load` returns for an embedder or a reranker. Tasks and threads may share it."""

    def __init__(
        self, file: GgufFile, network: Network, device: Device | None, context: int | None
    ) -> None:
        self.name = str(file.metadata.get("general.name") or file.path.stem)
        own = Settings(file.metadata, f"{network.architecture.name}.trueno.")
        positions = network.trained_context
        with blaming(file.path):
            self.tokenizer = Tokenizer.from_metadata(file.metadata)
            #: The most tokens in a text, or in a query and a document together.
            self.context = context or own.count("max_tokens", positions)
            if self.context > positions:
                raise InvalidValueError(
                    f"context is {self.context:,}, but the model has {positions:,} positions"
                )
            self._framing = _framing(file, self.tokenizer, self.context, bool(own.get("lowercase")))
            with well_formed("the list of prompts"):
                #: By their names, the texts that the model expects before a query or a document.
                self.prompts: dict[str, str] = dict(json.loads(own.get("prompts", "{}")))
        self._default_prompt = own.get("default_prompt")
        self._normalizes = bool(own.get("normalize", True))
        #: Whether this model has `rerank` to offer, and not `embed`.
        self.reranks = SCORER in file.tensors
        #: The values in a vector.
        self.dimensions = network.result_size
        self.device = given_or_default(device)
        self._open_runner: EncoderRunner | None = EncoderRunner(self.device, network)

    async def embed(
        self,
        texts: Texts,
        *,
        truncate: bool = False,
        prompt: str | None = None,
        dimensions: int | None = None,
    ) -> Floats:
        """A vector for a string, or a row for each text, pooled and normalized as the model says.

        A text that is longer than `context` is an error, or with `truncate` loses its end. `prompt`
        names one of `prompts` to put before each text. `dimensions` keeps only so many values of
        each vector, which suits models that were trained for that.
        """
        size = self._checked_size(dimensions)
        vectors = self._cut(await self._run(lambda: self._texts(texts, truncate, prompt)), size)
        return vectors.reshape(-1) if isinstance(texts, str) else vectors

    def embed_sync(
        self,
        texts: Texts,
        *,
        truncate: bool = False,
        prompt: str | None = None,
        dimensions: int | None = None,
    ) -> Floats:
        size = self._checked_size(dimensions)
        vectors = self._cut(self._run_sync(self._texts(texts, truncate, prompt)), size)
        return vectors.reshape(-1) if isinstance(texts, str) else vectors

    async def rerank(
        self, query: str, documents: Iterable[str], *, truncate: bool = False
    ) -> Floats:
        """Each document's raw score, in the order given. The higher, the better it answers."""
        return (await self._run(lambda: self._pairs(query, documents, truncate))).reshape(-1)

    def rerank_sync(
        self, query: str, documents: Iterable[str], *, truncate: bool = False
    ) -> Floats:
        return self._run_sync(self._pairs(query, documents, truncate)).reshape(-1)

    def count_tokens(
        self,
        texts: Texts,
        query: str | None = None,
        truncate: bool = False,
        *,
        prompt: str | None = None,
    ) -> int:
        """The tokens of `texts`, or of each with `query`, and those that go around them."""
        lead = self._prompt_named(prompt)
        if not truncate:
            return self._framing.count(texts, query, lead)
        if query is None:
            return sum(len(each.ids) for each in self._framing.texts(texts, truncate, lead))
        return sum(len(each.ids) for each in self._framing.pairs(query, texts, truncate))

    def close(self) -> None:
        """Free the model's memory on the device. Calls that are under way fail."""
        self._open_runner = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        work = "reranks" if self.reranks else f"{self.dimensions} dimensions"
        return f"Encoder({self.name!r}, {work}, context {self.context}, on {self.device.info})"

    @property
    def _runner(self) -> EncoderRunner:
        if self._open_runner is None:
            raise StateError("the model is closed")
        return self._open_runner

    def _prompt_named(self, name: str | None) -> str:
        if name is None:
            return self.prompts.get(str(self._default_prompt), "")
        if not isinstance(name, str) or name not in self.prompts:
            known = (
                f"use one of {', '.join(self.prompts)}" if self.prompts else "its files name none"
            )
            raise InvalidValueError(f"{self.name} has no prompt {quoted(name)}; {known}")
        return self.prompts[name]

    def _checked_size(self, dimensions: int | None) -> int:
        size = self.dimensions if dimensions is None else whole_number("dimensions", dimensions)
        if not 1 <= size <= self.dimensions:
            raise InvalidValueError(f"dimensions must be 1 to {self.dimensions}, not {size}")
        return size

    def _cut(self, vectors: Floats, size: int) -> Floats:
        """Vectors of length 1 keep that length."""
        kept = np.ascontiguousarray(vectors[:, :size])
        if size < self.dimensions and self._normalizes:
            kept /= np.maximum(np.linalg.norm(kept, axis=-1, keepdims=True), 1e-12)
        return kept

    def _texts(self, texts: Texts, truncate: bool, prompt: str | None) -> list[TextBatch]:
        if self.reranks:
            raise UnsupportedError(f"{self.name} is a reranker and gives no vectors; use rerank")
        return self._runner.batches(
            self._framing.texts(texts, truncate, self._prompt_named(prompt))
        )

    def _pairs(self, query: str, documents: Iterable[str], truncate: bool) -> list[TextBatch]:
        if not self.reranks:
            raise UnsupportedError(f"{self.name} gives vectors and has no head to score; use embed")
        return self._runner.batches(self._framing.pairs(query, documents, truncate))

    async def _run(self, prepare: Callable[[], list[TextBatch]]) -> Floats:
        """Tokenizing takes a while, so it stays off the event loop."""
        batches = await asyncio.to_thread(prepare)
        return self._in_order(batches, [await finished(self._runner.run(x)) for x in batches])

    def _run_sync(self, batches: list[TextBatch]) -> Floats:
        return self._in_order(batches, [self._runner.run(batch).result() for batch in batches])

    def _in_order(self, batches: list[TextBatch], results: list[Floats]) -> Floats:
        count = sum(len(batch.items) for batch in batches)
        ordered = np.empty((count, self.dimensions), np.float32)
        for batch, result in zip(batches, results, strict=True):
            ordered[list(batch.items)] = result
        if not np.isfinite(ordered).all():
            raise InvalidValueError(
                f"the results are not finite: {self.name}'s weights are damaged"
            )
        return ordered


class DecoderEncoder(Encoder):
    """An embedder or a reranker that is a language model too, and has all that a `Model` has.

    That model is loaded when it is first used, and takes memory of its own.
    """

    def __init__(
        self,
        file: GgufFile,
        network: Network,
        device: Device | None,
        context: int | None,
        load_model: Callable[[], Model],
    ) -> None:
        self._load_model, self._loading = load_model, threading.Lock()
        self._model: Model | None = None
        super().__init__(file, network, device, context)

    @property
    def model(self) -> Model:
        with self._loading:
            if self._model is None:
                if self._open_runner is None:
                    raise StateError("the model is closed")
                self._model = self._load_model()
            return self._model

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.model, name)

    def close(self) -> None:
        super().close()
        if self._model is not None:
            self._model.close()


def _framing(file: GgufFile, tokenizer: Tokenizer, limit: int, lowercase: bool) -> Framing:
    if RERANK_TEMPLATE in file.metadata and SCORER in file.tensors:
        return TemplateFraming(tokenizer, limit, str(file.metadata[RERANK_TEMPLATE]))
    vocabulary = Settings(file.metadata, "tokenizer.ggml.")
    if vocabulary.get("model") in ("bert", "t5"):  # These always have both.
        return Framing(tokenizer, limit, lowercase)
    has_start = bool(tokenizer.encode_prompt(""))
    # An encoder's file that does not say has both ends, and a decoder's has neither.
    has_end = bool(vocabulary.get("add_eos_token", "token_types.weight" in file.tensors))
    return Framing(tokenizer, limit, lowercase, (has_start, has_end))
