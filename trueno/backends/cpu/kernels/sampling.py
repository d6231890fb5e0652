"""The kernel of `sample`. A task is a row. Its filters are thresholds, found by halving."""

import math
from collections.abc import Mapping
from functools import cache

from trueno.backends.cpu.kernels.part import Given, NativePart
from trueno.backends.cpu.kernels.ranks import FIRST, LAST, id_of, ranks
from trueno.backends.cpu.kernels.rows import Terms, reader, row_max, row_store, row_sum
from trueno.backends.cpu.llvm.code import Code, Routine
from trueno.backends.cpu.llvm.instructions import exp, log2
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
    def __init__(self, code: Code, row: Value) -> None:
        self.code, self._row, self._columns = code, row, code.integer("columns")
        self._logits, self._scores, self._weights = (
            code.buffer(name) + row * self._columns for name in ("logits", "scores", "weights")
        )
        self._ranks = code.buffer("ranks", "i64") + row * self._columns

    def write(self) -> None:
        code, columns = self.code, self._columns
        token, status = code.variable(0, "i32"), code.variable(sampling.DRAWN, "i32")
        ranked = code.buffer("ranked", "i32") + self._row * (1 + MOST_LOGPROBS)
        logprobs = code.buffer("logprobs") + self._row * (1 + MOST_LOGPROBS)
        for n in code.range(0, 1 + MOST_LOGPROBS):
            ranked[n] = logprobs[n] = 0
        with code.when(~self._setting("used").equals(0)):
            size = row_max(
                code, columns, lambda at: abs(reader(code, self._logits)(at)).view("i32"), "i32"
            )
            status.value = (size < 0x7F800000).where(status.value, sampling.NOT_FINITE)
            with code.when(size < 0x7F800000):
                best, forced = self._score(), self._setting("forced")
                is_empty = (forced < 0) & (self._scores[id_of(best)] <= -LARGEST)
                status.value = is_empty.where(sampling.NOTHING_ALLOWED, status.value)
                with code.when(~is_empty):
                    token.value = (forced < 0).where(id_of(best), forced)
                    with code.when((forced < 0) & (self._setting("temperature") > 0)):
                        token.value = self._draw(best)
                    with code.when(self._setting("logprobs") >= 0):
                        peak = row_max(code, columns, self._raw)
                        total = row_sum(code, columns, lambda at: exp(self._raw(at) - peak))
                        ranked[0], above = token.value, code.variable(FIRST, "i64")
                        for n in code.range(0, self._setting("logprobs").min(columns) + 1):
                            with code.when(n > 0):
                                above.value = self._next_raw(above.value)
                                ranked[n] = id_of(above.value)
                            logprobs[n] = _clipped(self._logits[ranked[n]]) - peak - _log(total)
        picks = code.buffer("picks", "i32") + self._row
        picks[0], picks[code.integer("rows")] = token.value, status.value

    def _setting(self, name: str) -> Value:
        assert SETTINGS.fields
        kind, offset = SETTINGS.fields[name][:2]
        words = self.code.buffer("settings", "i32") + self._row * words_in(SETTINGS)
        return words.of("f32" if kind.kind == "f" else "i32")[offset // 4]

    def _raw(self, at: Value) -> Value:
        return _clipped(reader(self.code, self._logits)(at))

    def _next_raw(self, above: Value) -> Value:
        def later(at: Value) -> Value:
            own = ranks(self.code, self._raw(at), at)
            return (own < above).where(own, LAST)

        return row_max(self.code, self._columns, later, "i64")

    def _score(self) -> Value:
        """Fills the scores, and gives the best one's rank."""
        code, columns, scores = self.code, self._columns, reader(self.code, self._scores)
        row_store(code, self._scores, columns, self._raw)
        self._edit()
        with code.when(self._setting("mask") >= 0):
            words = code.buffer("masks", "i32") + self._setting("mask") * ((columns + 31) >> 5)

            def allowed(at: Value) -> Value:
                bits = words[at >> 5] >> (at.to("i32") & 31) + code.ramp(code.lanes) & 1
                return bits.equals(0).where(-LARGEST, scores(at))

            row_store(code, self._scores, columns, allowed)
        peak = row_max(code, columns, scores)
        at = code.variable(0, "i64")
        with code.repeat(
            lambda: (
                (~scores(at.value).equals(peak)).reduce("and") & (at.value + code.lanes < columns)
            )
        ):
            at.value += code.lanes
        exists = code.first(columns - at.value, code.lanes)
        return exists.where(ranks(code, scores(at.value), at.value), LAST).reduce("smax")

    def _edit(self) -> None:
        code, counts = self.code, self._weights.of("i32")
        edits, fed = code.buffer("edits", "i32"), code.buffer("fed", "i32")
        own_edits = self._setting("first_edit"), self._setting("end_edit")
        own_fed = self._setting("first_fed"), self._setting("end_fed")

        def rescore(token: Value, bias: Number) -> None:
            logit, count, repetition = (
                _clipped(self._logits[token]),
                counts[token],
                self._setting("repetition"),
            )
            repeated = (logit > 0).where(logit / repetition, logit * repetition)
            penalty = self._setting("presence") + self._setting("frequency") * count
            score = (count > sampling.UNSEEN).where(repeated, logit) - (count > 0).where(penalty, 0)
            self._scores[token] = _clipped(score + bias)

        for n in code.range(*own_fed):
            counts[fed[n]] = sampling.UNSEEN
        for n in code.range(*own_edits):
            counts[edits[n * words_in(EDIT)]] = edits[n * words_in(EDIT) + 1]
        for n in code.range(*own_fed):
            counts[fed[n]] = counts[fed[n]].max(0) + 1
            rescore(fed[n], 0)
        for n in code.range(*own_edits):
            rescore(edits[n * words_in(EDIT)], edits.of("f32")[n * words_in(EDIT) + 2])

    def _draw(self, best: Value) -> Value:
        code, columns, scores = self.code, self._columns, reader(self.code, self._scores)
        peak, temperature = self._scores[id_of(best)], self._setting("temperature")

        def scaled(at: Value) -> Value:
            return (scores(at) - peak) / temperature

        for at in code.range(0, columns, code.lanes):
            counts = (scaled(at) >= -sampling.NOISE_SPAN) & (scores(at) > -LARGEST)
            code.store(
                self._ranks + at, counts.where(ranks(code, scores(at), at), LAST), columns - at
            )
            code.store(self._weights + at, exp(scaled(at)), columns - at)
        weights, floor = reader(code, self._weights), code.variable(LAST + 1, "i64")
        with code.when(self._setting("top_k") > 0):
            floor.value = self._cut(floor.value, best, None, self._setting("top_k").to("f32"))
        with code.when(self._setting("top_p") < 1):
            wanted = self._setting("top_p") * self._sum_from(floor.value, weights)
            floor.value = self._cut(floor.value, best, weights, wanted)

        winners = code.variable(LAST, "i64", code.lanes)
        for at in code.range(0, columns, code.lanes):
            kept = (reader(code, self._ranks)(at) >= floor.value) & code.first(
                columns - at, code.lanes
            )
            kept &= weights(at) >= self._setting("min_p")
            with code.when(kept.reduce("or")):
                noisy = ranks(code, scaled(at) + self._noise(at), at)
                winners.value = winners.value.max(kept.where(noisy, LAST))
        winner = winners.value.reduce("smax")
        return id_of(winner.equals(LAST).where(best, winner))

    def _sum_from(self, floor: Value, weights: Terms | None) -> Value:
        """Of the weights, or else the count, of the tokens down to that rank."""
        code, own = self.code, reader(self.code, self._ranks)
        return row_sum(
            code,
            self._columns,
            lambda at: (own(at) >= floor).where(
                weights(at) if weights else code.number(1, "f32"), 0
            ),
        )

    def _cut(self, floor: Value, best: Value, weights: Terms | None, wanted: Value) -> Value:
        """The rank from which the fewest tokens reach `wanted`, but no lower than `floor`."""
        code = self.code
        low, high = code.variable(floor), code.variable(best + 1)
        # The counts at both ends. Once a single token lies between, it is the last one kept.
        many, few = code.variable(self._sum_from(floor, None)), code.variable(0, "f32")
        with code.repeat(lambda: (few.value + 1 < many.value) & (low.value + 1 < high.value)):
            middle = low.value + ((high.value - low.value) >> 1)
            count = self._sum_from(middle, None)
            is_enough = (self._sum_from(middle, weights) if weights else count) >= wanted
            is_enough &= count > 0
            low.value, many.value = (
                is_enough.where(middle, low.value),
                is_enough.where(count, many.value),
            )
            high.value, few.value = (
                is_enough.where(high.value, middle),
                is_enough.where(few.value, count),
            )
        return low.value

    def _noise(self, at: Value) -> Value:
        low, high, position = map(self._setting, ("key_low", "key_high", "position"))
        first, second = _mix(_mix(position + low) ^ high), _mix(_mix(position + high) + low)
        word = _mix(_mix(at.to("i32") + self.code.ramp(self.code.lanes) + first) ^ second)
        uniform = ((word.to("f32", signed=False) + 0.5) * 2.0**-32).min(1 - 2.0**-24)
        return -_log(-computed(self.code, log1p.formula, -uniform))


def _clipped(x: Value) -> Value:
    return x.min(LARGEST).max(-LARGEST)


def _log(x: Value) -> Value:
    return log2(x) * math.log(2)


def _mix(x: Value) -> Value:
    x = (x ^ x >> 16) * 0x85EBCA6B
    x = (x ^ x >> 13) * 0xC2B2AE35
    return x ^ x >> 16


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
        names = ("picks", "ranked", "logprobs", "logits", "settings", "edits", "masks", "fed")
        (rows, columns), scratch = inputs[0].shape, self.recorder.scratch
        given: Given = {
            "rows": rows,
            "columns": columns,
            **dict(zip(names, (*out, *inputs), strict=True)),
        }
        given |= {"scores": scratch((rows, columns)), "weights": scratch((rows, columns))}
        given["ranks"] = scratch((rows, columns, 2), "i32")
        self.launch(_sample(self.processor), rows, columns, given)
