"""A search in two stages: embeddings find the candidates, and a reranker orders them.

It needs the `llm` extra:  python examples/embeddings.py "a question"
"""

import sys

import numpy as np

import trueno

DOCUMENTS = [
    "Llamas are pack animals from the Andes.",
    "A graphics card runs thousands of threads at once.",
    "Knead the dough, then let it rise overnight.",
    "Thunder is the sound of air that lightning has heated.",
]

query = " ".join(sys.argv[1:]) or "Why do storms make noise?"

with trueno.llm.load("sentence-transformers/all-MiniLM-L6-v2") as encoder:
    # This model's vectors have the length 1, so their products are cosines.
    cosines = encoder.embed_sync(DOCUMENTS) @ encoder.embed_sync(query)
closest = np.argsort(-cosines)[:2]

with trueno.llm.load("cross-encoder/ms-marco-MiniLM-L6-v2") as reranker:
    scores = reranker.rerank_sync(query, [DOCUMENTS[number] for number in closest])

for score, number in sorted(zip(scores, closest, strict=True), reverse=True):
    print(f"score {score:6.2f}  cosine {cosines[number]:.3f}  {DOCUMENTS[number]}")
