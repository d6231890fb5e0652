"""One graph whose buffers lie on several devices gives what it gives on one."""

import threading
from collections import defaultdict
from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import trueno
from trueno.runtime.carried import Carried
from trueno.runtime.executor import executor_of
from trueno.runtime.memory import ScratchPool
from trueno.runtime.split import SplitPlan, Visit

WIDTH = 32


@pytest.fixture(scope="module")
def cpus():
    devices = [trueno.open_device("cpu", adapter="NumPy") for _ in range(3)]
    yield devices
    for device in devices:
        device.close()


def split(g, first, **options):
    return executor_of(first).worker.call(
        lambda: SplitPlan(g, first, defaultdict(ScratchPool), **options)
    )


def run(plan, first, feeds, **options):
    worker = executor_of(first).worker
    return worker.call(lambda: plan.start(feeds, plan.outputs, **options)()).outputs


def residual_layers(g, x, weights):
    for weight in weights:
        x = x + g.tanh(g.mul_mat(x, g.constant(weight)))
    return x


def expected_of(x, weights):
    for weight in weights:
        x = x + np.tanh(x @ weight.T.astype(np.float64))
    return x


@settings(max_examples=40)
@given(st.data())
def test_a_random_graph_over_three_devices_gives_numpys_results(cpus, data):
    rng = np.random.default_rng(0)
    g, given_x = trueno.ComputeGraph(), rng.standard_normal((3, 4)).astype(np.float32)
    values = [(g.input("x", (3, 4)), given_x)]
    for _ in range(data.draw(st.integers(1, 14))):
        (a, known_a), (b, known_b) = (data.draw(st.sampled_from(values)) for _ in "ab")
        weight = rng.standard_normal((4, 4)).astype(np.float32) / 2
        on_device = g.constant(data.draw(st.sampled_from(cpus)).upload(weight))
        kind = data.draw(st.sampled_from(["product", "sum", "view", "sort", "leaf", "constant"]))
        if kind == "product":
            values.append((g.mul_mat(a, on_device), known_a @ weight.T))
        elif kind == "sum":
            values.append((a + b, known_a + known_b))
        elif kind == "view":
            values.append((a.reshape(12).reshape(3, 4), known_a))
        elif kind == "sort":
            values.append((np.sort(a, axis=-1), np.sort(known_a)))
        elif kind == "leaf":
            other = g.constant(cpus[0].upload(weight))
            values.append(((on_device + other)[:3], 2 * weight[:3]))
        else:
            values.append((a * g.constant(weight[:3]), known_a * weight[:3]))
    chosen = [*data.draw(st.lists(st.sampled_from(values), max_size=3)), values[-1]]
    for number, (handle, _) in enumerate(chosen):
        g.output(str(number), handle)
    plan = split(g, cpus[0])
    for _ in range(2):
        found = run(plan, cpus[0], {"x": given_x})
        for number, (_, known) in enumerate(chosen):
            np.testing.assert_allclose(found[str(number)], known, rtol=1e-4, atol=1e-4)


def test_only_the_residual_crosses_and_each_part_is_one_submit(gpu, cpus, normal):
    cpu, x, weights = cpus[0], normal(2, WIDTH), [normal(WIDTH, WIDTH) / 6 for _ in range(4)]
    g = trueno.ComputeGraph()
    places = [cpu, cpu, gpu, gpu]
    buffers = [device.upload(weight) for device, weight in zip(places, weights, strict=True)]
    g.output("y", residual_layers(g, g.input("x", x.shape), buffers))
    plan = split(g, gpu)
    before = gpu.stats, cpu.stats
    np.testing.assert_allclose(run(plan, gpu, {"x": x})["y"], expected_of(x, weights), atol=1e-4)
    assert plan.crossings == 1
    for device, then in zip((gpu, cpu), before, strict=True):
        assert device.stats.submits - then.submits == 1
        assert device.stats.bytes_uploaded - then.bytes_uploaded == x.nbytes


def test_visiting_weights_share_the_memory_of_one_turn(gpu, cpus, normal):
    cpu, x, weights = cpus[0], normal(2, 128), [normal(128, 128) / 12 for _ in range(6)]
    g, buffers = trueno.ComputeGraph(), [cpu.upload(weight) for weight in weights]
    g.output("y", residual_layers(g, g.input("x", x.shape), buffers))
    fills = [partial(executor_of(gpu).fill, data=weight) for weight in weights]
    visits = {buffer: Visit(gpu, turn, fills[turn]) for turn, buffer in enumerate(buffers)}
    in_use, launches = gpu.stats.bytes_in_use, cpu.stats.launches
    plan = split(g, gpu, visits=visits)
    np.testing.assert_allclose(run(plan, gpu, {"x": x})["y"], expected_of(x, weights), atol=1e-3)
    assert (plan.crossings, cpu.stats.launches) == (0, launches)
    assert gpu.stats.bytes_in_use - in_use < 2.5 * weights[0].nbytes


def test_rows_of_a_buffer_are_carried_into_an_input_on_another_device(cpus):
    first, second, _ = cpus
    g = trueno.ComputeGraph()
    g.output("y", g.input("x", 3) + g.constant(second.upload([10, 20, 30])))
    carried = {"x": Carried(first.upload([7, 8]), [(1, 0), (0, 2)])}
    found = run(split(g, first), first, {"x": np.float32([1, 2, 3])}, carried=carried)
    assert found["y"].tolist() == [18, 22, 37]


def test_two_graphs_that_use_two_devices_in_opposite_orders_do_not_wait_for_each_other(
    cpus, normal
):
    x, weights, finished = normal(2, WIDTH), [normal(WIDTH, WIDTH) / 6 for _ in range(2)], []

    def repeat(first, second):
        g, buffers = trueno.ComputeGraph(), [second.upload(weights[0]), first.upload(weights[1])]
        g.output("y", residual_layers(g, g.input("x", x.shape), buffers))
        plan = split(g, first)
        finished.append([run(plan, first, {"x": x})["y"] for _ in range(100)])

    orders = cpus[:2], cpus[1::-1]
    threads = [threading.Thread(target=repeat, args=order, daemon=True) for order in orders]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(120)
    assert len(finished) == 2
    assert np.allclose(finished, expected_of(x, weights), atol=1e-4)
