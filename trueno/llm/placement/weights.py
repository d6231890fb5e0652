"""A model's weights on its devices. All get their memory before any is read from the file."""

from functools import partial

from trueno.core.progress import progress
from trueno.llm.files.gguf_file import GgufFile
from trueno.llm.placement.layout import Layout
from trueno.llm.placement.parts import Parts
from trueno.quant.tensor import host_tensor
from trueno.runtime.buffer import Buffer
from trueno.runtime.executor import executor_of
from trueno.runtime.split import Visit

#: Less than this loads too quickly for a progress bar.
_SHOWN_FROM_BYTES = 2**30


class Weights:
    def __init__(self, file: GgufFile, parts: Parts, layout: Layout) -> None:
        self._file, self._weights, self._layout = file, parts.network.weights, layout
        #: By key. They hold nothing until `read`.
        self.buffers: dict[str, Buffer] = {}
        for key, weight in self._weights.items():
            executor = executor_of(layout.weights[key])
            self.buffers[key] = executor.worker.call(
                executor.empty, weight.shape, parts.dtype_of(key)
            )

    def read(self, shown: bool) -> None:
        """Each tensor goes straight to its device, and its pages of the file are let go."""
        total = sum(buffer.nbytes for buffer in self.buffers.values())
        with progress("Loading", total, "bytes", shown and total >= _SHOWN_FROM_BYTES) as advance:
            for key, buffer in self.buffers.items():
                executor_of(buffer.device).worker.call(self._write, key, buffer)
                advance(buffer.nbytes)

    def visits(self) -> dict[Buffer, Visit]:
        """They come from the file again, since the CPU's copy is in an order of its own."""
        first = self._layout.devices[0]
        return {
            self.buffers[key]: Visit(first, layer, partial(self._write, key))
            for key, layer in self._layout.visits.layers.items()
        }

    def _write(self, key: str, buffer: Buffer) -> None:
        weight, executor = self._weights[key], executor_of(buffer.device)
        values = weight.extract(self._file.tensors[weight.name])
        executor.fill(buffer, host_tensor(values, copy=False))
        executor.driver.settle()
        self._file.release(weight.name)
