"""What a tower's forward pass is given: a picture's patches, and layers in which all see all."""

from collections.abc import Iterator
from math import prod

import numpy as np
from numpy.typing import NDArray

from trueno.core.errors import InvalidValueError
from trueno.graph.handle import NodeId
from trueno.llm.files.reading import Settings
from trueno.llm.models.layers import Layer
from trueno.llm.models.net import depth_of
from trueno.llm.models.parameters import Parameters
from trueno.llm.models.rope import Turning
from trueno.llm.models.trace import Trace, Weight
from trueno.llm.vision.pictures import Size
from trueno.quant.host import Shape


def merge_of(settings: Settings) -> int:
    """The patches along one side of the square that becomes a token."""
    return settings.count("spatial_merge_size", settings.get("projector.scale_factor"))


def patch_order(grid: Size, merge: int) -> NDArray[np.intp]:
    """The patches by their numbers in the grid, with those of each token next to each other.

    Attention does not mind the order, and in this one a reshape merges them.
    """
    squares = np.arange(prod(grid)).reshape(grid.height // merge, merge, grid.width // merge, merge)
    return squares.swapaxes(1, 2).ravel()


class TowerLayer(Layer):
    def __init__(self, trace: Trace, number: int, settings: Settings) -> None:
        super().__init__(trace, number, settings, sliding=False)
        self.prefix = f"v.{self.prefix}"

    @property
    def head_dim(self) -> int:
        return self.settings.count("attention.head_dim", self.width // self.heads)

    def linear(self, x: NodeId, name: str, size: int) -> NodeId:
        """A tower that was trained for small integers has bounds on inputs and outputs."""
        result = super().linear(self._bounded(x, f"{name}.input"), name, size)
        return self._bounded(result, f"{name}.output")

    def attend_to_all(
        self, q: NodeId, k: NodeId, v: NodeId, turn: Turning | None, scale: float | None = None
    ) -> NodeId:
        """With the output matrix."""
        if turn:
            q, k = turn(q), turn(k)
        attended = self.g.attention(q, k, v, self.heads, self.kv_heads, causal=False, scale=scale)
        self.trace.products += 2 * q.shape[0] * self.q_size
        return self.linear(attended, "attn_out", self.width)

    def plain_mlp(self, h: NodeId) -> NodeId:
        """down(gelu(up(h))). Early files have the two names the wrong way round."""
        up, down = "ffn_up", "ffn_down"
        if self.rows_of("ffn_down.weight", self.width) != self.width:
            up, down = down, up
        hidden = self.linear(h, up, self.settings.count("feed_forward_length"))
        return self.linear(self.g.gelu(hidden, "tanh"), down, self.width)

    def _bounded(self, x: NodeId, name: str) -> NodeId:
        if not self.has(f"{name}_min"):
            return x
        bounded: NodeId = x.clip(self.tensor(f"{name}_min", 1), self.tensor(f"{name}_max", 1))
        return bounded


class TowerNet(Parameters):
    def __init__(self, trace: Trace, patches: NodeId, grid: Size) -> None:
        """`patches` has a row for each in `patch_order`, of (colour, row, column)."""
        super().__init__(trace, "")
        self.patches, self.grid, self.settings = patches, grid, trace.model.settings
        self.width, self.merge = self.settings.count("embedding_length"), merge_of(self.settings)
        #: That of the text model.
        self.text_width = self.settings.count("projection_dim")
        #: Where each patch lies in the grid.
        self.rows, self.columns = np.divmod(patch_order(grid, self.merge), grid.width)

    def embed(self, name: str = "v.patch_embd.weight") -> NodeId:
        """A convolution whose stride is its size, which is one product."""
        side = self.settings.count("patch_size")
        kernel = self._as_matrix(name, (self.width, 3, side, side), self.patches.shape[-1])
        return self.g.mul_mat(self.patches, kernel)

    def position_rows(self, shape: Shape, numbers: NDArray[np.intp]) -> NodeId:
        """Rows of the table of positions, whose leading axes have this `shape`."""
        table = self._as_matrix("v.position_embd.weight", (*shape, self.width), self.width)
        return self.g.get_rows(table, self.g.constant(numbers.astype(np.int32), "i32"))

    def layers(self) -> Iterator[TowerLayer]:
        for number in range(depth_of(self.settings)):
            yield TowerLayer(self.trace, number, self.settings)

    @property
    def head_dim(self) -> int:
        if (size := TowerLayer(self.trace, 0, self.settings).head_dim) % 4:
            raise InvalidValueError(f"a head of {size} values cannot turn along two axes")
        return size

    def by_token(self, x: NodeId) -> NodeId:
        """(tokens, a token's patches, width)."""
        return self.g.reshape(x, (-1, self.merge**2, x.shape[-1]))

    def merged(self, x: NodeId) -> NodeId:
        """A token's patches side by side."""
        return self.g.reshape(x, (-1, self.merge**2 * x.shape[-1]))

    def _as_matrix(self, name: str, stored: Shape, columns: int) -> NodeId:
        return self.trace.use(Weight(name, stored, (prod(stored) // columns, columns), packed=True))
