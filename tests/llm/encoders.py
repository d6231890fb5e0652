"""Small random encoders, saved by transformers itself."""

import json

import torch
import transformers

from tests.llm.checkpoints import edit_json

RERANKER = "AutoModelForSequenceClassification"
WORDS = "the a llama bread storm is made of noise why how and".split()  # noqa: SIM905
LETTERS = "abcdefghijklmnopqrstuvwxyz,.?"
POSITIONS = 64


def tokenizer_of(model_type):
    if model_type == "bert":
        tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS[2:], *LETTERS, "the"]
        tokens += [f"##{letter}" for letter in LETTERS]
        return transformers.BertTokenizer({token: i for i, token in enumerate(tokens)})
    pieces = [(token, 0.0) for token in ("<s>", "<pad>", "</s>", "<unk>")]
    pieces += [(f"▁{word}", -2.0) for word in WORDS] + [(c, -5.0) for c in LETTERS + "▁"]
    return transformers.XLMRobertaTokenizer([*pieces, ("<mask>", 0.0)])


def save(folder, model_type="bert", kind="AutoModel", **settings):
    """A small checkpoint in which every norm and bias matters, and the way to run it."""
    tokenizer, is_bert = tokenizer_of(model_type), model_type == "bert"
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 2, "num_labels": 1}
    config = transformers.AutoConfig.for_model(
        model_type,
        vocab_size=len(tokenizer),
        num_hidden_layers=2,
        max_position_embeddings=POSITIONS + (0 if is_bert else 2),
        type_vocab_size=2 if is_bert else 1,
        **(sizes | settings),
    )
    torch.manual_seed(0)
    model = getattr(transformers, kind).from_config(config).eval().requires_grad_(False)
    for name, weight in model.named_parameters():
        weight.data = torch.randn_like(weight) * 0.15 + name.endswith("LayerNorm.weight")
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model, tokenizer


def add_modules(folder, pooling, *further):
    kinds = {"": "Transformer", "1_Pooling": "Pooling", **{f"2_{kind}": kind for kind in further}}
    modules = [{"path": p, "type": f"sentence_transformers.models.{k}"} for p, k in kinds.items()]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "1_Pooling").mkdir()
    edit_json(folder / "1_Pooling" / "config.json", include_prompt=True, **pooling)
