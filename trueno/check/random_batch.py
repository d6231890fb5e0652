"""A batch with seeded operands: the same calls give the same values on every device."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from trueno.batch import BufferId, GpuCommandBatch
from trueno.graph.cache import PAGE_TOKENS
from trueno.quant.layout import GROUP
from trueno.quant.random import random_weights
from trueno.runtime.buffer import Buffer
from trueno.runtime.device import Device
from trueno.runtime.kv_cache import KvCache


class RandomBatch(GpuCommandBatch):
    def __init__(self, device: Device) -> None:
        super().__init__(device)
        self.rng = np.random.default_rng(0)

    def normal(self, *shape: int) -> BufferId:
        return self.upload(self.rng.standard_normal(shape))

    def positive(self, *shape: int) -> BufferId:
        return self.upload(self.rng.uniform(0.5, 2, shape))

    def integers(self, values: ArrayLike) -> BufferId:
        return self.upload(values, "i32")

    def activations(self, tokens: int, columns: int, *, normed: bool = False) -> BufferId:
        """Values that int8 blocks and bf16 hold exactly, so that no bug hides in rounding."""
        levels = self.rng.integers(-127, 128, (tokens * columns // GROUP, GROUP))
        levels[np.arange(len(levels)), self.rng.integers(GROUP, size=len(levels))] = 127
        x = (levels * 0.5 ** self.rng.integers(6, 9, (len(levels), 1))).reshape(tokens, columns)
        if not normed:
            return self.upload(x)
        gamma = self.rng.uniform(0.5, 2, columns)
        return self.rms_norm(self.upload(x / gamma), self.upload(gamma))

    def weights(self, dtype: str, rows: int, columns: int) -> BufferId:
        return self.import_buffer(self.rotation(dtype, rows, columns, 1)[0])

    def rotation(self, dtype: str, rows: int, columns: int, count: int) -> list[Buffer]:
        """One matrix in `count` places, so that taking them in turn defeats the caches."""
        matrix = random_weights(self.rng, dtype, (rows, columns), std=columns**-0.5)
        return clones(self.device.upload(matrix), count)

    def heads(self, tokens: int, counts: Sequence[int], head_dim: int) -> list[BufferId]:
        return [self.normal(tokens, count * head_dim) for count in counts]

    def used_cache(
        self, tokens: int, kv_heads: int, head_dim: int, dtype: str = "f16", style: str = "normal"
    ) -> KvCache:
        """A cache whose first, middle and last pages hold keys and values. The rest are zeros."""
        cache = KvCache(
            self.device, tokens, kv_heads=kv_heads, head_dim=head_dim, dtype=dtype, style=style
        )
        filler = RandomBatch(self.device)
        for first in (0, tokens // 2, tokens - PAGE_TOKENS):
            view = cache.at(filler.integers(np.arange(first, first + PAGE_TOKENS)))
            q, k, v = filler.heads(PAGE_TOKENS, [kv_heads] * 3, head_dim)
            filler.attention(q, k, v, kv_heads, cache=view)
        filler.execute_sync()
        return cache


def clones(buffer: Buffer, count: int) -> list[Buffer]:
    """`buffer` and copies of it, made on the device: far quicker than packing it again."""
    batch = GpuCommandBatch(buffer.device)
    original = batch.import_buffer(buffer)
    batch.execute_sync()
    return [buffer, *(batch.export(original) for _ in range(count - 1))]
