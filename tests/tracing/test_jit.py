import asyncio
import math
from collections import namedtuple

import numpy as np
import pytest
from numpy import zeros

import trueno
from tests.support import targets
from tests.tracing.support import assert_as_numpy
from trueno.tracing import trace
from trueno.tracing.jit import KEPT_TRACES

TABLE = np.linspace(0, 1, 11) ** 2
STATE = np.zeros(3)
Pair = namedtuple("Pair", "low high")


@pytest.fixture
def cpu():
    return targets.shared_device("cpu")


def heat(u, steps):
    u = np.array(u, dtype=np.float32)
    for _ in range(steps):
        around = u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]
        u[1:-1, 1:-1] += 0.2 * (around - 4 * u[1:-1, 1:-1])
    return u


def k_means_step(points, centres):
    labels = ((points[:, None] - centres) ** 2).sum(-1).argmin(1)
    sums = np.zeros(centres.shape)
    np.add.at(sums, labels, points)
    by_counts = sums / np.bincount(labels, minlength=len(centres))[:, None]
    by_masks = np.array([points[labels == k].mean(axis=0) for k in range(len(centres))])
    return labels, by_counts, by_masks


def nearest(queries, points, k):
    d = (queries**2).sum(1)[:, None] - 2 * queries @ points.T + (points**2).sum(1)
    return np.argsort(d, axis=1)[:, :k]


@pytest.mark.parametrize("name", ["heat", "k_means_step", "nearest"])
def test_everyday_code_runs_unchanged_and_replays_as_one_submit(device, rng, name):
    def arguments():
        points = rng.standard_normal((300, 3))
        rest = {"heat": [3], "k_means_step": [points[:3].copy()], "nearest": [points[:70] / 2, 5]}
        return points, *rest[name]

    assert_as_numpy(device, globals()[name], *arguments())
    function = trueno.jit(globals()[name], device=device)
    function(*arguments())
    before, fresh = device.stats, arguments()
    np.testing.assert_allclose(function(*fresh)[-1], globals()[name](*fresh)[-1], 1e-4, 1e-5)
    assert device.stats.compilations == before.compilations
    assert device.stats.submits - before.submits == 1


def test_a_step_of_a_stencil_is_one_launch(gpu, normal):
    function, before = trueno.jit(heat, device=gpu), gpu.stats.launches
    function(normal(40, 40), 5)
    assert gpu.stats.launches - before <= 5


def assigns_through_views(x, i):
    row, turned, flat = x[1], x.T, x.reshape(-1)
    row += 1
    turned[::-2, 0] = row[:3]
    flat[-1] = x.sum()
    x.T.reshape(-1)[0] = 99  # That reshape copies.
    np.split(x, 2, axis=1)[1][2] *= 2
    return row, flat


def assigns_by_indices_and_masks(x, i):
    y = x.copy()
    y[i] = np.arange(6)
    y[i[:2], [0, 5]] += 10
    y[:, i[1]] = -1
    y[y < 0] = -y[y < 0] * 2
    x[x[:, 0] > 0] = 0
    x[x > 1] /= 4
    np.maximum.at(y, (i, i), 7.5)
    np.fill_diagonal(y, x[:, 0])
    np.put_along_axis(y, x.argmin(1)[:, None], 3, axis=1)
    np.copyto(y, x, where=x < -1)
    return y, x[x < 0].sum(), x[x[:, 1] < 9].max(axis=0), x[x < 0].std()


def fills_arrays_of_its_own(x, i):
    out, counts = zeros((2, 6)), np.zeros(6, np.uint8)
    first = out[0]
    out[1] = 5
    first[:] = x[0]
    out += x[:2]
    counts[i] += 200
    counts += 100
    total = 0
    for row in x:
        total += row.sum()
    np.multiply(out, 2, out=out, where=out > 0)
    return {"first": first, "rest": [counts, Pair(total, np.ones(2))], "text": "kept"}


def lookup(i):
    return TABLE[i]


def reads_constants(x, i, offsets=TABLE[:6]):
    assert isinstance(x, np.ndarray) and x.dtype == np.float64 and int(np.arange(4).sum()) == 6
    scalar = alias = x.sum()
    scalar += 1
    return lookup(i), np.eye(6)[i] + offsets, np.asarray(x, np.float32), alias, scalar


@pytest.mark.parametrize(
    "function",
    [assigns_through_views, assigns_by_indices_and_masks, fills_arrays_of_its_own, reads_constants],
)
@pytest.mark.parametrize("name", targets.select("cpu", "native", "vulkan"))
def test_assignments_and_constants_act_as_in_numpy(name, rng, function):
    x, i = rng.standard_normal((5, 6)), np.array([3, -1, 0, 3])
    assert_as_numpy(targets.shared_device(name), function, x, i)


