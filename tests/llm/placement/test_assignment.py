"""Placement as plain logic, with no device."""

from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trueno.llm.placement.assignment import Block, Demand, Supply, all_on, assign, loads
from trueno.llm.placement.report import holdings


def model(layers, dense, experts=0, state=0, tables=0, head=1, step=0, devices=2):
    blocks = [
        Block(range(n, n + 1), (dense,) * devices, (experts,) * devices, state)
        for n in range(layers)
    ]
    return Demand((tables,) * devices, tuple(blocks), (head,) * devices, step=step)


def total_of(demand):
    return loads(demand, all_on(0, demand))[0].total


@st.composite
def cases(draw):
    devices, size = draw(st.integers(1, 4)), st.integers(1, 100)
    demand = model(
        draw(st.integers(1, 20)),
        dense=draw(size),
        experts=draw(st.just(0) | st.integers(1, 1000)),
        state=draw(st.integers(0, 50)),
        tables=draw(st.integers(0, 300)),
        head=draw(st.integers(1, 300)),
        step=draw(st.integers(0, 30)),
        devices=devices,
    )
    room = st.integers(0, total_of(demand) * 5 // 4)
    on_host = draw(st.frozensets(st.integers(0, devices - 1)))
    capacities = tuple(draw(room) for _ in range(devices))
    host_bytes = draw(room | st.just(10**9))
    return demand, Supply(capacities, draw(st.booleans()), on_host, host_bytes)


@settings(max_examples=400)
@given(cases())
def test_no_device_passes_its_limit_and_what_fits_the_first_is_never_split(case):
    demand, supply = case
    found, total = assign(demand, supply), total_of(demand)
    fits_alone = [
        total <= capacity and (device not in supply.on_host or total <= supply.host_bytes)
        for device, capacity in enumerate(supply.capacities)
    ]
    if fits_alone[0]:
        assert found == all_on(0, demand)
    if found is None:
        assert not any(fits_alone)
        return
    each = loads(demand, found)
    assert all(load.total <= most for load, most in zip(each, supply.capacities, strict=True))
    assert sum(each[device].total for device in supply.on_host) <= supply.host_bytes
    assert sum(load.weights + load.state for load in each) == total - demand.step
    # A step never comes back to a device for its layers.
    assert all(earlier >= later for earlier, later in pairwise(found.dense))


def test_a_dense_model_keeps_its_last_layers_and_its_output_on_the_gpu():
    demand = model(10, dense=90, state=10, tables=50, head=60, step=20)
    found = assign(demand, Supply((500, 10**6), ends_in_cpu=True))
    assert holdings(demand, found, 0) == "layers 6-9, the output"
    assert holdings(demand, found, 1) == "the embedding, layers 0-5"


def test_a_mixture_gives_the_cpu_its_routed_experts_and_its_tables_first():
    demand = model(10, dense=10, experts=200, state=10, tables=50, head=60, step=20)
    found = assign(demand, Supply((900, 10**6), ends_in_cpu=True))
    assert holdings(demand, found, 0) == "layers 0-6 without experts, layers 7-9, the output"
    assert holdings(demand, found, 1) == "the embedding, the experts of layers 0-6"


@pytest.mark.parametrize("ends_in_cpu", [False, True])
def test_two_cards_divide_a_mixture_by_whole_layers(ends_in_cpu):
    demand = model(10, dense=10, experts=200, devices=2 + ends_in_cpu)
    found = assign(demand, Supply((1300, 1300, 10**6)[: 2 + ends_in_cpu], ends_in_cpu))
    assert found.dense == found.experts == (1,) * 4 + (0,) * 6


def test_layers_that_share_a_cache_and_are_too_large_do_not_leave_the_gpu_empty():
    single = model(4, dense=100)
    demand = Demand(
        single.tables, (*single.blocks, Block(range(4, 9), (500,) * 2, (0, 0), 0)), (1, 1)
    )
    assert assign(demand, Supply((350, 10**6), ends_in_cpu=True)).dense == (1, 0, 0, 0, 1)
