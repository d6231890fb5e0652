import json
import os
import shutil
import time
from dataclasses import asdict, replace
from pathlib import Path
from types import SimpleNamespace

import pytest

import trueno
from tests.backends.cuda.plans import as_card
from tests.support import targets
from tests.support.tools import TINY_SIZES, break_kernel
from trueno.batch import forget_plan, plan_of_batch
from trueno.check.cases import all_cases
from trueno.check.random_batch import RandomBatch
from trueno.core.errors import DeviceError, UnsupportedError
from trueno.kernels import tiles
from trueno.kernels.timing import beats
from trueno.runtime.driver import DeviceInfo, Limits
from trueno.runtime.executor import executor_of
from trueno.runtime.program import plan_of
from trueno.tune import search as tune
from trueno.tune.search import Tuner, device_seconds
from trueno.tune.workloads import Sizes, workload_for

#: A choice that no default makes, and that shows in a program as a kernel of its own.
CHOICE = {"inline_tokens": (0,)}


@pytest.fixture(autouse=True)
def own_cache_and_few_cases(tmp_path, monkeypatch):
    monkeypatch.setenv("TRUENO_CACHE", str(tmp_path))
    cases = [case for case in all_cases() if (case.group, case.name) == ("GEMV", "q8_0")]
    monkeypatch.setattr(tune, "all_cases", lambda: cases)


@pytest.fixture
def fresh():
    with trueno.open_device("wgpu") as device:
        yield device


def favouring_the_choice(program):
    return 1 / sum(1 + (launch.kernel.name == "quantize") for launch in plan_of(program).launches)


def tuned(device, clock=favouring_the_choice):
    tuner = Tuner(device, CHOICE, TINY_SIZES, clock)
    return tuner, [trial.verdict for trial in tuner.search()]


def tiles_of_a_new_device():
    with trueno.open_device("wgpu") as device:
        return tiles.tiles_of(device)


def test_a_winner_is_stored_and_later_devices_use_it(fresh):
    tuner, verdicts = tuned(fresh)
    assert verdicts == ["chosen"] and tiles_of_a_new_device() == tiles.default_tiles(fresh)
    tuner.store()
    assert tiles_of_a_new_device() == replace(tiles.default_tiles(fresh), inline_tokens=0)


def test_a_tie_keeps_the_incumbent(fresh):
    tuner, verdicts = tuned(fresh, clock=lambda program: 1.0)
    assert verdicts == ["no faster"] and tuner.tiles == tiles.default_tiles(fresh)


def test_a_gain_within_the_noise_is_no_win():
    assert beats([8.0, 8.1, 8.2, 8.1, 8.0, 8.1, 30], [10, 10.1, 10.2, 10, 10, 10.1, 1])
    assert not beats([7, 8, 9, 10, 11], [8, 9, 10, 11, 12])
    assert not beats([9.9] * 5, [10] * 5)


def test_a_winner_that_computes_the_wrong_thing_is_rejected(fresh, monkeypatch):
    break_kernel(monkeypatch, "quantize", "params.eps", "0.1", NORM=True)
    tuner, verdicts = tuned(fresh)
    assert verdicts == ["wrong"] and tuner.tiles == tiles.default_tiles(fresh)


def test_tiles_that_break_a_format_outside_the_workload_are_not_stored(fresh, monkeypatch):
    tuner, _ = tuned(fresh)
    break_kernel(monkeypatch, "gemv", "fn run(", "fn misnamed(")
    with pytest.raises(DeviceError, match=r"nothing was stored.*GEMV q8_0"):
        tuner.store()
    assert tiles_of_a_new_device() == tiles.default_tiles(fresh)


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: "",
        lambda text: text[:-20],
        lambda text: "[]",
        lambda text: text.replace('"gemm_tokens": ', '"gemm_tokens": 7'),
    ],
)
def test_a_damaged_file_means_the_defaults(fresh, damage):
    path = tiles.store_tiles(fresh, replace(tiles.default_tiles(fresh), inline_tokens=0))
    path.write_text(damage(path.read_text()))
    assert tiles_of_a_new_device() == tiles.default_tiles(fresh)


