"""A converted tokenizer gives transformers' ids, in trueno and in llama.cpp."""

import json
import random
import struct
from pathlib import Path

import pytest
import tokenizers
import transformers
from huggingface_hub import snapshot_download
from transformers.convert_slow_tokenizer import TikTokenConverter

from tests.llm import vocabularies
from tests.llm.checkpoints import VOCAB_SIZE, edit_json, save_byte_pairs, save_sentence_pieces
from tests.llm.vocabularies import AWKWARD_TEXT, shuffled_text, write_vocabulary
from tests.support import llama_cpp
from trueno.core.errors import InvalidValueError, UnsupportedError
from trueno.llm.convert.vocabulary import translate_vocabulary
from trueno.llm.text.tokenizer import Tokenizer

TEXT = AWKWARD_TEXT.partition("naïve")[0] + "é 🦙 zebra camelCase HTTPServer a/b/\n"
BYTE_LEVEL = {
    "type": "ByteLevel",
    "add_prefix_space": False,
    "trim_offsets": True,
    "use_regex": True,
}


@pytest.fixture
def folder(tmp_path):
    save_byte_pairs(tmp_path, transformers.Qwen2Tokenizer)
    return tmp_path


def translated(folder, size=VOCAB_SIZE):
    metadata = translate_vocabulary(folder, {}, size)
    return {key: value for key, value in metadata.items() if value is not None}


def assert_same_ids(folder, texts=(), shared=TEXT):
    """trueno agrees with transformers on every text, and llama.cpp on the `shared` one."""
    original = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    metadata = translated(folder)
    tokenizer = Tokenizer.from_metadata(metadata)
    for text in (TEXT, shuffled_text(), *texts):
        expected = original.encode(text, add_special_tokens=False).ids
        assert tokenizer.encode(text, special=True) == expected
    assert tokenizer.encode_prompt(shared) == original.encode(shared).ids
    path = write_vocabulary(metadata, folder / "vocabulary.gguf")
    assert llama_cpp.tokenize(path, shared) == original.encode(shared).ids
    return metadata


def splitting(*patterns, behavior="Isolated", invert=False):
    cuts = [
        {"type": "Split", "pattern": {"Regex": pattern}, "behavior": behavior, "invert": invert}
        for pattern in patterns
    ]
    return {"pre_tokenizer": {"pretokenizers": [*cuts, BYTE_LEVEL | {"use_regex": False}]}}


# As the published tokenizer.json files have them.
GPT4 = TikTokenConverter().pattern
CASED = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+END|"
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*END|"
    r"\p{N}COUNT| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
O200K = CASED.replace("END", "(?i:'s|'t|'re|'ve|'m|'ll|'d)?").replace("COUNT", "{1,3}")
TEKKEN = CASED.replace("END", "").replace("COUNT", "")
DEEPSEEK = (
    r"\p{N}{1,3}",
    "[一-龥぀-ゟ\u30a0-ヿ]+",
    "[!\"#$%&'()*+,\\-./:;<=>?@\\[\\\\\\]^_`{|}~][A-Za-z]+|[^\r\n\\p{L}\\p{P}\\p{S}]?"
    "[\\p{L}\\p{M}]+| ?[\\p{P}\\p{S}]+[\r\n]*|\\s*[\r\n]+|\\s+(?!\\S)|\\s+",
)
WHOLE_WORDS = {"model": {"ignore_merges": True}}
DIGITS = {"type": "Digits", "individual_digits": True}


