"""A random model that costs almost nothing to run, for tests of what surrounds one."""

from trueno.llm.synthetic import ModelShape, write_random_model


def small(folder, metadata=None, name="small"):
    size = len((metadata or {}).get("tokenizer.ggml.tokens", range(512)))
    shape = ModelShape("llama", 1, 64, 64, 2, 1, 32, size, 4096)
    return write_random_model(folder / f"{name}.gguf", shape, dtype="f16", metadata=metadata)
