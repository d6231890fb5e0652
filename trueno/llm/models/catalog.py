"""Every architecture that trueno runs. docs/architectures.md says how to add one."""

from trueno.core.errors import UnsupportedError
from trueno.llm.files.reading import quoted
from trueno.llm.models.architecture import Architecture
from trueno.llm.models.families import bert, llama, qwen2, qwen3

ARCHITECTURES: dict[str, Architecture] = {
    module.ARCHITECTURE.name: module.ARCHITECTURE for module in (llama, qwen2, qwen3, bert)
}


def architecture_named(name: object) -> Architecture:
    if not isinstance(name, str) or name not in ARCHITECTURES:
        raise UnsupportedError(
            f"the architecture {quoted(name)} is not supported; use {', '.join(ARCHITECTURES)}"
        )
    return ARCHITECTURES[name]
