"""Views, assignments, and what a function reads besides its arguments, act as in NumPy."""

import itertools
import random
from collections import deque
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest

import trueno
from tests.support import targets
from tests.tracing.support import assert_as_numpy

SETTINGS = {"rate": 1.0}
GENERATOR = np.random.default_rng(1)


@pytest.fixture
def cpu():
    return targets.shared_device("cpu")


def counts_by_two_indices(x, i):
    x[i[0]][i[1]] += 1
    own = np.zeros((3, 3))
    row = own[i[0]]
    own[:] = 2
    own[i[1]][i[0]] += x[0, 0]
    return own, row


def an_index_with_no_axes_copies(x, i):
    x[i[0, ...]][0] = 9


def writes_a_diagonal(x, i):
    np.einsum("ii->i", x)[:] = 7
    np.einsum("ij->ji", x)[0, 1] = 8


def adds_to_an_array_with_no_axes(x, i):
    corner, total = x[0, 0, ...], np.zeros(())
    same = total
    corner += 1
    total += x.sum()
    return same


def writes_through_ravel(x, i):
    x.ravel()[1] = 9
    x.T.reshape(-1)[2] = 8
    own = np.zeros((2, 3), order="F")
    own += x[0]
    own.ravel()[0] = 5
    return own


def writes_through_ravel_of_results(x, i):
    y = x.T
    results = [y + 1, y + x, y @ x, np.where(y > 0, y, 0), y.astype("f4"), np.zeros_like(y)]
    results += [
        y.copy("A"),
        np.copy(y),
        np.array(x, order="F"),
        y.dot(x),
        y.take(i, 0),
        y.repeat(2, 0),
    ]
    for result in results:
        result.ravel()[1] = 9
    return results


def converts_without_a_copy(x, i):
    np.asarray(x)[0, 0] = 1
    np.array(x)[0, 1] = 2
    np.ascontiguousarray(x)[0, 2] = 3
    x.astype(x.dtype, copy=False)[1, 0] = 4
    x.T.copy().ravel()[0] = 5


def asks_what_things_are(x, i):
    made = np.ndarray(4)
    made[:] = x[0, 0]
    kinds = np.ndarray, float, np.floating, np.integer
    things = x, x.sum(), i[0], x[0, 0, ...]
    answers = [[np.isscalar(y), *(isinstance(y, kind) for kind in kinds)] for y in things]
    return made, answers, x.nbytes


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize(
    "function",
    [
        counts_by_two_indices,
        an_index_with_no_axes_copies,
        writes_a_diagonal,
        adds_to_an_array_with_no_axes,
        writes_through_ravel,
        writes_through_ravel_of_results,
        converts_without_a_copy,
        asks_what_things_are,
    ],
)
def test_a_write_reaches_what_it_reaches_in_numpy(cpu, rng, function, order):
    assert_as_numpy(cpu, function, np.asarray(rng.random((3, 3)), order=order), np.array([2, 1]))


def test_one_function_takes_both_orders_and_an_argument_with_no_axes(cpu):
    def bump(x, count):
        x.ravel()[0] = 9
        count += 1

    jitted = trueno.jit(bump, device=cpu)
    for order in "CFC":
        assert_as_numpy(cpu, bump, np.zeros((2, 2), order=order), np.array(3), jitted=jitted)


def test_where_strides_are_unknown_a_write_is_refused_only_if_it_could_show(cpu):
    def flat(x, returns_both):
        turned = np.sort(x.T)
        values = turned.ravel()
        values[0] = 9
        return values, turned * 2 if returns_both else None

    assert_as_numpy(cpu, flat, np.ones((2, 3)), False)
    with pytest.raises(trueno.TruenoError, match=r"in flat: .* may share memory"):
        trueno.jit(flat, device=cpu)(np.ones((2, 3)), True)


def test_an_argument_that_is_written_may_overlap_nothing_that_is_read(cpu):
    table = np.ones(3)
    function = trueno.jit(lambda x, y: (x.fill(2), y + table), device=cpu)
    other = np.ones(3)
    for arguments in ((other, other[::-1]), (table, other)):
        with pytest.raises(trueno.TruenoError, match="overlaps"):
            function(*arguments)


def test_a_float_in_a_global_dict_is_followed(cpu, monkeypatch):
    monkeypatch.setitem(SETTINGS, "rate", 1.0)
    function = trueno.jit(lambda x: x * SETTINGS["rate"], device=cpu)
    for _ in range(6):
        assert function(np.ones(1)) == SETTINGS["rate"]
        SETTINGS["rate"] /= 2
        SETTINGS["rate"] /= 2


@dataclass(slots=True, eq=False)
class Layer:
    weights: np.ndarray

    def __call__(self, x):
        return x * self.weights


def test_attributes_and_containers_are_followed_and_others_cause_no_trace(cpu):
    traces = []

    class Model:
        gain = 1

        def __init__(self):
            self.layers, self.recent = [Layer(np.ones(1))], deque([1.0])
            self.options, self.steps = SimpleNamespace(shift=0), 0

        def shifted(self, x):
            return x + self.options.shift

        @trueno.jit(device=cpu)
        def forward(self, x):
            traces.append(1)
            return self.shifted(self.layers[-1](x)) * self.gain * self.recent[-1]

    model, x = Model(), np.ones(1)
    changes = [
        lambda: None,
        lambda: setattr(model.layers[0], "weights", np.full(1, 2.0)),
        lambda: model.layers[0].weights.fill(3),
        lambda: model.layers.append(Layer(np.full(1, 5.0))),
        lambda: setattr(model.options, "shift", 1),
        lambda: setattr(Model, "gain", 7),
        lambda: model.recent.append(0.5),
    ]
    for change in changes:
        change()
        found = model.forward(x)
        model.steps += 1
        assert found == model.forward(x) == Model.forward.traced_function(model, x)
    assert len(traces) == 2 * len(changes)


def test_generators_give_new_numbers_in_each_call(cpu):
    holder, counter = SimpleNamespace(rng=np.random.RandomState(0)), itertools.count()
    calls = np.zeros(2)

    def counts_its_calls(x, g):
        calls[:] += 1
        return x + calls

    for function in (
        lambda x, g: x + g.random(2),
        lambda x, g: x + GENERATOR.random(2),
        lambda x, g: x + holder.rng.rand(2),
        lambda x, g: x + random.random(),
        lambda x, g: x + next(counter),
        counts_its_calls,
    ):
        jitted, g = trueno.jit(function, device=cpu), np.random.default_rng(0)
        assert len({jitted(np.zeros(2), g)[0] for _ in range(3)}) == 3
    jitted, g = trueno.jit(lambda x, g: x + g.random(2), device=cpu), np.random.default_rng(5)
    found = [jitted(np.zeros(2), g) for _ in range(2)]
    assert np.array_equal(found, np.random.default_rng(5).random((2, 2)))
