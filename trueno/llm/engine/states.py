"""What the layers keep of each sequence, on a device, and the inputs that say where."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from trueno.graph.builder import ComputeGraph
from trueno.graph.cache import PAGE_TOKENS
from trueno.graph.handle import NodeId
from trueno.llm.engine.pages import pages_for
from trueno.llm.engine.scheduler import Step
from trueno.llm.engine.sizes import Room
from trueno.llm.models.state import Kv, LayerState, Recurrent, SharedKv
from trueno.runtime.device import Device
from trueno.runtime.kv_cache import KvCache
from trueno.runtime.recurrent_state import RecurrentState


class States:
    def __init__(self, device: Device, room: Room) -> None:
        self.device, self.room, self._table_pages = device, room, pages_for(room.context)
        self._pools = {window: f"pages {number}" for number, window in enumerate(room.windows)}
        self._layers = [self._allocate(state) for state in room.states]

    def views(
        self, g: ComputeGraph, positions: NodeId, sequences: int, starts: NodeId | None
    ) -> list[Any]:
        """One for each layer. Without `starts`, each row is a sequence of its own."""
        shape = (sequences, self._table_pages)
        tables = {window: g.input(name, shape, "i32") for window, name in self._pools.items()}
        slots = g.input("slots", sequences, "i32") if self.room.is_recurrent else None
        views: list[Any] = []
        for state, layer in zip(self.room.states, self._layers, strict=True):
            if isinstance(state, SharedKv):
                views.append(views[state.layer])
            else:
                places = tables[self.room.window_of(state)] if isinstance(state, Kv) else slots
                views.append(layer.at(positions, places, starts))
        return views

    def feeds(self, step: Step) -> dict[str, NDArray[np.int32]]:
        """A row for each run. What earlier steps left in the others is never read."""
        feeds = {}
        for number, name in enumerate(self._pools.values()):
            feeds[name] = np.zeros((len(step.runs), self._table_pages), np.int32)
            for row, run in zip(feeds[name], step.runs, strict=True):
                pages = run.request.tables[number].pages
                row[: len(pages)] = pages
        if self.room.is_recurrent:
            feeds["slots"] = np.array([run.request.slot for run in step.runs], np.int32)
        return feeds

    def close(self) -> None:
        self._layers = []

    def _allocate(self, state: LayerState) -> Any:
        if isinstance(state, SharedKv):
            return None
        if isinstance(state, Recurrent):
            return RecurrentState(
                self.device, self.room.sequences, conv=state.conv, memory=state.memory
            )
        return KvCache(
            self.device,
            self.room.pages(self.room.window_of(state)) * PAGE_TOKENS,
            kv_heads=state.kv_heads,
            head_dim=state.head_dim,
            dtype=self.room.kv_dtype,
            style=state.rotary.style,
            frequencies=state.rotary.frequencies,
            magnitude=state.rotary.magnitude,
        )
