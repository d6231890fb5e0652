"""The pytest plugin of scripts/gpu-check, for machines that have pytest and little else.

It runs coroutine tests, skips what needs a missing test-only package, and appends each outcome to
the file TRUENO_TEST_OUTCOMES at once, so that a run which is stopped still has its results.
"""

import asyncio
import inspect
import json
import os
import re
import sys
from unittest.mock import MagicMock

import pytest

# scripts/gpu-check has made sure of the packages that it cannot do without.
_MISSING = re.compile(r"ModuleNotFoundError: No module named '(?!trueno|tests|benchmarks)(\w+)'")

try:
    import hypothesis  # noqa: F401
except ImportError:
    # Files mix property tests with plain ones, and the plain ones can still run.
    _absent = MagicMock()
    _absent.given.return_value = pytest.mark.skip("hypothesis is not installed")
    _absent.settings.return_value = lambda test: test
    for _name in ("", ".strategies", ".extra", ".extra.numpy"):
        sys.modules[f"hypothesis{_name}"] = _absent


def pytest_addoption(parser):
    parser.addoption("--part", default="1/1", help="2/4 runs the second quarter of the tests")
    for name in ("asyncio_mode", "asyncio_default_fixture_loop_scope", "timeout"):
        parser.addini(name, "belongs to a plugin that is not loaded")


def pytest_configure(config):
    for name in ("asyncio", "timeout"):
        config.addinivalue_line("markers", f"{name}: belongs to a plugin that is not loaded")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    number, parts = map(int, config.getoption("part").split("/"))
    items[:] = items[len(items) * (number - 1) // parts : len(items) * number // parts]


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if not inspect.iscoroutinefunction(test := pyfuncitem.obj):
        return None
    wanted = inspect.signature(test).parameters
    asyncio.run(test(**{k: v for k, v in pyfuncitem.funcargs.items() if k in wanted}))
    return True


@pytest.hookimpl(hookwrapper=True)
def pytest_make_collect_report():
    _skip_if_a_package_is_missing((yield).get_result())


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport():
    _skip_if_a_package_is_missing((yield).get_result())


def pytest_collectreport(report):
    if not report.passed:
        _log(report)


def pytest_runtest_logreport(report):
    if report.when == "call" or not report.passed:
        _log(report)


def _skip_if_a_package_is_missing(report):
    if report.failed and (missing := _MISSING.search(report.longreprtext)):
        report.outcome = "skipped"
        report.longrepr = (report.nodeid, 0, f"{missing[1]} is not installed")


def _log(report):
    is_skip = isinstance(report.longrepr, tuple)
    detail = report.longrepr[2].removeprefix("Skipped: ") if is_skip else report.longreprtext
    record = {"test": report.nodeid, "outcome": report.outcome, "detail": detail[-2000:]}
    with open(os.environ["TRUENO_TEST_OUTCOMES"], "a", encoding="utf-8") as log:
        print(json.dumps(record), file=log)
