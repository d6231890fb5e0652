"""NumPy's functions, as its users write them, give NumPy's results."""

import numpy as np
import pytest

from tests.support import targets
from tests.tracing.support import assert_as_numpy
from trueno.graph.numpy import table

#: Of x, float64 (5, 6); v, float32 (6,); n, int64 (5, 6); and i, (4,) indices into either axis.
EXPRESSIONS = """
(x + v, x - 1, 2 * n, n / 4, n // 3, n % -4, x // 0.7, x % -0.7, -n, abs(n), +x, divmod(n, 5))
(x**2, x**-1, abs(x) ** 0.5, n**3, 2.0**x, 2 ** abs(n), np.float32(2) * v, v * 2.5, v * n)
(x > 0, n == 3, n != n[0], x <= v, (x > 0) & (n > 0), ~(x > 0), (x > 0) + (n > 0), (x > 0) * 2)
(n & 5, n | 8, n ^ n[0], ~n, n << 2, n >> 1, np.logical_xor(x, n), np.logical_not(n))
(np.floor(x), np.ceil(n), np.round(x, 1), np.round(n, -1), np.sign(n), np.sqrt(abs(n)))
(np.log10(abs(x)), np.cbrt(x), np.reciprocal(x), np.square(n), np.fabs(n), np.float_power(2, n))
(np.deg2rad(x), np.degrees(x), np.fmax(x, np.nan), np.fmin(np.log(x), v), np.heaviside(n, 0.5))
(np.logaddexp2(x, v), np.reciprocal(n * 0 + 1), np.reciprocal(abs(n) + 1), np.positive(n))
(np.clip(x, -1, v), n.clip(max=2), np.nan_to_num(np.log(x)), np.isclose(x, x[0]), np.real(x))
(np.where(n, x, 0), np.where(x > 0, 1, 2), np.where(x > 0, 1.5, v), np.select([x < 0, n > 0], [x, n]))
(x.astype(int), n.astype(np.uint8), n.astype(np.int8) * 50, n.astype(bool), np.astype(n, "f4"))
(x.sum(), n.sum(0), (x > 0).sum(1), x.mean((0, 1), keepdims=True), n.mean(-1), (n % 3).prod(1))
(x.max(0), np.amin(n), x.argmax(), n.argmin(1, keepdims=True), np.ptp(x, 0), np.count_nonzero(n))
(x.var(1), n.std(ddof=1), (n > 0).any(0), n.all(), x[:0].any(), x[:0].sum(0), n.sum(dtype=float))
(np.average(x, 1, abs(v)), np.average(x), np.nansum(np.log(x)), np.nanmean(np.log(x), 0))
[np.linalg.norm(x, o, a) for o, a in ((None, None), (1, 0), (np.inf, 1), (3, 1), (1, None), (0, 0))]
(np.linalg.vector_norm(n, axis=0), np.linalg.norm(x, -np.inf), np.linalg.norm(x, "fro"))
(np.add.reduce(n), np.maximum.reduce(x, 1), np.logaddexp.reduce(x), np.logical_and.reduce(n))
(x.cumsum(), n.cumsum(1), np.cumprod(x, 0), np.minimum.accumulate(x), np.add.accumulate(x > 0))
(np.bitwise_or.reduce(x > 0), np.logical_or.accumulate(n, 1), np.subtract.outer(v, i))
(np.sort(x), np.sort(n, None), np.argsort(n, 0, kind="stable"), np.partition(v, range(6)))
(np.sort(np.argpartition(v, 2)[:2]), np.median(x), np.median(n, 0), np.median(np.log(x), 1))
(np.quantile(x, [0.1, 1], 1), np.percentile(v, 30), np.median(x, (0, 1), keepdims=True))
(np.searchsorted(np.sort(v), x, "right"), np.isin(n, [1, 2, -3]), np.interp(x, np.sort(v), x[0]))
(np.bincount(abs(i), minlength=7), np.bincount(abs(i), v[:4], minlength=7))
(x[1], x[-1, 2], x[::2, ::-1], x[..., None], x[None, 1:4, -2], x[3:1], x[i], x[:, i], x[i, i])
(x[[0, 2]], x[i[:, None], i], x[1, i], x[None, i, None, 2], x[np.arange(5) > 1], x[i[0]], x[[i[0], 1]])
(x.reshape(5, 2, 3)[i, :, 1], x.reshape(1, 5, 2, 3)[:, i, ..., i % 2, :], np.arange(9.0)[i])
(np.take(x, i, 1), x.take(n, mode="wrap"), np.take(np.arange(9), i), np.take_along_axis(x, n % 6, 1))
(x.T, x.reshape(-1, 3), x.ravel(), x.flatten(), x.swapaxes(0, 1), np.moveaxis(x[None], 0, 2), x.mT)
(np.expand_dims(v, (0, 2)), x[:1].squeeze(), np.atleast_2d(v), np.atleast_1d(x.sum()), x.transpose(1, 0))
(np.broadcast_to(v, (2, 6)), np.broadcast_arrays(v, n), np.meshgrid(v, i), np.matrix_transpose(x))
(np.zeros_like(n), np.ones_like(x, int), np.full_like(v, 2), np.full((2, 6), v), np.copy(x))
(np.concatenate([x, n]), np.stack([v, v], 1), np.vstack([x, v]), np.hstack([v, i]), np.append(x, v))
(np.column_stack([v, x.T]), np.split(x, 3, 1), np.array_split(v, 4), np.array([v[0], 1.5]))
(np.flip(x), np.flipud(x), np.fliplr(n), np.roll(x, 7), np.roll(x, (1, -2), (0, 1)), np.tile(v, (2, 2)))
(np.repeat(x, 2, 1), np.repeat(i, [1, 0, 2, 3]), np.pad(n, 1, constant_values=7), np.pad(x, (0, 9), "wrap"))
(np.diff(x), np.diff(n, 2, 0), np.diff(v, prepend=v[:1]), np.diff(x > 0), np.gradient(x), np.gradient(v, 2))
(np.tril(x), np.triu(n, 1), np.diag(v, -1), np.diag(x, 2), x.diagonal(-1), np.trace(n))
(x @ v, n @ n.T, x.dot(x.T), np.dot(x, 2), np.inner(x, x), np.outer(v, i), np.vdot(x, x), v @ v)
(np.tensordot(x, n), np.dot(x, x.reshape(1, 6, 5)), np.einsum("ij,kj", x, x), np.einsum("ij,ij->i", x, n))
(np.einsum("ii->i", x[:, :5]), np.einsum("...j,j->...", x, v), np.einsum("ij,kj,k->j", x, x, v[:5]))
(np.einsum("bij,bjk->bki", x.reshape(5, 2, 3), x.reshape(5, 3, 2)), np.einsum("i,j->ij", i, i))
[f(v, w, m) for f in (np.convolve, np.correlate) for w in (v[:4], x.ravel()) for m in ("same", "full")]
(np.lib.stride_tricks.sliding_window_view(x, (2, 3)).max((2, 3)), np.shape(x), np.ndim(v), np.size(x))
(np.cross(x[:, :3], v[:3]), np.kron(v[:2], x), np.cov(x), np.corrcoef(x), np.polyval([1, 2, 3], x))
(np.allclose(x, x), np.array_equal(n, n + 1), np.nanmax(np.log(x), 0), np.nanmin(x), np.trapezoid(x))
(np.digitize(x, [-1, 0, 1]), np.sinc(x), np.rot90(x), np.dstack([x, n]), np.vecdot(x, v))
(x.max(initial=9), np.min(n, 0, where=x > 0, initial=3), x.sum(where=n > 0), np.mean(x, where=v < 1))
(np.einsum("ij->ji", x), np.einsum("ij->i", x), np.asarray(x), np.ascontiguousarray(x.T), np.diff(x, 0))
(x.sum(np.int64(0)), v.reshape(np.array([2, 3])), np.where(True, v[0], v[1]), x[0, 0, ...], x[:1, :1].squeeze())
[f(x) for f in (np.exp, np.exp2, np.expm1, np.sin, np.cos, np.tan, np.arctan, np.sinh, np.cosh, np.tanh)]
[f(abs(x)) for f in (np.log, np.log2, np.log1p, np.arcsinh)] + [np.arccosh(1 + x * x), abs(x) ** x]
(np.arcsin(x / 9), np.arccos(x / 9), np.arctanh(x / 9), np.arctan2(x, x[0]), np.hypot(x, n), np.fmod(x, 0.3))
(np.histogram(n, 3, weights=abs(n)), np.histogram(x, 2, weights=x), np.linspace(v[0], v[1], 4, False))
(round(x[0, 0]), round(x[0, 1], 1), n.astype(np.uint8) == 300, n.astype(np.uint32) - 9, (n + 10) ** 40)
(np.sum([x[0, 0], x[1, 1]]), np.mean([x, x * 2], 0), np.max([v[0], 2]), x.real)
(np.histogram(x, 4), np.histogram(n, [-3, 0, 9]), np.histogram(v, 3, (-1, 1)), np.linspace(0, x[0], 3))
""".strip().splitlines()  # noqa: E501


