"""The GEMV: products of a few tokens, in one pass over the weights. A plan, and then its launch."""

from collections.abc import Sequence
from dataclasses import dataclass

from trueno.core.numbers import ceil_div
from trueno.kernels.lowering.products.inputs import ProductInputs
from trueno.kernels.lowering.products.operands import Activations, Buffers, Matrix, chosen_bytes
from trueno.kernels.lowering.products.shapes import GemvShape, Shapes
from trueno.kernels.templates import Shader
from trueno.quant.layout import GROUP
from trueno.runtime.recorder import Recorder

#: The most tokens that one pass over the weights serves.
GEMV_TOKENS = 8
# Bytes of a group of int8 activations: its values, its scale, and its scaled sum.
_INT8_GROUP_BYTES = GROUP + 8
# The shared memory through which a workgroup adds up a norm's squares, for each thread.
_NORM_BYTES_PER_THREAD = 8

# A software adapter ends a thread's loops after 65,535 iterations, all loops summed. A unit passes
# through the loops over runs and units, and as floats through one more, over its eight quads.
_ITERATIONS_PER_INT8_UNIT, _ITERATIONS_PER_FLOAT_UNIT = 2, 11
_ITERATIONS_PER_TILE = 4
# The other half of that limit is left for preparing the activations.
_MOST_ITERATIONS = 2**15


@dataclass(frozen=True)
class GemvPlan:
    shape: GemvShape
    #: The tokens of a pass.
    tokens: int
    #: "f32", "int8" from an earlier launch, or "inline" if each workgroup quantizes x itself.
    activations: str
    #: Whether the kernel applies the norm itself.
    normalizes: bool
    #: The numbers of the tiles of each matrix's rows. A gate has those of the matrix that it feeds.
    row_tiles: tuple[range, ...]
    #: The workgroups of a pass, which share those tiles.
    row_groups: int
    #: The most that one thread's loops can make.
    iterations: int


def plan_gemv(
    shapes: Shapes, source: Activations, matrices: Sequence[Matrix], in_int8: bool
) -> GemvPlan:
    routing, gated = matrices[0].routing, matrices[-1].epilogue.gated
    tokens = _tokens_of_a_pass(shapes, source, matrices[0])
    # One token's choices of experts are passes that run side by side.
    passes_at_once = routing.ids.size if routing and tokens == 1 else 1
    units = source.columns // min(matrix.unit for matrix in matrices)
    rows = matrices[-1].rows if gated else sum(matrix.rows for matrix in matrices)
    shape = shapes.gemv(units, tokens, passes_at_once * rows)

    activations = _int8_form(shapes, shape, tokens, source.columns) if in_int8 else "f32"
    normalizes = source.gamma is not None and activations != "int8"
    row_tiles = _row_tiles(matrices, shape.tile_rows)
    tile_count = row_tiles[-1].stop

    # A workgroup that first prepares the activations spreads that cost over several tiles.
    tiles_each = 1
    if activations == "inline" or normalizes or shape.always_loops:
        most_groups = min(shapes.tiles.gemv_groups, shape.resident_groups)
        tiles_each = ceil_div(tile_count, ceil_div(most_groups, passes_at_once))
    tile_iterations = _tile_iterations(ceil_div(units, shape.lanes), in_int8, gated)
    tiles_each = max(1, min(tiles_each, _MOST_ITERATIONS // tile_iterations))

    preparing_iterations = tokens * ceil_div(source.columns, 2 * shape.threads)
    return GemvPlan(
        shape,
        tokens,
        activations,
        normalizes,
        row_tiles,
        row_groups=ceil_div(tile_count, tiles_each),
        iterations=tiles_each * tile_iterations + preparing_iterations,
    )


def _tokens_of_a_pass(shapes: Shapes, source: Activations, matrix: Matrix) -> int:
    """The smallest counts have kernels of their own. All others share one."""
    if matrix.routing:
        return 1 if matrix.routing.tokens == 1 else GEMV_TOKENS
    return source.tokens if source.tokens <= max(1, shapes.tiles.inline_tokens) else GEMV_TOKENS


def _int8_form(shapes: Shapes, shape: GemvShape, tokens: int, columns: int) -> str:
    """Quantizing x inside the GEMV saves a launch, if shared memory has room for the result."""
    needed = tokens * columns // GROUP * _INT8_GROUP_BYTES
    needed += shape.shared_bytes + _NORM_BYTES_PER_THREAD * shape.threads
    fits = needed <= shapes.recorder.limits.shared_bytes
    return "inline" if tokens <= shapes.tiles.inline_tokens and fits else "int8"


def _row_tiles(matrices: Sequence[Matrix], tile_rows: int) -> tuple[range, ...]:
    counts = [ceil_div(matrix.rows, tile_rows) for matrix in matrices]
    if matrices[-1].epilogue.gated:
        return tuple(range(count) for count in counts)
    found, first = [], 0
    for count in counts:
        found.append(range(first, first + count))
        first += count
    return tuple(found)


def _tile_iterations(units_of_a_lane: int, in_int8: bool, gated: bool) -> int:
    per_unit = _ITERATIONS_PER_INT8_UNIT if in_int8 else _ITERATIONS_PER_FLOAT_UNIT
    matrices = 2 if gated else 1
    return matrices * units_of_a_lane * per_unit + _ITERATIONS_PER_TILE


def launch_gemv(
    recorder: Recorder,
    inputs: ProductInputs,
    source: Activations,
    matrices: Sequence[Matrix],
    plan: GemvPlan,
) -> None:
    passes = inputs.token_tiles(source, matrices[0], plan.tokens)
    buffers: Buffers = {"plan": passes.plan}
    if plan.activations == "int8":
        buffers |= inputs.converted(source, "int8")
    else:
        buffers |= {"x": source.x, "gamma": source.gamma}
    params: dict[str, int | float] = {
        "columns": source.columns,
        "eps": source.eps,
        "row_tiles": plan.row_tiles[-1].stop,
        "row_groups": plan.row_groups,
        **passes.params,
    }
    named = {f"w{number}": matrix for number, matrix in enumerate(matrices)}
    for (name, matrix), tiles in zip(named.items(), plan.row_tiles, strict=True):
        buffers |= {name: matrix.weight, **matrix.epilogue.buffers(name)}
        params |= matrix.params(name) | matrix.epilogue.params(name)
        params |= {f"{name}_tiles_begin": tiles.start, f"{name}_tiles_end": tiles.stop}

    shape = plan.shape
    fixes_columns = plan.tokens < GEMV_TOKENS or shape.fixes_columns
    kernel = Shader.of(
        "gemv",
        shape.threads,
        MATRICES=tuple((name, x.weight.dtype, x.epilogue.form) for name, x in named.items()),
        GATED=matrices[-1].epilogue.gated,
        EXPERTS=passes.experts,
        NORM=plan.normalizes,
        ACTIVATIONS=plan.activations,
        COLUMNS=source.columns if fixes_columns else None,
        TOKENS=plan.tokens,
        LANES=shape.lanes,
        ROWS=shape.rows,
        RUN=shape.run,
    )
    recorder.launch(
        kernel,
        plan.row_groups * passes.count,
        buffers,
        params,
        iterations=plan.iterations,
        nbytes=chosen_bytes(matrices),
    )
