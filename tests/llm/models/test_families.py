"""Every family computes what transformers computes, from files that llama.cpp reads and writes."""

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import trueno
from tests.llm.checkpoints import edit_json
from tests.llm.families import (
    ALTERNATING,
    FAMILIES,
    IDS,
    SIZES,
    VISION,
    WINDOW,
    YARN,
    Checkpoint,
    assert_exact,
    exact,
    longrope,
    random_model,
    rewritten,
    rope,
)
from tests.support import llama_cpp, targets
from tests.support.reference import PROSE, mean_kl
from trueno.core.errors import UnsupportedError
from trueno.llm.engine.plans import StepShape
from trueno.llm.files.gguf_file import GgufFile
from trueno.llm.model import engine_of

TEXT = PROSE[:100]
GPU_TARGETS = targets.select("vulkan", "cuda")


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("target", targets.select("cpu", "native", "vulkan", "cuda"))
def test_logits_match_transformers(checkpoint, target, family):
    assert_exact(checkpoint(family), target=target)


def _rounding_cases():
    """The native CPU always. Other targets compile many kernels, so one family stands for all."""
    for target in targets.select("native", "vulkan", "vulkan-gpu-tiles", "cuda"):
        for family in FAMILIES:
            is_quick = target == "native" or (target, family) == ("vulkan-gpu-tiles", "gemma2")
            yield pytest.param(target, family, marks=[] if is_quick else [pytest.mark.slow])


def with_all_experts(path, folder):
    """A copy of a mixture in which no rounding can change a token's experts."""
    metadata = GgufFile.open(path).metadata
    if not (count := metadata.get(f"{metadata['general.architecture']}.expert_count")):
        return path
    no_groups = dict.fromkeys(("expert_group_count", "expert_group_used_count"))
    return rewritten(path, folder / "all.gguf", expert_used_count=count, **no_groups)


def divergences(path, target):
    """Of each token from exact mode, when they are fed one by one and when in chunks."""
    with exact(path) as model:
        expected = model.logits_sync(IDS, chunk=len(IDS))
    with trueno.llm.load(path, targets.shared_device(target), context=128) as model:
        passes = [model.logits_sync(IDS, chunk) for chunk in (1, 27)]
    return np.array([list(map(mean_kl, expected[:, None], found[:, None])) for found in passes])


@pytest.mark.parametrize(("target", "family"), list(_rounding_cases()))
def test_the_default_settings_meet_the_limit_of_divergence(checkpoint, tmp_path, target, family):
    """Activations are int8, the cache is f16, and the weights are Q4_K_M.

    A random router often scores two experts alike. Any rounding may swap them, which changes that
    token wholly. So a mixture's typical token must meet the limit, and with all its experts in
    use, so that nothing can be swapped, their mean must.
    """
    path = checkpoint(family).converted("q4_k_m")
    if (steady := with_all_experts(path, tmp_path)) != path:
        assert np.median(divergences(path, target), axis=1).max() <= 6e-3
    means = divergences(steady, target).mean(axis=1)
    print(f"{family} on {target}: mean KL {means.max():.1e}")
    assert 0 < means.max() <= 6e-3


@pytest.mark.slow
@pytest.mark.parametrize(
    "family", ["lfm3", "granitemoehybrid, Mamba", "deepseek_v3", "nemotron_h", "qwen4_exp_text"]
)
def test_each_kind_of_state_serves_speculation_and_a_second_turn(checkpoint, family):
    path, prompt = checkpoint(family).converted(), IDS * 2
    options = {"max_tokens": 24, "ignore_eos": True}
    with exact(path, "native", context=256) as cold:
        first = cold.generate_sync(prompt, **options).tokens
    longer = prompt + first + IDS[:3]
    with exact(path, "native", context=256) as cold:
        second = cold.generate_sync(longer, **options).tokens
    # The model itself guesses right, and with another family's guesses its state is cut back.
    for guesser in (path, checkpoint("mistral").converted()):
        with exact(path, "native", 256) as model, exact(guesser, "native", 256) as draft:
            assert model.generate_sync(prompt, speculate=draft, **options).tokens == first
            assert model.generate_sync(longer, speculate=draft, **options).tokens == second
            assert model.stats.guessed_tokens > 0 and model.stats.shared_tokens >= 64


