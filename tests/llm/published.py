"""Checkpoints as they are published for download: converted by the current llama.cpp."""

import io
import json
import shutil

import sentencepiece
import transformers

from tests.llm import vocabularies
from tests.llm.checkpoints import VOCAB_SIZE, edit_json, save_sentence_pieces
from tests.support import llama_cpp_source
from tests.support.reference import PROSE

#: The converter looks these up by name in GLM's vocabularies.
GLM_TOKENS = ["<|endoftext|>", "<|user|>", "<|observation|>", "[gMASK]"]
_WITH_HEAD = ("qwen3_5", "qwen3_next", "qwen4_exp", "glm4_moe")


def published(folder, *flags):
    """The converter's file for a checkpoint, which is given the kind of vocabulary it expects."""
    config = json.loads((folder / "config.json").read_bytes())
    copy = folder.with_name(f"{folder.name}-published")
    if not copy.exists():
        shutil.copytree(folder, copy, ignore=shutil.ignore_patterns("*.gguf"))
        _change_vocabulary(copy, config["model_type"])
        _spell_as_published(copy, config)
    if config["model_type"].startswith(_WITH_HEAD) and "mtp_num_hidden_layers" not in config:
        flags = (*flags, "--no-mtp")
    return llama_cpp_source.convert(copy, *flags)


def _spell_as_published(folder, config):
    """transformers renames some settings when it saves them, and the converter then misses them."""
    if config["model_type"] == "nemotron_h":
        letters = {"linear_attention": "M", "full_attention": "*", "mlp": "-", "moe": "E"}
        pattern = "".join(letters[kind] for kind in config.pop("layers_block_type"))
        if "E" not in pattern:
            # The converter takes a model with this key for a mixture, and transformers would put it
            # back if it knew the type.
            del config["num_experts_per_tok"]
            config["model_type"] = "unknown"
        config |= {"hybrid_override_pattern": pattern, "num_hidden_layers": len(pattern)}
        (folder / "config.json").write_text(json.dumps(config))
    if config["model_type"] == "qwen4_exp_text":
        kinds = [kind.replace("indexed", "full") for kind in config["layer_types"]]
        edit_json(folder / "config.json", layer_types=kinds, model_type="unknown")
    if config["model_type"] == "granitemoehybrid":
        kinds = ["attention" if "full" in kind else "mamba" for kind in config["layer_types"]]
        edit_json(folder / "config.json", layer_types=kinds)
        if not config["num_local_experts"]:
            size = config["shared_intermediate_size"]
            edit_json(folder / "config.json", num_experts_per_tok=0, intermediate_size=size)


def _change_vocabulary(folder, model_type):
    if model_type.startswith("gemma4"):
        save_sentence_pieces(folder, vocabularies.sentence_pieces())
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        tokenizer.add_tokens([f"<unused{i}>" for i in range(VOCAB_SIZE - len(tokenizer))])
        tokenizer.save_pretrained(folder)
    elif model_type.startswith(("gemma", "phi3")):
        model = io.BytesIO()
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(PROSE.split(". ")),
            model_writer=model,
            model_type="bpe",
            vocab_size=500,
            byte_fallback=True,
            num_threads=1,
            minloglevel=2,
        )
        (folder / "tokenizer.model").write_bytes(model.getvalue())
        (folder / "tokenizer.json").unlink()
        (folder / "tokenizer_config.json").unlink()
        edit_json(folder / "tokenizer_config.json", tokenizer_class="LlamaTokenizer")
    elif model_type.startswith("glm"):
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        tokenizer.add_tokens(GLM_TOKENS, special_tokens=True)
        tokenizer.save_pretrained(folder)
