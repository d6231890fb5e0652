"""The variants of parametrized tests that only `-m slow` runs.

Most of the suite's time goes to compiling kernels. Each variant here compiles again what another
variant, which always runs, has already checked.
"""

#: OpenGL takes the same WGSL as Vulkan. The op records and the elementwise ops still run on it.
_SLOW_ON_OPENGL = ("tests/graph/ops/", "tests/graph/test_fusion.py", "tests/llm/", "tests/tracing/")
_ALWAYS_ON_OPENGL = ("tests/graph/ops/test_records.py", "tests/graph/ops/test_elementwise.py")

#: On a GPU backend, these families launch no kernel that the other families, or the ops' own
#: tests, do not.
_FAMILIES_WITH_NO_NEW_KERNEL = (
    "deepseek_v3",
    "gemma3_text",
    "glm4",
    "glm4_moe",
    "glm4_moe_lite",
    "granite",
    "granitemoehybrid",
    "granitemoehybrid, Mamba",
    "laguna",
    "lfm2",
    "lfm2_moe",
    "lfm3",
    "ministral3",
    "mistral",
    "mixtral",
    "muse_glimmer",
    "nemotron_h",
    "nemotron_h, experts",
    "phi3",
    "qwen3_moe",
    "qwen3_next",
    "smollm3",
)


def is_slow_variant(item):
    """`item` is a test that pytest has collected."""
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    file, target = item.nodeid.partition("::")[0], parameters.get("target")
    if target == "opengl":
        return file.startswith(_SLOW_ON_OPENGL) and file not in _ALWAYS_ON_OPENGL
    match item.originalname:
        case "test_mul_mat_in_every_format":
            # The target "vulkan-gpu-tiles" covers many tokens.
            return target == "vulkan" and parameters["tokens"] > 1
        case "test_each_request_gets_the_tokens_that_it_gets_alone":
            return target == "vulkan"
        case "test_logits_match_transformers":
            is_on_a_gpu = target in ("vulkan", "cuda")
            return is_on_a_gpu and parameters.get("family") in _FAMILIES_WITH_NO_NEW_KERNEL
    return False