#: A dense layer takes at most 8. Gemma 4 has three more products, or three more norms and experts.
MOST_LAUNCHES = {
    **dict.fromkeys(("mixtral", "qwen3_moe", "gpt_oss", "qwen3_5_text", "qwen3_5_moe_text"), 12),
    "gemma4_text, shared KV": 12,
    "gemma4_text, experts": 16,
    # These have parts in plain array ops: gates, sigmoid routing, latent attention.
    **dict.fromkeys(("muse_glimmer", "lfm2_moe"), 9),
    "nemotron_h, experts": 10,
    **dict.fromkeys(("laguna", "qwen3_next"), 12),
    **dict.fromkeys(("glm4_moe", "granitemoehybrid, Mamba"), 14),
    **dict.fromkeys(("deepseek_v3", "glm4_moe_lite"), 24),
    "qwen4_exp_text": 75,  # Of its two layers, one has the n-gram table and one sparse attention.
}


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    "target", [pytest.param(x, marks=[pytest.mark.slow] * (x == "cuda")) for x in GPU_TARGETS]
)
def test_a_decode_step_is_one_submit_of_a_few_launches(checkpoint, device, family):
    saved = checkpoint(family)
    with targets.tiled(device), trueno.llm.load(saved.converted("q8_0"), device) as model:
        plan = engine_of(model).runner.plan_of(StepShape(1))
    around = 9 if family == "gemma4_text, shared KV" else 5
    layers = saved.model.config.get_text_config().num_hidden_layers
    most = layers * MOST_LAUNCHES.get(family, 8) + around
    assert len(plan.recordings) == 1 and len(plan.launches) <= most


@pytest.mark.slow
@pytest.mark.parametrize("target", targets.select("native", "vulkan"))
def test_sparse_attention_never_holds_the_rows_that_it_gathers(tmp_path, target):
    rows, budget = 64, 1024
    saved = Checkpoint.of(tmp_path, "qwen4_exp_text", indexer_budget=budget)
    with exact(saved.converted(), target, context=2048) as model:
        plan = engine_of(model).runner.plan_of(StepShape(rows))
    gathered = 4 * rows * budget * SIZES["num_key_value_heads"] * 64
    outputs = [x.buffers["out"].nbytes for x in plan.launches if "out" in x.buffers]
    assert 0 < max(outputs) < gathered / 8


#: conda-forge's build is older than the others.
KNOWN_TO_LLAMA_CPP = [
    name for name in FAMILIES if name not in ("laguna", "lfm3", "muse_glimmer", "qwen4_exp_text")
]


@pytest.mark.parametrize("family", KNOWN_TO_LLAMA_CPP)
def test_llama_cpp_agrees_on_the_converted_file(checkpoint, tmp_path, family):
    # llama.cpp ignores Mistral's window.
    is_mistral = family == "mistral"
    saved = (
        Checkpoint.of(tmp_path, family, sliding_window=4000) if is_mistral else checkpoint(family)
    )
    ids, logits = llama_cpp.logits(saved.converted(), TEXT)
    assert len(ids) > 2 * WINDOW
    assert mean_kl(saved.logits(ids), logits) < 1e-3


@pytest.mark.parametrize("family", KNOWN_TO_LLAMA_CPP)
def test_what_llama_quantize_writes_is_read(checkpoint, tmp_path, family):
    """llama.cpp runs the unpacked copy, since it would round the activations of the packed one."""
    source = with_all_experts(checkpoint(family).converted(), tmp_path)
    llama_cpp.run("llama-quantize", source, tmp_path / "q.gguf", "Q4_K_M")
    unpacked = rewritten(tmp_path / "q.gguf", tmp_path / "unpacked.gguf", "f32")
    assert "q4_k" in {
        tensor.dtype for tensor in GgufFile.open(tmp_path / "q.gguf").tensors.values()
    }
    ids, expected = llama_cpp.logits(unpacked, TEXT)
    seen = WINDOW if family == "mistral" else len(ids)
    with exact(tmp_path / "q.gguf") as model:
        assert mean_kl(expected[:seen], model.logits_sync(ids[:seen], chunk=64)) < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("target", targets.select("native", "vulkan", "vulkan-gpu-tiles", "cuda"))
