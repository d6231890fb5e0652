"""A small random checkpoint of each family, made by transformers, with its logits."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import transformers

import trueno
from tests.llm.checkpoints import VOCAB_SIZE, save_byte_pairs
from tests.support import targets
from trueno.llm.convert.gguf_writer import write_model
from trueno.llm.convert.weights import convert
from trueno.llm.files.gguf_file import GgufFile

IDS = np.random.default_rng(0).integers(3, VOCAB_SIZE, 40).tolist()
WINDOW = 12
SIZES = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 256,
    "intermediate_size": 192,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
    **dict.fromkeys(("pad_token_id", "eos_token_id"), 2),
    "bos_token_id": 1,
}
HEAD = {"head_dim": 64}
EXPERTS = {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 96}
SIGMOID_EXPERTS = {
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 96,
    "first_k_dense_replace": 1,
    "n_group": 3,
    "topk_group": 2,
    "routed_scaling_factor": 1.5,
}
LATENT = {
    "num_key_value_heads": 4,
    "q_lora_rank": 96,
    "kv_lora_rank": 64,
    "qk_rope_head_dim": 32,
    "qk_nope_head_dim": 64,
    "v_head_dim": 32,
}
NEMOTRON = {
    **HEAD,
    "num_hidden_layers": 3,
    "mamba_num_heads": 6,
    "mamba_head_dim": 64,
    "n_groups": 2,
    "ssm_state_size": 32,
    "chunk_size": 16,
}
VISION = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
GRANITE = {
    "embedding_multiplier": 12.0,
    "attention_multiplier": 0.2,
    "residual_multiplier": 0.7,
    "logits_scaling": 0.8,
}
GEMMA = {**HEAD, "sliding_window": WINDOW, "query_pre_attn_scalar": 64}
GEMMA4 = {
    **HEAD,
    "sliding_window": WINDOW,
    "global_head_dim": 128,
    "final_logit_softcapping": 6.0,
    "vocab_size_per_layer_input": VOCAB_SIZE,
}
HYBRID = {
    **HEAD,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
}
ALTERNATING = ["sliding_attention", "full_attention"]


def rope(kind, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 1e4, **settings}}


def longrope(original):
    short, long = (np.linspace(1, most, 24).tolist() for most in (2, 9))
    factors = {"short_factor": short, "long_factor": long, "partial_rotary_factor": 0.75}
    return {"original_max_position_embeddings": original, **rope("longrope", **factors)}


YARN = {"factor": 16.0, "original_max_position_embeddings": 16}

#: A model type, perhaps with a remark, and its settings.
FAMILIES = {
    "mistral": {"sliding_window": WINDOW},
    "ministral3": {
        **HEAD,
        **rope("yarn", **YARN, mscale=1.0, mscale_all_dim=1.0, llama_4_scaling_beta=0.3),
    },
    "smollm3": {"num_hidden_layers": 4},
    "granite": {**GRANITE, "attention_bias": True},
    "granitemoehybrid": {
        **GRANITE,
        "layer_types": ["attention"] * 2,
        "num_local_experts": 0,
        "shared_intermediate_size": 96,
        "position_embedding_type": "rope",
    },
    "phi3": longrope(original=16),
    "glm4": HEAD,
    "gemma2": {**GEMMA, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 6.0},
    "gemma3_text": {
        **GEMMA,
        "num_hidden_layers": 6,
        "rope_scaling": rope("linear", factor=8.0)["rope_parameters"],
    },
    "gemma4_text, shared KV": {
        **GEMMA4,
        "num_hidden_layers": 4,
        "layer_types": ALTERNATING * 2,
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 32,
    },
    "gemma4_text, experts": {
        **GEMMA4,
        "layer_types": ALTERNATING,
        "hidden_size_per_layer_input": 0,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
        "enable_moe_block": True,
        "num_experts": 8,
        "top_k_experts": 3,
        "moe_intermediate_size": 96,
    },
    "mixtral": {"num_local_experts": 8, "intermediate_size": 96},
    "qwen3_moe": {**HEAD, **EXPERTS, "norm_topk_prob": True},
    "gpt_oss": {
        "sliding_window": WINDOW,
        "num_local_experts": 8,
        "num_experts_per_tok": 3,
        "intermediate_size": 96,
    },
    "qwen3_5_text": HYBRID,
    "qwen3_5_moe_text": {**HYBRID, **EXPERTS, "shared_expert_intermediate_size": 64},
    "muse_glimmer": {
        **HEAD,
        "sliding_window": WINDOW,
        "output_multiplier": 0.8,
        "qk_scale_factor": 1.5,
    },
    "glm4_moe": {**HEAD, **SIGMOID_EXPERTS, "attention_bias": True, "use_qk_norm": True},
    "laguna": {
        **HEAD,
        **EXPERTS,
        "layer_types": ALTERNATING[::-1],
        "sliding_window": WINDOW,
        "num_attention_heads_per_layer": [4, 6],
        "shared_expert_intermediate_size": 64,
        "moe_routed_scaling_factor": 1.5,
    },
    "deepseek_v3": {
        **LATENT,
        **SIGMOID_EXPERTS,
        **rope("yarn", **YARN, mscale=1.0, mscale_all_dim=1.0),
    },
    "glm4_moe_lite": {**LATENT, **SIGMOID_EXPERTS, "n_group": 1, "topk_group": 1},
    "qwen4_exp_text": {
        **HYBRID,
        **EXPERTS,
        "shared_expert_intermediate_size": 64,
        "output_gate_type": "sigmoid",
        **rope("default", partial_rotary_factor=0.25),
        "hc_lowrank": 32,
        "ple_layer_ids": [1],
        "heads_per_ngram": 2,
        "ngram_vocab_size_base": 1000,
        "split_ngram_parts": 16,
        # With fewer heads, several groups would tie at a score of 0.
        "indexer_n_heads": 16,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 32,
        "indexer_budget": 16,
        "indexer_compress_ratio": 4,
    },
    "qwen3_next": {**HYBRID, **EXPERTS, "shared_expert_intermediate_size": 64},
    "lfm2": {"layer_types": ["conv", "full_attention"], "block_multiple_of": 32},
    "lfm2_moe": {**EXPERTS, "layer_types": ["full_attention", "conv"], "num_dense_layers": 1},
    "lfm3": {
        **HEAD,
        "num_hidden_layers": 3,
        "layer_types": ["conv", *ALTERNATING],
        "sliding_window": WINDOW,
    },
    "granitemoehybrid, Mamba": {
        **GRANITE,
        "layer_types": ["mamba", "attention"],
        "intermediate_size": 96,
        "shared_intermediate_size": 64,
        "mamba_n_heads": 8,
        "mamba_n_groups": 2,
        "mamba_d_state": 32,
        "mamba_chunk_size": 16,
    },
    "nemotron_h": {**NEMOTRON, "layers_block_type": ["linear_attention", "full_attention", "mlp"]},
    "nemotron_h, experts": {
        **NEMOTRON,
        **SIGMOID_EXPERTS,
        "layers_block_type": ["linear_attention", "moe", "full_attention"],
        "moe_shared_expert_intermediate_size": 64,
        "moe_latent_size": 128,
    },
}


def random_model(config, kind=transformers.AutoModelForCausalLM):
    """Every norm, bias and gate is far from its default, and the logits are near ±2."""
    torch.manual_seed(0)
    model = kind.from_config(config, attn_implementation="eager").eval().requires_grad_(False)
    return perturb(model, config.model_type)


def perturb(model, model_type):
    for name, weight in model.state_dict().items():
        if not weight.is_floating_point():
            continue
        noise = torch.randn_like(weight)
        if weight.ndim <= 1 or name.endswith("bias"):
            weight += noise * (1 if "sinks" in name else 0.2)
            if "gemma4" in model_type and name.endswith(("q_norm.weight", "k_norm.weight")):
                weight *= 0.4  # Its scores are not scaled.
        elif "gpt_oss" in model_type and "gate_up" in name:
            weight.copy_(noise * 0.25)  # Enough to reach the activation's limits.
        else:
            gain = 2 if "embed_tokens" in name or "lm_head" in name else 1
            if model_type == "qwen4_exp_text" and "lm_head" in name:
                gain = 4  # In place of a last norm it has gates, which halve the logits.
            weight.copy_(noise * gain / weight.shape[-1] ** 0.5)
        if name.endswith("dt_bias"):
            weight -= 5  # So that the state remembers more than a few tokens.
    return model


@dataclass
class Checkpoint:
    model: torch.nn.Module
    folder: Path

    @classmethod
    def of(cls, folder, family, **changes):
        settings = SIZES | FAMILIES.get(family, {}) | changes
        if family == "muse_glimmer":  # It has no class without its encoder of images.
            parts = {"text_config": settings, "vision_config": VISION, "projector_hidden_size": 32}
            config = transformers.AutoConfig.for_model(family, **parts, out_hidden_size=128)
            return cls.saved(folder, random_model(config, transformers.AutoModelForImageTextToText))
        config = transformers.AutoConfig.for_model(family.partition(",")[0], **settings)
        return cls.saved(folder, random_model(config))

    @classmethod
    def saved(cls, folder, model, **options):
        model.save_pretrained(folder, **options)
        save_byte_pairs(folder, transformers.Qwen2Tokenizer)
        return cls(model, folder)

    def logits(self, ids):
        return self.model(torch.tensor([ids]), use_cache=False).logits[0].numpy()

    def converted(self, kind="f32"):
        path = self.folder / f"{kind}.gguf"
        return path if path.exists() else convert(self.folder, path, kind)


def exact(path, target="cpu", context=128, **options):
    device = targets.shared_device(target, activations="f32")
    return trueno.llm.load(path, device, context=context, kv_dtype="f32", **options)


def assert_exact(saved, path=None, target="cpu", context=128):
    expected = saved.logits(IDS)
    assert 1 < expected.std() < 4
    with exact(path or saved.converted(), target, context) as model:
        np.testing.assert_allclose(model.logits_sync(IDS[:20]), expected[:20], atol=2e-3)
        np.testing.assert_allclose(model.logits_sync(IDS, chunk=16), expected, atol=2e-3)


def rewritten(path, out, dtype=None, **changes):
    """A copy with other keys, and perhaps with its tensors unpacked."""
    file = GgufFile.open(path)
    name = file.metadata["general.architecture"]
    metadata = file.metadata | {f"{name}.{key}": value for key, value in changes.items()}
    tensors = {
        n: trueno.quantize(t.dequantize(), dtype) if dtype else t for n, t in file.tensors.items()
    }
    formats, shapes = ({n: getattr(t, a) for n, t in tensors.items()} for a in ("dtype", "shape"))
    write_model(out, "f32", metadata, formats, shapes, tensors.get)
    return out
