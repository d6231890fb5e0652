"""The shapes of the product kernels' tiles on wgpu. A backend overrides those that do not suit."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from trueno.core.numbers import ceil_div
from trueno.kernels.lowering.products.operands import Matrix
from trueno.kernels.tiles import Tiles, tiles_of
from trueno.quant.layout import GROUP
from trueno.runtime.recorder import Recorder

#: The threads of a workgroup that stages tiles in shared memory.
TILE_THREADS = 256
_MOST_GEMV_ROWS = 8
# Fewer workgroups than this would leave parts of a large GPU with no loads in flight.
_FEWEST_GEMV_GROUPS = 128
# The tokens of a thread that reads its operands from memory, with none shared.
_DIRECT_TOKENS = (1, 4, 16, 32)
# Rows shorter than this are never split, since that costs a launch.
_SHORTEST_SPLIT = 1024
# A software adapter ends a thread's loops after 65,535 iterations.
_LONGEST_SPAN = 2**16


@dataclass(frozen=True)
class GemvShape:
    threads: int
    lanes: int
    rows: int
    #: Shared memory that it needs besides its activations.
    shared_bytes: int = 0
    #: The most workgroups that the device runs at once, where that is known.
    resident_groups: int = 2**31
    #: Whether a workgroup takes several tiles even if it has no activations to prepare.
    always_loops: bool = False
    #: Whether the kernel of eight tokens is compiled for one length of row.
    fixes_columns: bool = False


@dataclass(frozen=True)
class Tile:
    """A workgroup's tile of a GEMM, the columns of its step, and the template that gives those."""

    tokens: int
    rows: int
    step: int
    threads: int = TILE_THREADS
    defines: Mapping[str, object] = field(default_factory=dict)


class Shapes:
    def __init__(self, recorder: Recorder) -> None:
        self.recorder, self.tiles = recorder, tiles_of(recorder.device)

    def gemv(self, units: int, tokens: int, all_rows: int) -> GemvShape:
        """`units` is the number of 16-byte loads, or of groups, in a row."""
        tiles, threads = self.tiles, self.tiles.gemv_threads
        lanes = most_lanes = min(tiles.gemv_lanes, threads)
        while lanes > 8 and lanes * tiles.gemv_run * 2 > units:
            lanes //= 2
        if lanes == 1:
            # A thread that reads whole rows alone is fastest on a long run of them.
            return GemvShape(threads, lanes, tiles.gemv_rows, always_loops=True)
        # One token leaves registers for more rows, which share each load of its activations.
        # DirectX's FXC, which has no int8 dot product, would take many seconds over so many.
        is_tall = tokens == 1 and "int8_dot" in self.recorder.features
        rows = min(tiles.gemv_rows * (4 if is_tall else 1), _MOST_GEMV_ROWS)
        while (
            rows > tiles.gemv_rows and all_rows * most_lanes < _FEWEST_GEMV_GROUPS * threads * rows
        ):
            rows //= 2
        # A workgroup keeps the same number of rows when fewer lanes share each.
        rows = rows * lanes // most_lanes
        # Lanes add up their sums in shared memory, in rows that are padded against bank conflicts.
        row_bytes = 4 * tokens * (lanes + 1) * threads // lanes
        rows = max(1, min(rows, self.recorder.limits.shared_bytes // 2 // row_bytes))
        return GemvShape(threads, lanes, rows, rows * row_bytes)

    def quantize_threads(self) -> int:
        return self.tiles.gemv_threads

    def has_int8_dot(self) -> bool:
        return bool(self.tiles.int8_dot) and "int8_dot" in self.recorder.features

    def narrows(self, matrix: Matrix) -> bool:
        """Whether the GEMM takes float weights, with activations of the same type."""
        return False

    def gemm_from(self, matrix: Matrix) -> int:
        """Weights that need no decoding gain from a tile of tokens on any device."""
        most = _DIRECT_TOKENS[-1] if matrix.weight.dtype == "f32" else self.tiles.gemm_from
        return min(self.tiles.gemm_from, most)

    def gemm(self, matrix: Matrix) -> Tile:
        tokens = self.tiles.gemm_tokens
        return Tile(16 * tokens, 64, 2 * GROUP, defines={"TOKENS": tokens})

    def matmul(self, batches: int, tokens: int, rows: int, packed: bool) -> Tile:
        """`packed` is for weights that need decoding, whose cost a tall tile spreads."""
        if tokens < self.tiles.matmul_staged_from:
            each = next((count for count in _DIRECT_TOKENS if tokens <= count), _DIRECT_TOKENS[-1])
            threads = self.tiles.matmul_threads
            return Tile(each, 4 * threads, 4, threads, {"STAGED": False, "TOKENS": each, "ROWS": 4})
        each, across = self.staged_sums(batches, tokens, rows, packed)
        defines = {"STAGED": True, "TOKENS": each, "ROWS": across}
        return Tile(16 * each, 16 * across, 16, defines=defines)

    def staged_sums(self, batches: int, tokens: int, rows: int, packed: bool) -> tuple[int, int]:
        """The tokens and rows of a thread."""
        fills = batches * (tokens // 128) * (rows // 64) >= Tiles().gemm_groups
        return 8 if packed or fills else 4, 4

    def span(self, workgroups: int, columns: int, step: int, least: int) -> int:
        """The columns that a workgroup takes of a product that would have `workgroups` unsplit."""
        steps = max(1, ceil_div(columns, step))
        if columns >= _SHORTEST_SPLIT:
            steps = max(least // step, self.split_steps(workgroups, steps))
        return min(steps * step, _LONGEST_SPAN)

    def split_steps(self, workgroups: int, steps: int) -> int:
        return steps // ceil_div(self.tiles.gemm_groups, workgroups)
