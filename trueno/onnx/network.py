"""`Network`: a loaded ONNX model, as users see it."""

from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import cache
from typing import Any, Self

import numpy as np

from trueno.backends.selection import given_or_default
from trueno.core.dtypes import DTYPES, dtype_for, stored_dtype_for
from trueno.core.errors import (
    InvalidTypeError,
    InvalidValueError,
    OutOfMemoryError,
    OutOfRangeError,
    StateError,
    TruenoError,
)
from trueno.graph.op import Array
from trueno.onnx.elements import held_as, is_float, is_integer, values_of, widened
from trueno.onnx.programs import Programs
from trueno.onnx.trace import Build
from trueno.quant.host import as_numbers
from trueno.runtime.buffer import Buffer
from trueno.runtime.device import Device
from trueno.runtime.executor import executor_of
from trueno.runtime.worker import finished


@dataclass(frozen=True)
class TensorInfo:
    """An input or an output, as the model declares it."""

    name: str
    #: A size that may change is a name, or None. The whole is None if even the rank may.
    shape: tuple[int | str | None, ...] | None
    dtype: np.dtype[Any]

    def __str__(self) -> str:
        sizes = ["..."] if self.shape is None else ["?" if n is None else n for n in self.shape]
        return f"{self.name}: {self.dtype}[{', '.join(map(str, sizes))}]"


class Network:
    """What `load` and `from_torch` return. Tasks and threads may run it at the same time."""

    def __init__(
        self,
        device: Device | None,
        inputs: Sequence[TensorInfo],
        outputs: Sequence[TensorInfo],
        build: Build,
        float32: bool = False,
    ) -> None:
        self.device = given_or_default(device)
        self.inputs, self.outputs = tuple(inputs), tuple(outputs)
        self._follows_buffers = device is None
        self._build: Build | None = build
        self._float32 = float32
        self._programs: dict[Device, Programs] = {}

    async def run(
        self,
        inputs: Mapping[str, object] | None = None,
        *,
        on_device: bool | Collection[str] = False,
    ) -> dict[str, Any]:
        """Run once, on arrays or `Buffer`s by name. New shapes are compiled for first.

        The outputs that `on_device` names, or all with True, are `Buffer`s and not arrays.
        """
        return await finished(self._run(inputs, on_device))

    def run_sync(
        self,
        inputs: Mapping[str, object] | None = None,
        *,
        on_device: bool | Collection[str] = False,
    ) -> dict[str, Any]:
        return self._run(inputs, on_device).result()

    def close(self) -> None:
        """Free its weights and programs, as dropping it does. The device stays open."""
        self._build = None
        self._programs.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(map(str, side)) for side in (self.inputs, self.outputs))
        return f"Network(({inputs}) -> ({outputs}), on {self.device.info})"

    def _run(
        self, inputs: Mapping[str, object] | None, on_device: bool | Collection[str]
    ) -> Future[dict[str, Any]]:
        feeds = self._feeds({} if inputs is None else inputs)
        device = self.device
        if self._follows_buffers:
            device = next((x.device for x in feeds.values() if isinstance(x, Buffer)), device)
        programs, staying = programs_of(self, device), self._positions_of(on_device)

        def job() -> dict[str, Any]:
            try:
                results = zip(self.outputs, programs.run(feeds, staying), strict=True)
                return {info.name: _as_declared(info, x) for info, x in results}
            except MemoryError as error:
                if isinstance(error, TruenoError):
                    raise
                raise OutOfMemoryError(f"the network's results do not fit: {error}") from None

        return executor_of(device).worker.submit(job)

    def _positions_of(self, on_device: bool | Collection[str]) -> set[int]:
        names = [info.name for info in self.outputs]
        if isinstance(on_device, bool):
            return set(range(len(names))) if on_device else set()
        if isinstance(on_device, str) or not isinstance(on_device, Collection):
            raise InvalidTypeError(f"on_device is True or a list of outputs, not {on_device!r}")
        if unknown := [name for name in on_device if name not in names]:
            raise InvalidValueError(f"on_device names {unknown[0]!r}, but the outputs are {names}")
        return {position for position, name in enumerate(names) if name in on_device}

    def _feeds(self, given: Mapping[str, object]) -> dict[str, Array | Buffer]:
        names = [info.name for info in self.inputs]
        if not isinstance(given, Mapping):
            raise InvalidTypeError(f"inputs must be a dict of {names}, not {type(given).__name__}")
        for problem, wrong in (
            ("unknown", [name for name in given if name not in names]),
            ("missing", [name for name in names if name not in given]),
        ):
            if wrong:
                raise InvalidValueError(
                    f"{problem} input {', '.join(map(repr, wrong))}; the model takes "
                    f"{', '.join(map(str, self.inputs)) or 'none'}"
                )
        return {info.name: _checked(info, given[info.name]) for info in self.inputs}


def programs_of(network: Network, device: Device | None = None) -> Programs:
    if network._build is None:
        raise StateError("the network is closed")
    device = device or network.device
    if device not in network._programs:
        network._programs.setdefault(device, Programs(device, network._build, network._float32))
    return network._programs[device]


def _as_declared(info: TensorInfo, value: Array | Buffer) -> Array | Buffer:
    with np.errstate(all="ignore"):
        return value if isinstance(value, Buffer) else value.astype(info.dtype, copy=False)


def _checked(info: TensorInfo, data: object) -> Array | Buffer:
    if isinstance(data, Buffer):
        taken = _buffer_types(info.dtype)
        if data.dtype not in taken:
            raise InvalidTypeError(
                f"input {info} takes a Buffer of {' or '.join(taken)}, not {data!r}"
            )
    else:
        data = _converted(info, data)
    fits = info.shape is None or (
        len(info.shape) == len(data.shape)
        and all(a == b for a, b in zip(info.shape, data.shape, strict=True) if isinstance(a, int))
    )
    if not fits:
        raise InvalidValueError(f"input {info} cannot take shape {data.shape}")
    return data


@cache
def _buffer_types(element: np.dtype[Any]) -> list[str]:
    """The type's own, and the one that every device has for it."""
    is_numpys = element.kind in "biuf" and element.type.__module__ == "numpy"
    own = stored_dtype_for(element if is_numpys else widened(element), DTYPES)
    return sorted({own, dtype_for(widened(element))})


def _converted(info: TensorInfo, data: object) -> Array:
    """Floats are rounded to the input's type. Integers refuse to round or wrap."""
    if not (isinstance(data, np.ndarray | np.generic) and data.dtype == info.dtype):
        try:
            data = as_numbers(data)
        except InvalidTypeError as error:
            raise InvalidTypeError(f"input {info.name!r}: {error}") from None
    array = np.asarray(data)
    if array.dtype != info.dtype and array.size and not is_float(info.dtype):
        values = values_of(info.dtype) if is_integer(info.dtype) else range(2)
        if array.dtype.kind == "f" and (fractions := array[array != np.trunc(array)]).size:
            raise InvalidTypeError(f"input {info} cannot take the value {fractions[0]}")
        for extreme in (array.min().item(), array.max().item()):
            if not values.start <= extreme < values.stop:
                raise OutOfRangeError(f"input {info} cannot take the value {extreme}")
    with np.errstate(over="ignore"):
        converted: Array = held_as(array.astype(info.dtype, copy=False), info.dtype)
    return converted
