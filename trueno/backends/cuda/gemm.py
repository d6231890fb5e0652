"""Plans and launches `shaders/cuda/gemm.cu`: its tile, its pipeline, and each block's work."""

from dataclasses import dataclass, replace

from trueno.backends.cuda.devices import Gpu
from trueno.core.numbers import ceil_div
from trueno.kernels.lowering.epilogue import Epilogue
from trueno.kernels.lowering.products.shapes import ProductTile
from trueno.kernels.lowering.products.tiled import TiledProduct
from trueno.kernels.templates import Shader
from trueno.quant.described import DESCRIBED
from trueno.quant.formats import FORMATS
from trueno.quant.layout import GROUP, codebook, plane_widths
from trueno.runtime.recorder import Recorder

#: The share of the card that a product should keep busy.
WANTED_FILL = 0.85
#: Weights that should be on their way to each SM, to cover the latency of memory.
WANTED_BYTES_IN_FLIGHT = 32 << 10

#: Rows by tokens. A large tile decodes and loads the least for each product.
_TILES = ((128, 128), (128, 64), (128, 32), (64, 32))
#: Its few sums leave registers for a second block, which multiplies while the first decodes. For
#: sm_80 the compiler needs a few registers more than that leaves.
_PAIRED_TILE = (128, 32)
# As in include/gemm/layout.cu: a step of a row or a token, and a float for each of its groups.
_GROUPS_PER_STEP = 4
_LINE_BYTES, _FACTOR_BYTES = 144, 16
_CHUNK_TOKENS = 32
# CUDA keeps this much shared memory for itself in each block.
_RESERVED_BYTES = 1024
# Streaming costs a launch, which short rows cannot afford.
_FEWEST_STREAMED_STEPS = 8
# It also stores and loads a tile of sums for each piece, which costs a step for so many tokens.
_TOKENS_WORTH_A_STEP = 64
# Whole tiles that fill the card this well gain less from streaming than it costs.
_UNSTREAMED_FILL = 0.9
_JOIN_THREADS = 256
#: Where TF32 is fast. On the cards for desktops, it would take longer than plain arithmetic.
_DATA_CENTER_ARCHITECTURES = (80, 90, 100, 103)


