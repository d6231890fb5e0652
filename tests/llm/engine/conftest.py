import pytest

from trueno.llm.synthetic import write_random_model


@pytest.fixture(scope="package")
def path(tmp_path_factory):
    return write_random_model(
        tmp_path_factory.mktemp("model") / "tiny.gguf", biases=True, rope_freqs=True
    )
