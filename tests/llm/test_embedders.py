"""The newer embedders and rerankers give transformers' results, as their own files ask."""

import json

import httpx
import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import save_file
from tokenizers import processors

import trueno
from tests.llm import encoders
from tests.llm.checkpoints import VOCAB_SIZE, edit_json, save_byte_pairs
from tests.llm.families import HEAD, SIZES, random_model
from tests.support import llama_cpp_source, targets
from tests.support.reference import PROSE
from trueno.core.errors import InvalidValueError
from trueno.llm.convert.weights import convert
from trueno.llm.models.families.qwen3 import RERANK_TEMPLATE
from trueno.serve import app

slow = pytest.mark.slow
TEXTS = ["Why is a storm made of noise?", "the llama, and why " * 9, "a"]
SMALL = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 2}
SMALL_DECODER = SIZES | SMALL | HEAD
#: For each: its settings, the tokens around a text or else BERT's vocabulary, and its pooling.
EMBEDDERS = {
    "qwen3": (SMALL_DECODER, "$A </s>", "lasttoken"),
    "gemma3_text": (
        SMALL_DECODER
        | {
            "use_bidirectional_attention": True,
            "sliding_window": 8,
            "num_hidden_layers": 6,
            "query_pre_attn_scalar": 64,
        },
        "<s> $A </s>",
        "mean",
    ),
    "modernbert": (
        {**SMALL, "vocab_size": VOCAB_SIZE, "num_hidden_layers": 3, "local_attention": 8}
        | dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), 0),
        "<s> $A <|im_end|>",
        "cls",
    ),
    "nomic_bert": ({**SMALL, "vocab_size": 80, "num_hidden_layers": 2}, None, "mean"),
    "mpnet": ({**SMALL, "vocab_size": 80, "num_hidden_layers": 2}, None, "mean"),
}
POOLINGS = {"lasttoken": lambda x: x[-1], "cls": lambda x: x[0], "mean": lambda x: x.mean(0)}


def save(folder, model_type, kind=transformers.AutoModel, **changes):
    settings, frame, _ = EMBEDDERS[model_type]
    model = random_model(transformers.AutoConfig.for_model(model_type, **settings | changes), kind)
    model.save_pretrained(folder)
    if frame is None:
        tokenizer = encoders.tokenizer_of("bert")
    else:
        save_byte_pairs(folder, transformers.Qwen2Tokenizer)
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        tokenizer.add_tokens(["yes", "no"])
        ends = [
            (text, tokenizer.convert_tokens_to_ids(text)) for text in frame.split() if text != "$A"
        ]
        pair = f"{frame} $B {frame.split()[-1]}"
        tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
            frame, pair, ends
        )
    tokenizer.save_pretrained(folder)
    return model, tokenizer


def saved_embedder(folder, model_type, *modules):
    model, tokenizer = save(folder, model_type)
    pooling = EMBEDDERS[model_type][2]
    encoders.add_modules(folder, {"pooling_mode": pooling}, *modules)

    def vectors(texts):
        ids = [torch.tensor([tokenizer.encode(text)]) for text in texts]
        return np.stack([POOLINGS[pooling](model(row).last_hidden_state[0].numpy()) for row in ids])

    return vectors


def loaded(source, target="cpu"):
    path = convert(source, source / "out.gguf", "f32") if source.is_dir() else source
    return trueno.llm.load(path, targets.shared_device(target, activations="f32"))


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


@pytest.mark.parametrize("model_type", EMBEDDERS)
@pytest.mark.parametrize(
    "target",
    [
        pytest.param(name, marks=[] if name == "cpu" else [slow])
        for name in targets.select("cpu", "native", "vulkan", "cuda")
    ],
)
def test_vectors_match_transformers(tmp_path, target, model_type):
    vectors = saved_embedder(tmp_path, model_type)
    texts = [TEXTS[1], TEXTS[1][:-40], TEXTS[1][:-7]]  # One batch, with padding both ways.
    np.testing.assert_allclose(
        loaded(tmp_path, target).embed_sync(texts), vectors(texts), atol=1e-4
    )


@slow
@pytest.mark.parametrize("model_type", ["qwen3", "gemma3_text", "modernbert"])
def test_what_llama_cpp_s_converter_writes_is_read(tmp_path, model_type):
    vectors = saved_embedder(tmp_path, model_type, "Normalize")
    with loaded(llama_cpp_source.convert(tmp_path)) as encoder:
        tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
        found = encoder.embed_sync([tokenizer.encode(text) for text in TEXTS])
    np.testing.assert_allclose(found, unit(vectors(TEXTS)), atol=1e-4)


