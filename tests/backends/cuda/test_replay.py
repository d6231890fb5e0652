import gc
import threading
from contextlib import suppress

import numpy as np
import pytest

import trueno
import trueno.llm
from tests.support import targets
from trueno.bench.models import lone_step
from trueno.llm.synthetic import ModelShape, write_random_model
from trueno.runtime.buffer import memory_of
from trueno.runtime.executor import executor_of
from trueno.runtime.program import plan_of

CREATING = ("Malloc", "Alloc", "Free", "Create", "Capture", "Instantiate", "Module")


def creations(counted):
    return [name for name in counted.calls if any(word in name for word in CREATING)]


def chain(device, size=1000):
    """Three launches with two temporaries, for x -> 2 * (2 * x + 1) when x is positive."""
    g = trueno.ComputeGraph()
    # A chain ends at each reduction, here of one value.
    doubled = (g.input("x", size)[:, None] * 2).sum(1)
    g.output("y", 2 * (doubled[:, None] + 1).sum(1).relu())
    return device.compile(g)


@pytest.mark.simulator
@pytest.mark.parametrize(("target", "graphs", "kernels"), [("cuda", 1, 0), ("cuda-direct", 0, 3)])
def test_a_warm_run_is_its_copies_and_one_graph_launch(simulator, target, graphs, kernels):
    device = targets.shared_device(target)
    program, x = chain(device), np.arange(1000)
    program.run_sync({"x": x})
    gc.collect()
    before = device.stats
    with simulator.count() as counted:
        assert np.array_equal(program.run_sync({"x": x + 1}).outputs["y"], 4 * x + 6)
    assert (counted.calls["cudaGraphLaunch"], counted.calls["cuLaunchKernel"]) == (graphs, kernels)
    assert counted.calls["cudaMemcpyAsync"] == 2
    assert creations(counted) == []
    assert len(counted.launches) == device.stats.launches - before.launches == 3
    assert device.stats.submits - before.submits == graphs


@pytest.mark.simulator
def test_outputs_that_stay_on_the_device_reuse_their_memory(simulator):
    with targets.open_target("cuda") as device:
        program, x = chain(device), device.upload(np.ones(1000))
        program.run_sync({"x": x}, on_device=True)
        with simulator.count() as counted:
            for _ in range(5):
                assert program.run_sync({"x": x}, on_device=True).outputs["y"].read_sync()[0] == 6
        assert counted.calls["cudaMalloc"] <= 1
        assert not counted.calls["cudaFree"]


@pytest.mark.parametrize("size", [1000, 400_000])
def test_runs_in_flight_keep_their_own_inputs_and_results(cuda, size):
    """At the larger size, the staging of the inputs wraps around."""
    program, call = chain(cuda, size), executor_of(cuda).worker.call
    waits = [
        call(plan_of(program).start, {"x": np.full(size, n, np.float32)}, ["y"]) for n in range(5)
    ]
    for n in (1, 0, 4, 2, 3):
        assert (call(waits[n]).outputs["y"] == 4 * n + 2).all()


def test_allocating_between_capture_and_replay_leaves_the_new_arrays_alone(cuda, cupy):
    program = chain(cuda)
    program.run_sync({"x": np.zeros(1000)})
    gc.collect()
    sevens = np.full(1000, 7, np.float32)
    ours, theirs = [cuda.upload(sevens) for _ in range(8)], [cupy.array(sevens) for _ in range(8)]
    assert (program.run_sync({"x": np.ones(1000)}).outputs["y"] == 6).all()
    assert all((x.read_sync() == 7).all() for x in ours)
    assert all((x.get() == 7).all() for x in theirs)


@pytest.fixture
def interrupt_captures(cupy, monkeypatch):
    """The result has another thread synchronize the device during each of the next n captures."""
    from trueno.backends.cuda.recording import Recording

    launch, left = Recording.launch, []

    def synchronize():
        with suppress(cupy.cuda.runtime.CUDARuntimeError):
            cupy.cuda.runtime.deviceSynchronize()

    def interrupted(recording, stream):
        if left and stream.is_capturing():
            left.pop()
            intruder = threading.Thread(target=synchronize)
            intruder.start()
            intruder.join()
        launch(recording, stream)

    monkeypatch.setattr(Recording, "launch", interrupted)
    return lambda count: left.extend(range(count))


