"""The architectures that trueno runs: their sizes, and the names and shapes of their tensors."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

from trueno.core.errors import InvalidValueError, UnsupportedError
from trueno.llm.files.reading import quoted
from trueno.quant.host import Shape

RopeStyle = Literal["normal", "neox"]

ROPE_STYLES: dict[str, RopeStyle] = {"llama": "normal", "qwen2": "neox", "qwen3": "neox"}


def check_architecture(name: object) -> str:
    if not isinstance(name, str) or name not in ROPE_STYLES:
        raise UnsupportedError(
            f"the architecture {quoted(name)} is not supported; use {', '.join(ROPE_STYLES)}"
        )
    return name


class TensorSlot(NamedTuple):
    name: str
    shape: Shape
    required: bool


@dataclass(frozen=True)
class ModelShape:
    architecture: str
    layers: int
    width: int
    ffn_width: int
    heads: int
    kv_heads: int
    head_dim: int
    vocab_size: int
    trained_context: int = 4096

    def __post_init__(self) -> None:
        check_architecture(self.architecture)
        for name in list(ModelShape.__annotations__)[1:]:
            if (size := getattr(self, name)) < 1:
                raise InvalidValueError(f"{name} must be positive, not {size}")
        if self.heads % self.kv_heads:
            raise InvalidValueError(f"{self.heads} heads cannot share {self.kv_heads} KV heads")
        if self.head_dim % 2:
            raise InvalidValueError(f"RoPE needs an even head size, not {self.head_dim}")

    def tensor_slots(self) -> Iterator[TensorSlot]:
        """Every tensor that such a model may have, under its GGUF name."""
        q_width, kv_width = self.heads * self.head_dim, self.kv_heads * self.head_dim
        projections = {
            "attn_q": (q_width, self.width),
            "attn_k": (kv_width, self.width),
            "attn_v": (kv_width, self.width),
            "attn_output": (self.width, q_width),
            "ffn_gate": (self.ffn_width, self.width),
            "ffn_up": (self.ffn_width, self.width),
            "ffn_down": (self.width, self.ffn_width),
        }
        yield TensorSlot("token_embd.weight", (self.vocab_size, self.width), True)
        yield TensorSlot("rope_freqs.weight", (self.head_dim // 2,), False)
        for layer in range(self.layers):
            for norm in ("attn_norm", "ffn_norm"):
                yield TensorSlot(f"blk.{layer}.{norm}.weight", (self.width,), True)
            for norm in ("attn_q_norm", "attn_k_norm"):
                required = self.architecture == "qwen3"
                yield TensorSlot(f"blk.{layer}.{norm}.weight", (self.head_dim,), required)
            for projection, shape in projections.items():
                yield TensorSlot(f"blk.{layer}.{projection}.weight", shape, True)
                yield TensorSlot(f"blk.{layer}.{projection}.bias", shape[:1], False)
        yield TensorSlot("output_norm.weight", (self.width,), True)
        yield TensorSlot("output.weight", (self.vocab_size, self.width), False)

    def check_tensors(self, shapes: dict[str, Shape]) -> None:
        """Refuse a missing or misshapen tensor, and any that the forward pass would ignore."""
        unclaimed = dict(shapes)
        for name, expected, required in self.tensor_slots():
            found = unclaimed.pop(name, None)
            if found is None and required:
                raise InvalidValueError(f"tensor {name} is missing")
            if found is not None and found != expected:
                raise InvalidValueError(f"tensor {name} has shape {found}, expected {expected}")
        if unclaimed:
            raise UnsupportedError(
                f"tensor {quoted(min(unclaimed))} has no place in trueno's "
                f"{self.layers}-layer {self.architecture} model"
            )
