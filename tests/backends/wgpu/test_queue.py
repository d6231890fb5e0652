"""Runs overlap, stay short of a driver's watchdog, and fail aloud if it strikes."""

import threading
import time

import numpy as np
import pytest

import trueno
from tests.support import targets
from trueno.backends.wgpu import queue
from trueno.core.errors import DeviceError
from trueno.runtime.executor import executor_of
from trueno.runtime.program import plan_of

pytestmark = pytest.mark.skipif(not targets.select("vulkan"), reason="needs a wgpu adapter")


@pytest.fixture
def device():
    with targets.open_target("vulkan") as opened:
        yield opened


def softmaxes(device, count):
    g = trueno.ComputeGraph()
    x = g.input("x", (4, 64))
    for _ in range(count):
        x = g.softmax(x)
    g.output("y", x)
    return device.compile(g)


def slow_product(device, normal):
    g = trueno.ComputeGraph()
    x, w = g.input("x", (256, 256)), g.constant(normal(256, 256) / 16)
    for _ in range(8 if device.info.is_software else 2000):
        x = g.matmul(x, w)
    g.output("y", x)
    return device.compile(g)


def test_a_run_is_collected_while_the_next_is_still_running(device, normal):
    """A poll for the whole queue would wait for both, and block the third submit meanwhile."""
    slow, quick = plan_of(slow_product(device, normal)), plan_of(softmaxes(device, 1))
    slow_feeds, quick_feeds = {"x": normal(256, 256)}, {"x": normal(4, 64)}
    poller = executor_of(device).driver._device._poller
    whole_queue_polls = poller._token_count

    def seconds_of_each_wait():
        waits = [quick.start(quick_feeds, ["y"]), slow.start(slow_feeds, ["y"])]
        seconds = []
        for wait in waits:
            started = time.perf_counter()
            wait()
            seconds.append(time.perf_counter() - started)
        return seconds

    rounds = [executor_of(device).worker.call(seconds_of_each_wait) for _ in range(3)]
    assert any(first < second for first, second in rounds), rounds
    assert poller._token_count == whole_queue_polls


def test_a_long_run_is_cut_by_its_measured_time_and_joined_again(device, normal, monkeypatch):
    program, feeds = softmaxes(device, 12), {"x": normal(4, 64)}
    expected = program.run_sync(feeds).outputs["y"]
    clock, passes, encode = [time.perf_counter() + 1000], [], queue.encode_pass
    read = queue._read

    def counted(compute_pass, dispatches):
        passes.append(len(dispatches) - 1)
        encode(compute_pass, dispatches)

    def run_that_takes(seconds):
        def slowly(*arguments):
            clock[0] += seconds
            return read(*arguments)

        passes.clear()
        monkeypatch.setattr(queue, "_read", slowly)
        assert np.array_equal(program.run_sync(feeds).outputs["y"], expected)
        return list(passes)

    monkeypatch.setattr(queue, "time", type("Clock", (), {"perf_counter": lambda: clock[0]}))
    monkeypatch.setattr(queue, "encode_pass", counted)
    executor_of(device).driver.queue.watchdog = queue.ON_A_GPU
    run_that_takes(0.35)
    assert run_that_takes(60) == [3, 3, 3, 3]
    assert run_that_takes(0.02) == [1] * 12
    assert run_that_takes(0.02) == [12]


def test_killed_work_is_an_error_though_the_driver_reports_success(device, normal, monkeypatch):
    plan, feeds = plan_of(softmaxes(device, 4)), {"x": normal(4, 64)}
    call, encode = executor_of(device).worker.call, queue.encode_pass
    expected = call(call(plan.start, feeds, ["y"])).outputs["y"]
    with monkeypatch.context() as patch:
        patch.setattr(queue, "encode_pass", lambda its, dispatches: encode(its, dispatches[:2]))
        killed = call(plan.start, feeds, ["y"])
    behind_it = call(plan.start, feeds, ["y"])
    for wait in (killed, behind_it):
        with pytest.raises(DeviceError, match="killed a run before its end"):
            call(wait)
    assert np.array_equal(call(call(plan.start, feeds, ["y"])).outputs["y"], expected)


def test_a_wait_that_never_ends_is_an_error_and_the_device_closes(device, normal, monkeypatch):
    program, never = softmaxes(device, 1), threading.Event()
    monkeypatch.setattr(queue, "_read", lambda *_: never.wait())
    executor_of(device).driver.queue.watchdog = queue.Watchdog(0.1, patience_seconds=0.05)
    try:
        for use in (lambda: program.run_sync({"x": normal(4, 64)}), lambda: device.upload([1.0])):
            with pytest.raises(DeviceError, match=r"has stopped answering.*open a device again"):
                use()
        device.close()
    finally:
        never.set()
