"""The kernel of `sample`. A task is a row. Its filters are thresholds on ranks, found by halving.

`graph/ops/sampling.py` says what the settings mean.
"""

from collections.abc import Mapping
from functools import cache

from trueno.backends.cpu.kernels.part import Arguments, NativePart
from trueno.backends.cpu.kernels.ranks import HIGHEST_RANK, LOWEST_RANK, id_of, next_rank, ranks
from trueno.backends.cpu.kernels.rows import Terms, reader, row_max, row_store, row_sum
from trueno.backends.cpu.llvm.code import Code, Routine
from trueno.backends.cpu.llvm.instructions import EXPONENT_BITS, exp, log
from trueno.backends.cpu.llvm.printer import computed
from trueno.backends.cpu.llvm.processor import Processor
from trueno.backends.cpu.llvm.values import Number, Value
from trueno.graph.node import TensorNode
from trueno.graph.op import Op
from trueno.graph.ops import sampling
from trueno.graph.ops.functions import log1p
from trueno.graph.ops.sampling import EDIT, LARGEST, MOST_LOGPROBS, SETTINGS, Sample, words_in
from trueno.kernels.lowering.part import Lower
from trueno.runtime.buffer import Buffer


class _Row:
    """Writes the code for one row."""

    def __init__(self, code: Code, row: Value) -> None:
        self._code, self._row, self._columns = code, row, code.integer("columns")
        start = row * self._columns
        self._logits = code.buffer("logits") + start
        #: Temporaries: the logits after penalties and the mask, their ranks, and their weights.
        self._scores = code.buffer("scores") + start
        self._ranks = code.buffer("ranks", "i64") + start
        self._weights = code.buffer("weights") + start
        self._ranked = code.buffer("ranked", "i32") + row * (1 + MOST_LOGPROBS)
        self._logprobs = code.buffer("logprobs") + row * (1 + MOST_LOGPROBS)
        self._token = code.variable(0, "i32")
        self._status = code.variable(sampling.DRAWN, "i32")

    def write(self) -> None:
        code = self._code
        for n in code.range(0, 1 + MOST_LOGPROBS):
            self._ranked[n] = self._logprobs[n] = 0
        with code.when(~self._setting("used").equals(0)):
            is_finite = self._is_finite()
            self._status.value = is_finite.where(self._status.value, sampling.NOT_FINITE)
            with code.when(is_finite):
                self._choose()
        picks = code.buffer("picks", "i32") + self._row
        picks[0] = self._token.value
        picks[code.integer("rows")] = self._status.value

    def _setting(self, name: str) -> Value:
        assert SETTINGS.fields
        dtype, offset = SETTINGS.fields[name][:2]
        words = self._code.buffer("settings", "i32") + self._row * words_in(SETTINGS)
        return words.of("f32" if dtype.kind == "f" else "i32")[offset // 4]

    def _clipped_logits(self, at: Value) -> Value:
        return _clipped((self._logits + at).load(self._code.lanes))

    def _is_finite(self) -> Value:
        def size_bits(at: Value) -> Value:
            return abs((self._logits + at).load(self._code.lanes)).view("i32")

        return row_max(self._code, self._columns, size_bits, "i32") < EXPONENT_BITS

    def _choose(self) -> None:
        code, forced = self._code, self._setting("forced")
        row_store(code, self._scores, self._columns, self._clipped_logits)
        self._apply_edits()
        with code.when(self._setting("mask") >= 0):
            self._apply_mask()
        best, is_free = self._best_rank(), forced < 0
        allows_nothing = is_free & (self._scores[id_of(best)] <= -LARGEST)
        self._status.value = allows_nothing.where(sampling.NOTHING_ALLOWED, self._status.value)
        with code.when(~allows_nothing):
            self._token.value = is_free.where(id_of(best), forced)
            with code.when(is_free & (self._setting("temperature") > 0)):
                self._token.value = self._draw(best)
            with code.when(self._setting("logprobs") >= 0):
                self._write_logprobs()

    def _apply_edits(self) -> None:
        """Penalties and biases. Only the tokens that have any get a count, in `weights`' place."""
        code, counts = self._code, self._weights.of("i32")
        fed = code.buffer("fed", "i32")
        own_fed = self._setting("first_fed"), self._setting("end_fed")
        own_edits = self._setting("first_edit"), self._setting("end_edit")

        def edit(n: Value) -> tuple[Value, Value, Value]:
            """Its token, count and bias."""
            words = code.buffer("edits", "i32") + n * words_in(EDIT)
            return words[0], words[1], words.of("f32")[2]

        def rescore(token: Value, bias: Number) -> None:
            logit, count = _clipped(self._logits[token]), counts[token]
            repetition = self._setting("repetition")
            repeated = (logit > 0).where(logit / repetition, logit * repetition)
            penalty = self._setting("presence") + self._setting("frequency") * count
            score = (count > sampling.UNSEEN).where(repeated, logit) - (count > 0).where(penalty, 0)
            self._scores[token] = _clipped(score + bias)

        for n in code.range(*own_fed):
            counts[fed[n]] = sampling.UNSEEN
        for n in code.range(*own_edits):
            token, count, _ = edit(n)
            counts[token] = count
        for n in code.range(*own_fed):
            counts[fed[n]] = counts[fed[n]].max(0) + 1
            rescore(fed[n], 0)
        for n in code.range(*own_edits):
            token, _, bias = edit(n)
            rescore(token, bias)

    def _apply_mask(self) -> None:
        code = self._code
        words = code.buffer("masks", "i32") + self._setting("mask") * ((self._columns + 31) // 32)

        def masked(at: Value) -> Value:
            bit_numbers = at.to("i32") % 32 + code.ramp(code.lanes)
            is_banned = ((words[at // 32] >> bit_numbers) & 1).equals(0)
            return is_banned.where(-LARGEST, (self._scores + at).load(code.lanes))

        row_store(code, self._scores, self._columns, masked)

    def _best_rank(self) -> Value:
        """Comparing floats is faster, so only the first vector that has the peak is ranked."""
        code, columns, scores = self._code, self._columns, reader(self._code, self._scores)
        peak, at = row_max(code, columns, scores), code.variable(0, "i64")

        def lies_further() -> Value:
            return ~scores(at.value).equals(peak).any() & (at.value + code.lanes < columns)

        with code.repeat(lies_further):
            at.value += code.lanes
        exists = code.first_lanes(columns - at.value, code.lanes)
        return exists.where(ranks(code, scores(at.value), at.value), LOWEST_RANK).largest()

    def _draw(self, best: Value) -> Value:
        code, columns, scores = self._code, self._columns, reader(self._code, self._scores)
        peak, temperature = self._scores[id_of(best)], self._setting("temperature")

        def scaled(at: Value) -> Value:
            return (scores(at) - peak) / temperature

        for at in code.range(0, columns, code.lanes):
            can_win = (scaled(at) >= -sampling.NOISE_SPAN) & (scores(at) > -LARGEST)
            own_ranks = can_win.where(ranks(code, scores(at), at), LOWEST_RANK)
            code.store(self._ranks + at, own_ranks, columns - at)
            code.store(self._weights + at, exp(scaled(at)), columns - at)

        floor = self._lowest_kept_rank(best)
        winners = code.variable(LOWEST_RANK, "i64", code.lanes)
        for at in code.range(0, columns, code.lanes):
            is_kept = code.first_lanes(columns - at, code.lanes)
            is_kept &= (self._ranks + at).load(code.lanes) >= floor
            is_kept &= (self._weights + at).load(code.lanes) >= self._setting("min_p")
            with code.when(is_kept.any()):
                noisy = ranks(code, scaled(at) + self._noise(at), at)
                winners.value = winners.value.max(is_kept.where(noisy, LOWEST_RANK))
        winner = winners.value.largest()
        return id_of(winner.equals(LOWEST_RANK).where(best, winner))

    def _lowest_kept_rank(self, best: Value) -> Value:
        """By `top_k`, and then by `top_p`."""
        code, weights = self._code, reader(self._code, self._weights)
        floor = code.variable(LOWEST_RANK + 1, "i64")
        with code.when(self._setting("top_k") > 0):
            floor.value = self._cut(floor.value, best, None, self._setting("top_k").to("f32"))
        with code.when(self._setting("top_p") < 1):
            wanted = self._setting("top_p") * self._sum_from(floor.value, weights)
            floor.value = self._cut(floor.value, best, weights, wanted)
        return floor.value

    def _sum_from(self, floor: Value, weights: Terms | None) -> Value:
        """Of the weights, or else the count, of the tokens down to that rank."""
        code = self._code

        def terms(at: Value) -> Value:
            is_above = (self._ranks + at).load(code.lanes) >= floor
            return is_above.where(weights(at) if weights else code.number(1, "f32"), 0)

        return row_sum(code, self._columns, terms)

    def _cut(self, floor: Value, best: Value, weights: Terms | None, wanted: Value) -> Value:
        """The rank from which the fewest tokens reach `wanted`, but no lower than `floor`."""
        code = self._code
        low, high = code.variable(floor), code.variable(best + 1)
        low_count, high_count = code.variable(self._sum_from(floor, None)), code.variable(0, "f32")

        def is_open() -> Value:
            """Once a single token lies between the two ends, it is the last one kept."""
            return (high_count.value + 1 < low_count.value) & (low.value + 1 < high.value)

        with code.repeat(is_open):
            middle = low.value + ((high.value - low.value) >> 1)
            count = self._sum_from(middle, None)
            reached = self._sum_from(middle, weights) if weights else count
            is_enough = (reached >= wanted) & (count > 0)
            with code.when(is_enough):
                low.value, low_count.value = middle, count
            with code.when(~is_enough):
                high.value, high_count.value = middle, count
        return low.value

    def _noise(self, at: Value) -> Value:
        """Gumbel noise, from the same hash as on the other backends."""
        code = self._code
        low, high, position = map(self._setting, ("key_low", "key_high", "position"))
        first, second = _mix(_mix(position + low) ^ high), _mix(_mix(position + high) + low)
        word = _mix(_mix(at.to("i32") + code.ramp(code.lanes) + first) ^ second)
        uniform = ((word.to("f32", signed=False) + 0.5) * 2.0**-32).min(1 - 2.0**-24)
        return -log(-computed(code, log1p.formula, -uniform))

    def _write_logprobs(self) -> None:
        """Of the chosen token, and then of the likeliest ones."""
        code, columns, logits = self._code, self._columns, self._clipped_logits
        peak = row_max(code, columns, logits)
        log_total = log(row_sum(code, columns, lambda at: exp(logits(at) - peak)))

        def write(place: Value | int, token: Value) -> None:
            self._ranked[place] = token
            self._logprobs[place] = _clipped(self._logits[token]) - peak - log_total

        write(0, self._token.value)
        rank = code.variable(HIGHEST_RANK, "i64")
        for n in code.range(0, self._setting("logprobs").min(columns)):
            rank.value = next_rank(code, columns, logits, rank.value)
            write(n + 1, id_of(rank.value))


def _clipped(x: Value) -> Value:
    return x.min(LARGEST).max(-LARGEST)


def _mix(x: Value) -> Value:
    """MurmurHash3's finalizer."""
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)


@cache
def _sample(processor: Processor) -> Routine:
    code = Code("sample", processor)
    for row in code.tasks():
        _Row(code, row).write()
    return code.finish()


class SamplingKernels(NativePart):
    def lowerings(self) -> Mapping[type[Op], Lower]:
        return {Sample: self._lower}

    def _lower(self, node: TensorNode, out: tuple[Buffer, ...], *inputs: Buffer) -> None:
        picks, ranked, logprobs = out
        logits, settings, edits, masks, fed = inputs
        rows, columns = logits.shape
        arguments: Arguments = {
            "picks": picks,
            "ranked": ranked,
            "logprobs": logprobs,
            "logits": logits,
            "settings": settings,
            "edits": edits,
            "masks": masks,
            "fed": fed,
            "rows": rows,
            "columns": columns,
            "scores": self.recorder.scratch(logits.shape),
            "weights": self.recorder.scratch(logits.shape),
            "ranks": self.scratch_of("i64", logits.size),
        }
        self.launch(_sample(self.processor), arguments, tasks=rows, task_values=columns)
