"""Which weight format each tensor of a model file gets."""

import re
from collections.abc import Mapping

from trueno.core.errors import UnsupportedError
from trueno.quant.formats import FORMATS
from trueno.quant.host import Shape
from trueno.quant.quantize import WRITABLE_FORMATS

MIX = "q4_k_m"
FILE_TYPES = (*WRITABLE_FORMATS, MIX)
#: gpt-oss was trained in this format, so another would only be larger or worse.
KEPT = "mxfp4"

# What stands in when a row is not a whole number of 256-value blocks. The last resort is f16.
_FALLBACKS = {"q4_k": "q5_0", "q6_k": "q8_0"}
_SENSITIVE = ("attn_v", "attn_qkv", "ffn_down", "ffn_down_exps", "ffn_down_shexp")
# Small matrices that no product reads, and routers, whose rounding would change the experts chosen.
_FULL_PRECISION = re.compile(
    r"\.bias$|ffn_gate_inp|conv1d|ssm_(norm|[ad]$)|shortconv\.conv|position_embd|token_types|"
    r"^cls\.|^attn_rel_b|^v\.patch_embd"
)


def file_type(name: str | None) -> str:
    """The clean name of a type that `convert` can write."""
    clean = "f16" if name is None else str(name).strip().lower()
    if clean not in FILE_TYPES:
        raise UnsupportedError(f"cannot quantize to {name!r}; use one of {', '.join(FILE_TYPES)}")
    return clean


def tower_type(kind: str) -> str:
    """A tower is small and suffers from rounding, so it keeps at least eight bits."""
    return "q8_0" if kind == MIX or FORMATS[kind].is_quantized else kind


def choose_formats(
    shapes: Mapping[str, Shape], kind: str, stored: Mapping[str, str] | None = None
) -> dict[str, str]:
    """One format for all matrices, or llama.cpp's Q4_K_M mix. Vectors stay in float32.

    `stored` has the formats that the tensors are in now.
    """
    sensitive = {"output.weight" if "output.weight" in shapes else "token_embd.weight"}
    layers = len({name.split(".")[1] for name in shapes if name.startswith("blk.")})
    for layer in range(layers):
        # The first and last eighth of the layers, and every third one between.
        if not layers // 8 <= layer < 7 * layers // 8 or (layer - layers // 8) % 3 == 2:
            sensitive |= {f"blk.{layer}.{name}.weight" for name in _SENSITIVE}

    formats = {}
    for name, shape in shapes.items():
        dtype = kind if kind != MIX else "q6_k" if name in sensitive else "q4_k"
        while shape[-1] % FORMATS[dtype].block_size:
            dtype = _FALLBACKS.get(dtype, "f16")
        formats[name] = dtype if len(shape) > 1 and not _FULL_PRECISION.search(name) else "f32"
    return formats | {name: KEPT for name, dtype in (stored or {}).items() if dtype == KEPT}
