"""Language models from GGUF files: llama, qwen2 and qwen3. It needs the `llm` extra."""

from trueno.llm.engine.requests import Completion, Piece
from trueno.llm.model import Model, load

__all__ = ["Completion", "Model", "Piece", "load"]