def test_latent_attention_works_at_its_real_size(tmp_path, target):
    heads = {"num_attention_heads": 20, "num_key_value_heads": 20, "num_hidden_layers": 1}
    saved = Checkpoint.of(tmp_path, "glm4_moe_lite", kv_lora_rank=512, qk_rope_head_dim=64, **heads)
    assert_exact(saved, target=target)


@pytest.mark.parametrize("family", ["gemma2", "gemma3_text", "smollm3", "gpt_oss"])
def test_published_files_need_none_of_the_keys_that_only_trueno_writes(
    checkpoint, tmp_path, family
):
    own = ("attention.scale", "attention.sliding_window_pattern", "rope.pattern")
    own += ("rope.scaling.yarn_truncate", "rope.freq_base_swa", "rope.dimension_count_swa")
    saved = checkpoint(family)
    assert_exact(saved, rewritten(saved.converted(), tmp_path / "m.gguf", **dict.fromkeys(own)))


def test_ministral_s_magnitude_is_read_as_llama_cpp_writes_it(checkpoint, tmp_path):
    keys = {"rope.scaling.attn_factor": None, "rope.scaling.yarn_log_multiplier": 1.0}
    saved = checkpoint("ministral3")
    assert_exact(saved, rewritten(saved.converted(), tmp_path / "m.gguf", **keys))


VARIANTS = {
    "qwen2": {"use_sliding_window": True, "sliding_window": WINDOW, "max_window_layers": 1},
    "mixtral": {"sliding_window": WINDOW},
    "phi3": {"sliding_window": WINDOW, **longrope(original=256)},
    "smollm3": {"no_rope_layers": [0, 1, 1, 0], "use_sliding_window": True, "sliding_window": 9},
    "granitemoehybrid": {"position_embedding_type": "nope"},
    "gemma2": {"query_pre_attn_scalar": 30, "attn_logit_softcapping": None},
    "gemma3_text": {"layer_types": ALTERNATING[::-1] * 3, "final_logit_softcapping": 5.0},
    "qwen3_moe": {"norm_topk_prob": False},
    "qwen4_exp_text": {
        "output_gate_type": None,
        "ngram_size": 4,
        "ple_embed_dim": 192,
        "seed": 7,
        "indexer_compress_ratio": 3,
        "indexer_budget": 9,
        "eos_token_id": IDS[9],
        "hc_count": 2,
    },
    "qwen3_next": {"norm_topk_prob": False, "linear_value_head_dim": 64},
    "glm4_moe": {"use_qk_norm": False, "norm_topk_prob": False, "n_shared_experts": 2},
    "laguna": {
        "gating": "per-element",
        "moe_router_logit_softcapping": 1.5,
        "mlp_layer_types": ["sparse", "dense"],
        "rope_parameters": {
            "full_attention": rope("yarn", **YARN, attention_factor=1.1)["rope_parameters"],
            "sliding_attention": rope("default", partial_rotary_factor=0.5)["rope_parameters"],
        },
    },
    "muse_glimmer": {"layer_rope_theta": [0, 1e4], "post_norm_eps": 0.1},
    "deepseek_v3": {
        "q_lora_rank": None,
        "rope_interleave": False,
        "attention_bias": True,
        **rope("yarn", **YARN, mscale=1.0, mscale_all_dim=0.7),
    },
    "lfm2": {"conv_bias": True, "conv_L_cache": 4, "block_auto_adjust_ff_dim": False},
    "lfm2_moe": {"use_expert_bias": False, "norm_topk_prob": False, "routed_scaling_factor": 0.5},
    "lfm3": {"use_sandwich_norm": False, "use_attention_gate": False},
    "granitemoehybrid, Mamba": {
        "num_local_experts": 0,
        "mamba_conv_bias": False,
        "mamba_proj_bias": True,
        "position_embedding_type": "rope",
    },
    "nemotron_h, experts": {
        "layers_block_type": ["linear_attention", "moe", "mlp"],
        "moe_latent_size": None,
        "mlp_bias": True,
    },
    "qwen3_5_text": {
        "layer_types": ["full_attention", "linear_attention"],
        "linear_value_head_dim": 64,
        **rope("yarn", factor=4.0, original_max_position_embeddings=64, mrope_section=[3, 3, 2]),
    },
}