async def test_a_buffer_is_not_uploaded_again(device, normal):
    queries, points = normal(4, 8), normal(500, 8)
    function, kept = trueno.jit(nearest), device.upload(points)
    await function.run(queries, kept, 5)
    before = device.stats.bytes_uploaded
    results = await asyncio.gather(*(function.run(q, kept, k=5) for q in (queries, -queries)))
    assert device.stats.bytes_uploaded - before < points.nbytes / 10
    assert np.array_equal(results, [nearest(q, points, 5) for q in (queries, -queries)])


def test_it_traces_once_for_each_signature_and_keeps_a_bounded_number(cpu):
    traces = 0

    @trueno.jit(device=cpu)
    def first(x, count):
        nonlocal traces
        traces += 1
        return x[: int(count)] * count

    x = np.arange(3 * KEPT_TRACES)
    dtypes = [first(x, count).dtype for count in (1, 1.0, 1, 1.0)]
    assert (dtypes, traces) == ([np.int64, np.float64] * 2, 2)
    for count in (*range(2, 3 * KEPT_TRACES), 3 * KEPT_TRACES - KEPT_TRACES):
        first(x, count)
    assert traces == 3 * KEPT_TRACES
    first(x, 1)
    assert traces == 3 * KEPT_TRACES + 1


def test_a_constant_that_has_changed_is_traced_again(cpu):
    offset, table = 1, np.zeros(3)
    function = trueno.jit(lambda i: table[i] + offset, device=cpu)
    assert function(np.array([2])) == 1
    offset = 5
    assert function(np.array([2])) == 5
    table[2] = 10
    assert function(np.array([2])) == 15


def test_methods_and_functions_that_are_jitted_already(cpu):
    inner = trueno.jit(lambda i: TABLE[i])

    class Model:
        @trueno.jit(device=cpu)
        def forward(self, i):
            return inner(i) + 1

    np.testing.assert_allclose(Model().forward(np.array([5, 10])), [1.25, 2])
    np.testing.assert_allclose(Model().forward.run_sync(np.array([5])), [1.25])
    np.testing.assert_allclose(trueno.jit(lookup, device=cpu).run_sync(np.array([5])), [0.25])


def writes_a_global(x):
    TABLE[:3] = x


def carries_a_result_to_the_next_call(x):
    global STATE; STATE = STATE + x  # noqa: E702 # fmt: skip


def writes_beside_an_unknown_view(x):
    return [own := np.zeros(3), alias := own.view(), np.add(x, 1, out=own), alias + 1]


REFUSED = {
    "branches on a value": lambda x: x if x.sum() > 0 else -x,
    "np.unique has no op": lambda x: np.unique(x),
    "np.linalg.inv has no op|np.inv has no op": lambda x: np.linalg.inv(x[None] * x[:, None]),
    "np.nextafter has no op": lambda x: np.nextafter(x, 1),
    "math module": lambda x: math.sqrt(x[0]),
    r"\.item has no op": lambda x: x.max().item(),
    "a size, a slice": lambda x: x[: x.argmax()],
    "np.quantile on a device takes": lambda x: np.quantile(x, 0.5, method="lower"),
    "length that is not known": lambda x: np.sort(x[x > 0]),
    "every replay the same numbers": lambda x: x + np.random.rand(3),
    "the global TABLE": writes_a_global,
    "cannot put float64 into an array of int64": lambda x: np.arange(3).__iadd__(x),
    "expected real numbers": lambda x: x * 1j,
    r"an assignment to \.shape": lambda x: setattr(x, "shape", (3, 1)),
    r"\.strides has no op": lambda x: x.strides,
    "np.subtract.at has no op": lambda x: np.subtract.at(x, [0], 1),
    "np.add.reduceat has no op": lambda x: np.add.reduceat(x, [0, 1]),
    "read-only": lambda x: np.broadcast_to(x, (2, 3)).fill(0),
    "keeps a result in 'STATE'": carries_a_result_to_the_next_call,
    "may share memory": writes_beside_an_unknown_view,
}


def test_a_loop_that_unrolls_without_end_is_refused_once(cpu, monkeypatch):
    monkeypatch.setattr(trace, "MOST_OPS", 100)
    starts = []

    def endless(x, rate):
        starts.append(1)
        while True:
            x = x * rate

    with pytest.raises(trueno.TruenoError, match="in endless: the function unrolls to more than"):
        trueno.jit(endless, device=cpu)(np.ones(1), 0.5)
    assert starts == [1]


@pytest.mark.parametrize("message", REFUSED)
def test_what_cannot_run_is_refused_at_the_users_line(cpu, message):
    code = REFUSED[message].__code__
    line = code.co_firstlineno + (code.co_name != "<lambda>")
    with pytest.raises(trueno.TruenoError, match=rf"test_jit.py:{line}, in .*({message})"):
        trueno.jit(REFUSED[message], device=cpu)(np.ones(3))
