"""The methods for attention."""

from trueno.core.errors import InvalidTypeError
from trueno.graph.cache import CacheView
from trueno.graph.methods.base import Builder, Id, graph_of, queue
from trueno.graph.ops.attention import Attention, Rope
from trueno.graph.value import Resident, Value


class AttentionMethods(Builder[Id]):
    def rope(
        self, x: Id, positions: Id, heads: int = 1, theta: float = 10000.0, style: str = "normal"
    ) -> Id:
        """Rotate each head of (..., tokens, heads * head_dim) by its token's position.

        "normal" pairs the values (2i, 2i + 1) of a head, and "neox" (i, i + head_dim / 2).
        """
        return queue(self, Rope(heads, theta, style), x, positions)

    def attention(
        self,
        q: Id,
        k: Id,
        v: Id,
        heads: int = 1,
        kv_heads: int | None = None,
        causal: bool = True,
        mask: Id | None = None,
        cache: CacheView | None = None,
    ) -> Id:
        """Scaled dot-product attention on (..., tokens, heads * head_dim).

        With `causal`, the queries are the last tokens of the keys' sequence. `mask` broadcasts
        to (..., heads, queries, keys): f32 is added to the scores, and i32 hides keys where it
        is 0. `cache`, from `KvCache.at`, rotates q and k, stores k and v, and attends to all
        that it holds up to each row's position.
        """
        inputs: list[Value | Resident] = [q, k, v] if mask is None else [q, k, v, mask]
        if cache is not None:
            if not isinstance(cache, CacheView):
                raise InvalidTypeError(f"attention: cache is {cache!r}; pass KvCache.at(positions)")
            parts = (cache.keys, cache.values, cache.positions, cache.pages)
            inputs += [graph_of(self).constant(x) if isinstance(x, Resident) else x for x in parts]
        return queue(
            self, Attention(heads, kv_heads, causal, cache.settings if cache else None), *inputs
        )
