"""EmbeddingGemma: Gemma 3, in which a token sees those after it too."""

from dataclasses import replace

from trueno.llm.models.families import gemma3

#: Its checkpoints have Gemma 3's model type, whose `translate` chooses this name for them.
ARCHITECTURE = replace(
    gemma3.ARCHITECTURE, name="gemma-embedding", model_types={}, wrappers=(), encodes=True
)
