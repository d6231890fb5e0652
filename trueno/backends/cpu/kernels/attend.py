"""The kernel of attention, which reads its keys and values from pages.

A task has a few rows and a few heads that share their keys, so each loaded key serves all of those
queries. Query i of a task has the row i // heads and the head i % heads. The task goes through the
keys in spans. For each query it keeps the largest score so far, its *peak*, and relative to that
the total of its weights and the weighted sum of the values.
"""

import math
from dataclasses import dataclass
from functools import cache

import numpy as np

from trueno.backends.cpu.kernels.pages import Pages, page_of
from trueno.backends.cpu.llvm.code import LINE_BYTES, Code, Routine, total
from trueno.backends.cpu.llvm.instructions import exp
from trueno.backends.cpu.llvm.printer import computed
from trueno.backends.cpu.llvm.processor import Processor
from trueno.backends.cpu.llvm.values import Pointer, Value, joined
from trueno.core.numbers import ceil_div
from trueno.graph.cache import PADDING, PAGE_TOKENS
from trueno.graph.ops.functions import tanh

#: The keys whose scores are held at once.
_SPAN = 256
#: A finite first peak, so that a query that sees no key computes no NaN.
_LOWEST = float(np.finfo(np.float32).min)
#: The most registers of a token's values that are loaded at once.
_VALUE_REGISTERS = 4


@dataclass(frozen=True)
class Variant:
    """All that the kernel's text depends on."""

    pages: Pages
    #: Of a task.
    rows: int
    heads: int
    has_soft_cap: bool
    has_sinks: bool
    #: The kind of the mask in memory: "f32" is added, and "i32" hides the keys where it is 0.
    mask: str | None

    @property
    def queries(self) -> int:
        return self.rows * self.heads


@cache
def attend(processor: Processor, variant: Variant) -> Routine:
    code = Code("attention", processor)
    rows, row_sequences = code.integer("rows"), code.buffer("row_sequences", "i32")
    row_tiles = (rows + (variant.rows - 1)) // variant.rows
    for task in code.tasks():
        first_head = task // row_tiles * variant.heads
        next_row = code.variable(task % row_tiles * variant.rows)
        end_row = (next_row.value + variant.rows).min(rows)
        # Rows of different sequences have different keys, so they take turns.
        with code.repeat(lambda: next_row.value < end_row):
            first_row = next_row.value
            sequence = row_sequences[first_row].to("i64")
            for row in code.range(first_row, end_row):
                next_row.value = row_sequences[row].equals(sequence).where(row + 1, next_row.value)
            row_count = next_row.value - first_row
            _Queries(code, variant, sequence, first_row, row_count, first_head).attend()
    return code.finish()


