"""Stands in for cuBLASLt on the simulator: it enforces the rules for FP8, and multiplies.

The rules are those of cublasLtMatmul's documentation, with nvmath-python's stricter one that all
three sizes are multiples of 16. Enumerations, structures and errors are nvmath-python's own.
"""

import ctypes
import itertools
from types import SimpleNamespace

import numpy as np
from nvmath import CudaDataType
from nvmath.bindings import cublas
from nvmath.bindings import cublasLt as lt

from tests.cuda_sim.device import device

_E4M3, _F32 = CudaDataType.CUDA_R_8F_E4M3, CudaDataType.CUDA_R_32F
_INVALID_VALUE, _NOT_SUPPORTED = 7, 15


def _e4m3_values():
    exponent, mantissa = np.divmod(np.arange(128), 8)
    values = np.where(exponent, 8 + mantissa, 2 * mantissa) * 2.0 ** (exponent - 10)
    values[127] = np.nan
    return np.concatenate([values, -values]).astype(np.float32)


E4M3 = _e4m3_values()


class Refusal(lt.cuBLASLtError):
    def __init__(self, status, rule):
        Exception.__init__(self, f"status {status}: {rule}")


def _require(holds, rule, status=_NOT_SUPPORTED):
    if not holds:
        raise Refusal(status, rule)


def _array(address, count, dtype):
    return np.frombuffer(
        (ctypes.c_char * count * np.dtype(dtype).itemsize).from_address(address), dtype
    )


class Double:
    def __init__(self):
        #: The objects that have been created and not destroyed.
        self.objects = {}
        self.products = 0
        #: A factor on every result, to plant a fault with.
        self.gain = 1.0
        self._numbers = itertools.count(1)

    def install(self, monkeypatch):
        for name in vars(Double):
            if name.startswith(("create", "destroy", "matmul", "matrix")):
                monkeypatch.setattr(lt, name, getattr(self, name))
        return self

    def create(self):
        device.streams.forbid_during_capture("cublasLtCreate")
        return self._new("handle")

    def matmul_desc_create(self, compute_type, scale_type):
        fields = {"compute": compute_type, "scale": scale_type, "TRANSA": 0, "TRANSB": 0}
        return self._new("operation", **fields)

    def matrix_layout_create(self, kind, rows, columns, leading):
        _require(leading >= rows > 0, "the leading dimension spans a column", _INVALID_VALUE)
        return self._new("layout", type=kind, rows=rows, columns=columns, leading=leading)

    def matmul_preference_create(self):
        return self._new("preference", MAX_WORKSPACE_BYTES=0)

    def destroy(self, pointer):
        del self.objects[pointer]

    matmul_desc_destroy = matrix_layout_destroy = matmul_preference_destroy = destroy

    def matmul_desc_set_attribute(self, pointer, attribute, address, size):
        name, dtype = lt.MatmulDescAttribute(attribute).name, lt.get_matmul_desc_attribute_dtype
        self._set(self._get(pointer, "operation"), name, dtype(attribute), address, size)

    def matmul_preference_set_attribute(self, pointer, attribute, address, size):
        name = lt.MatmulPreferenceAttribute(attribute).name
        dtype = lt.get_matmul_preference_attribute_dtype(attribute)
        self._set(self._get(pointer, "preference"), name, dtype, address, size)

    def matmul_algo_get_heuristic(self, handle, op, a, b, c, d, preference, wanted, results, count):
        self._check(handle, op, a, b, c, d)
        _require(wanted >= 1, "at least one result is asked for", _INVALID_VALUE)
        # Like a real algorithm, this one suits one problem, and takes the workspace on offer.
        room = self._get(preference, "preference").MAX_WORKSPACE_BYTES
        _array(results, 5, np.uint64)[:] = [op, a, b, d, room]
        _array(count, 1, np.int32)[0] = 1

    def matmul(
        self, handle, op, alpha, a_at, a, b_at, b, beta, c_at, c, d_at, d, algo, space, room, stream
    ):
        *chosen_for, needed = _array(algo, 5, np.uint64).tolist()
        _require(chosen_for == [op, a, b, d], "the algorithm is for this problem")
        _require(room >= needed and space % 256 == 0, "the workspace is large and aligned")
        _require(not (a_at | b_at | c_at | d_at) % 16, "pointers are aligned to 16 bytes")
        a, b, d = self._check(handle, op, a, b, c, d)
        alpha, beta = (float(_array(address, 1, np.float32)[0]) for address in (alpha, beta))
        _require(beta == 0, "this double adds no C")

        def matrix(address, layout, dtype):
            count = layout.columns * layout.leading
            device.memory.check(address, count * np.dtype(dtype).itemsize)
            return _array(address, count, dtype).reshape(layout.columns, -1)[:, : layout.rows]

        def multiply():
            device.memory.check(space, room)
            _array(space, min(room, 1 << 20), np.uint8)[:] = 0xFF
            left, right = E4M3[matrix(a_at, a, np.uint8)], E4M3[matrix(b_at, b, np.uint8)]
            matrix(d_at, d, np.float32)[:] = alpha * self.gain * (right @ left.T)
            self.products += 1

        with device.lock:
            device.streams.submit(device.stream(stream), multiply)

    def _check(self, handle, op, *layouts):
        self._get(handle, "handle")
        op, (a, b, c, d) = self._get(op, "operation"), (self._get(x, "layout") for x in layouts)
        _require(device.settings.compute_capability >= 89, "FP8 needs sm_89")
        _require((op.TRANSA, op.TRANSB) == (cublas.Operation.T, 0), "A is transposed, and B is not")
        _require((op.compute, op.scale) == (cublas.ComputeType.COMPUTE_32F, _F32), "sums are f32")
        _require([x.type for x in (a, b, c, d)] == [_E4M3, _E4M3, _F32, _F32], "types")
        fits = a.rows == b.rows and c == d and (d.rows, d.columns) == (a.columns, b.columns)
        _require(fits, "the sizes agree", _INVALID_VALUE)
        sizes = [size for x in (a, b, d) for size in (x.rows, x.columns, x.leading)]
        _require(not any(size % 16 for size in sizes), "sizes are multiples of 16")
        return a, b, d

    def _new(self, kind, **fields):
        pointer = next(self._numbers)
        self.objects[pointer] = SimpleNamespace(kind=kind, **fields)
        return pointer

    def _get(self, pointer, kind):
        found = self.objects.get(pointer)
        _require(found and found.kind == kind, f"{pointer} is a live {kind}", _INVALID_VALUE)
        return found

    def _set(self, target, name, dtype, address, size):
        _require(hasattr(target, name), f"this double knows {name}")
        _require(size == np.dtype(dtype).itemsize, f"the size of {name}", _INVALID_VALUE)
        setattr(target, name, int(_array(address, 1, dtype)[0]))
