"""The pytest plugin of a rehearsal. Tests take the simulator for a real card, and few run."""

import os
import random
from collections import defaultdict

import pytest

from tests.support import targets

targets.has_nvidia_gpu = lambda: True


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(items):
    """Of each file, some tests on each target, and some that name none. Each is another function
    than the rest, in one of its variants."""
    yield
    rng, most = random.Random(0), int(os.environ["REHEARSAL_CASES_PER_FILE"])
    functions_of = defaultdict(lambda: defaultdict(list))
    for item in items:
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        target = parameters.get("target") or parameters.get("gpu_target")
        functions_of[item.path, target][item.originalname].append(item)
    chosen = set()
    for functions in functions_of.values():
        for variants in rng.sample(list(functions.values()), min(most, len(functions))):
            chosen.add(rng.choice(variants))
    items[:] = [item for item in items if item in chosen]
