"""What the layers keep of each sequence, on a device, and the inputs that say where."""

import gc
from collections.abc import Sequence
from itertools import groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trueno.graph.builder import ComputeGraph
from trueno.graph.cache import PAGE_TOKENS
from trueno.graph.handle import NodeId
from trueno.graph.methods.base import graph_of
from trueno.llm.engine.page_copies import HostLink, PagedBuffer, copies_between
from trueno.llm.engine.pages import Transfer
from trueno.llm.engine.requests import Chunk
from trueno.llm.engine.sizes import CacheBudget
from trueno.llm.models.state import Kv, Recurrent, SharedKv
from trueno.runtime.buffer import Buffer
from trueno.runtime.device import Device
from trueno.runtime.executor import executor_of
from trueno.runtime.kv_cache import KvCache, words_of
from trueno.runtime.recurrent_state import RecurrentState, buffers_of

_Store = KvCache | RecurrentState


class DeviceState:
    """The memory behind a scheduler's pools, which are numbered as in `Pools.all`."""

    def __init__(
        self,
        device: Device,
        places: Sequence[Device],
        budget: CacheBudget,
        allocated: Sequence[int],
    ) -> None:
        """`places` has the device of each layer, and `device` is the model's first."""
        self.device, self._places, self.budget = device, places, budget
        #: The pages of each pool that all its layers have.
        self.allocated = list(allocated)
        self._kv_pools, self._is_recurrent = len(budget.windows), budget.slot_bytes > 0
        self._host = HostLink()
        #: By layer. One that reads another's keys and values is in neither.
        self._pool_of: dict[int, int] = {}
        self._stores: dict[int, _Store] = {}
        for layer, state in enumerate(budget.states):
            if isinstance(state, Kv):
                self._pool_of[layer] = budget.windows.index(budget.window_of(state))
            elif isinstance(state, Recurrent):
                self._pool_of[layer] = self._kv_pools
        for layer, pool in self._pool_of.items():
            self._stores[layer] = self._allocate(layer, allocated[pool])

    @property
    def nbytes(self) -> int:
        """What it takes now."""
        return sum(paged.buffer.nbytes for s in self._stores.values() for paged in _paged(s))

    @property
    def recurrent_buffers(self) -> list[Buffer]:
        return [paged.buffer for paged in self._buffers_in(self._kv_pools)]

    def views(
        self,
        g: ComputeGraph,
        positions: NodeId,
        table_shape: tuple[int, int],
        starts: NodeId | None,
    ) -> list[Any]:
        """One for each layer. Without `starts`, each row is a sequence of its own.

        `table_shape` is the most sequences, and the most pages of one.
        """
        places = [_input(g, f"pages {pool}", table_shape) for pool in range(self._kv_pools)]
        if self._is_recurrent:
            places.append(_input(g, "slots", (table_shape[0], 2)))
        views: list[Any] = []
        for layer, state in enumerate(self.budget.states):
            if isinstance(state, SharedKv):
                views.append(views[state.layer])
            else:
                where = places[self._pool_of[layer]]
                views.append(self._stores[layer].at(positions, where, starts))
        return views

    def feeds(self, chunks: Sequence[Chunk], table_pages: int) -> dict[str, NDArray[np.int32]]:
        """A row for each chunk. What earlier steps left in the others is never read."""
        feeds = {}
        for pool in range(self._kv_pools):
            table = feeds[f"pages {pool}"] = np.zeros((len(chunks), table_pages), np.int32)
            for row, chunk in zip(table, chunks, strict=True):
                pages = chunk.pages[pool][:table_pages]
                row[: len(pages)] = pages
        if self._is_recurrent:
            feeds["slots"] = np.array([chunk.slots for chunk in chunks], np.int32).reshape(-1, 2)
        return feeds

    def must_grow(self, allocated: Sequence[int]) -> bool:
        return any(wanted > own for wanted, own in zip(allocated, self.allocated, strict=False))

    def grow(self, allocated: Sequence[int]) -> None:
        """Move to larger buffers. Drop all plans first: they hold the old ones.

        Each layer's old buffers are freed before the next layer moves.
        """
        gc.collect()
        for pool, pages in enumerate(allocated):
            if pages > self.allocated[pool]:
                for layer in self._layers_in(pool):
                    executor = executor_of(self._places[layer])
                    executor.worker.call(executor.ledger.release_dropped)
                    self._move(layer, self._allocate(layer, pages), self.allocated[pool])
                self.allocated[pool] = pages

    def transfer(self, pool: int, transfers: Sequence[Transfer]) -> None:
        """Copy pages to the host and back."""
        for to_host, group in groupby(transfers, lambda transfer: transfer.to_host):
            # If a page is listed twice, a stable sort keeps the later one last.
            batch = sorted(group, key=lambda transfer: transfer.page)
            pages, copies = [t.page for t in batch], [t.copy for t in batch]
            for number, paged in enumerate(self._buffers_in(pool)):
                worker = executor_of(paged.buffer.device).worker
                if to_host:
                    parts = worker.call(self._host.read, paged, pages)
                    for copy, part in zip(copies, parts, strict=True):
                        copy.parts.append(part)
                else:
                    parts = [copy.parts[number] for copy in copies]
                    worker.call(self._host.write, paged, pages, parts)

    def close(self) -> None:
        self._stores, self._host = {}, HostLink()

    def _layers_in(self, pool: int) -> list[int]:
        return [layer for layer, own in self._pool_of.items() if own == pool]

    def _buffers_in(self, pool: int) -> list[PagedBuffer]:
        return [paged for layer in self._layers_in(pool) for paged in _paged(self._stores[layer])]

    def _move(self, layer: int, larger: _Store, pages: int) -> None:
        for old, new in zip(_paged(self._stores[layer]), _paged(larger), strict=True):
            copies = copies_between(old, range(pages), new)
            executor = executor_of(new.buffer.device)
            wait = executor.worker.call(executor.submit, None, copies, (), ())
            executor.worker.call(wait)
        self._stores[layer] = larger

    def _allocate(self, layer: int, pages: int) -> _Store:
        state = self.budget.states[layer]
        if isinstance(state, Recurrent):
            return RecurrentState(self._places[layer], pages, conv=state.conv, memory=state.memory)
        assert isinstance(state, Kv)
        return KvCache(
            self._places[layer],
            pages * PAGE_TOKENS,
            kv_heads=state.kv_heads,
            head_dim=state.head_dim,
            dtype=state.stored_as(self.budget.kv_dtype),
            style=state.rotary.style,
            frequencies=state.rotary.frequencies,
            magnitude=state.rotary.magnitude,
            value_dim=state.value_dim,
            latent=state.latent,
        )


def _paged(store: _Store) -> list[PagedBuffer]:
    if isinstance(store, KvCache):
        return [PagedBuffer(words_of(store), has_lanes=True)]
    return [PagedBuffer(buffer, has_lanes=False) for buffer in buffers_of(store)]


def _input(g: ComputeGraph, name: str, shape: tuple[int, int]) -> NodeId:
    """A graph may ask for views at several positions, which share the one input."""
    inputs = graph_of(g).inputs
    return graph_of(g).handle(inputs[name]) if name in inputs else g.input(name, shape, "i32")
