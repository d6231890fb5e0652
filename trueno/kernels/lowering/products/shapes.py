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
# Those stand in a square with this side.
_SIDE = 16
# The rows of a thread in gemm.wgsl and matmul.wgsl, and the groups of a step of the first.
_THREAD_ROWS, _GEMM_GROUPS = 4, 2
# Eight lanes' loads of 16 bytes are one line of a cache.
_FEWEST_GEMV_LANES = 8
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
    #: The threads of a team, which share its `rows`.
    lanes: int
    rows: int
    #: Consecutive units that a lane takes.
    run: int = 1
    #: Shared memory that it needs besides its activations.
    shared_bytes: int = 0
    #: The most workgroups that the device runs at once, where that is known.
    resident_groups: int = 2**31
    #: Whether a workgroup takes several tiles even if it has no activations to prepare.
    always_loops: bool = False
    #: Whether the kernel of eight tokens is compiled for one length of row.
    fixes_columns: bool = False

    @property
    def tile_rows(self) -> int:
        return self.threads // self.lanes * self.rows


@dataclass(frozen=True)
class ProductTile:
    """A kernel whose workgroup makes `tokens` by `rows` results, `step` columns at a time."""

    kernel: str
    tokens: int
    rows: int
    step: int
    threads: int = TILE_THREADS
    defines: Mapping[str, object] = field(default_factory=dict)
    #: Of one thread's loops.
    iterations_per_step: int = 1


class Shapes:
    def __init__(self, recorder: Recorder) -> None:
        self.recorder, self.tiles = recorder, tiles_of(recorder.device)

    def gemv(self, units: int, tokens: int, all_rows: int) -> GemvShape:
        """`units` is the number of 16-byte loads, or of groups, in a row."""
        tiles, threads = self.tiles, self.tiles.gemv_threads
        lanes = most_lanes = min(tiles.gemv_lanes, threads)
        # Each lane should have two runs of a row.
        while lanes > _FEWEST_GEMV_LANES and 2 * lanes * tiles.gemv_run > units:
            lanes //= 2
        if lanes == 1:
            # A thread that reads whole rows alone is fastest on a long run of them.
            return GemvShape(threads, lanes, tiles.gemv_rows, tiles.gemv_run, always_loops=True)
        # A workgroup keeps the same number of rows when fewer lanes share each.
        rows = self._gemv_rows(tokens, all_rows, threads / most_lanes) * lanes // most_lanes
        # Lanes add up their sums in shared memory, in rows that are padded against bank conflicts.
        row_bytes = 4 * tokens * (lanes + 1) * threads // lanes
        rows = max(1, min(rows, self.recorder.limits.shared_bytes // 2 // row_bytes))
        return GemvShape(threads, lanes, rows, tiles.gemv_run, shared_bytes=rows * row_bytes)

    def _gemv_rows(self, tokens: int, all_rows: int, teams: float) -> int:
        """Those of a team. More of them share each load of activations, but fewer teams run."""
        usual = self.tiles.gemv_rows
        # Only one token leaves registers for more. DirectX's FXC, which has no int8 dot product,
        # would take many seconds to compile so many.
        if tokens > 1 or "int8_dot" not in self.recorder.features:
            return usual
        rows = min(4 * usual, _MOST_GEMV_ROWS)
        while rows > usual and all_rows < _FEWEST_GEMV_GROUPS * teams * rows:
            rows //= 2
        return rows

    def quantize_threads(self) -> int:
        return self.tiles.gemv_threads

    def has_int8_dot(self) -> bool:
        return bool(self.tiles.int8_dot) and "int8_dot" in self.recorder.features

    def narrows(self, matrix: Matrix) -> bool:
        """Whether the GEMM takes float weights, with activations of the same type."""
        return False

    def gemm_from(self, matrix: Matrix) -> int:
        """The fewest tokens that leave the GEMV."""
        if matrix.weight.dtype == "f32":
            # Weights that need no decoding gain from a tile of tokens on any device.
            return min(self.tiles.gemm_from, _DIRECT_TOKENS[-1])
        return self.tiles.gemm_from

    def gemm(self, matrix: Matrix) -> ProductTile:
        each = self.tiles.gemm_tokens
        return ProductTile(
            "gemm",
            tokens=_SIDE * each,
            rows=_SIDE * _THREAD_ROWS,
            step=_GEMM_GROUPS * GROUP,
            defines={"TOKENS": each},
            iterations_per_step=1 + _GEMM_GROUPS,
        )

    def matmul(self, batches: int, tokens: int, rows: int, packed: bool) -> ProductTile:
        """`packed` is for weights that need decoding, whose cost a tall tile spreads."""
        if tokens < self.tiles.matmul_staged_from:
            return self._direct_matmul(tokens)
        each, across = self.staged_sums(batches, tokens, rows, packed)
        defines = {"STAGED": True, "TOKENS": each, "ROWS": across}
        return ProductTile("matmul", _SIDE * each, _SIDE * across, step=_SIDE, defines=defines)

    def _direct_matmul(self, tokens: int) -> ProductTile:
        each = next((count for count in _DIRECT_TOKENS if tokens <= count), _DIRECT_TOKENS[-1])
        threads = self.tiles.matmul_threads
        defines = {"STAGED": False, "TOKENS": each, "ROWS": _THREAD_ROWS}
        rows = threads * _THREAD_ROWS
        return ProductTile("matmul", each, rows, step=4, threads=threads, defines=defines)

    def staged_sums(self, batches: int, tokens: int, rows: int, packed: bool) -> tuple[int, int]:
        """The tokens and rows of a thread: tall tiles, if there are enough to fill a GPU."""
        tall_tiles = batches * (tokens // (_SIDE * 8)) * (rows // (_SIDE * _THREAD_ROWS))
        is_tall = packed or tall_tiles >= Tiles().gemm_groups
        return (8 if is_tall else 4), _THREAD_ROWS

    def span(self, workgroups: int, columns: int, step: int, least: int) -> int:
        """The columns that a workgroup takes of a product that would have `workgroups` unsplit."""
        steps = max(1, ceil_div(columns, step))
        if columns >= _SHORTEST_SPLIT:
            steps = max(least // step, self.split_steps(workgroups, steps))
        return min(steps * step, _LONGEST_SPAN)

    def split_steps(self, workgroups: int, steps: int) -> int:
        return steps // ceil_div(self.tiles.gemm_groups, workgroups)
