"""From attention and RoPE to their launches.

Attention is two launches: `prepare_heads`, and then `attend`. Its keys and values always come from
pages, so without a cache, one more launch first fills temporary ones.
"""

import math
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from trueno.backends.cpu.kernels.attend import Variant, attend
from trueno.backends.cpu.kernels.heads import Rotation, prepare_heads, rope
from trueno.backends.cpu.kernels.pages import Pages
from trueno.backends.cpu.kernels.part import Arguments, NativePart, stored_kind
from trueno.core.numbers import ceil_div
from trueno.core.symbols import larger
from trueno.graph.cache import PADDING, PAGE_TOKENS, ROPE_POSITIONS, CacheSettings, Rotary
from trueno.graph.node import TensorNode
from trueno.graph.op import Op
from trueno.graph.ops.attention import MAX_HEAD_DIM, Attention, Rope
from trueno.graph.ops.sequences import default_starts, start_fault
from trueno.graph.passes.attention import FusedHeadNorms
from trueno.kernels.lowering.masks import MaskLayout
from trueno.kernels.lowering.part import Lower
from trueno.runtime.buffer import Buffer, share_memory_with

_MOST_QUERIES = 12
_NO_WINDOW = 2**31 - 1
#: Rows that share a page should share a thread. With this many values to a row, it takes 16.
_PAGE_ROW_VALUES = 256
#: A task of `attend` is taken to see this many keys, which is enough to give it to any thread.
_TYPICAL_KEYS = 64


