"""The launches that come before a product: they convert its x, and sort its tokens by expert."""

from dataclasses import dataclass

from trueno.core.numbers import ceil_div
from trueno.graph.ops.experts import MOST_EXPERTS
from trueno.kernels.lowering.products.operands import Activations, Buffers, Matrix, Routing
from trueno.kernels.lowering.rows import rms_norm
from trueno.kernels.templates import Shader
from trueno.quant.layout import GROUP
from trueno.runtime.buffer import Buffer
from trueno.runtime.recorder import Recorder

# In a plan, each tile has its expert, the place of its slots, and their count.
_WORDS_OF_A_TILE = 3
_GROUPING_THREADS = 256


@dataclass(frozen=True)
class TokenTiles:
    """How a launch finds the tokens of each of its `count` tiles. See include/tokens."""

    count: int
    params: dict[str, int]
    #: "each" if a tile is one choice of an expert, and "grouped" if it has several.
    experts: str | None = None
    plan: Buffer | None = None


def dense_tiles(tokens: int, tile_tokens: int) -> TokenTiles:
    count = ceil_div(tokens, tile_tokens)
    return TokenTiles(count, {"tokens": tokens, "token_tiles": count})


class ProductInputs:
    """A buffer is written once in a recording, so what is made of it serves every later reader."""

    def __init__(self, recorder: Recorder, converting_threads: int) -> None:
        self._recorder, self._converting_threads = recorder, converting_threads
        self._converted: dict[tuple[Activations, str], Buffers] = {}
        self._plans: dict[tuple[Buffer, int, int], Buffer] = {}

    def converted(self, source: Activations, form: str) -> Buffers:
        """x after its norm, as "int8", "f16", "bf16" or "f32"."""
        if (source, form) not in self._converted:
            made = self._normalized(source) if form == "f32" else self._narrowed(source, form)
            self._converted[source, form] = made
        return self._converted[source, form]

    def token_tiles(self, source: Activations, matrix: Matrix, tile_tokens: int) -> TokenTiles:
        routing = matrix.routing
        if not routing:
            return dense_tiles(source.tokens, tile_tokens)
        slots = routing.ids.size
        # Each expert that has any tokens may leave one tile almost empty.
        count = (slots + min(slots, routing.experts) * (tile_tokens - 1)) // tile_tokens
        params = {
            "tokens": slots,
            "token_tiles": count,
            "choices": routing.choices,
            "first_expert": matrix.first_expert,
            "experts": matrix.weight.shape[0],
        }
        if tile_tokens == 1:
            return TokenTiles(count, params, "each", routing.ids)
        key = (routing.ids, routing.experts, tile_tokens)
        if key not in self._plans:
            self._plans[key] = self._grouped(routing, tile_tokens, count)
        return TokenTiles(count, params, "grouped", self._plans[key])

    def _normalized(self, source: Activations) -> Buffers:
        if not source.gamma:
            return {"x": source.x}
        normalized = self._recorder.scratch(source.x.shape)
        rms_norm(self._recorder, normalized, source.x, source.gamma, source.eps)
        return {"x": normalized}

    def _narrowed(self, source: Activations, form: str) -> Buffers:
        recorder, threads = self._recorder, self._converting_threads
        size, has_norm = source.x.size, source.gamma is not None
        if form == "int8":
            kernel = Shader.of("quantize", threads, NORM=has_norm)
            # Each group has a scale and a sum.
            words, scales = size // 4, 2 * (size // GROUP)
        else:
            kernel = Shader.of("narrow", threads, NORM=has_norm, FORMAT=form)
            words, scales = size // 2, source.tokens
        made: Buffers = {
            "x_values": recorder.scratch((words,), "i32"),
            "x_scales": recorder.scratch((scales,)),
        }
        recorder.launch(
            kernel,
            source.tokens,
            {"x": source.x, "gamma": source.gamma, **made},
            {"columns": source.columns, "eps": source.eps},
            iterations=ceil_div(source.columns, 2 * threads),
        )
        return made

    def _grouped(self, routing: Routing, tile_tokens: int, tiles: int) -> Buffer:
        slots = routing.ids.size
        plan = self._recorder.scratch((_WORDS_OF_A_TILE * tiles + slots,), "i32")
        self._recorder.launch(
            Shader.of("group_experts", _GROUPING_THREADS, MOST_EXPERTS=MOST_EXPERTS),
            1,
            {"ids": routing.ids, "plan": plan},
            {
                "slots": slots,
                "experts": routing.experts,
                "tile_tokens": tile_tokens,
                "tiles": tiles,
            },
            # The threads walk the slots twice, and each reads the totals of all.
            iterations=tiles + 2 * slots // _GROUPING_THREADS + 2 * _GROUPING_THREADS,
        )
        return plan
