from functools import cache

import pytest

from tests.llm.towers import SeeingCheckpoint


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """`checkpoint(family)` is saved once. Don't change its files."""
    return cache(lambda family: SeeingCheckpoint.of(tmp_path_factory.mktemp("tower"), family))