class _Queries:
    """Those of a task that belong to one sequence. Rows past `row_count` count as padding."""

    def __init__(
        self,
        code: Code,
        variant: Variant,
        sequence: Value,
        first_row: Value,
        row_count: Value,
        first_head: Value,
    ) -> None:
        self._code, self._variant, self._pages = code, variant, variant.pages
        self._sequence, self._first_head = sequence, first_head
        self._first_row, self._row_count = first_row, row_count
        self._count, self._head_dim = variant.queries, variant.pages.head_dim
        self._value_dim = variant.pages.value_dim
        #: The lanes with which a head is copied or scaled.
        self._width = math.gcd(self._head_dim, self._value_dim, code.lanes)

        #: Of each row, the first and the last key that it sees.
        self._firsts, self._lasts = (code.local("i32", variant.rows) for _ in range(2))
        self._queries = code.local("f32", self._count * self._head_dim)
        self._peaks = code.local("f32", self._count)
        self._totals = code.local("f32", self._count)
        self._sums = code.local("f32", self._count * self._value_dim)
        #: Of the current span: each query's scores, which then become its weights.
        self._scores = code.local("f32", self._count * _SPAN)
        self._page_numbers = code.local("i64", _SPAN // PAGE_TOKENS)

    def attend(self) -> None:
        code = self._code
        first_key, end_key = self._load_seen_keys()
        for i in code.range(0, self._count):
            self._begin(i)
        for start in code.range(_page_start(first_key), end_key, _SPAN):
            keys = (end_key - start).min(_SPAN)
            for at in code.range(0, keys, PAGE_TOKENS):
                number, _ = page_of(code, self._sequence, start + at)
                self._page_numbers[at // PAGE_TOKENS] = number
                self._score_page(at)
            for i in code.range(0, self._count):
                self._weigh(i, start, keys)
            add = self._add_ends_of_keys if self._pages.latent else self._add_values
            add((first_key - start).max(0), keys)
        for i in code.range(0, self._row_count * self._variant.heads):
            self._finish(i)

    def _load_seen_keys(self) -> tuple[Value, Value]:
        """Gives the range of the keys that any of the rows sees."""
        code, last_row = self._code, self._row_count - 1
        earliest, latest = code.variable(2**31, "i64"), code.variable(PADDING, "i64")
        for n in code.range(0, self._variant.rows):
            row = self._first_row + n.min(last_row)
            last = (n <= last_row).where(code.buffer("last_seen", "i32")[row], PADDING)
            first = (last < 0).where(0, code.buffer("first_seen", "i32")[row])
            self._firsts[n], self._lasts[n] = first, last
            latest.value = latest.value.max(last)
            earliest.value = (last < 0).where(earliest.value, earliest.value.min(first))
        return earliest.value, latest.value + 1

    def _row(self, i: Value) -> Value:
        return self._first_row + i // self._variant.heads

    def _head(self, i: Value) -> Value:
        return self._first_head + i % self._variant.heads

    def _seen(self, i: Value) -> tuple[Value, Value]:
        """The first key that a query sees, and how many. Padding sees none."""
        first, last = (keys[i // self._variant.heads] for keys in (self._firsts, self._lasts))
        return first, last + 1 - first

    def _number(self, i: Value) -> Value:
        """Which head of `queries` a query is, and its result of `out`."""
        return self._row(i) * self._code.integer("heads") + self._head(i)

    def _page(self, at: Value) -> Pointer:
        """That of the span's key `at`."""
        kv_head = self._first_head // self._code.integer("sharing")
        return self._pages.page(self._code, kv_head, self._page_numbers[at // PAGE_TOKENS])

    def _begin(self, i: Value) -> None:
        code, is_used = self._code, self._seen(i)[1] > 0
        query = code.buffer("queries") + is_used.where(self._number(i) * self._head_dim, 0)
        for at in code.range(0, self._head_dim, self._width):
            self._queries[i * self._head_dim + at] = is_used.where(
                (query + at).load(self._width), 0
            )
        for at in code.range(0, self._value_dim, self._width):
            self._sums[i * self._value_dim + at] = code.zeros(self._width)
        if self._variant.has_sinks:
            sink = code.buffer("sinks")[self._head(i)]
            peak = sink.max(_LOWEST)
            self._peaks[i], self._totals[i] = peak, exp(sink - peak)
        else:
            self._peaks[i], self._totals[i] = _LOWEST, 0

    def _score_page(self, at: Value) -> None:
        code, page, head_dim = self._code, self._page(at), self._head_dim
        chains = math.gcd(head_dim, _chains_for(self._count))
        sums = [
            [code.variable(code.zeros(PAGE_TOKENS)) for _ in range(chains)]
            for _ in range(self._count)
        ]
        for dim in code.range(0, head_dim, chains):
            if self._variant.rows == 1:
                self._prefetch(page, dim, chains)
            for chain in range(chains):
                keys = self._pages.keys(code, page, dim + chain)
                for i, query_sums in enumerate(sums):
                    query_sums[chain].value += keys * (self._queries + dim)[i * head_dim + chain]
        for i, query_sums in enumerate(sums):
            self._scores[at + i * _SPAN] = total([part.value for part in query_sums])

    def _prefetch(self, page: Pointer, dim: Value, dims: int) -> None:
        """Decoding waits for memory. So while a page's keys are read, a whole page's bytes are
        requested: its values, and the keys of the page that is most likely to follow."""
        bytes_for_a_dim = ceil_div(self._pages.page_bytes, self._head_dim)
        for line in range(0, dims * bytes_for_a_dim, LINE_BYTES):
            (page + (self._pages.key_bytes + line) + dim * bytes_for_a_dim).prefetch()

    def _weigh(self, i: Value, start: Value, keys: Value) -> None:
        """Turns a query's scores into weights, and brings its sums to the same peak."""
        code, scores = self._code, self._scores + i * _SPAN
        seen, old_peak = self._seen(i), self._peaks[i]
        peaks = code.variable(old_peak.splat(PAGE_TOKENS))
        for at in code.range(0, keys, PAGE_TOKENS):
            score = self._adjusted(i, seen, start + at, (scores + at).load(PAGE_TOKENS))
            scores[at] = score
            peaks.value = peaks.value.max(score)
        peak = peaks.value.largest()

        totals = code.variable(code.zeros(PAGE_TOKENS))
        for at in code.range(0, keys, PAGE_TOKENS):
            weights = exp((scores + at).load(PAGE_TOKENS) - peak)
            scores[at] = weights
            totals.value += weights

        fading = exp(old_peak - peak)
        self._peaks[i] = peak
        self._totals[i] = self._totals[i] * fading + totals.value.sum()
        for at in code.range(i * self._value_dim, (i + 1) * self._value_dim, self._width):
            self._sums[at] = (self._sums + at).load(self._width) * fading

    def _adjusted(
        self, i: Value, seen: tuple[Value, Value], first_key: Value, scores: Value
    ) -> Value:
        """A page of scores, after the soft cap, the mask and the window."""
        code = self._code
        if self._variant.has_soft_cap:
            cap = code.real("cap")
            scores = cap * computed(code, tanh.formula, scores / cap)
        if self._variant.mask:
            scores += self._mask_bias(i, first_key, self._variant.mask)
        first_seen, count = seen
        is_seen = (code.ramp(PAGE_TOKENS) + (first_key.to("i32") - first_seen)).is_below(count)
        return is_seen.where(scores, -math.inf)

    def _mask_bias(self, i: Value, first_key: Value, kind: str) -> Value:
        """`MaskLayout` says where the mask's entries lie."""
        code = self._code
        tokens, key_step = code.integer("tokens"), code.integer("mask_key_step")
        token = (self._row(i) - self._sequence * tokens).min(tokens - 1)
        start = code.buffer("mask_starts", "i32")[self._sequence].to("i64", signed=False)
        mask = code.buffer("mask", kind) + start
        mask += self._head(i) * code.integer("mask_head_step")
        mask += token * code.integer("mask_query_step")
        for_each_key = (mask + first_key * key_step).load(PAGE_TOKENS)
        values = key_step.equals(0).where(mask[0], for_each_key)
        if kind == "f32":
            return values
        return values.equals(0).where(-math.inf, code.zeros(PAGE_TOKENS))

    def _add_values(self, first: Value, end: Value) -> None:
        """Those of the span's keys from `first` up to `end`, a piece of the head at a time."""
        code, value_dim = self._code, self._value_dim
        registers = min(max(code.processor.accumulators // self._count, 1), _VALUE_REGISTERS)
        width = max(n for n in range(1, registers * code.lanes + 1) if self._pages.can_read(n))
        for dim in code.range(0, value_dim, width):
            places = [self._sums + dim + i * value_dim for i in range(self._count)]
            sums = [code.variable(place.load(width)) for place in places]
            for at in code.range(_page_start(first), end, PAGE_TOKENS):
                page = self._page(at)
                for token in code.range((first - at).max(0), (end - at).min(PAGE_TOKENS)):
                    values = self._pages.values(code, page, token, dim, width)
                    weights = self._scores + at + token
                    for i, query_sum in enumerate(sums):
                        query_sum.value += values * weights[i * _SPAN]
            for place, query_sum in zip(places, sums, strict=True):
                place[0] = query_sum.value

    def _add_ends_of_keys(self, first: Value, end: Value) -> None:
        """The same for a latent cache, where a lane is a token. Each value of each query is summed
        lane by lane over the span's pages, and only then across its lanes."""
        code, value_dim, piece = self._code, self._value_dim, self._width
        fitting = code.processor.accumulators * code.lanes // PAGE_TOKENS // self._count
        together = max(n for n in range(1, max(fitting, 1) + 1) if piece % n == 0)
        by_lane = code.local("f32", self._count * piece * PAGE_TOKENS)
        for start in code.range(0, value_dim, piece):
            for dim in code.range(0, piece, together):
                key_dim = start + dim + (self._head_dim - value_dim)
                for i, sums in enumerate(self._sums_by_lane(first, end, key_dim, together)):
                    for n, lanes in enumerate(sums):
                        by_lane[(dim + (i * piece + n)) * PAGE_TOKENS] = lanes
            for query in code.range(0, self._count):
                rows = [
                    (by_lane + (query * piece + n) * PAGE_TOKENS).load(PAGE_TOKENS)
                    for n in range(piece)
                ]
                place = self._sums + query * value_dim + start
                place[0] = place.load(piece) + _sum_of_each(rows)

    def _sums_by_lane(self, first: Value, end: Value, dim: Value, dims: int) -> list[list[Value]]:
        """For each query, its weights times each of `dims` values of the keys, from `dim` on."""
        code = self._code
        sums = [
            [code.variable(code.zeros(PAGE_TOKENS)) for _ in range(dims)]
            for _ in range(self._count)
        ]
        for at in code.range(_page_start(first), end, PAGE_TOKENS):
            # A recycled page may hold a NaN beside these keys, which a weight of 0 would not hide.
            is_held = (code.ramp(PAGE_TOKENS) + (at - first).to("i32")).is_below(
                (end - first).to("i32")
            )
            page = self._page(at)
            values = [is_held.where(self._pages.keys(code, page, dim + n), 0) for n in range(dims)]
            for i, query_sums in enumerate(sums):
                weights = (self._scores + at + i * _SPAN).load(PAGE_TOKENS)
                for query_sum, value in zip(query_sums, values, strict=True):
                    query_sum.value += value * weights
        return [[query_sum.value for query_sum in query_sums] for query_sums in sums]

    def _finish(self, i: Value) -> None:
        code, is_used = self._code, self._seen(i)[1] > 0
        # The largest weight is 1, so only a query that sees no key has less. It gives 0.
        share = 1 / self._totals[i].max(1)
        out = code.buffer("out") + self._number(i) * self._value_dim
        for at in code.range(0, self._value_dim, self._width):
            sums = (self._sums + i * self._value_dim + at).load(self._width)
            out[at] = is_used.where(sums * share, 0)


def _sum_of_each(rows: list[Value]) -> Value:
    """A lane for each of a power of two of vectors. Each round adds the neighbours of two."""

    def halved(x: Value) -> Value:
        return x.shuffle(range(0, x.lanes, 2)) + x.shuffle(range(1, x.lanes, 2))

    count = len(rows)
    while len(rows) > 1:
        rows = [halved(joined(rows[n : n + 2])) for n in range(0, len(rows), 2)]
    (sums,) = rows
    while sums.lanes > count:
        sums = halved(sums)
    return sums


def _page_start(key: Value) -> Value:
    return key & -PAGE_TOKENS


def _chains_for(queries: int) -> int:
    """A sum waits for the one before it, so few queries each need several, side by side."""
    if queries < 3:
        return 4
    return 2 if queries < 6 else 1
