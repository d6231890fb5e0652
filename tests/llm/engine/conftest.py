from functools import cache

import pytest

from tests.llm.engine.support import KINDS
from tests.support.llama_cpp_source import chat_template
from trueno.llm.synthetic import write_random_model


@pytest.fixture(scope="package")
def path(tmp_path_factory):
    return write_random_model(
        tmp_path_factory.mktemp("model") / "tiny.gguf", biases=True, rope_freqs=True
    )


@pytest.fixture(scope="package")
def path_of(tmp_path_factory):
    """A model of one of `KINDS`, perhaps with a real chat template."""

    @cache
    def written(kind, template=None):
        metadata = {"tokenizer.chat_template": chat_template(template)} if template else None
        out = tmp_path_factory.mktemp("model") / "small.gguf"
        return write_random_model(out, KINDS[kind], dtype="f32", metadata=metadata)

    return written