@pytest.mark.parametrize(
    ("name", "saved_as", "changes"),
    [
        ("qwen2", "Qwen2Tokenizer", {}),
        ("qwen35", "Qwen3_5Tokenizer", {}),
        ("gpt-2", "GPT2Tokenizer", {}),
        ("smollm", "Qwen2Tokenizer", {"pre_tokenizer": {"pretokenizers": [DIGITS, BYTE_LEVEL]}}),
        ("llama-bpe", "Qwen2Tokenizer", splitting(GPT4) | WHOLE_WORDS),
        ("dbrx", "Qwen2Tokenizer", splitting(GPT4, behavior="Removed", invert=True)),
        ("gpt-4o", "Qwen2Tokenizer", splitting(O200K) | WHOLE_WORDS),
        ("tekken", "Qwen2Tokenizer", splitting(TEKKEN) | WHOLE_WORDS),
        ("deepseek-v3", "Qwen2Tokenizer", splitting(*DEEPSEEK)),
    ],
)
def test_a_byte_level_tokenizer_keeps_its_ids(tmp_path, name, saved_as, changes):
    save_byte_pairs(tmp_path, getattr(transformers, saved_as))
    edit_json(tmp_path / "tokenizer.json", **changes)
    # llama.cpp knows whether to look up whole words only by the split's name.
    shared = TEXT.replace("zebra", "") if name == "gpt-4o" else TEXT
    metadata = assert_same_ids(tmp_path, shared=shared + "<think>")
    assert metadata["tokenizer.ggml.pre"] == name
    assert metadata["tokenizer.ggml.token_type"][3:8] == [3, 3, 4, 4, 1]
    assert len(metadata["tokenizer.ggml.tokens"]) == VOCAB_SIZE


def test_a_bos_token_in_the_post_processor_is_kept(folder):
    original = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    start = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    original.post_processor = tokenizers.processors.Sequence([original.post_processor, start])
    original.save(str(folder / "tokenizer.json"))
    assert assert_same_ids(folder)["tokenizer.ggml.add_bos_token"]


def metaspace(scheme, split=False):
    step = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": split}
    return {"pre_tokenizer": step}


SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
PREPENDS = {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"}, SPACES]}
GEMMA_SPLIT = {
    "type": "Split",
    "pattern": {"String": " "},
    "behavior": "MergedWithPrevious",
    "invert": False,
}
SENTENCEPIECES = {
    "first": metaspace("first"),
    "always": metaspace("always"),
    "never": metaspace("never"),
    "word by word": metaspace("first", split=True),
    "llama 2": {"pre_tokenizer": None, "normalizer": PREPENDS},
    "gemma": {"pre_tokenizer": GEMMA_SPLIT, "normalizer": SPACES},
}


def save_sentencepiece(folder, style):
    metadata = vocabularies.sentence_pieces()
    scores = [-float(i) for i in range(len(metadata["tokenizer.ggml.tokens"]))]
    random.Random(0).shuffle(scores)
    save_sentence_pieces(folder, metadata | {"tokenizer.ggml.scores": scores})
    added = json.loads((folder / "tokenizer.json").read_bytes())["added_tokens"]
    added = [token | {"normalized": False} for token in added]
    edit_json(folder / "tokenizer.json", added_tokens=added, **SENTENCEPIECES[style])


@pytest.mark.parametrize("style", SENTENCEPIECES)
def test_sentencepiece_adds_the_spaces_that_transformers_adds(tmp_path, style):
    save_sentencepiece(tmp_path, style)
    texts = ["<|im_start|>hello<|im_end|> two", " two", "  two<think>", "<s>", " "]
    metadata = assert_same_ids(tmp_path, texts, "Hello" if style == "word by word" else TEXT)
    tokenizer = Tokenizer.from_metadata(metadata)
    assert tokenizer.decode(tokenizer.encode("a<s>b", special=True)) == "a<s>b"


def test_the_first_scheme_adds_no_space_after_a_templates_control_token(tmp_path):
    save_sentencepiece(tmp_path, "first")
    (tmp_path / "chat_template.jinja").write_text("<|im_start|>{{ messages[0].content }}<s> a")
    messages = [{"role": "user", "content": "hello"}]
    original = transformers.AutoTokenizer.from_pretrained(tmp_path)
    tokenizer = Tokenizer.from_metadata(translated(tmp_path))
    ids = tokenizer.encode_prompt(messages)
    assert ids == original.apply_chat_template(messages, return_dict=False)
    assert tokenizer.decode(ids) == "<|im_start|>hello<s> a"


def test_only_the_listed_merges_are_made(tmp_path):
    save_sentencepiece(tmp_path, "gemma")
    merges = json.loads((tmp_path / "tokenizer.json").read_bytes())["model"]["merges"]
    edit_json(tmp_path / "tokenizer.json", model={"merges": merges[::2]})
    assert_same_ids(tmp_path, shared="a")


def test_gemmas_added_runs_of_spaces_decode_as_spaces(tmp_path):
    save_sentencepiece(tmp_path, "gemma")
    original = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    original.add_tokens([tokenizers.AddedToken(run, normalized=False) for run in ("▁▁", "\n\n")])
    original.save(str(tmp_path / "tokenizer.json"))
    tokenizer = Tokenizer.from_metadata(assert_same_ids(tmp_path))
    assert original.token_to_id("▁▁") in tokenizer.encode("  ")
    assert tokenizer.decode(tokenizer.encode(TEXT)) == TEXT


@pytest.mark.parametrize("side", ["lstrip", "rstrip"])
def test_an_added_token_swallows_the_white_space_that_it_says(folder, side):
    added = json.loads((folder / "tokenizer.json").read_bytes())["added_tokens"]
    edit_json(folder / "tokenizer.json", added_tokens=[token | {side: True} for token in added])
    assert_same_ids(folder, ["a \n<s>\n b\x1c<think>\x1c <s>"])


def test_granite_gets_the_ids_that_transformers_gives():
    patterns = ["config.json", "tokenizer*.json", "chat_template.jinja"]
    folder = Path(snapshot_download("ibm-granite/granite-4.0-350m", allow_patterns=patterns))
    tokenizer = Tokenizer.from_metadata(translated(folder, 100352))
    original = transformers.AutoTokenizer.from_pretrained(folder)
    assert tokenizer.encode(shuffled_text(), special=True) == original.encode(shuffled_text())
    messages = [{"role": "user", "content": TEXT}]
    expected = original.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    assert tokenizer.encode_prompt(messages) == expected


@pytest.mark.parametrize(
    ("repository", "size", "shared"),
    [
        ("sentence-transformers/all-MiniLM-L6-v2", 30522, TEXT),
        ("google-bert/bert-base-cased", 28996, TEXT.lower().replace("é", "")),
        ("FacebookAI/xlm-roberta-base", 250002, AWKWARD_TEXT.partition("🦙")[0]),
    ],
    ids=["uncased", "cased", "unigram"],
)
def test_an_encoders_tokenizer_keeps_its_ids(tmp_path, repository, size, shared):
    folder = Path(snapshot_download(repository, allow_patterns=["tokenizer*.json"]))
    original = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    original.no_padding()
    original.no_truncation()
    metadata = translated(folder, size)
    tokenizer = Tokenizer.from_metadata(metadata)
    for text in (shuffled_text(), " a [SEP]b  ", "x" * 101, "ﬁ ① ", "\n"):
        assert tokenizer.encode(text, special=True) == original.encode(text).ids[1:-1]
    assert not tokenizer.control_ids.intersection(tokenizer.encode("[SEP] </s>"))
    assert tokenizer.decode(tokenizer.encode("unquantizable words")) == "unquantizable words"
    path = write_vocabulary(metadata, tmp_path / "vocabulary.gguf")
    assert llama_cpp.tokenize(path, shared)[1:-1] == tokenizer.encode(shared)


def test_vocab_txt_alone_is_enough(tmp_path):
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "un", "##do", "Un", "##"]
    (tmp_path / "vocab.txt").write_bytes("\r\n".join([*tokens, ""]).encode())
    assert Tokenizer.from_metadata(translated(tmp_path)).encode_prompt("Undo do") == [2, 4, 5, 1]
    edit_json(tmp_path / "tokenizer_config.json", do_lower_case=False)
    assert Tokenizer.from_metadata(translated(tmp_path)).encode("Undo") == [6, 5]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"normalizer": {"type": "Lowercase"}}, "'Lowercase'"),
        ({"model": {"type": "WordLevel"}}, "'WordLevel'"),
        ({"model": {"end_of_word_suffix": "</w>"}}, "end_of_word_suffix"),
        (splitting(r"\w+"), r"splits by .*w\+"),
        (splitting(r"\p{N}", behavior="Removed", invert=True), "'Split'"),
        ({"pre_tokenizer": {"pretokenizers": [DIGITS]}}, "neither ByteLevel nor byte_fallback"),
        (
            {"pre_tokenizer": {"pretokenizers": [{"type": "Punctuation"}, BYTE_LEVEL]}},
            "Punctuation",
        ),
        (
            {
                "normalizer": None,
                "pre_tokenizer": {"pretokenizers": [DIGITS]},
                "model": {"byte_fallback": True},
            },
            "'Digits'",
        ),
    ],
)
def test_what_would_come_out_wrong_is_refused_by_name(folder, changes, cause):
    edit_json(folder / "tokenizer.json", **changes)
    with pytest.raises(UnsupportedError, match=cause):
        translated(folder)


