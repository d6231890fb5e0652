"""Attention. Keys and values always come from pages: without a cache, a temporary one is filled.

A task has a few rows and a few heads that share their keys, so each loaded key serves all of those
queries. It goes through the keys in spans, and keeps a running peak and total for each query.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache

import numpy as np

from trueno.backends.cpu.kernels.cache import Pages, Turning, page_of, rope, store
from trueno.backends.cpu.kernels.part import Given, NativePart
from trueno.backends.cpu.llvm.code import LINE_BYTES, Code, Routine, total
from trueno.backends.cpu.llvm.instructions import exp
from trueno.backends.cpu.llvm.printer import computed
from trueno.backends.cpu.llvm.processor import Processor
from trueno.backends.cpu.llvm.values import Pointer, Value
from trueno.core.dtypes import DTYPES
from trueno.core.numbers import ceil_div
from trueno.graph.cache import PADDING, PAGE_TOKENS, ROPE_POSITIONS, Rotary
from trueno.graph.node import TensorNode
from trueno.graph.op import Op
from trueno.graph.ops.attention import MAX_HEAD_DIM, Attention, Rope
from trueno.graph.ops.functions import tanh
from trueno.graph.ops.sequences import default_starts, start_fault
from trueno.graph.passes.attention import FusedHeadNorms
from trueno.kernels.lowering.part import Lower
from trueno.runtime.buffer import Buffer, share_memory_with

_SPAN = 256
_MOST_QUERIES = 12
_LOWEST = float(np.finfo(np.float32).min)


@dataclass(frozen=True)
class _Form:
    pages: Pages
    #: Of a task.
    rows: int
    heads: int
    caps: bool
    has_sinks: bool
    #: The dtype of the mask in memory.
    mask: str | None


class _Attend:
    """Writes the kernel. Query i of a task has row i // heads and head i % heads."""

    def __init__(self, processor: Processor, form: _Form) -> None:
        code = self.code = Code("attention", processor)
        self._form, self._pages, self._head_dim = form, form.pages, form.pages.head_dim
        count = self._count = form.rows * form.heads
        self._queries, self._sums = (code.local("f32", count * self._head_dim) for _ in range(2))
        self._peaks, self._totals = code.local("f32", count), code.local("f32", count)
        self._scores, self._numbers = code.local("f32", count * _SPAN), code.local("i64", _SPAN)
        self._positions = code.local("i32", form.rows)
        self._width = math.gcd(self._head_dim, code.lanes)
        rows, seen = code.integer("rows"), code.buffer("seen", "i32")
        tiles = (rows + (form.rows - 1)) // form.rows
        for task in code.tasks():
            first = code.variable(task % tiles * form.rows)
            end, self._head = (first.value + form.rows).min(rows), task // tiles * form.heads
            # The rows of one sequence at a time.
            with code.repeat(lambda: first.value < end):
                self._row, self._sequence = first.value, seen[2 * first.value].to("i64")
                for row in code.range(self._row, end):
                    first.value = seen[2 * row].equals(self._sequence).where(row + 1, first.value)
                self._run(first.value - self._row)

    def _run(self, rows: Value) -> None:
        code, form = self.code, self._form
        earliest, latest = code.variable(2**31, "i64"), code.variable(PADDING, "i64")
        for n in code.range(0, form.rows):
            own = code.buffer("seen", "i32")[2 * (self._row + n.min(rows - 1)) + 1]
            self._positions[n] = position = (n < rows).where(own, PADDING)
            latest.value = latest.value.max(position)
            earliest.value = (position < 0).where(earliest.value, earliest.value.min(position))
        for i in code.range(0, self._count):
            self._begin(i)
        oldest, end = (earliest.value + 1 - code.integer("window")).max(0), latest.value + 1
        for start in code.range(oldest & -PAGE_TOKENS, end, _SPAN):
            keys = (end - start).min(_SPAN)
            for at in code.range(0, keys, PAGE_TOKENS):
                self._numbers[at // PAGE_TOKENS] = page_of(code, self._sequence, start + at)[0]
                self._score(at)
            for i in code.range(0, self._count):
                self._weigh(i, start, keys)
            self._add_values((oldest - start).max(0), keys)
        for i in code.range(0, rows * form.heads):
            # The largest weight is 1, so only a query that sees no key has less. It gives 0.
            share, is_live = 1 / self._totals[i].max(1), self._positions[i // form.heads] >= 0
            for at in code.range(0, self._head_dim, self._width):
                sums = (self._sums + i * self._head_dim + at).load(self._width)
                code.buffer("out")[self._place(i) + at] = is_live.where(sums * share, 0)

    def _place(self, i: Value) -> Value:
        row, head = self._row + i // self._form.heads, self._head + i % self._form.heads
        return (row * self.code.integer("heads") + head) * self._head_dim

    def _page(self, at: Value) -> Pointer:
        head = self._head // self.code.integer("sharing")
        return self._pages.page(self.code, head, self._numbers[at // PAGE_TOKENS])

    def _begin(self, i: Value) -> None:
        code, is_live = self.code, self._positions[i // self._form.heads] >= 0
        source = code.buffer("queries") + is_live.where(self._place(i), 0)
        for at in code.range(0, self._head_dim, self._width):
            self._queries[i * self._head_dim + at] = is_live.where(
                (source + at).load(self._width), 0
            )
            self._sums[i * self._head_dim + at] = code.number(0, "f32", self._width)
        self._peaks[i], self._totals[i] = _LOWEST, 0
        if self._form.has_sinks:
            sink = code.buffer("sinks")[self._head + i % self._form.heads]
            self._peaks[i], self._totals[i] = sink.max(_LOWEST), exp(sink - sink.max(_LOWEST))

    def _score(self, at: Value) -> None:
        code, page, head_dim = self.code, self._page(at), self._head_dim
        # Few queries need several chains of sums each, to keep the multipliers busy.
        chains = math.gcd(head_dim, 4 if self._count < 3 else 2 if self._count < 6 else 1)
        sums = [
            [code.variable(0, "f32", PAGE_TOKENS) for _ in range(chains)]
            for _ in range(self._count)
        ]
        step = self._pages.half_bytes // head_dim
        for dim in code.range(0, head_dim, chains):
            # This page's values, and the keys of the page that is most likely to follow.
            for line in range(0, 2 * chains * step, LINE_BYTES) if self._form.rows == 1 else ():
                (page + (self._pages.half_bytes + line) + dim * 2 * step).prefetch()
            for chain in range(chains):
                keys = self._pages.keys(code, page, dim + chain)
                for i, own in enumerate(sums):
                    own[chain].value += keys * (self._queries + dim)[i * head_dim + chain]
        for i, own in enumerate(sums):
            self._scores[at + i * _SPAN] = total([part.value for part in own])

    def _weigh(self, i: Value, start: Value, keys: Value) -> None:
        """Turns a query's scores into weights, and brings its sums to the same peak."""
        code, scores = self.code, self._scores + i * _SPAN
        position, peaks = (
            self._positions[i // self._form.heads],
            code.variable(self._peaks[i].spread(PAGE_TOKENS)),
        )
        for at in code.range(0, keys, PAGE_TOKENS):
            score = (scores + at).load(PAGE_TOKENS)
            if self._form.caps:
                score = code.real("cap") * computed(code, tanh.formula, score / code.real("cap"))
            if self._form.mask:
                score += self._bias(i, start + at)
            age = position - (start + at).to("i32") - code.ramp(PAGE_TOKENS)
            score = age.is_below(code.integer("window").to("i32")).where(score, -math.inf)
            scores[at], peaks.value = score, peaks.value.max(score)
        peak, totals = peaks.value.reduce("fmax"), code.variable(0, "f32", PAGE_TOKENS)
        for at in code.range(0, keys, PAGE_TOKENS):
            scores[at] = weights = exp((scores + at).load(PAGE_TOKENS) - peak)
            totals.value += weights
        fading = exp(self._peaks[i] - peak)
        self._peaks[i], self._totals[i] = peak, self._totals[i] * fading + totals.value.sum()
        for at in code.range(i * self._head_dim, (i + 1) * self._head_dim, self._width):
            self._sums[at] = (self._sums + at).load(self._width) * fading

    def _bias(self, i: Value, key: Value) -> Value:
        code, form = self.code, self._form
        assert form.mask
        tokens = code.integer("tokens")
        token = (self._row - self._sequence * tokens + i // form.heads).min(tokens - 1)
        mask = code.buffer("mask", form.mask) + code.buffer("mask_starts", "i64")[self._sequence]
        mask += (self._head + i % form.heads) * code.integer("mask_head") + token * code.integer(
            "mask_row"
        )
        step = code.integer("mask_key")
        values = step.equals(0).where(mask[0], (mask + key * step).load(PAGE_TOKENS))
        return (
            values
            if form.mask == "f32"
            else values.equals(0).where(-math.inf, code.number(0, "f32"))
        )

    def _add_values(self, first: Value, end: Value) -> None:
        code, processor, head_dim = self.code, self.code.processor, self._head_dim
        most = max(processor.accumulators // self._count, 1) * processor.lanes
        width = max(
            n for n in range(1, min(most, 4 * processor.lanes) + 1) if self._pages.can_read(n)
        )
        for dim in code.range(0, head_dim, width):
            places = [self._sums + dim + i * head_dim for i in range(self._count)]
            sums = [code.variable(place.load(width)) for place in places]
            for at in code.range(first & -PAGE_TOKENS, end, PAGE_TOKENS):
                page = self._page(at)
                for token in code.range((first - at).max(0), (end - at).min(PAGE_TOKENS)):
                    values = self._pages.values(code, page, token, dim, width)
                    for i, own in enumerate(sums):
                        own.value += values * (self._scores + at + token)[i * _SPAN]
            for place, own in zip(places, sums, strict=True):
                place[0] = own.value


@cache
def _attend(processor: Processor, form: _Form) -> Routine:
    return _Attend(processor, form).code.finish()


class AttentionKernels(NativePart):
    def lowerings(self) -> Mapping[type[Op], Lower]:
        return {Attention: self._attention, Rope: self._rope}

    def supports(self, node: TensorNode) -> bool:
        op: Attention | Rope = node.operation
        return node.shape[-1] <= MAX_HEAD_DIM * op.heads

    def _rope(self, node: TensorNode, out: Buffer, x: Buffer, positions: Buffer) -> None:
        op, columns = node.operation, x.shape[-1]
        rotary = Rotary.from_theta(columns // op.heads, op.theta, op.style)
        given: Given = {"out": out, "x": x, "positions": positions, "tokens": positions.size}
        given |= {"heads": op.heads, "limit": ROPE_POSITIONS, **self._turns(rotary)}
        given["check"] = self.recorder.check("rope: position", ROPE_POSITIONS)
        self.launch(rope(self.processor, Turning.of(rotary)), x.size // columns, columns, given)

    def _attention(self, node: TensorNode, out: Buffer, *inputs: Buffer) -> None:
        op: Attention = node.operation
        named, columns = op.named(inputs), out.shape[-1]
        head_dim, rows = columns // op.heads, out.size // columns
        given: Given = {**named, "out": out, "queries": self.recorder.scratch(out.shape)}
        given |= {"heads": op.heads, "kv_heads": op.key_heads, "sharing": op.heads // op.key_heads}
        given |= {"scale": float(op.scale_for(head_dim)), "cap": float(op.soft_cap or 0)}
        given["window"] = min(op.window or 2**31, 2**31 - 1)
        if op.cache:
            pages, turning = Pages(head_dim, op.cache.dtype), Turning.of(op.cache.rotary)
            norms = node.fused.norms if isinstance(node.fused, FusedHeadNorms) else {}
            for name, norm in norms.items():
                given[f"{name}_gamma"], given[f"{name}_eps"] = (
                    self.recorder.buffer(norm.gamma),
                    float(norm.eps),
                )
            given |= self._turns(op.cache.rotary)
            given |= self._sequences(rows, named["pages"], op.cache.pages, named.get("starts"))
            names = "qkv" if op.has_keys else "q"
            kernel = store(self.processor, pages, turning, names, "".join(norms))
            has_runs = "starts" in named or math.prod(named["pages"].shape[:-1]) < rows
        else:
            pages = Pages(head_dim, "f32")
            given |= self._fill_pages(op, pages, named, given)
            kernel, has_runs = store(self.processor, pages, Turning(), "q", ""), out.shape[-2] > 1
        # Rows that share a page should share a thread.
        self.launch(kernel, rows, min(columns, 256) if has_runs else columns, given)
        mask = named.get("mask")
        form = _Form(
            pages,
            *self._task_shape(op, rows, has_runs and rows > 1),
            caps=bool(op.soft_cap),
            has_sinks=op.has_sinks,
            mask=None if mask is None else DTYPES[mask.dtype].stored.name,
        )
        tasks = ceil_div(rows, form.rows) * op.heads // form.heads
        self.launch(_attend(self.processor, form), tasks, 64 * head_dim, given)

    def _task_shape(self, op: Attention, rows: int, has_runs: bool) -> tuple[int, int]:
        """Its rows and heads."""
        most = min(_MOST_QUERIES, self.processor.accumulators * self.processor.lanes // PAGE_TOKENS)
        choices = [n for n in range(most, 0, -1) if op.heads // op.key_heads % n == 0]
        if has_runs:
            return most // choices[0], choices[0]
        return 1, next((n for n in choices if rows * op.heads // n >= self.threads), 1)

    def _turns(self, rotary: Rotary) -> Given:
        turns = self.recorder.table(np.array([*rotary.frequencies, 0]) / math.tau)
        return {"turns": turns, "magnitude": float(rotary.magnitude)}

    def _sequences(
        self, rows: int, pages: Buffer, pool: int, starts: Buffer | None = None
    ) -> Given:
        check, sequences, listed = self.recorder.check, math.prod(pages.shape[:-1]), pages.shape[-1]
        return {
            "rows": rows,
            "sequences": sequences,
            "table_pages": listed,
            "pool_pages": pool,
            "pages": pages,
            "starts": starts or self.recorder.table(default_starts(rows, sequences)),
            "seen": self.recorder.scratch((rows, 2), "i32"),
            "start_check": check(start_fault("attention"), None),
            "position_check": check("attention: position", listed * PAGE_TOKENS),
            "page_check": check("attention: page", pool),
        }

    def _fill_pages(
        self, op: Attention, pages: Pages, named: Mapping[str, Buffer], given: Given
    ) -> Given:
        """Each matrix of the batch is a sequence, and a query stands at the last key it sees."""
        *batch, tokens, _ = named["q"].shape
        count, keys, table = math.prod(batch), named["k"].shape[-2], self.recorder.table
        listed = max(ceil_div(keys, PAGE_TOKENS), 1)
        pool = count * listed
        numbers = self.recorder.scratch((count, listed), "i32")
        share_memory_with(numbers, table(np.arange(pool, dtype=np.int32)))
        found: Given = {"cache": self.recorder.scratch((op.key_heads, pool, pages.half_bytes // 2))}
        places = table(np.tile(np.arange(keys, dtype=np.int32), count))
        filling = {
            **given,
            **found,
            **self._sequences(count * keys, numbers, pool),
            "positions": places,
        }
        self.launch(store(self.processor, pages, Turning(), "kv", ""), count * keys, 256, filling)
        last = (keys - 1 - op.causal * np.arange(tokens)[::-1]).clip(PADDING).astype(np.int32)
        found |= {**self._sequences(count * tokens, numbers, pool), "tokens": tokens}
        found["positions"] = table(np.tile(last, count))
        if mask := named.get("mask"):
            shape = (1,) * (len(batch) + 3 - len(mask.shape)) + mask.shape
            *outer, head, row, key = (
                math.prod(shape[n + 1 :]) * (size > 1) for n, size in enumerate(shape)
            )
            starts = np.indices(batch, np.int64).reshape(len(batch), count).T @ np.array(
                outer, np.int64
            )
            found |= {
                "mask_starts": table(starts),
                "mask_head": head,
                "mask_row": row,
                "mask_key": key,
            }
        return found
