from functools import partial

import pytest

import trueno
from tests.support.tools import TINY_SIZES, break_kernel
from trueno.check.cases import all_cases
from trueno.cli import check, tune
from trueno.tune.search import Tuner

ON_WGPU = ("--backend", "wgpu")


@pytest.fixture
def few_cases(monkeypatch):
    cases = [case for case in all_cases() if case.name in ("relu", "softmax")]
    monkeypatch.setattr(check, "all_cases", lambda: cases)


def test_check_reports_where_it_ran(cli, few_cases):
    done = cli("check", *ON_WGPU)
    assert done.status == 0 and "2 of 2 cases passed" in done.out
    with trueno.open_device("wgpu") as device:
        for fact in (trueno.__version__, device.info.name, device.info.driver, "activations=int8"):
            assert fact in done.out


def test_check_fails_and_names_the_case_when_a_kernel_is_broken(cli, few_cases, monkeypatch):
    break_kernel(monkeypatch, "softmax", "exp(", "exp2(")
    done = cli("check", *ON_WGPU)
    assert done.status == 1 and "rows softmax: error" in done.out and "1 of 2" in done.out


def test_tune_stores_its_result_unless_told_not_to(cli, monkeypatch, tmp_path):
    small = partial(Tuner, choices={"inline_tokens": (0,)}, sizes=TINY_SIZES, clock=lambda _: 1.0)
    monkeypatch.setattr(tune, "Tuner", small)
    assert "inline_tokens=0" in cli("tune", "--dry-run", *ON_WGPU).out
    assert not list(tmp_path.rglob("tuning/*"))
    assert cli("tune", *ON_WGPU).out.endswith(f"stored: {next(tmp_path.rglob('tuning/*'))}\n")


def test_numpy_has_nothing_to_tune(cli):
    assert "no tiles to tune" in cli("tune", "--backend", "cpu").err
