"""Encoders give transformers' vectors and scores."""

import asyncio
import json
import re

import gguf
import numpy as np
import pytest
import transformers
from safetensors.numpy import load_file, save_file

import trueno
from tests.llm.checkpoints import edit_json
from tests.llm.encoders import POSITIONS, RERANKER, WORDS, add_modules, save
from tests.support import CACHE, llama_cpp, targets
from trueno.core.errors import InvalidValueError, StateError, TruenoError, UnsupportedError
from trueno.llm.convert.weights import convert
from trueno.llm.engine.encoding import EncoderRunner

TEXTS = ["Why is a storm made of noise?", "", "the llama, " * 12, "Bread 🦙 and zebras.", "a"]
QUERY = "How is bread made?"


def expected_vectors(model, tokenizer, texts, pool=np.mean, **options):
    """Each text by itself, so with no padding."""
    inputs = (tokenizer(text, return_tensors="pt", **options) for text in texts)
    return np.stack([pool(model.base_model(**x)[0][0].detach().numpy(), axis=0) for x in inputs])


def expected_scores(model, tokenizer, query, documents, **options):
    pairs = tokenizer([query] * len(documents), documents, padding=True, **options)
    return model(**pairs.convert_to_tensors("pt")).logits[:, 0].detach().numpy()


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def loaded(folder, device=None, kind="f32", **options):
    path = convert(folder, folder / "out.gguf", kind)
    return trueno.llm.load(path, device or targets.shared_device("cpu"), **options)


each_type = pytest.mark.parametrize("model_type", ["bert", "xlm-roberta"])


def test_vectors_and_scores_match_transformers_on_each_gpu_backend(tmp_path, gpu):
    original = save(tmp_path / "vectors", "xlm-roberta")
    add_modules(tmp_path / "vectors", {"pooling_mode_mean_tokens": True}, "Normalize")
    texts = [TEXTS[0] * 2, TEXTS[2], TEXTS[3] * 2]  # One batch, with padding both ways.
    found = loaded(tmp_path / "vectors", gpu).embed_sync(texts)
    np.testing.assert_allclose(found, unit(expected_vectors(*original, texts)), atol=2e-5)

    original = save(tmp_path / "scores", "bert", RERANKER)
    found = loaded(tmp_path / "scores", gpu).rerank_sync(QUERY, texts)
    np.testing.assert_allclose(found, expected_scores(*original, QUERY, texts), atol=1e-4)


