"""Attention, with and without a KV cache."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from trueno.core.numbers import ceil_div
from trueno.graph.cache import PAGE_TOKENS, CacheSettings
from trueno.graph.node import TensorNode
from trueno.graph.op import Op
from trueno.graph.ops.attention import Attention
from trueno.graph.passes.attention import FusedHeadNorms
from trueno.kernels.lowering.masks import MaskLayout
from trueno.kernels.lowering.part import Lower, Part
from trueno.kernels.lowering.rope import head_turns
from trueno.kernels.lowering.sequences import Sequences
from trueno.kernels.templates import Shader
from trueno.kernels.tiles import tiles_of
from trueno.runtime.buffer import Buffer, parts_of

#: A context that may grow past this is split across workgroups, and merged.
SPLIT_FROM = 1024
#: Up to this many tokens, all the heads that share keys should find room in one workgroup.
SHARING_TOKENS = 16
_NO_WINDOW = 2**31
_MAX_SHARED_HEADS = 8
_MAX_TEAMS = 16
_MAX_THREADS = 256
# The quad after a stretch's result, which has its peak score and its weight.
_STATS = 4


@dataclass(frozen=True)
class Heads:
    """What a kernel's shape may depend on. A count of rows is not here: one kernel serves all."""

    head_dim: int
    kv_heads: int
    #: The heads of q for each kv head.
    sharing: int
    #: The cache's dtype.
    cache: str | None
    #: The most keys of a sequence.
    capacity: int
    #: At most `head_dim`.
    value_dim: int


class AttentionTile(NamedTuple):
    """A kernel whose workgroup takes `queries` queries, and `keys` keys at a time."""

    kernel: str
    threads: int
    queries: int
    keys: int
    #: What else its template takes.
    defines: Mapping[str, object]


class Decoder(NamedTuple):
    """A workgroup for `heads` heads of one row, which takes `keys` keys at a time."""

    threads: int
    heads: int
    keys: int


@dataclass
class _Call:
    """One node's launches, which pick from these by name."""

    operation: Attention
    heads: Heads
    out: Buffer
    buffers: dict[str, Buffer]
    params: dict[str, int | float]
    defines: dict[str, Any]

    @property
    def reach(self) -> int:
        """The most keys that a query sees."""
        return min(self.heads.capacity, self.operation.window or _NO_WINDOW)

    def pieces(
        self, out: Buffer
    ) -> Iterator[tuple[int, dict[str, Buffer], dict[str, int | float]]]:
        """For each of the cache's buffers: how many kv heads it has, and a launch's arguments."""
        cache = self.buffers.get("cache")
        for first, piece in parts_of(cache) if cache else [(0, None)]:
            count = piece.shape[0] if piece else self.heads.kv_heads
            buffers = self.buffers | {"out": out} | ({"cache": piece} if piece else {})
            yield count, buffers, self.params | {"first_kv_head": first, "launch_kv_heads": count}


def heads_to_share(sharing: int, most: int) -> int:
    """The largest divisor of `sharing` up to `most`, and at least 1."""
    return max(n for n in range(1, min(max(most, 1), _MAX_SHARED_HEADS) + 1) if sharing % n == 0)