@pytest.mark.simulator
def test_a_capture_that_another_thread_ends_is_tried_again(simulator, cuda, interrupt_captures):
    interrupt_captures(2)
    with simulator.count() as counted:
        assert (chain(cuda).run_sync({"x": np.ones(1000)}).outputs["y"] == 6).all()
    assert (counted.calls["cudaDeviceSynchronize"], counted.calls["cudaGraphLaunch"]) == (2, 1)


def test_a_program_that_can_never_be_captured_still_runs(cuda, interrupt_captures):
    interrupt_captures(100)
    with pytest.warns(RuntimeWarning, match="another thread synchronizes"):
        program = chain(cuda)
    assert (program.run_sync({"x": np.ones(1000)}).outputs["y"] == 6).all()


def test_a_program_may_be_dropped_while_it_runs(cuda):
    program, driver = chain(cuda), executor_of(cuda).driver

    def start():
        executor_of(cuda).fill(plan_of(program).inputs["x"], np.ones(1000, np.float32))
        reads = [(memory_of(plan_of(program).outputs["y"]).handle, 4000)]
        return driver.submit(plan_of(program).recordings[0].value, reads=reads)

    wait = executor_of(cuda).worker.call(start)
    program = None
    gc.collect()
    others = [cuda.upload(np.full(1000, 7)) for _ in range(8)]
    assert (executor_of(cuda).worker.call(wait)[0].view(np.float32) == 6).all()
    assert all((x.read_sync() == 7).all() for x in others)


def test_a_large_buffer_goes_there_and_back(cuda, rng):
    x = rng.integers(-(2**31), 2**31, 9_000_001, np.int32)
    assert np.array_equal(cuda.upload(x, "i32").read_sync(), x)


def test_the_profile_times_each_of_many_launches(cuda):
    g = trueno.ComputeGraph()
    x = g.input("x", 8)
    for _ in range(70):
        x = g.softmax(x)
    g.output("y", x)
    seconds = [launch.seconds for launch in cuda.compile(g).profile(repeats=1).launches]
    assert len(seconds) == 70
    assert min(seconds) > 0


@pytest.fixture(scope="module")
def model_file(tmp_path_factory):
    shape = ModelShape("qwen2", 2, 512, 1024, 4, 2, 128, 512, 4096)
    return write_random_model(tmp_path_factory.mktemp("cuda") / "model.gguf", shape)


@pytest.mark.simulator
def test_a_decode_step_is_one_graph_launch_however_long_the_context(simulator, cuda, model_file):
    with trueno.llm.load(model_file, cuda, context=2048) as model:
        model.generate_sync([1], max_tokens=3, ignore_eos=True)
        gc.collect()
        for position in (3, 16, 129, 1025, 2047):
            with simulator.count() as counted:
                lone_step(model, position, 1)()
            assert (counted.calls["cudaGraphLaunch"], counted.calls["cuLaunchKernel"]) == (1, 0)
            assert creations(counted) == []
            assert len(counted.launches) == 2 * 6 + 4

        # Through the scheduler, each step is queued before the one before it is read.
        with simulator.count() as counted:
            model.generate_sync([1], max_tokens=20, ignore_eos=True)
        assert (counted.calls["cudaGraphLaunch"], counted.calls["cuLaunchKernel"]) == (20, 0)
        assert creations(counted) == []


@pytest.mark.simulator
def test_a_decode_step_requests_its_weights_once(simulator, cuda, model_file, record_property):
    with trueno.llm.load(model_file, cuda, context=2048) as model:
        runner = model._engine.runner
        with simulator.count(memory=True) as counted:
            lone_step(model, 0, 1)()
        # Every block reads a norm's gains with its activations, and they stay in L2 like those.
        used = [w for name, w in runner.weights.items() if len(w.shape) == 2 and "embd" not in name]
        requested = sum(counted.bytes_read(memory_of(w).handle.address) for w in used)
        ratio = requested / sum(w.nbytes for w in used)
        record_property("ratio", ratio)
        assert 1 <= ratio <= 1.1
