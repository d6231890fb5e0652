"""The variants of parametrized tests that only `-m slow` runs.

Most of the suite's time goes to compiling and emulating kernels. Each variant here does again, at
another size or in another format, what a variant that always runs has already checked.
"""

#: OpenGL takes the same WGSL as Vulkan. The elementwise ops still run on it.
_SLOW_ON_OPENGL = ("tests/graph/ops/", "tests/graph/test_fusion.py", "tests/llm/", "tests/tracing/")
_ALWAYS_ON_OPENGL = ("tests/graph/ops/test_elementwise.py",)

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
    "qwen4_exp_text",
    "smollm3",
)

#: Of these tests, only the first variant runs on each of the two emulated GPUs.
_SAMPLED_TARGETS = ("cuda", "vulkan")
_SAMPLED_TESTS = (
    "test_a_layer_reads_the_keys_and_values_of_another",
    "test_a_long_context_is_split_and_merged",
    "test_a_scale_a_soft_cap_and_sinks",
    "test_a_window_reads_nothing_older",
    "test_chunks_and_single_tokens_continue_each_sequence",
    "test_conv_is_pytorchs",
    "test_draws_pass_a_chi_square_test",
    "test_every_tile_that_can_be_chosen",
    "test_experts_in_exact_mode",
    "test_experts_take_the_norm_before_and_the_residual_after",
    "test_float_weights_of_any_size",
    "test_get_rows_and_read_match_ggufs_dequantization",
    "test_mul_mat_at_any_number_of_rows",
    "test_mul_mat_with_any_number_of_blocks",
    "test_mul_mat_with_exact_activations",
    "test_prompts_and_decoding_rows_share_steps",
    "test_stacks_above_the_binding_limit_are_split",
    "test_weights_above_the_binding_limit_are_split",
)

#: Each takes five seconds or more, and another variant of its test always runs.
_LONG_VARIANTS = (
    "test_a_thousand_batches_leave_memory_flat[opengl]",
    "test_a_thousand_batches_leave_memory_flat[vulkan-gpu-tiles]",
    "test_an_encoders_tokenizer_keeps_its_ids[unigram]",
    "test_an_installed_trueno_knows_the_capital_of_france[wheel-wgpu-False]",
    "test_default_logits_stay_close_to_the_reference[vulkan-qwen3]",
    "test_eight_at_once_give_the_tokens_of_each_alone[cuda-apart]",
    "test_eight_at_once_give_the_tokens_of_each_alone[vulkan-apart]",
    "test_eight_at_once_give_the_tokens_of_each_alone[vulkan-shared prefix]",
    "test_every_check_passes[SSE2]",
    "test_float32_logits_match_the_reference[vulkan-qwen3]",
    "test_logits_match_transformers[vulkan-gemma2]",
    "test_logits_match_transformers[vulkan-gemma4_text, shared KV]",
    "test_logits_match_transformers[vulkan-gpt_oss]",
    "test_logits_match_transformers_across_the_cut[qwen4_exp_text-native-native]",
)


def slow_variants(items):
    """Those of the tests that pytest has collected."""
    sampled = set()
    for item in items:
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        target = parameters.get("target") or parameters.get("gpu_target")
        if _repeats_other_kernels(item, parameters) or (item.originalname, target) in sampled:
            yield item
        elif item.originalname in _SAMPLED_TESTS and target in _SAMPLED_TARGETS:
            sampled.add((item.originalname, target))


def _repeats_other_kernels(item, parameters):
    file, target = item.nodeid.partition("::")[0], parameters.get("target")
    if item.name in _LONG_VARIANTS:
        return True
    if target == "opengl":
        return file.startswith(_SLOW_ON_OPENGL) and file not in _ALWAYS_ON_OPENGL
    match item.originalname:
        case "test_mul_mat_in_every_format":
            # The target "vulkan-gpu-tiles" covers many tokens.
            return target == "vulkan" and parameters["tokens"] > 1
        case "test_each_request_gets_the_tokens_that_it_gets_alone":
            return target in ("vulkan", "cpu")
        case "test_logits_match_transformers":
            is_on_a_gpu = target in ("vulkan", "cuda")
            return is_on_a_gpu and parameters.get("family") in _FAMILIES_WITH_NO_NEW_KERNEL
    return False
