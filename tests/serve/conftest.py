import os

import pytest

import trueno
from tests.llm.small import small
from tests.llm.text.scripted import metadata_for, source_of
from tests.serve.support import eventually, serving
from tests.support import targets

FOR_EDITORS = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|file_sep|>"]


@pytest.fixture(autouse=True)
def no_vendors_settings(monkeypatch):
    """A developer's own keys and addresses must not reach a client."""
    for variable in list(os.environ):
        if variable.startswith(("ANTHROPIC_", "OPENAI_", "LOGFIRE_", "OTEL_")):
            monkeypatch.delenv(variable)


@pytest.fixture(scope="package")
def qwen_file(tmp_path_factory):
    """A random model with Qwen 3.5's template, which reasons and writes tagged arguments."""
    metadata = metadata_for(source_of("qwen3.5"), FOR_EDITORS)
    return small(tmp_path_factory.mktemp("qwen"), metadata, "qwen")


@pytest.fixture(scope="package")
def qwen(qwen_file):
    with trueno.llm.load(qwen_file, targets.shared_device("cpu")) as model:
        yield model


@pytest.fixture(scope="package")
def qwen_server(qwen_file, tmp_path_factory):
    with serving(tmp_path_factory.mktemp("server"), qwen_file) as running:
        yield running
        eventually(running.is_idle)
        assert "Traceback" not in running.log.read_text()