def sentencepiece_model(metadata, algorithm=2):
    def field(number, content):
        return bytes([number * 8 + 2, len(content) % 128 + 128, len(content) // 128]) + content

    columns = (metadata[f"tokenizer.ggml.{key}"] for key in ("tokens", "scores", "token_type"))
    pieces = [
        field(1, field(1, text.encode()) + struct.pack("<BfBB", 0x15, score, 0x18, kind))
        for text, score, kind in zip(*columns, strict=True)
    ]
    return b"".join(pieces) + field(2, bytes([0x18, algorithm])) + field(3, b"\x18\x00")


def test_tokenizer_model_keeps_its_pieces_and_scores(folder):
    expected = vocabularies.sentence_pieces(add_space_prefix=False)
    (folder / "tokenizer.json").unlink()
    (folder / "tokenizer.model").write_bytes(content := sentencepiece_model(expected))
    added = {"<extra>": VOCAB_SIZE - 1, "<image>": VOCAB_SIZE}
    (folder / "added_tokens.json").write_text(json.dumps(added))
    found = translated(folder)
    for key, value in expected.items():
        assert (found[key][: len(value)] if isinstance(value, list) else found[key]) == value
    assert found["tokenizer.ggml.tokens"][-1] == "<extra>"
    assert found["tokenizer.ggml.add_bos_token"]
    edit_json(folder / "tokenizer.json", model={"type": "WordLevel"})
    assert translated(folder)["tokenizer.ggml.tokens"] == found["tokenizer.ggml.tokens"]

    for bad, cause in (
        (content[:-1], "past the end"),
        (sentencepiece_model(expected, 1), "unigram"),
    ):
        (folder / "tokenizer.model").write_bytes(bad)
        with pytest.raises(InvalidValueError, match=cause):
            translated(folder)


def test_the_chat_template_is_found_in_each_of_its_places(folder):
    def template():
        return translated(folder).get("tokenizer.chat_template")

    assert template() is None
    edit_json(folder / "tokenizer_config.json", chat_template="plain")
    assert template() == "plain"
    named = [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "named"}]
    edit_json(folder / "tokenizer_config.json", chat_template=named)
    assert template() == "named"
    (folder / "chat_template.jinja").write_bytes(b"\xef\xbb\xbfown\r\nfile")
    assert template() == "own\nfile"


def test_generation_stops_at_every_listed_end_token(folder):
    edit_json(folder / "generation_config.json", eos_token_id=[2, 4, 3, 6])
    assert Tokenizer.from_metadata(translated(folder)).end_ids == {2, 3, 4, 6}