def test_dense_modules_prompts_and_dimensions_follow_the_model_s_files(tmp_path):
    vectors = saved_embedder(tmp_path, "gemma3_text")
    modules = json.loads((tmp_path / "modules.json").read_bytes())
    layers = {"2_Dense": torch.nn.Linear(64, 96), "3_Dense": torch.nn.Linear(96, 48, bias=False)}
    for (name, layer), activation in zip(layers.items(), ("Tanh", "Identity"), strict=True):
        (tmp_path / name).mkdir()
        tensors = {f"linear.{key}": value for key, value in layer.state_dict().items()}
        save_file(tensors, tmp_path / name / "model.safetensors")
        sizes = {"in_features": layer.in_features, "out_features": layer.out_features}
        edit_json(tmp_path / name / "config.json", **sizes, activation_function=f"nn.{activation}")
        modules.append({"path": name, "type": "sentence_transformers.models.Dense"})
    modules.append({"path": "4_Normalize", "type": "sentence_transformers.models.Normalize"})
    (tmp_path / "modules.json").write_text(json.dumps(modules))
    prompts = {"query": "search: ", "document": "text: "}
    settings = tmp_path / "config_sentence_transformers.json"
    edit_json(settings, prompts=prompts, default_prompt_name="document")

    def expected(prompt):
        pooled = torch.tensor(vectors([prompt + text for text in TEXTS]))
        return layers["3_Dense"](layers["2_Dense"](pooled).tanh()).detach().numpy()

    encoder = loaded(tmp_path)
    assert (encoder.dimensions, encoder.prompts) == (48, prompts)
    np.testing.assert_allclose(encoder.embed_sync(TEXTS), unit(expected("text: ")), atol=1e-4)
    found = encoder.embed_sync(TEXTS, prompt="query", dimensions=16)
    np.testing.assert_allclose(found, unit(expected("search: ")[:, :16]), atol=1e-4)
    with pytest.raises(InvalidValueError, match="no prompt 'querry'; use one of query, document"):
        encoder.embed_sync(TEXTS, prompt="querry")
    with pytest.raises(InvalidValueError, match="dimensions must be 1 to 48, not 49"):
        encoder.embed_sync(TEXTS, dimensions=49)


def test_qwen_s_reranker_scores_yes_against_no(tmp_path):
    folder = tmp_path / "Qwen3-Reranker-tiny"
    model, tokenizer = save(folder, "qwen3", transformers.AutoModelForCausalLM)
    yes, no = tokenizer.convert_tokens_to_ids(["yes", "no"])
    texts = [RERANK_TEMPLATE.format(query="Why?", document=text) for text in TEXTS]
    ids = [tokenizer.encode(text, add_special_tokens=False) for text in texts]
    logits = np.stack([model(torch.tensor([row])).logits[0, -1].numpy() for row in ids])
    reranker = loaded(folder)
    found = reranker.rerank_sync("Why?", TEXTS)
    np.testing.assert_allclose(found, logits[:, yes] - logits[:, no], atol=1e-3)
    assert reranker.count_tokens(TEXTS, "Why?") == sum(map(len, ids))
    # Its makers' own recipe reads the two logits, which programs could always do here.
    np.testing.assert_allclose(reranker.logits_sync(ids[0], chunk=512)[-1], logits[0], atol=2e-2)
    assert len(reranker.generate_sync(ids[0], max_tokens=1, ignore_eos=True).tokens) == 1


async def test_the_server_offers_qwen_s_reranker_for_scores_and_for_text(tmp_path):
    save(tmp_path / "reranker", "qwen3", transformers.AutoModelForCausalLM)
    transport = httpx.ASGITransport(app({"m": loaded(tmp_path / "reranker")}))
    async with httpx.AsyncClient(transport=transport, base_url="http://localhost") as client:
        scores = await client.post("/v1/rerank", json={"query": "Why?", "documents": TEXTS})
        text = await client.post(
            "/v1/completions", json={"model": "m", "prompt": "a", "max_tokens": 1}
        )
    assert len(scores.json()["results"]) == len(TEXTS)
    assert text.json()["usage"]["completion_tokens"] == 1


def test_modernbert_s_reranker_matches_transformers(tmp_path):
    kind, settings = transformers.AutoModelForSequenceClassification, {"classifier_pooling": "mean"}
    model, tokenizer = save(tmp_path, "modernbert", kind, num_labels=1, norm_bias=True, **settings)
    expected = [
        model(torch.tensor([tokenizer.encode("Why?", text)])).logits.item() for text in TEXTS
    ]
    np.testing.assert_allclose(loaded(tmp_path).rerank_sync("Why?", TEXTS), expected, atol=1e-4)


@slow
@pytest.mark.parametrize(
    "name", ["sentence-transformers/all-mpnet-base-v2", "answerdotai/ModernBERT-base"]
)
def test_real_weights_match_transformers(tmp_path, name):
    texts = [TEXTS[0], PROSE]
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModel.from_pretrained(name).requires_grad_(False)
    rows = [model(**tokenizer(text, return_tensors="pt")).last_hidden_state[0] for text in texts]
    expected = unit(np.stack([row.mean(0).numpy() for row in rows]))
    with trueno.llm.load(
        convert(name, tmp_path / "m.gguf"), targets.shared_device("native")
    ) as encoder:
        cosines = (unit(encoder.embed_sync(texts)) * expected).sum(-1)
    print(f"{name}: cosines {cosines}")
    assert cosines.min() > 0.9999
