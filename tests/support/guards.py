"""Runs a batch with guard values around its results."""

import numpy as np
import pytest

import trueno
from tests.support.targets import is_simulated
from trueno.batch import plan_of_batch
from trueno.runtime.buffer import pieces_of
from trueno.runtime.executor import executor_of

_GUARD_BYTES = 256
_NAN = np.uint32(0x7FC0BEEF)


def compute(device, build, fused=False):
    """The value of `build(batch)`, which returns an id or a list of them.

    Every new allocation starts as NaN and is longer than asked for. A result that is not written
    shows as NaN, and a write past its end fails here. An index below 0 wraps and lands there too.
    """
    driver = executor_of(device).driver
    # The simulator checks every access itself, and a margin would only blunt that.
    margin = 0 if is_simulated(device) else _GUARD_BYTES
    allocate, sizes = driver.allocate, {}

    def guarded(nbytes, zeroed):
        words = np.full(
            min(nbytes + margin, executor_of(device).driver.limits.binding_bytes) // 4, _NAN
        )
        words[: nbytes // 4 * zeroed] = 0
        handle = allocate(words.nbytes, zeroed)
        driver.write(handle, words.view(np.uint8))
        sizes[id(handle)] = words.nbytes
        return handle

    batch = trueno.GpuCommandBatch(device)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(driver, "allocate", guarded)
        built = build(batch)
        results = built if isinstance(built, list) else [built]
        batch.execute_sync(results if fused else None)

    for buffer in plan_of_batch(batch).outputs.values():
        for piece in pieces_of(buffer):
            if size := sizes.get(id(piece.handle)):
                reads = [(piece.handle, size)]
                (raw,) = executor_of(device).worker.call(
                    lambda reads=reads: driver.submit(reads=reads)()
                )
                assert (raw[piece.nbytes :].view(np.uint32) == _NAN).all(), "wrote past the end"
    values = [batch.read_sync(result) for result in results]
    return values if isinstance(built, list) else values[0]


def apply(device, op, *arrays, **options):
    """One op on uploaded arrays. Integer arrays go as i32."""

    def build(batch):
        ids = [
            batch.upload(x, "i32" if getattr(x, "dtype", 0) == np.int32 else None) for x in arrays
        ]
        return getattr(batch, op)(*ids, **options)

    return compute(device, build)


def assert_close(actual, expected, tolerance=1e-5):
    """Equal in shape, and within `tolerance` of each value's size, or of 1 for small ones."""
    expected = np.asarray(expected)
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)