class AttentionLowering(Part):
    def lowerings(self) -> Mapping[type[Op], Lower]:
        return {Attention: self._attention}

    def tile(self, heads: Heads, queries: int) -> AttentionTile:
        """The kernel for runs of tokens. `queries` counts the heads of all rows."""
        most_values = tiles_of(self.recorder.device).attention_slice
        # A tile has at least 16 queries, so a very large head gives each thread more values.
        lanes = min(ceil_div(heads.head_dim, most_values), _MAX_THREADS // 16)
        values = 8 * ceil_div(heads.head_dim, 8 * lanes)
        size = min(max(64, SHARING_TOKENS * heads.sharing), _MAX_THREADS // lanes) // 16 * 16
        # Shared memory holds a tile of keys, one of values, and each thread's partial scores.
        key_bytes = 4 * lanes * (2 * values + size)
        # The loops over a tile are unrolled, so a thread with more values takes fewer keys.
        most = min(self.recorder.limits.shared_bytes // key_bytes, 256 // values)
        keys = next((count for count in (8, 4) if count <= most), 2)
        return AttentionTile("attention", size * lanes, size, keys, {"LANES": lanes})

    def decoder(self, heads: Heads, rows: int) -> Decoder:
        tiles, octets = tiles_of(self.recorder.device), heads.head_dim // 8
        threads = octets * min(max(2, tiles.attention_threads // octets), _MAX_TEAMS)
        if heads.capacity <= SPLIT_FROM and heads.kv_heads < tiles.attention_splits:
            return Decoder(threads, 1, threads)
        # With workgroups to spare, heads that share their keys load them once.
        room = self.recorder.limits.shared_bytes - 52 * threads - 8 * heads.head_dim
        most = room // (4 * (heads.head_dim + threads))
        return Decoder(threads, heads_to_share(heads.sharing, most), threads)

    def splits(self, keys: int, least_each: int) -> int:
        """How many workgroups share a context of up to `keys`."""
        most = tiles_of(self.recorder.device).attention_splits
        return min(most, ceil_div(keys, least_each)) if keys > SPLIT_FROM else 1

    def _attention(self, node: TensorNode, out: Buffer, *inputs: Buffer) -> None:
        operation: Attention = node.operation
        given, cache = operation.named(inputs), operation.cache
        heads = Heads(
            head_dim=given["q"].shape[-1] // operation.heads,
            kv_heads=operation.key_heads,
            sharing=operation.heads // operation.key_heads,
            cache=cache.dtype if cache else None,
            capacity=given["pages"].shape[-1] * PAGE_TOKENS if cache else given["k"].shape[-2],
            value_dim=out.shape[-1] // operation.heads,
        )
        params = {
            "kv_heads": heads.kv_heads,
            "sharing": heads.sharing,
            "scale": float(operation.scale_for(heads.head_dim)),
            "soft_cap": float(operation.soft_cap or 0),
            "window": min(operation.window or _NO_WINDOW, _NO_WINDOW),
        }
        defines = {
            "HEAD_DIM": heads.head_dim,
            "VALUE_DIM": heads.value_dim,
            "CACHE": heads.cache,
            "LATENT": bool(cache and cache.latent),
        }
        call = _Call(operation, heads, out, given, params, defines)
        if cache:
            self._cached(
                call, cache, node.fused if isinstance(node.fused, FusedHeadNorms) else None
            )
        else:
            self._plain(call)

    def _plain(self, call: _Call) -> None:
        *batch, queries, _ = call.out.shape
        keys = call.heads.capacity
        call.params |= {"queries": queries, "keys": keys, "causal": call.operation.causal}
        if not keys:
            call.buffers.pop("mask", None)
        if mask := call.buffers.get("mask"):
            layout = MaskLayout.of(mask.shape, (*batch, call.operation.heads, queries, keys))
            call.buffers["mask_starts"] = layout.starts(self.recorder)
            call.params |= layout.params
        tile = self.tile(call.heads, call.out.size // call.heads.value_dim)
        tiles = math.prod(batch) * ceil_div(queries * call.heads.sharing, tile.queries)
        self._tiled(call, tile, tiles, tiles)

    def _cached(self, call: _Call, cache: CacheSettings, fused: FusedHeadNorms | None) -> None:
        recorder, pages = self.recorder, call.buffers["pages"]
        call.buffers["turns"] = recorder.table(head_turns(cache.rotary, cache.head_dim))
        call.buffers["fault"] = recorder.fault
        call.params |= {
            "table_pages": pages.shape[-1],
            "pool_pages": cache.pages,
            "place_size": cache.place_size,
            "sees_span": int(cache.sees_span),
            "position_check": recorder.check("attention: position", call.heads.capacity),
            "page_check": recorder.check("attention: page", cache.pages),
        }
        norms = fused.norms if fused else {}
        for name, norm in norms.items():
            call.buffers[f"{name}_gamma"] = recorder.buffer(norm.gamma)
            call.params[f"{name}_eps"] = float(norm.eps)
        new_token = call.defines | {"STORES": call.operation.has_keys, "NORMS": tuple(norms)}
        count = math.prod(pages.shape[:-1])
        sequences = Sequences(call.out.shape[0], count, call.buffers.get("starts"))
        if sequences.starts is None and sequences.count == sequences.rows:
            self._decode(call, new_token)
        else:
            self._store(call, sequences, new_token)
            tile = self.tile(call.heads, call.out.size // cache.value_dim)
            tiles = sequences.tiles(call.heads.sharing, tile.queries)
            self._tiled(
                call, tile, tiles, ceil_div(sequences.rows * call.heads.sharing, tile.queries)
            )

    def _store(self, call: _Call, sequences: Sequences, defines: dict[str, Any]) -> None:
        """Rows of a run read each other's keys, so those are stored first, and q is rotated."""
        call.buffers |= sequences.buffers(self.recorder)
        call.params |= sequences.params(self.recorder, "attention")
        rotated = self.recorder.scratch(call.buffers["q"].shape)
        each = (
            sequences.tiles(1, 1) * (call.heads.sharing + defines["STORES"]) * call.heads.head_dim
        )
        for count, buffers, params in call.pieces(rotated):
            self.recorder.launch(
                Shader.of("attention_store", 64, **defines),
                ceil_div(count * each // 8, 64),
                buffers,
                params,
                nbytes=8 * count * each,
            )
        call.buffers = {n: x for n, x in call.buffers.items() if n not in ("k", "v")} | {
            "q": rotated
        }

    def _tiled(self, call: _Call, tile: AttentionTile, tiles: int, busy_tiles: int) -> None:
        wanted = 8 * tiles_of(self.recorder.device).attention_splits
        splits = min(
            self.splits(call.reach, 256), ceil_div(wanted, busy_tiles * call.heads.kv_heads)
        )
        mask = call.buffers.get("mask")
        shader = Shader.of(
            tile.kernel,
            tile.threads,
            QUERIES=tile.queries,
            KEYS=tile.keys,
            **tile.defines,
            MASK=mask and ("f32" if mask.dtype == "f32" else "i32"),
            CAPPED=bool(call.operation.soft_cap),
            **call.defines,
        )
        call.params["tiles"] = tiles
        rounds = ceil_div(call.reach + tile.queries, splits * tile.keys)
        self._attend(call, shader, tiles, splits, rounds + 2 * tile.queries)

    def _decode(self, call: _Call, defines: dict[str, Any]) -> None:
        """Each row continues a sequence of its own: rotate, store and attend in one launch."""
        heads, rows = call.heads, call.out.shape[0]
        decoder = self.decoder(heads, rows)
        splits = self.splits(call.reach, decoder.keys)
        capped = bool(call.operation.soft_cap)
        shader = Shader.of(
            "attention_decode", decoder.threads, HEADS=decoder.heads, CAPPED=capped, **defines
        )
        rounds = ceil_div(call.reach, decoder.keys * splits) + decoder.heads + 8
        groups = rows * heads.sharing // decoder.heads
        self._attend(call, shader, groups, splits, rounds * (3 * heads.head_dim // 8 + 4))

    def _attend(self, call: _Call, shader: Shader, groups: int, splits: int, loops: int) -> None:
        """`groups` workgroups for each kv head and stretch of the context, and then their merge."""
        out, head_dim, sinks = call.out, call.heads.value_dim, call.buffers.get("sinks")
        results, size = out, head_dim
        if splits > 1 or sinks:
            size += _STATS
            results = self.recorder.scratch((out.size // head_dim, splits, size))
        call.params |= {"splits": splits, "result_size": size}
        for count, buffers, params in call.pieces(results):
            nbytes = 2 * out.nbytes if call.heads.cache else None
            grid = groups * count * splits
            self.recorder.launch(shader, grid, buffers, params, iterations=loops, nbytes=nbytes)
        if results is not out:
            count = out.size // head_dim * ceil_div(head_dim, 4)
            self.recorder.launch(
                Shader.of("attention_merge", 64, SINKS=bool(sinks), ALIGNED=head_dim % 4 == 0),
                ceil_div(count, 64),
                {"partial": results, "sinks": sinks, "out": out},
                {
                    "count": count,
                    "heads": call.operation.heads,
                    "head_dim": head_dim,
                    "splits": splits,
                },
            )
