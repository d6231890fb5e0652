"""cuBLASLt's FP8 product, through nvmath-python's bindings.

cuBLASLt is column-major, and multiplies FP8 only as transpose(A) @ B. With row-major weights as A
and activations as B, that is the row-major x @ w.T.
"""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import cupy
import numpy as np

from trueno.core.errors import DeviceError, MissingPackageError
from trueno.runtime.buffer import memory_of
from trueno.runtime.driver import Launch

_INSTALL = "pip install 'trueno[fp8]', or 'trueno[fp8-cuda13]' for CUDA 13"

try:
    from nvmath import CudaDataType
    from nvmath.bindings import cublas
    from nvmath.bindings import cublasLt as lt
except ImportError as error:
    raise MissingPackageError(f"fp8=True needs nvmath-python ({error}); {_INSTALL}") from None

_ONE, _ZERO = np.ones(1, np.float32), np.zeros(1, np.float32)


class _Owned:
    """A cuBLASLt object, which is destroyed with this one."""

    def __init__(self, pointer: int, destroy: Callable[[int], None]) -> None:
        self.pointer = pointer
        # At exit, CUDA may already be gone.
        finalizer: Any = weakref.finalize(self, destroy, pointer)
        finalizer.atexit = False


class Fp8Matmul:
    def __init__(self) -> None:
        try:
            self._handle = _Owned(lt.create(), lt.destroy)
        except (lt.cuBLASLtError, OSError, RuntimeError) as error:
            cause = str(error).strip().partition("\n")[0]
            raise MissingPackageError(f"cuBLASLt does not load ({cause}); {_INSTALL}") from None
        with _errors("describing a product"):
            pointer = lt.matmul_desc_create(cublas.ComputeType.COMPUTE_32F, CudaDataType.CUDA_R_32F)
            self._operation = _Owned(pointer, lt.matmul_desc_destroy)
            transposed = np.array([cublas.Operation.T], np.int32)
            _set(lt.matmul_desc_set_attribute, pointer, lt.MatmulDescAttribute.TRANSA, transposed)

    def bind(self, launch: Launch) -> Callable[[], None]:
        tokens, rows, columns = (int(launch.params[name]) for name in ("tokens", "rows", "columns"))
        at = {name: memory_of(buffer).handle.address for name, buffer in launch.buffers.items()}
        room, action = launch.buffers["workspace"].nbytes, f"on {tokens} x {columns} by {rows} rows"
        with _errors(action):
            w = _layout(CudaDataType.CUDA_R_8F_E4M3, columns, rows)
            x = _layout(CudaDataType.CUDA_R_8F_E4M3, columns, tokens)
            out = _layout(CudaDataType.CUDA_R_32F, rows, tokens)
            algorithm = self._best_algorithm(w, x, out, room)
        if algorithm is None:
            raise DeviceError(f"cuBLASLt has no FP8 kernel to run {action}; use fp8=False")

        def step() -> None:
            with _errors(action):
                lt.matmul(
                    *(self._handle.pointer, self._operation.pointer),
                    *(_ONE.ctypes.data, at["w"], w.pointer, at["x"], x.pointer),
                    *(_ZERO.ctypes.data, at["out"], out.pointer, at["out"], out.pointer),
                    *(algorithm.ptr, at["workspace"], room, cupy.cuda.get_current_stream().ptr),
                )

        # cuBLASLt loads a kernel at its first use, which must not fall inside a capture.
        step()
        return step

    def _best_algorithm(self, w: _Owned, x: _Owned, out: _Owned, room: int) -> Any:
        preference = _Owned(lt.matmul_preference_create(), lt.matmul_preference_destroy)
        limit = lt.MatmulPreferenceAttribute.MAX_WORKSPACE_BYTES
        _set(lt.matmul_preference_set_attribute, preference.pointer, limit, np.array([room], "u8"))
        best, count = lt.MatmulHeuristicResult(1), np.zeros(1, np.int32)
        lt.matmul_algo_get_heuristic(
            *(self._handle.pointer, self._operation.pointer),
            *(w.pointer, x.pointer, out.pointer, out.pointer),
            *(preference.pointer, 1, best.ptr, count.ctypes.data),
        )
        return best if count[0] else None


def _layout(kind: int, rows: int, columns: int) -> _Owned:
    return _Owned(lt.matrix_layout_create(kind, rows, columns, rows), lt.matrix_layout_destroy)


def _set(setter: Callable[..., None], pointer: int, attribute: int, value: Any) -> None:
    setter(pointer, attribute, value.ctypes.data, value.nbytes)


@contextmanager
def _errors(action: str) -> Iterator[None]:
    try:
        yield
    except lt.cuBLASLtError as error:
        raise DeviceError(f"cuBLASLt failed {action}: {error}; use fp8=False") from None
