"""Embeddings and reranking. Each gives a function that makes the body of its response."""

import asyncio
import base64
from collections.abc import Awaitable, Callable

import numpy as np

from trueno.llm.encoder import Encoder
from trueno.serve.fields import Fields, Json
from trueno.serve.models import Served

MAX_INPUTS = 2048

Encoding = Callable[[Served[Encoder], Fields], Awaitable[Callable[[], Json]]]


async def embed(served: Served[Encoder], fields: Fields) -> Callable[[], Json]:
    encoder = served.model
    texts = await asyncio.to_thread(fields.prompts, "input", MAX_INPUTS)
    form = fields.take("encoding_format", str, "float")
    if form not in ("float", "base64"):
        fields.refuse("encoding_format", "must be float or base64")
    dimensions = fields.take("dimensions", int, encoder.dimensions)
    if not 1 <= dimensions <= encoder.dimensions:
        fields.refuse("dimensions", f"must be 1 to {encoder.dimensions} for this model")
    prompt = fields.take("prompt_name", str)
    truncate = fields.take("truncate", bool, served.defaults.get("truncate", False))
    fields.finish()
    vectors = await encoder.embed(texts, truncate=truncate, prompt=prompt, dimensions=dimensions)
    vectors = vectors.astype("<f4")

    def body() -> Json:
        rows = [v.tolist() if form == "float" else base64.b64encode(v).decode() for v in vectors]
        data = [{"object": "embedding", "index": i, "embedding": v} for i, v in enumerate(rows)]
        tokens = encoder.count_tokens(texts, truncate=truncate, prompt=prompt)
        return {"object": "list", "data": data, "usage": _usage(tokens)}

    return body


async def rerank(served: Served[Encoder], fields: Fields) -> Callable[[], Json]:
    encoder = served.model
    query, given = fields.need("query", str), fields.need("documents", list)
    if len(given) > MAX_INPUTS:
        fields.refuse("documents", f"has {len(given):,} items, and the limit is {MAX_INPUTS:,}")
    texts = [document.get("text") if type(document) is dict else document for document in given]
    documents = [text for text in texts if isinstance(text, str)]
    if not given or len(documents) < len(given):
        fields.refuse("documents", 'must list strings, or objects with a "text"')
    most = fields.count("top_n", 0, 2**31) or len(documents)
    with_documents = fields.take("return_documents", bool, True)
    truncate = fields.take("truncate", bool, served.defaults.get("truncate", False))
    fields.finish()
    scores = await encoder.rerank(query, documents, truncate=truncate)

    def body() -> Json:
        results = [
            {"index": i, "relevance_score": float(scores[i])}
            | ({"document": {"text": documents[i]}} if with_documents else {})
            for i in np.argsort(-scores, kind="stable")[:most].tolist()
        ]
        tokens = encoder.count_tokens(documents, query, truncate)
        return {"results": results, "usage": _usage(tokens)}

    return body


def _usage(tokens: int) -> Json:
    return {"prompt_tokens": tokens, "total_tokens": tokens}
