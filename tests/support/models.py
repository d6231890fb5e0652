"""Real models that trueno did not write: SmolLM2-135M-Instruct, quantized by llama.cpp.

A name is a variant and a type, such as "smolwide-q4_k_m". The type is "f16" or any that
llama-quantize knows. The variants all compute the same function:

    smol            as users get it; its rows of 576 make K formats fall back to others
    smolwide        padded with zeros to a width of 768, so that K formats really apply
    smolwide-qwen2  the same, stored as qwen2, with zero biases

Zeros can hide bugs, so test dense random models too.
`python -m tests.support.models NAME...` builds models and prints their paths.
"""

import json
import math
import sys
from pathlib import Path

import gguf
import numpy as np
from filelock import FileLock

from tests.support import CACHE, llama_cpp

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
FOLDER = CACHE / "models"

# architecture, heads, KV heads. The three added heads share the added KV head.
_VARIANTS = {
    "smol": ("llama", 9, 3),
    "smolwide": ("llama", 12, 4),
    "smolwide-qwen2": ("qwen2", 12, 4),
}


def real_model(name: str) -> Path:
    """The path of a model, which is built on first use."""
    variant, _, kind = name.rpartition("-")
    if variant not in _VARIANTS:
        raise ValueError(f"{name!r} is not VARIANT-TYPE with a variant in {list(_VARIANTS)}")
    path, partial = FOLDER / f"{name}.gguf", FOLDER / f"{name}.part"
    FOLDER.mkdir(parents=True, exist_ok=True)
    with FileLock(FOLDER / f"{name}.lock"):
        if not path.exists():
            if kind == "f16":
                _write_f16(partial, *_VARIANTS[variant])
            else:
                llama_cpp.run("llama-quantize", real_model(f"{variant}-f16"), partial, kind.upper())
            partial.replace(path)
    return path


def checkpoint(repository: str = REPOSITORY) -> Path:
    """The folder with an original safetensors model, which is downloaded on first use."""
    from huggingface_hub import snapshot_download

    wanted = ["config.json", "generation_config.json", "model.safetensors"]
    wanted += ["tokenizer.json", "tokenizer_config.json"]
    FOLDER.mkdir(parents=True, exist_ok=True)
    with FileLock(FOLDER / "checkpoint.lock"):
        # Remembers the snapshot, so later runs need no network.
        link = FOLDER / f"{repository.replace('/', '--')}.txt"
        folder = Path(link.read_text()) if link.exists() else None
        if folder is None or not all((folder / name).exists() for name in wanted):
            patterns = [*wanted, "chat_template.jinja"]  # Only newer models have it apart.
            folder = Path(snapshot_download(repository, allow_patterns=patterns))
            link.write_text(str(folder))
    return folder


def _write_f16(path: Path, architecture: str, heads: int, kv_heads: int) -> None:
    folder = checkpoint()
    config = json.loads((folder / "config.json").read_bytes())
    read = _bf16_reader(folder / "model.safetensors")
    head_dim = config["hidden_size"] // config["num_attention_heads"]
    width, ffn_width = heads * head_dim, config["intermediate_size"]
    # Padding lowers a row's mean square by this much. The epsilon and the gains make up for it.
    dilution = config["hidden_size"] / width

    writer = gguf.GGUFWriter(path, architecture)
    writer.add_name("SmolLM2-135M-Instruct" + ("-wide" if dilution < 1 else ""))
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(ffn_width)
    writer.add_head_count(heads)
    writer.add_head_count_kv(kv_heads)
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"] * dilution)
    _add_vocabulary(writer, folder, config)

    def add(name: str, source: str, *shape: int) -> None:
        original = read(f"model.{source}.weight")
        values = np.zeros(shape, np.float32)
        values[tuple(map(slice, original.shape))] = original
        if architecture == "llama" and name.endswith(("attn_q", "attn_k")):
            halves = values.reshape(-1, 2, head_dim // 2, width)
            values = halves.swapaxes(1, 2).reshape(shape)
        if len(shape) == 1:
            writer.add_tensor(f"{name}.weight", (values * np.sqrt(dilution)).astype(np.float32))
        else:
            writer.add_tensor(f"{name}.weight", values.astype(np.float16))
        if architecture == "qwen2" and name.endswith(("attn_q", "attn_k", "attn_v")):
            writer.add_tensor(f"{name}.bias", np.zeros(shape[0], np.float32))

    add("token_embd", "embed_tokens", config["vocab_size"], width)
    for layer in range(config["num_hidden_layers"]):
        for name, source, *shape in (
            ("attn_norm", "input_layernorm", width),
            ("attn_q", "self_attn.q_proj", width, width),
            ("attn_k", "self_attn.k_proj", kv_heads * head_dim, width),
            ("attn_v", "self_attn.v_proj", kv_heads * head_dim, width),
            ("attn_output", "self_attn.o_proj", width, width),
            ("ffn_norm", "post_attention_layernorm", width),
            ("ffn_gate", "mlp.gate_proj", ffn_width, width),
            ("ffn_up", "mlp.up_proj", ffn_width, width),
            ("ffn_down", "mlp.down_proj", width, ffn_width),
        ):
            add(f"blk.{layer}.{name}", f"layers.{layer}.{source}", *shape)
    add("output_norm", "norm", width)

    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_vocabulary(writer: gguf.GGUFWriter, folder: Path, config: dict) -> None:
    tokenizer = json.loads((folder / "tokenizer.json").read_bytes())
    ids = tokenizer["model"]["vocab"]
    tokens = sorted(ids, key=ids.get)
    control = {token["content"] for token in tokenizer["added_tokens"] if token["special"]}
    kinds = gguf.TokenType
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([kinds.CONTROL if t in control else kinds.NORMAL for t in tokens])
    merges = tokenizer["model"]["merges"]
    writer.add_token_merges([pair if isinstance(pair, str) else " ".join(pair) for pair in merges])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_pad_token_id(config["pad_token_id"])
    writer.add_unk_token_id(ids["<|endoftext|>"])
    writer.add_add_bos_token(False)
    writer.add_add_space_prefix(False)
    settings = json.loads((folder / "tokenizer_config.json").read_bytes())
    writer.add_chat_template(settings["chat_template"])


def _bf16_reader(path: Path):
    with path.open("rb") as stream:
        index = json.loads(stream.read(int.from_bytes(stream.read(8), "little")))
        start = stream.tell()

    def read(name: str) -> np.ndarray:
        entry = index[name]
        assert entry["dtype"] == "BF16"
        offset = start + entry["data_offsets"][0]
        bits = np.fromfile(path, "<u2", math.prod(entry["shape"]), offset=offset)
        return (bits.astype(np.uint32) << 16).view(np.float32).reshape(entry["shape"])

    return read


if __name__ == "__main__":
    for requested in sys.argv[1:]:
        print(real_model(requested))