def test_tiles_do_not_outlive_the_driver(fresh, monkeypatch):
    with monkeypatch.context() as earlier:
        earlier.setattr(executor_of(fresh).driver, "info", replace(fresh.info, driver="older"))
        tiles.store_tiles(fresh, replace(tiles.default_tiles(fresh), inline_tokens=0))
        assert tiles.tiles_of(fresh).inline_tokens == 0
    assert tiles_of_a_new_device() == tiles.default_tiles(fresh)


def test_a_file_of_the_first_release_applies_until_the_device_is_tuned_again(tmp_path):
    class Tuned:
        info = DeviceInfo("wgpu", "Tuned Adapter", is_software=False, driver="1.2.3")
        _executor = SimpleNamespace(limits=Limits(binding_bytes=2**27))

    # Stored by commit e22e8ba, whose kernels' digest is in its name.
    (released,) = (Path(__file__).parent / "released").iterdir()
    (tmp_path / "tuning").mkdir()
    os.utime(shutil.copy(released, tmp_path / "tuning"), (1e9, 1e9))
    chosen = json.loads(released.read_text())["tiles"]
    assert tiles.tiles_of(Tuned()) == tiles.Tiles(**chosen) != tiles.Tiles()
    tiles.store_tiles(Tuned(), tiles.Tiles(gemv_rows=1))
    assert tiles.tiles_of(Tuned()) == tiles.Tiles(gemv_rows=1)


def test_every_default_is_a_choice_or_stored_files_would_be_refused(gpu):
    for defaults in (tiles.Tiles(), tiles.SOFTWARE, tiles.default_tiles(gpu)):
        assert all(value in tiles.CHOICES[name] for name, value in asdict(defaults).items())


#: The architecture on which each has an effect. Two stages matter only where three leave no room.
OF_CUDA = {"gemm_stages": 86, "tensor_cores": 75, "dependent_launch": 90}


@pytest.fixture
def affected(request, parameter):
    if parameter not in OF_CUDA:
        yield request.getfixturevalue("fresh")
        return
    with targets.open_target("cuda") as device, as_card(device, OF_CUDA[parameter]):
        yield device


@pytest.mark.parametrize("parameter", tiles.CHOICES)
def test_each_parameter_is_timed_on_work_that_it_changes(affected, monkeypatch, parameter):
    recorded = []
    batch = RandomBatch(affected)
    monkeypatch.setattr(executor_of(affected).driver, "compile", lambda kernel: None)
    monkeypatch.setattr(
        executor_of(affected).driver, "record", lambda launches, _: recorded.append(launches)
    )
    outputs = workload_for(parameter).build(batch, Sizes(vocabulary=1024, layers=1))
    for value in (min(tiles.CHOICES[parameter]), max(tiles.CHOICES[parameter])):
        forget_plan(batch)
        with tiles.tiled(affected, tiles.Tiles(**{parameter: value})):
            batch.execute_sync(outputs)
    least, most = ([(x.kernel, x.grid) for x in launches] for launches in recorded[-2:])
    assert least != most


def test_the_clock_is_the_devices_own_and_the_hosts_without_timestamps(fresh, monkeypatch):
    batch = RandomBatch(fresh)
    batch.execute_sync([batch.relu(batch.normal(4096))])
    monkeypatch.setattr(executor_of(fresh).driver, "time", lambda recording: [1234.5])
    assert device_seconds(trueno.Program(plan_of_batch(batch))) == 1234.5

    def refuse(recording):
        raise UnsupportedError("no timestamps")

    monkeypatch.setattr(executor_of(fresh).driver, "time", refuse)
    start = time.perf_counter()
    assert 0 < device_seconds(trueno.Program(plan_of_batch(batch))) <= time.perf_counter() - start
