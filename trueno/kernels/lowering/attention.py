"""Rotary embeddings and attention, with and without a KV cache."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from trueno.core.dtypes import DTYPES
from trueno.core.numbers import ceil_div
from trueno.graph.cache import PAGE_TOKENS, ROPE_POSITIONS, Rotary
from trueno.graph.node import TensorNode
from trueno.graph.op import Op
from trueno.graph.ops.attention import Attention, Rope
from trueno.graph.passes.attention import FusedHeadNorms
from trueno.kernels.lowering.part import Lower, Part
from trueno.kernels.lowering.strides import Strided, broadcast_strides
from trueno.kernels.templates import Shader
from trueno.kernels.tiles import tiles_of
from trueno.runtime.buffer import Buffer

#: A context that may grow past this is split across workgroups, and merged.
SPLIT_FROM = 1024
_QUERY_LANES = 8
_MAX_SHARED_HEADS = 8
_MAX_TEAMS = 16

Operands = dict[str, Buffer | None]
Params = dict[str, int | float]


def heads_to_share(group: int, most: int) -> int:
    """The largest divisor of `group` up to `most`, and at least 1."""
    return max(n for n in range(1, min(max(most, 1), _MAX_SHARED_HEADS) + 1) if group % n == 0)


class AttentionLowering(Part):
    def lowerings(self) -> Mapping[type[Op], Lower]:
        return {Rope: self._rope, Attention: self._attention}

    def _rope(self, node: TensorNode, out: Buffer, x: Buffer, positions: Buffer) -> None:
        head_dim = x.shape[-1] // node.operation.heads
        rotary = Rotary.from_theta(head_dim, node.operation.theta, node.operation.style)
        self.recorder.launch(
            Shader.of("rope", 256, NEOX=rotary.style == "neox"),
            ceil_div(x.size // 2, 256),
            {
                "x": x,
                "positions": positions,
                "turns": self._turns(rotary),
                "out": out,
                "fault": self.recorder.fault,
            },
            {
                "count": x.size // 2,
                "pairs": head_dim // 2,
                "heads": node.operation.heads,
                "position_count": positions.size,
                "position_limit": ROPE_POSITIONS,
                "check": self.recorder.check("rope: position", ROPE_POSITIONS),
            },
        )

    def _attention(
        self, node: TensorNode, out: Buffer, q: Buffer, k: Buffer, v: Buffer, *extra: Buffer
    ) -> None:
        heads, cache = node.operation.heads, node.operation.cache
        head_dim, kv_heads = q.shape[-1] // heads, node.operation.kv_heads or heads
        buffers: Operands = {"q": q, "k": k, "v": v, "out": out}
        params: Params = {"heads": heads, "kv_heads": kv_heads, "scale": head_dim**-0.5}
        params["queries"] = q.shape[-2]
        if cache is None:
            params |= {"keys": k.shape[-2], "causal": node.operation.causal}
            return self._masked(buffers, params, q, head_dim, extra[0] if extra else None)

        keys, values, positions, pages = extra
        capacity = pages.shape[-1] * PAGE_TOKENS
        buffers |= {"key_cache": keys, "value_cache": values, "positions": positions}
        buffers |= {
            "pages": pages,
            "turns": self._turns(cache.rotary),
            "fault": self.recorder.fault,
        }
        params |= {
            "table_pages": pages.shape[-1],
            "pool_pages": keys.shape[0],
            "magnitude": cache.rotary.magnitude,
            "position_check": self.recorder.check("attention: position", capacity),
            "page_check": self.recorder.check("attention: page", keys.shape[0]),
        }
        if norms := node.fused if isinstance(node.fused, FusedHeadNorms) else None:
            buffers |= {
                "q_gamma": self.recorder.buffer(norms.q.gamma),
                "k_gamma": self.recorder.buffer(norms.k.gamma),
            }
            params |= {"q_eps": norms.q.eps, "k_eps": norms.k.eps}
        defines = {"HEAD_DIM": head_dim, "CACHE": cache.dtype}
        rotation = {"NEOX": cache.rotary.style == "neox", "HEAD_NORMS": norms is not None}
        if len(pages.shape) == 2 or q.shape[0] == 1:
            return self._decode(out, buffers, params, capacity, defines | rotation)
        # Rows of one sequence read each other's keys, so those are stored first.
        rotated = self.recorder.scratch(q.shape)
        self.recorder.launch(
            Shader.of("attention_store", 64, **defines, **rotation),
            ceil_div((q.size + k.size) // 8, 64),
            {**buffers, "out": rotated},
            params,
            nbytes=2 * (q.nbytes + k.nbytes + v.nbytes),
        )
        buffers |= {"q": rotated, "k": None, "v": None}
        self._tiled(1, capacity, buffers, params, nbytes=2 * q.nbytes, MASK=None, **defines)

    def _masked(
        self, buffers: Operands, params: Params, q: Buffer, head_dim: int, mask: Buffer | None
    ) -> None:
        defines: dict[str, Any] = {
            "HEAD_DIM": head_dim,
            "CACHE": None,
            "MASK": mask and DTYPES[mask.dtype].stored.name,
        }
        if mask:
            planes = (*q.shape[:-2], int(params["heads"]))
            *strides, query_step, key_step = broadcast_strides(mask.shape, (*planes, 1, 1))
            walk = Strided(planes, {"mask": strides})
            params = (
                params | walk.params | {"mask_query_step": query_step, "mask_key_step": key_step}
            )
            defines["RANK"] = walk.rank
        batches = math.prod(q.shape[:-2])
        self._tiled(
            batches, int(params["keys"]), {**buffers, "mask": mask}, params, None, **defines
        )

    def attention_tile(self, planes: int, queries: int, head_dim: int) -> tuple[int, int]:
        """The queries and the threads of a workgroup."""
        tile = self.fitting_tile((16, 8, 4, 2), head_dim)
        return tile, tile * _QUERY_LANES

    def fitting_tile(self, sizes: tuple[int, ...], head_dim: int) -> int:
        # Shared memory holds a tile of queries, one of keys or values, and their scores.
        row_bytes = 16 * (2 * ceil_div(head_dim, 8) + 1)
        room = self.recorder.limits.shared_bytes
        return next(size for size in sizes if 2 * size * (row_bytes + 4 * size) <= room)

    def _tiled(
        self,
        batches: int,
        keys: int,
        buffers: Operands,
        params: Params,
        nbytes: int | None,
        **defines: Any,
    ) -> None:
        planes, queries = batches * int(params["heads"]), int(params["queries"])
        tile, threads = self.attention_tile(planes, queries, defines["HEAD_DIM"])
        self.recorder.launch(
            Shader.of("attention", threads, TILE=tile, **defines),
            planes * ceil_div(queries, tile),
            buffers,
            params,
            iterations=ceil_div(keys, tile) + 1,
            nbytes=nbytes,
        )

    def decode_shape(
        self, heads: int, group: int, head_dim: int, capacity: int
    ) -> tuple[int, int, int]:
        """A workgroup's threads, the splits of a context, and the heads that share a workgroup.

        `heads` counts those of all rows, and each `group` of them has the same keys.
        """
        tiles, octets = tiles_of(self.recorder.device), head_dim // 8
        threads = octets * min(max(2, tiles.attention_threads // octets), _MAX_TEAMS)
        if capacity <= SPLIT_FROM:
            return threads, 1, 1
        splits = min(tiles.attention_splits, ceil_div(capacity, threads))
        # With workgroups to spare, heads that share their keys load them once.
        room = self.recorder.limits.shared_bytes
        most = (room - 48 * threads) // (4 * (head_dim + threads)) - 1
        return threads, splits, heads_to_share(group, most)

    def _decode(
        self, out: Buffer, buffers: Operands, params: Params, capacity: int, defines: dict[str, Any]
    ) -> None:
        """Each row continues a sequence of its own: rotate, store and attend in one launch."""
        rows, heads, head_dim = out.shape[0], int(params["heads"]), defines["HEAD_DIM"]
        group = heads // int(params["kv_heads"])
        threads, splits, shared_heads = self.decode_shape(rows * heads, group, head_dim, capacity)
        rounds = ceil_div(capacity, threads * splits) + shared_heads + 8
        # A stretch's result is followed by an octet for its peak and its weight.
        partial = self.recorder.scratch((rows, heads, splits, head_dim + 8)) if splits > 1 else out
        shape = {"HEADS": shared_heads, "SPLIT": splits > 1, "POSITION_QUADS": ceil_div(rows, 4)}
        self.recorder.launch(
            Shader.of("attention_decode", threads, **shape, **defines),
            rows * heads // shared_heads * splits,
            {**buffers, "out": partial},
            {**params, "splits": splits},
            iterations=rounds * (3 * head_dim // 8 + 4),
            nbytes=2 * out.nbytes,
        )
        if splits > 1:
            self.recorder.launch(
                Shader.of("attention_merge", 64),
                ceil_div(out.size // 4, 64),
                {"partial": partial, "out": out},
                {"count": out.size // 4, "quads": head_dim // 4, "splits": splits},
            )

    def _turns(self, rotary: Rotary) -> Buffer:
        """Each frequency in 2^-32 turns: a whole number, then the rest as a float.

        Integer overflow then reduces an angle to one turn exactly, at any position.
        """
        rest, whole = np.modf(np.array(rotary.frequencies) / (2 * math.pi) % 1 * 2**32)
        words = [whole.astype(np.uint32), rest.astype(np.float32).view(np.uint32)]
        return self.recorder.table(np.stack(words, axis=1))