class AttentionKernels(NativePart):
    def lowerings(self) -> Mapping[type[Op], Lower]:
        return {Attention: self._attention, Rope: self._rope}

    def supports(self, node: TensorNode) -> bool:
        op: Attention | Rope = node.operation
        return node.shape[-1] <= MAX_HEAD_DIM * op.heads

    def _rope(self, node: TensorNode, out: Buffer, x: Buffer, positions: Buffer) -> None:
        op, columns = node.operation, x.shape[-1]
        rotary = Rotary.from_theta(columns // op.heads, op.theta, op.style)
        arguments: Arguments = {
            "out": out,
            "x": x,
            "positions": positions,
            "tokens": positions.size,
            "heads": op.heads,
            "limit": ROPE_POSITIONS,
            "check": self.recorder.check("rope: position", ROPE_POSITIONS),
            **self._rotary_arguments(rotary),
        }
        kernel = rope(self.processor, Rotation.of(rotary))
        self.launch(kernel, arguments, tasks=x.size // columns, task_values=columns)

    def _attention(self, node: TensorNode, out: Buffer, *inputs: Buffer) -> None:
        op: Attention = node.operation
        named = op.named(inputs)
        head_dim, rows = named["q"].shape[-1] // op.heads, math.prod(out.shape[:-1])
        if op.cache:
            pages = Pages(head_dim, op.cache.value_dim, op.cache.dtype, op.cache.latent)
        else:
            pages = Pages(head_dim, out.shape[-1] // op.heads, "f32")
        arguments: Arguments = {
            **named,
            "out": out,
            "queries": self.recorder.scratch(named["q"].shape),
            "heads": op.heads,
            "kv_heads": op.key_heads,
            "sharing": op.heads // op.key_heads,
            "scale": float(op.scale_for(head_dim)),
            "cap": float(op.soft_cap or 0),
            "window": min(op.window or _NO_WINDOW, _NO_WINDOW),
        }
        if op.cache:
            norms = node.fused.norms if isinstance(node.fused, FusedHeadNorms) else {}
            for name, norm in norms.items():
                arguments[f"{name}_gamma"] = self.recorder.buffer(norm.gamma)
                arguments[f"{name}_eps"] = float(norm.eps)
            arguments |= self._cache_arguments(op.cache, named)
            prepare = prepare_heads(
                self.processor,
                pages,
                Rotation.of(op.cache.rotary),
                has_queries=True,
                has_keys=op.has_keys,
                normed=frozenset(norms),
            )
            rows_share_keys = "starts" in named or math.prod(named["pages"].shape[:-1]) < rows
        else:
            arguments |= self._fill_temporary_pages(op, pages, named)
            prepare = prepare_heads(
                self.processor, pages, Rotation(), has_queries=True, has_keys=False
            )
            rows_share_keys = out.shape[-2] > 1
        row_values = min(out.shape[-1], _PAGE_ROW_VALUES) if rows_share_keys else out.shape[-1]
        self.launch(prepare, arguments, tasks=rows, task_values=row_values)

        task_rows, task_heads = self._task_shape(op, rows, rows_share_keys)
        variant = Variant(
            pages,
            task_rows,
            task_heads,
            has_soft_cap=bool(op.soft_cap),
            has_sinks=op.has_sinks,
            mask=stored_kind(named["mask"]) if "mask" in named else None,
        )
        self.launch(
            attend(self.processor, variant),
            arguments,
            tasks=ceil_div(rows, task_rows) * op.heads // task_heads,
            task_values=_TYPICAL_KEYS * head_dim,
        )

    def _task_shape(self, op: Attention, rows: int, rows_share_keys: bool) -> tuple[int, int]:
        """Its rows and heads: as many queries as the registers hold a page of scores for."""
        fitting = self.processor.accumulators * self.processor.lanes // PAGE_TOKENS
        most_queries, sharing = min(fitting, _MOST_QUERIES), op.heads // op.key_heads
        head_counts = [n for n in range(1, most_queries + 1) if sharing % n == 0]
        if rows_share_keys and rows > 1:
            return most_queries // max(head_counts), max(head_counts)
        with_a_task_for_each_thread = [
            n for n in head_counts if rows * op.heads // n >= self.threads
        ]
        return 1, max(with_a_task_for_each_thread, default=1)

    def _rotary_arguments(self, rotary: Rotary) -> Arguments:
        # One more, since a table cannot be empty.
        turns = self.recorder.table(np.array([*rotary.frequencies, 0]) / math.tau)
        axes = self.recorder.table(np.array([*rotary.axis_of_pairs, 0], np.int32))
        return {"turns": turns, "axes": axes, "magnitude": float(rotary.magnitude)}

    def _cache_arguments(self, cache: CacheSettings, named: Mapping[str, Buffer]) -> Arguments:
        rows = named["positions"].size // cache.place_size
        return {
            **self._rotary_arguments(cache.rotary),
            **self._sequence_arguments(rows, named["pages"], cache.pages, named.get("starts")),
            "place_size": cache.place_size,
            "sees_span": int(cache.sees_span),
        }

    def _sequence_arguments(
        self, rows: int, page_tables: Buffer, pool_pages: int, starts: Buffer | None = None
    ) -> Arguments:
        check = self.recorder.check
        sequences, table_pages = math.prod(page_tables.shape[:-1]), page_tables.shape[-1]
        return {
            "rows": rows,
            "sequences": sequences,
            "table_pages": table_pages,
            "pool_pages": pool_pages,
            "pages": page_tables,
            "starts": starts
            or self.recorder.table_of(sequences + 1, default_starts, rows, sequences),
            "row_sequences": self.recorder.scratch((rows,), "i32"),
            "first_seen": self.recorder.scratch((rows,), "i32"),
            "last_seen": self.recorder.scratch((rows,), "i32"),
            "place_size": 1,
            "sees_span": 0,
            "start_check": check(start_fault("attention"), None),
            "position_check": check("attention: position", table_pages * PAGE_TOKENS),
            "page_check": check("attention: page", pool_pages),
        }

    def _fill_temporary_pages(
        self, op: Attention, pages: Pages, named: Mapping[str, Buffer]
    ) -> Arguments:
        """Gives what a cache would: each matrix of the batch is a sequence, and a query's position
        is that of the last key that it sees."""
        table_of, batch = self.recorder.table_of, named["q"].shape[:-2]
        sequences, tokens, keys = math.prod(batch), named["q"].shape[-2], named["k"].shape[-2]
        table_pages = larger(ceil_div(keys, PAGE_TOKENS), 1)
        pool_pages = sequences * table_pages
        page_tables = self.recorder.scratch((sequences, table_pages), "i32")
        share_memory_with(page_tables, table_of(pool_pages, _counts, 0, pool_pages, 1))
        cache = self.recorder.scratch((op.key_heads, pool_pages, pages.page_bytes // 4))

        filling: Arguments = {
            **named,
            **self._sequence_arguments(sequences * keys, page_tables, pool_pages),
            "cache": cache,
            "kv_heads": op.key_heads,
            "positions": table_of(sequences * keys, _counts, 0, keys, sequences),
        }
        kernel = prepare_heads(self.processor, pages, Rotation(), has_queries=False, has_keys=True)
        self.launch(kernel, filling, tasks=sequences * keys, task_values=_PAGE_ROW_VALUES)

        rows = sequences * tokens
        if op.causal:
            last_seen = table_of(rows, _counts, keys - tokens, keys, sequences)
        else:
            last_seen = table_of(rows, _counts, keys - 1, keys, rows)
        arguments: Arguments = {
            **self._sequence_arguments(rows, page_tables, pool_pages),
            "cache": cache,
            "tokens": tokens,
            "positions": last_seen,
        }
        if "mask" in named:
            layout = MaskLayout.of(named["mask"].shape, (*batch, op.heads, tokens, keys))
            arguments |= {"mask_starts": layout.starts(self.recorder), **layout.params}
        return arguments


def _counts(first: int, end: int, times: int) -> NDArray[np.int32]:
    """From `first` up to `end`, so many times over. What is below 0 is padding."""
    return np.tile(np.arange(first, end, dtype=np.int32).clip(PADDING), times)