def check(device, expression, then=""):
    rng = np.random.default_rng(3)
    x, v = rng.standard_normal((5, 6)), rng.standard_normal(6, np.float32)
    n, i = rng.integers(-9, 10, (5, 6)), np.array([3, -1, 0, 3])
    assert_as_numpy(device, eval(f"lambda x, v, n, i: ({expression}, {then})"), x, v, n, i)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("expression", EXPRESSIONS)
@pytest.mark.parametrize("name", targets.select("cpu", "native", "vulkan"))
def test_an_expression_gives_numpys_result(name, expression):
    check(targets.shared_device(name), expression)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("expression", EXPRESSIONS)
@pytest.mark.parametrize("name", targets.select("cuda"))
def test_an_expression_gives_numpys_result_on_cuda(name, expression):
    check(targets.shared_device(name), expression)


@pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_a_result_follows_a_write_to_its_input_just_where_numpys_is_a_view(expression):
    writes = ", ".join(f"np.negative({name}, out={name})" for name in "xvni")
    check(targets.shared_device("cpu"), expression, then=writes)


def test_the_expressions_reach_every_function():
    text = " ".join(EXPRESSIONS)
    missing = {f.__name__ for f in table.FUNCTIONS if f".{f.__name__}" not in text}
    # Their twins are there, or, for an array of no set values, there is nothing to compare.
    assert missing <= {"amax", "around", "empty_like", "min"}