@dataclass(frozen=True)
class GemmBlock:
    """A block's tile, and how it fetches its operands."""

    format: str
    rows: int
    tokens: int
    #: How many of them an SM runs at once.
    resident: int = 1
    #: The steps in its ring, or None where there is no `cp.async` and so no ring.
    stages: int | None = None

    @property
    def step_columns(self) -> int:
        group_columns = GROUP if FORMATS[self.format].is_quantized else GROUP // 2
        return _GROUPS_PER_STEP * group_columns

    @property
    def packed_line_bytes(self) -> int:
        """A step of a row in the ring. Each thread copies at least a word of each plane."""
        form = FORMATS[self.format]
        if not form.is_quantized:
            return form.nbytes((self.step_columns,))
        if self.format in DESCRIBED:
            block, _ = DESCRIBED[self.format].decoded
            widths = [load.item_bytes * _GROUPS_PER_STEP for load in block.loads if load.field]
        else:
            widths = [w * self.step_columns // form.block_size for w in plane_widths(self.format)]
        return sum(max(width, 4 * _GROUPS_PER_STEP) for width in widths)

    @property
    def shared_bytes(self) -> int:
        x = self.tokens * (_LINE_BYTES + _FACTOR_BYTES)
        decoded = self.rows * (_LINE_BYTES + 3 * _FACTOR_BYTES) + self.tokens * _FACTOR_BYTES
        if self.stages is None:
            return x + decoded
        return self.stages * x + (self.stages - 1) * self.rows * self.packed_line_bytes + decoded

    @property
    def bytes_in_flight(self) -> int:
        """Of weights, on a whole SM, while it multiplies."""
        form = FORMATS[self.format]
        step_bytes = self.rows * self.step_columns * form.block_bytes // form.block_size
        steps_ahead = self.stages - 1 if self.stages else 1
        return self.resident * steps_ahead * step_bytes

    def fits(self, gpu: Gpu) -> bool:
        others_reserved = (self.resident - 1) * _RESERVED_BYTES
        return self.resident * self.shared_bytes + others_reserved <= gpu.shared_bytes


@dataclass(frozen=True)
class Schedule:
    """As in include/gemm/schedule.cu."""

    tiles: int
    steps: int
    #: The blocks that the card runs at once.
    wave: int
    whole_tiles: int
    span: int

    @property
    def streamed_tiles(self) -> int:
        return self.tiles - self.whole_tiles

    @property
    def streaming_blocks(self) -> int:
        return ceil_div(self.streamed_tiles * self.steps, self.span)

    @property
    def length(self) -> int:
        """The steps that the busiest place on the card makes."""
        whole = ceil_div(self.whole_tiles, self.wave) * self.steps
        return whole + self.span if self.streamed_tiles else whole

    @property
    def fill(self) -> float:
        return self.tiles * self.steps / (self.wave * self.length)

    @property
    def params(self) -> dict[str, int]:
        return {name: getattr(self, name) for name in ("tiles", "whole_tiles", "steps", "span")}


@dataclass(frozen=True)
class GemmPlanner:
    gpu: Gpu
    format: str
    has_tensor_cores: bool
    fewest_stages: int

    def block_that_fills_the_card(self, tokens: int, rows: int, columns: int) -> GemmBlock:
        """The largest that reaches WANTED_FILL, or else the one that comes nearest."""

        def fill(block: GemmBlock) -> float:
            schedule = self.schedule(block, ceil_div(tokens, block.tokens), rows, columns)
            return min(schedule.fill, WANTED_FILL)

        return max(self.blocks(tokens), key=fill)

    def blocks(self, tokens: int) -> list[GemmBlock]:
        """Those that fit the card, and that `tokens` would fill more than half, largest first."""
        found = []
        for rows, tile_tokens in _TILES:
            block = self._with_ring(GemmBlock(self.format, rows, tile_tokens))
            if (rows, tile_tokens) == _PAIRED_TILE and block.stages and self.gpu.architecture >= 90:
                paired = self._with_ring(replace(block, resident=2))
                block = paired if self._can_run(paired) else block
            is_half_empty = tile_tokens > _CHUNK_TOKENS and tokens <= tile_tokens // 2
            if self._can_run(block) and not is_half_empty:
                found.append(block)
        return found

    def schedule(
        self, block: GemmBlock, token_tiles: int, rows: int, columns: int, may_stream: bool = True
    ) -> Schedule:
        tiles = token_tiles * ceil_div(rows, block.rows)
        steps = ceil_div(columns, block.step_columns)
        wave = self.gpu.multiprocessors * block.resident
        whole = Schedule(tiles, steps, wave, whole_tiles=tiles, span=steps)
        if not may_stream or steps < _FEWEST_STREAMED_STEPS or whole.fill >= _UNSTREAMED_FILL:
            return whole
        last_wave = tiles % wave
        span = max(ceil_div(last_wave * steps, wave), ceil_div(block.tokens, _TOKENS_WORTH_A_STEP))
        return replace(whole, whole_tiles=tiles - last_wave, span=span) if span < steps else whole

    def product_tile(self, block: GemmBlock) -> ProductTile:
        has_fast_tf32 = self.gpu.architecture in _DATA_CENTER_ARCHITECTURES
        defines = {
            "ROWS": block.rows,
            "TOKENS": block.tokens,
            "RESIDENT_BLOCKS": block.resident,
            "STAGES": block.stages,
            "PACKED_LINE_BYTES": block.packed_line_bytes,
            "SHARED_BYTES": block.shared_bytes,
            "ARCHITECTURE": self.gpu.architecture,
            "TENSOR_CORES": self.has_tensor_cores,
            "OFFSETS_IN_TF32": self.has_tensor_cores and has_fast_tf32,
        }
        threads = 2 * block.rows
        return ProductTile("gemm", block.tokens, block.rows, block.step_columns, threads, defines)

    def _can_run(self, block: GemmBlock) -> bool:
        """Whether it fits the card's shared memory and its registers."""
        is_largest = (block.rows, block.tokens) == _TILES[0]
        is_tight = block.resident > 1 or (is_largest and self.gpu.architecture >= 120)
        # Looking weights up in a codebook takes a few registers more than those blocks have left.
        has_codebook = FORMATS[self.format].is_quantized and codebook(self.format).size > 0
        return block.fits(self.gpu) and not (is_tight and has_codebook)

    def _with_ring(self, block: GemmBlock) -> GemmBlock:
        """With the stages that keep memory busy, as far as they fit."""
        if self.gpu.architecture < 80 or not self.has_tensor_cores:
            return block
        stages = self.fewest_stages
        while replace(block, stages=stages).bytes_in_flight < WANTED_BYTES_IN_FLIGHT:
            if not replace(block, stages=stages + 1).fits(self.gpu):
                break
            stages += 1
        return replace(block, stages=stages)


def launch_gemm(
    recorder: Recorder, product: TiledProduct, epilogue: Epilogue, schedule: Schedule
) -> None:
    tile, tokens = product.tile, product.tokens
    parts = schedule.streaming_blocks + schedule.streamed_tiles
    # The kernel takes this buffer even if it has nothing to put there.
    partial = recorder.scratch((parts, tile.tokens, tile.rows) if parts else (1,))
    buffers = {"partial": partial, **epilogue.buffers("w")}
    params = {**product.params, **tokens.params, **epilogue.params("w"), **schedule.params}
    forms = {"EPILOGUE": epilogue.form, "EXPERTS": tokens.experts}
    recorder.launch(
        Shader.of("gemm", tile.threads, FORMAT=product.format, **forms, **tile.defines),
        schedule.whole_tiles + schedule.streaming_blocks,
        {**product.buffers, **buffers, "plan": tokens.plan},
        {**params, "columns": product.columns},
        nbytes=product.nbytes,
    )
    quads = schedule.streamed_tiles * tile.tokens * tile.rows // 4
    recorder.launch(
        Shader.of("gemm_join", _JOIN_THREADS, **forms),
        ceil_div(quads, _JOIN_THREADS),
        buffers,
        {**params, "tile_tokens": tile.tokens, "tile_rows": tile.rows},
    )
