"""The memory that a model needs, in the words that `inspect` and `load` both use."""

from dataclasses import dataclass

from trueno.core.sizes import size_text


@dataclass(frozen=True)
class Need:
    """In bytes. `state` is the least that holds one sequence of `context` tokens."""

    weights: int
    state: int
    context: int

    def __str__(self) -> str:
        return (
            f"{size_text(self.weights + self.state)} at a context of {self.context:,} tokens "
            f"({size_text(self.weights)} of weights, {size_text(self.state)} of cache)"
        )
