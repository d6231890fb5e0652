"""Language models from GGUF files and safetensors checkpoints. It needs the `llm` extra."""

from trueno.llm.encoder import Encoder
from trueno.llm.loading import load
from trueno.llm.model import Model
from trueno.llm.text.results import Completion, Piece, TokenLogprob, ToolCall, ToolCallDelta

__all__ = [
    "Completion",
    "Encoder",
    "Model",
    "Piece",
    "TokenLogprob",
    "ToolCall",
    "ToolCallDelta",
    "load",
]
