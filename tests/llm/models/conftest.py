from functools import cache

import pytest


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """`checkpoint(family)` is saved once. Don't change its files."""
    # It needs PyTorch, and `scripts/gpu-check` runs other tests of this folder without that.
    from tests.llm.families import Checkpoint

    return cache(lambda family: Checkpoint.of(tmp_path_factory.mktemp("family"), family))
