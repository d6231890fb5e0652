"""GGUF's names for a checkpoint's tensors."""

import re
from collections.abc import Mapping

#: By a tensor's name without "model.", its layer's number, and ".weight" or ".bias". An
#: architecture adds its own names, and may replace these.
USUAL_NAMES = {
    "embed_tokens": "token_embd",
    "norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    **{f"self_attn.{part}_proj": f"attn_{part}" for part in ("q", "k", "v", "qkv")},
    **{f"self_attn.{part}_norm": f"attn_{part}_norm" for part in ("q", "k")},
    "self_attn.o_proj": "attn_output",
    **{f"mlp.{part}_proj": f"ffn_{part}" for part in ("gate", "up", "down")},
    "mlp.gate_up_proj": "ffn_up",
    "mlp.gate": "ffn_gate_inp",
    "mlp.gate.e_score_correction": "exp_probs_b",
    "mlp.experts.e_score_correction": "exp_probs_b",
    **{
        f"mlp.{owner}.{part}_proj": f"ffn_{part}_{kind}"
        for owner, kind in {
            "experts": "exps",
            "shared_expert": "shexp",
            "shared_experts": "shexp",
        }.items()
        for part in ("gate", "up", "down")
    },
    **{name: f"nextn.{name}" for name in ("eh_proj", "enorm", "hnorm")},
    "shared_head.norm": "nextn.shared_head_norm",
}
#: For the families that have a norm after each branch as well as before it.
SANDWICH_NAMES = {
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
}

_PARTS = re.compile(
    r"(?:model\.)?(?:(?:encoder\.)?layers?\.(?P<layer>\d+)\.)?"
    r"(?P<stem>.*?)(?P<suffix>\.weight|[._]bias|)",
    re.DOTALL,
)


def gguf_name(name: str, own_names: Mapping[str, str]) -> str:
    """A name that is not known stays as it is in its layer, and may be refused by that."""
    parts = _PARTS.fullmatch(name)
    assert parts is not None
    stem = own_names.get(parts["stem"]) or USUAL_NAMES.get(parts["stem"])
    suffix = parts["suffix"].replace("_", ".")
    if parts["layer"] is None:
        return stem + suffix if stem else name
    return f"blk.{parts['layer']}.{stem or parts['stem']}{suffix}"
