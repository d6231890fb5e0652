"""`Encoder`: a model that turns texts into vectors, or a query and documents into scores."""

import asyncio
from collections.abc import Callable, Iterable
from typing import Self, SupportsIndex, TypeAlias

import numpy as np
from numpy.typing import NDArray

from trueno.backends.selection import given_or_default
from trueno.core.errors import InvalidValueError, StateError, UnsupportedError
from trueno.llm.engine.encoding import EncoderRunner, TextBatch
from trueno.llm.files.gguf_file import GgufFile
from trueno.llm.files.reading import Settings, blaming
from trueno.llm.models.families.bert import SCORER
from trueno.llm.models.network import Network
from trueno.llm.text.framing import Framing
from trueno.llm.text.tokenizer import Tokenizer
from trueno.runtime.device import Device
from trueno.runtime.worker import finished

Floats: TypeAlias = NDArray[np.float32]
#: One text, or several, each of which may be token ids instead.
Texts: TypeAlias = str | Iterable[str | Iterable[SupportsIndex]]


class Encoder:
    """What `load` returns for BERT and XLM-RoBERTa. Tasks and threads may share it."""

    def __init__(
        self, file: GgufFile, network: Network, device: Device | None, context: int | None
    ) -> None:
        self.name = str(file.metadata.get("general.name") or file.path.stem)
        own, positions = Settings(file.metadata, "bert.trueno."), network.trained_context
        with blaming(file.path):
            self.tokenizer = Tokenizer.from_metadata(file.metadata)
            #: The most tokens in a text, or in a query and a document together.
            self.context = context or own.count("max_tokens", positions)
            if self.context > positions:
                raise InvalidValueError(
                    f"context is {self.context:,}, but the model has {positions:,} positions"
                )
            self._framing = Framing(self.tokenizer, self.context, bool(own.get("lowercase")))
        #: Whether this model has `rerank` to offer, and not `embed`.
        self.reranks = SCORER in file.tensors
        #: The values in a vector.
        self.dimensions = 1 if self.reranks else network.shapes["token_embd.weight"][1]
        self.device = given_or_default(device)
        self._open_runner: EncoderRunner | None = EncoderRunner(self.device, network)

    async def embed(self, texts: Texts, *, truncate: bool = False) -> Floats:
        """A vector for a string, or a row for each text, pooled and normalized as the model says.

        A text that is longer than `context` is an error, or with `truncate` loses its end.
        """
        vectors = await self._run(lambda: self._texts(texts, truncate))
        return vectors.reshape(-1) if isinstance(texts, str) else vectors

    def embed_sync(self, texts: Texts, *, truncate: bool = False) -> Floats:
        vectors = self._run_sync(self._texts(texts, truncate))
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

    def count_tokens(self, texts: Texts, query: str | None = None, truncate: bool = False) -> int:
        """The tokens of `texts`, or of each with `query`, and those that go around them."""
        if not truncate:
            return self._framing.count(texts, query)
        if query is None:
            return sum(len(each.ids) for each in self._framing.texts(texts, truncate))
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

    def _texts(self, texts: Texts, truncate: bool) -> list[TextBatch]:
        if self.reranks:
            raise UnsupportedError(f"{self.name} is a reranker and gives no vectors; use rerank")
        return self._runner.batches(self._framing.texts(texts, truncate))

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
