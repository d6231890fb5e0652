"""Language models from GGUF files: llama, qwen2 and qwen3. It needs the `llm` extra."""

from trueno.llm.loading import load
from trueno.llm.model import Completion, Model, Piece

__all__ = ["Completion", "Model", "Piece", "load"]