@each_type
@pytest.mark.parametrize(
    ("settings", "pool"),
    [
        (None, np.mean),
        ({"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, lambda x, axis: x[0]),
        ({"pooling_mode": "max"}, np.max),
    ],
    ids=["bare", "cls", "max"],
)
async def test_pooling_follows_the_models_files(tmp_path, model_type, settings, pool):
    original = save(tmp_path, model_type, "AutoModel" if settings else "AutoModelForMaskedLM")
    if settings:
        add_modules(tmp_path, settings)
    found = await loaded(tmp_path).embed(TEXTS)
    assert found.dtype == np.float32
    np.testing.assert_allclose(found, expected_vectors(*original, TEXTS, pool), atol=2e-5)


@each_type
@pytest.mark.parametrize("query", [QUERY, "why " * 29, "why " * 45, "why " * 99])
async def test_scores_match_transformers_and_so_does_truncation(tmp_path, model_type, query):
    original = save(tmp_path, model_type, RERANKER)
    documents = [*TEXTS, "bread " * 45, "bread " * 70]
    reranker = loaded(tmp_path)
    found = await reranker.rerank(query, documents, truncate=True)
    expected = expected_scores(*original, query, documents, truncation=True, max_length=POSITIONS)
    np.testing.assert_allclose(found, expected, atol=2e-5)
    with pytest.raises(InvalidValueError, match=r"document \d has \d+ tokens.*truncate=True"):
        await reranker.rerank(query, documents)


def test_a_long_text_is_an_error_unless_truncated_to_the_models_own_limit(tmp_path):
    original = save(tmp_path)
    edit_json(tmp_path / "sentence_bert_config.json", max_seq_length=20)
    encoder = loaded(tmp_path)
    with pytest.raises(InvalidValueError, match="text 2 has 38 tokens, but the context holds 20"):
        encoder.embed_sync(TEXTS)
    expected = expected_vectors(*original, TEXTS, truncation=True, max_length=20)
    np.testing.assert_allclose(encoder.embed_sync(TEXTS, truncate=True), expected, atol=2e-5)
    assert encoder.count_tokens(TEXTS[2]) == 38
    assert loaded(tmp_path, context=POSITIONS).embed_sync("a " * 62).shape == (64,)
    with pytest.raises(InvalidValueError, match="has 64 positions"):
        loaded(tmp_path, context=POSITIONS + 1)


def test_texts_are_batched_by_length_and_come_back_in_order(tmp_path, rng, monkeypatch):
    original = save(tmp_path)
    encoder, shapes = loaded(tmp_path), []
    run = EncoderRunner.run
    monkeypatch.setattr(
        EncoderRunner, "run", lambda self, x: shapes.append(x.shape) or run(self, x)
    )
    lengths = rng.permutation([60] * 3 + [5] * 300)
    texts = [" ".join(rng.choice(WORDS, length)) for length in lengths]
    found = encoder.embed_sync(texts)
    assert shapes == [(4, 64), (256, 16), (64, 16)]
    chosen = [0, *np.flatnonzero(lengths == 60), 302]
    expected = expected_vectors(*original, [texts[i] for i in chosen])
    np.testing.assert_allclose(found[chosen], expected, atol=2e-5)


async def test_any_form_of_input_and_any_number_of_callers(tmp_path):
    _, tokenizer = save(tmp_path)
    encoder = loaded(tmp_path)
    expected = encoder.embed_sync(TEXTS)
    forms = [tuple(TEXTS), iter(TEXTS), np.array(TEXTS), tokenizer(TEXTS)["input_ids"]]
    for found in await asyncio.gather(*map(encoder.embed, forms)):
        np.testing.assert_array_equal(found, expected)
    np.testing.assert_allclose(await encoder.embed(TEXTS[0]), expected[0], atol=1e-5)
    assert encoder.embed_sync([]).shape == (0, 64)


def test_bad_calls_are_named_and_closing_frees_the_memory(tmp_path):
    save(tmp_path / "vectors")
    save(tmp_path / "scores", kind=RERANKER)
    with trueno.open_device("cpu") as device:
        encoder, reranker = (loaded(tmp_path / name, device) for name in ("vectors", "scores"))
        for call, arguments, cause in (
            (encoder.embed_sync, [["a", None]], "text 1 must be a string, not None"),
            (encoder.embed_sync, [{"a", "b"}], "must come as a list"),
            (encoder.embed_sync, [[[10**6]]], "out of range"),
            (encoder.embed_sync, [[[]]], "empty list"),
            (encoder.embed_sync, [["\ud800"]], "surrogate"),
            (encoder.rerank_sync, ["a", ["b"]], "use embed"),
            (reranker.embed_sync, [["a"]], "use rerank"),
            (reranker.rerank_sync, ["a", "b"], "documents must come as a list"),
            (reranker.rerank_sync, [["a"], ["b"]], "query must be a string"),
        ):
            with pytest.raises(TruenoError, match=cause):
                call(*arguments)
        with encoder, reranker:
            assert encoder.embed_sync(TEXTS).any()
            assert reranker.rerank_sync("a", []).shape == (0,)
        device.upload([])  # Memory is given back on the device's own thread.
        assert device.stats.bytes_in_use < 1000
        with pytest.raises(StateError, match="closed"):
            encoder.embed_sync(TEXTS)


def replace_tensors(folder, change):
    tensors = change(load_file(folder / "model.safetensors"))
    (folder / "model.safetensors").unlink()
    save_file(tensors, folder / "model.safetensors")


def test_the_first_checkpoints_names_and_position_ids_load(tmp_path):
    original = save(tmp_path)

    def older(name):
        return "bert." + name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta")

    ids = {"embeddings.position_ids": np.arange(POSITIONS)[None]}
    replace_tensors(tmp_path, lambda tensors: {older(n): t for n, t in (tensors | ids).items()})
    expected = expected_vectors(*original, TEXTS)
    np.testing.assert_allclose(loaded(tmp_path).embed_sync(TEXTS), expected, atol=2e-5)


def test_results_that_are_not_finite_are_an_error(tmp_path):
    save(tmp_path)
    path = convert(tmp_path, tmp_path / "out.gguf")
    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(path, "r+").tensors}
    tensors["token_embd_norm.weight"].data[0] = np.nan
    with pytest.raises(InvalidValueError, match="not finite"):
        trueno.llm.load(path, targets.shared_device("cpu")).embed_sync(TEXTS)


def test_every_reason_for_refusing_is_given(tmp_path):
    save(tmp_path, hidden_act="relu", position_embedding_type="relative_key")
    add_modules(tmp_path, {"pooling_mode_cls_token": True, "pooling_mode_max_tokens": True}, "CNN")
    with pytest.raises(UnsupportedError, match=r"relu.*relative_key.*CNN.*cls\+max"):
        loaded(tmp_path)
    save(tmp_path / "labels", kind=RERANKER, num_labels=3)
    with pytest.raises(UnsupportedError, match="3 labels"):
        loaded(tmp_path / "labels")


def test_a_reranker_that_lost_its_pooler_is_refused(tmp_path):
    save(tmp_path, kind=RERANKER)
    replace_tensors(tmp_path, lambda tensors: {n: t for n, t in tensors.items() if "pool" not in n})
    with pytest.raises(UnsupportedError, match="without its pooler"):
        loaded(tmp_path)


def from_llama_cpp(path, text, pattern, *flags):
    """llama-embedding prints from a thread that it doesn't wait for, so it may stop short."""
    arguments = ["-m", path, "-p", text, "-dev", "none", "-t", 1, *flags]
    for _ in range(20):
        if found := re.search(pattern, printed := llama_cpp.run("llama-embedding", *arguments)):
            return found[1]
    pytest.fail(f"llama-embedding printed {printed!r}")


@each_type
def test_llama_cpp_reads_the_file_and_trueno_reads_what_it_quantizes(tmp_path, model_type):
    original = save(tmp_path, model_type)
    add_modules(tmp_path, {"pooling_mode": "mean"}, "Normalize")
    path, text = convert(tmp_path, tmp_path / "out.gguf", "f32"), "why is the llama made of bread?"
    (expected,) = unit(expected_vectors(*original, [text]))
    theirs = json.loads(
        from_llama_cpp(path, text, r"\[(\[.*\])\]", "--embd-output-format", "array")
    )
    assert expected @ theirs > 0.9999
    llama_cpp.run("llama-quantize", path, tmp_path / "q8.gguf", "Q8_0", 1)
    encoder = trueno.llm.load(tmp_path / "q8.gguf", targets.shared_device("cpu"))
    assert expected @ encoder.embed_sync(text) > 0.999


def test_llama_cpp_and_trueno_agree_on_a_rerankers_file(tmp_path):
    original, document = save(tmp_path, "xlm-roberta", RERANKER), "the llama"
    (expected,) = expected_scores(*original, QUERY, [document])
    path = convert(tmp_path, tmp_path / "out.gguf", "f32")
    theirs = from_llama_cpp(
        path, f"{QUERY}\t{document}", r"score 0: +(\S+)", "--embd-normalize", -1
    )
    assert float(theirs) == pytest.approx(expected, abs=3e-3)
    llama_cpp.run("llama-quantize", path, tmp_path / "f16.gguf", "F16", 1)
    reranker = trueno.llm.load(tmp_path / "f16.gguf", targets.shared_device("cpu"))
    assert reranker.rerank_sync(QUERY, [document]) == pytest.approx([expected], abs=3e-3)


PROSE = [
    "Yes.",
    "Naïve café owners roast 2,000 beans 🦙",
    "Knead the dough, then let it rise. " * 3,
]
real_targets = pytest.mark.parametrize(
    "name",
    ["cpu", "native", *(pytest.param(n, marks=pytest.mark.slow) for n in ("vulkan", "cuda"))],
)


def original_of(repository, kind):
    return (getattr(transformers, k).from_pretrained(repository) for k in (kind, "AutoTokenizer"))


@real_targets
def test_minilm_gives_transformers_embeddings(name, monkeypatch):
    monkeypatch.setenv("TRUENO_CACHE", str(CACHE / "trueno"))
    repository = "sentence-transformers/all-MiniLM-L6-v2"
    expected = unit(expected_vectors(*original_of(repository, "AutoModel"), PROSE))
    with trueno.llm.load(repository, targets.shared_device(name)) as encoder:
        assert encoder.context == 256
        assert (encoder.embed_sync(PROSE) * expected).sum(1) == pytest.approx(1, abs=1e-5)


@real_targets
def test_the_ms_marco_cross_encoder_gives_transformers_scores(name, monkeypatch):
    monkeypatch.setenv("TRUENO_CACHE", str(CACHE / "trueno"))
    repository = "cross-encoder/ms-marco-MiniLM-L6-v2"
    expected = expected_scores(*original_of(repository, RERANKER), QUERY, PROSE)
    with trueno.llm.load(repository, targets.shared_device(name)) as reranker:
        np.testing.assert_allclose(reranker.rerank_sync(QUERY, PROSE), expected, atol=1e-2)