@pytest.mark.parametrize("family", VARIANTS)
def test_unusual_settings_match_transformers(tmp_path, family):
    saved = Checkpoint.of(tmp_path, family, **VARIANTS[family])
    assert_exact(saved)


@pytest.mark.parametrize(
    "family", ["mixtral", "qwen3_moe", "qwen3_5_moe_text", "lfm2_moe", "granitemoehybrid, Mamba"]
)
def test_experts_may_be_saved_fused(checkpoint, tmp_path, family):
    saved = Checkpoint.saved(tmp_path, checkpoint(family).model, save_original_format=False)
    assert any(name.endswith("gate_up_proj") for name in load_file(tmp_path / "model.safetensors"))
    assert_exact(saved)


WRAPPERS = {
    "gemma3": ("gemma3_text", VISION),
    "gemma4": ("gemma4_text, shared KV", VISION),
    "mistral3": ("ministral3", {"model_type": "pixtral", **VISION}),
    "qwen3_5_moe": ("qwen3_5_moe_text", {"depth": 1, "hidden_size": 32, "num_heads": 2}),
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_multimodal_checkpoint_gives_its_text_model(tmp_path, wrapper):
    family, vision = WRAPPERS[wrapper]
    text = {"model_type": family.partition(",")[0], **SIZES, **FAMILIES[family]}
    config = transformers.AutoConfig.for_model(wrapper, text_config=text, vision_config=vision)
    assert_exact(
        Checkpoint.saved(tmp_path, random_model(config, transformers.AutoModelForImageTextToText))
    )


def test_gpt_oss_keeps_the_mxfp4_of_its_checkpoint(tmp_path):
    saved = Checkpoint.of(tmp_path, "gpt_oss")
    tensors = {n: t.clone() for n, t in load_file(tmp_path / "model.safetensors").items()}
    for name, weight in saved.model.named_parameters():
        if name.endswith("_proj") and "experts" in name:
            shape = (len(weight), weight.shape[2], weight.shape[1] // 32)
            blocks = torch.randint(0, 256, (*shape, 16), dtype=torch.uint8)
            scales = torch.randint(120, 123, shape, dtype=torch.uint8)
            weight.copy_(convert_moe_packed_tensors(blocks, scales, dtype=torch.float32))
            del tensors[name]
            tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
    (tmp_path / "model.safetensors").unlink()
    save_file(tensors, tmp_path / "model.safetensors")
    edit_json(tmp_path / "config.json", quantization_config={"quant_method": "mxfp4"})
    assert GgufFile.open(saved.converted()).tensors["blk.0.ffn_up_exps.weight"].dtype == "mxfp4"
    assert_exact(saved)
    ids, logits = llama_cpp.logits(saved.converted(), TEXT)
    assert mean_kl(saved.logits(ids), logits) < 1e-3


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("granitemoehybrid, Mamba", {"time_step_limit": [0.01, 100]}, "time_step_limit"),
        ("nemotron_h", {"mlp_hidden_act": "silu"}, "mlp_hidden_act is 'silu'"),
        ("deepseek_v3", {"scoring_func": "softmax"}, "scoring_func is 'softmax'"),
        ("gemma2", {"hidden_activation": "gelu"}, "hidden_activation is 'gelu'"),
        ("gemma2", {"use_bidirectional_attention": True}, "bidirectional"),
        (
            "gemma3_text",
            {"rope_parameters": {"sliding_attention": {"type": "linear", "factor": 2}}},
            "windowed",
        ),
        ("gemma4_text, experts", {"per_layer_config": {"0": {"head_dim": 8}}}, "per_layer_config"),
        ("mistral", {"layer_types": ["chunked_attention"] * 2}, "'chunked_attention'"),
        ("qwen3_moe", {"mlp_only_layers": [0]}, "mlp_only_layers"),
        ("gpt_oss", {"swiglu_limit": 5.0}, "swiglu_limit is 5.0"),
    ],
)
def test_a_setting_that_would_change_the_result_is_refused_by_name(
    checkpoint, tmp_path, family, changes, cause
):
    saved = Checkpoint.saved(tmp_path, checkpoint(family).model)
    edit_json(tmp_path / "config.json", **changes)
    with pytest.raises(UnsupportedError, match=cause):
        saved.converted()
