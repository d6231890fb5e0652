"""Scientific programs, written as NumPy's users write them, with nothing changed for `jit`.

They follow the subjects of the NPBench and PolyBench suites. `n` scales the arguments of each.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

Function = Callable[..., Any]
_rng = np.random.default_rng(0)


@dataclass(frozen=True)
class Program:
    function: Function
    #: From `n`.
    arguments: Callable[[int], tuple[Any, ...]]
    #: The `n` at which it is timed.
    size: int
    #: Words of the error, if `jit` refuses it.
    refusal: str | None = None


PROGRAMS: dict[str, Program] = {}


def _program(
    arguments: Callable[[int], tuple[Any, ...]], size: int, refusal: str | None = None
) -> Callable[[Function], Function]:
    def enter(function: Function) -> Function:
        PROGRAMS[function.__name__] = Program(function, arguments, size, refusal)
        return function

    return enter


def _random(*shape: int) -> Any:
    return _rng.random(shape)


def _dominant(n: int) -> Any:
    """A symmetric matrix that needs no pivots."""
    half = _random(n, n)
    return half + half.T + 2 * n * np.eye(n)


@_program(lambda n: tuple(_random(4, n * n)), 1000)
def arc_distance(latitude1: Any, longitude1: Any, latitude2: Any, longitude2: Any) -> Any:
    across = np.cos(latitude1) * np.cos(latitude2) * np.sin((longitude2 - longitude1) / 2) ** 2
    chord = np.sin((latitude2 - latitude1) / 2) ** 2 + across
    return 2 * np.arctan2(np.sqrt(chord), np.sqrt(1 - chord))


@_program(lambda n: (*_rng.integers(0, 2**40, (2, n, n)), np.int64(4), np.int64(3)), 1500)
def clipped_sum(first: Any, second: Any, a: Any, b: Any) -> Any:
    return np.clip(first, 2, 2**39) * a + second * b + 9


@_program(lambda n: (_random(n, n),), 1500)
def tanh_of_the_diagonal(a: Any) -> Any:
    trace = 0.0
    for i in range(min(len(a), 100)):
        trace += np.tanh(a[i, i])
    return a + trace


@_program(lambda n: (_random(n, 4, n // 2, 8).astype(np.float32),), 400)
def softmax(x: Any) -> Any:
    powers = np.exp(x - np.max(x, axis=-1, keepdims=True))
    return powers / np.sum(powers, axis=-1, keepdims=True)


@_program(lambda n: (_random(n * n), _random(n * n), 4), 1000)
def ring_means_by_histogram(data: Any, radius: Any, rings: int) -> Any:
    return np.histogram(radius, rings, weights=data)[0] / np.histogram(radius, rings)[0]


@_program(lambda n: (_random(n * n), _random(n * n), 4), 1000)
def ring_means_by_masks(data: Any, radius: Any, rings: int) -> Any:
    outermost, means = radius.max(), np.zeros(rings, dtype=np.float64)
    for i in range(rings):
        inner, outer = outermost * i / rings, outermost * (i + 1) / rings
        means[i] = data[np.logical_and(inner <= radius, radius < outer)].mean()
    return means


@_program(lambda n: (1.5, 1.2, _random(n, n + 1), _random(n, n + 2), _random(n + 2, n + 1)), 600)
def gemm(alpha: float, beta: float, c: Any, a: Any, b: Any) -> None:
    c[:] = alpha * a @ b + beta * c


@_program(lambda n: (_random(n, n + 1), _random(n + 1)), 2000)
def atax(a: Any, x: Any) -> Any:
    return (a @ x) @ a


@_program(lambda n: (1.5, _random(n, n), *_random(5, n)), 1500)
def gemver(alpha: float, a: Any, u: Any, v: Any, w: Any, x: Any, y: Any) -> None:
    a += np.outer(u, v) + np.outer(v, y)
    x += alpha * y @ a + u
    w += alpha * a @ x


@_program(lambda n: (_random(n, n + 1, n + 2), _random(n + 2, n + 2)), 100)
def doitgen(a: Any, c: Any) -> None:
    rows, columns, depth = a.shape
    a[:] = np.reshape(np.reshape(a, (rows, columns, 1, depth)) @ c, a.shape)


@_program(lambda n: (float(4 * n), _random(4 * n, n)), 150)
def correlation(count: float, data: Any) -> Any:
    spread = np.std(data, axis=0)
    spread[spread <= 0.1] = 1.0
    data -= np.mean(data, axis=0)
    data /= np.sqrt(count) * spread
    result = np.eye(data.shape[1], dtype=data.dtype)
    for i in range(data.shape[1] - 1):
        result[i + 1 :, i] = result[i, i + 1 :] = data[:, i] @ data[:, i + 1 :]
    return result


@_program(lambda n: (_rng.integers(1, 999, (n, n), np.int32),), 300)
def floyd_warshall(path: Any) -> None:
    for k in range(len(path)):
        path[:] = np.minimum(path, np.add.outer(path[:, k], path[k]))


@_program(lambda n: (10, _random(n, n), _random(n, n)), 1000)
def jacobi_2d(steps: int, a: Any, b: Any) -> None:
    for _ in range(steps):
        for old, new in ((a, b), (b, a)):
            around = old[1:-1, :-2] + old[1:-1, 2:] + old[2:, 1:-1] + old[:-2, 1:-1]
            new[1:-1, 1:-1] = 0.2 * (old[1:-1, 1:-1] + around)


@_program(lambda n: (10, _random(n, n, n)), 100)
def heat_3d(steps: int, u: Any) -> None:
    inner = u[1:-1, 1:-1, 1:-1]
    for _ in range(steps):
        inner += 0.125 * (
            (u[2:, 1:-1, 1:-1] - 2.0 * inner + u[:-2, 1:-1, 1:-1])
            + (u[1:-1, 2:, 1:-1] - 2.0 * inner + u[1:-1, :-2, 1:-1])
            + (u[1:-1, 1:-1, 2:] - 2.0 * inner + u[1:-1, 1:-1, :-2])
        )


@_program(lambda n: (*(_random(n, n + 1) for _ in range(3)), _random(10)), 700)
def fdtd_2d(ex: Any, ey: Any, hz: Any, source: Any) -> None:
    for t in range(len(source)):
        ey[0, :] = source[t]
        ey[1:, :] -= 0.5 * (hz[1:, :] - hz[:-1, :])
        ex[:, 1:] -= 0.5 * (hz[:, 1:] - hz[:, :-1])
        hz[:-1, :-1] -= 0.7 * (ex[:-1, 1:] - ex[:-1, :-1] + ey[1:, :-1] - ey[:-1, :-1])


@_program(lambda n: (_random(n + 4, n + 4, 16), _random(n, n, 16)), 256)
def limited_diffusion(field: Any, coefficient: Any) -> Any:
    around = field[2:, 1:-1] + field[:-2, 1:-1] + field[1:-1, 2:] + field[1:-1, :-2]
    laplacian = 4.0 * field[1:-1, 1:-1] - around
    flux = laplacian[1:, 1:-1] - laplacian[:-1, 1:-1]
    flux = np.where(flux * (field[2:-1, 2:-2] - field[1:-2, 2:-2]) > 0, 0, flux)
    return field[2:-2, 2:-2] - coefficient * (flux[1:] - flux[:-1])


@_program(lambda n: (20, _random(n, n), _random(n, n), 0.05, 0.04), 300)
def pressure_poisson(rounds: int, p: Any, b: Any, dx: float, dy: float) -> None:
    for _ in range(rounds):
        old = p.copy()
        along = (old[1:-1, 2:] + old[1:-1, :-2]) * dy**2 + (old[2:, 1:-1] + old[:-2, 1:-1]) * dx**2
        p[1:-1, 1:-1] = (along - dx**2 * dy**2 * b[1:-1, 1:-1]) / (2 * (dx**2 + dy**2))
        p[:, -1] = p[:, -2]
        p[0, :] = p[1, :]
        p[-1, :] = 0


def _acceleration(position: Any, mass: Any, softening: float) -> Any:
    offsets = [position[:, k : k + 1].T - position[:, k : k + 1] for k in range(3)]
    weight = sum(offset**2 for offset in offsets) + softening**2
    weight[weight > 0] = weight[weight > 0] ** (-1.5)
    return np.hstack([(offset * weight) @ mass for offset in offsets])


@_program(lambda n: (_random(n, 1), _random(n, 3), _random(n, 3), 0.001, 0.1), 500)
def n_body(mass: Any, position: Any, velocity: Any, dt: float, softening: float) -> Any:
    velocity -= np.mean(mass * velocity, axis=0) / np.mean(mass)
    energy = np.ndarray(4, dtype=np.float64)
    for step in range(len(energy)):
        velocity += _acceleration(position, mass, softening) * dt
        position += velocity * dt
        energy[step] = 0.5 * np.sum(np.sum(mass * velocity**2))
    return energy


@_program(lambda n: (_random(4, n, n, 3), _random(3, 3, 3, 8)), 16)
def convolution(images: Any, filters: Any) -> Any:
    k, (count, side, *_) = len(filters), images.shape
    out = np.empty((count, side - k + 1, side - k + 1, filters.shape[3]), dtype=np.float32)
    for i, j in np.ndindex(out.shape[1:3]):
        patch = images[:, i : i + k, j : j + k, :, np.newaxis]
        out[:, i, j, :] = np.sum(patch * filters[np.newaxis], axis=(1, 2, 3))
    return np.maximum(out, 0)


@_program(lambda n: (_dominant(n), np.zeros(n), _random(n)), 200)
def triangular_solve(lower: Any, x: Any, b: Any) -> None:
    for i in range(len(x)):
        x[i] = (b[i] - lower[i, :i] @ x[:i]) / lower[i, i]


@_program(lambda n: (_dominant(n),), 16)
def cholesky(a: Any) -> None:
    for i in range(len(a)):
        for j in range(i):
            a[i, j] -= np.dot(a[i, :j], a[j, :j])
            a[i, j] /= a[j, j]
        a[i, i] = np.sqrt(a[i, i] - np.dot(a[i, :i], a[i, :i]))


@_program(lambda n: (0.5 ** np.arange(1.0, n) * (1 + _random(n - 1) / 10),), 100)
def durbin(r: Any) -> Any:
    y = np.empty_like(r)
    y[0] = alpha = -r[0]
    beta = 1.0
    for k in range(1, len(r)):
        beta *= 1.0 - alpha * alpha
        alpha = -(r[k] + np.dot(np.flip(r[:k]), y[:k])) / beta
        y[:k] += alpha * np.flip(y[:k])
        y[k] = alpha
    return y


@_program(lambda n: (n, -2.0, 0.5), 64)
def escape_times(n: int, low: float, high: float) -> Any:
    c = np.linspace(low, high, n) + np.linspace(-1.25, 1.25, n)[:, None] * 1j
    z, times = np.zeros(c.shape, np.complex128), np.zeros(c.shape, np.int64)
    for step in range(20):
        is_near = np.less(abs(z), 2.0)
        times[is_near] = step
        z[is_near] = z[is_near] ** 2 + c[is_near]
    return times


@_program(lambda n: (_random(n) + 1j,), 1, refusal="complex")
def twiddled(x: Any) -> Any:
    return x * np.exp(-2j * np.pi * np.arange(len(x)) / len(x))


@_program(lambda n: (_dominant(n),), 1, refusal="np.linalg.cholesky has no op")
def library_cholesky(a: Any) -> None:
    a[:] = np.linalg.cholesky(a) + np.triu(a, k=1)


@_program(lambda n: (np.arange(n + 1), np.arange(n), _random(n)), 1, refusal="a slice")
def sparse_product(starts: Any, columns: Any, x: Any) -> Any:
    return np.array([x[columns[starts[i] : starts[i + 1]]].sum() for i in range(len(x))])


@_program(lambda n: (_random(n),), 1, refusal="branches on a value")
def relax_until_steady(u: Any) -> None:
    while np.ptp(u) > 0.01:
        u[:] = (u + np.roll(u, 1)) / 2


@_program(lambda n: (_rng.integers(0, 256, n, np.uint8),), 1, refusal="branches on a value")
def crc16(data: Any) -> Any:
    crc = np.uint16(0xFFFF)
    for byte in data:
        for bit in range(8):
            crc = (crc >> 1) ^ 0x8408 if (crc ^ (byte >> bit)) & 1 else crc >> 1
    return crc
