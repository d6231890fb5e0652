from functools import cache

import pytest

from tests.llm.families import Checkpoint


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """`checkpoint(family)` is saved once. Don't change its files."""
    return cache(lambda family: Checkpoint.of(tmp_path_factory.mktemp("family"), family))
