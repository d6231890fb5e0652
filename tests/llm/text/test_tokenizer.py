import functools
import itertools
import random
import string
import sys
import time
from unicodedata import category

import numpy as np
import pytest
from gguf import TokenType
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.llm.vocabularies import (
    AWKWARD_TEXT,
    CONTROL,
    USER_DEFINED,
    byte_pairs,
    gemma4_pieces,
    sentence_pieces,
    shuffled_text,
    write_vocabulary,
)
from tests.support import llama_cpp
from tests.support.models import real_model
from trueno.core.errors import MissingPackageError, TruenoError
from trueno.llm.files.gguf_file import GgufFile
from trueno.llm.text.byte_pairs import SPLITS
from trueno.llm.text.tokenizer import Tokenizer

KINDS = {
    **{s: functools.partial(byte_pairs, s) for s in ("gpt-2", "smollm", "qwen2", "llama-bpe")},
    "sentencepiece": sentence_pieces,
    "sentencepiece-no-prefix": functools.partial(sentence_pieces, False),
    "gemma4": gemma4_pieces,
}
each_kind = pytest.mark.parametrize("kind", KINDS)


@functools.cache
def tokenizer_of(kind: str) -> Tokenizer:
    return Tokenizer.from_metadata(KINDS[kind]())


def changed(metadata: dict, **keys: object) -> dict:
    return metadata | {f"tokenizer.ggml.{key}": value for key, value in keys.items()}


def assert_matches_llama_cpp(tokenizer, path, text=None):
    text = text or shuffled_text()
    assert tokenizer.encode_prompt(text) == llama_cpp.tokenize(path, text, special=False)
    assert tokenizer.encode(text, special=True) == llama_cpp.tokenize(path, text, bos=False)


def test_laguna_splits_at_line_ends_and_then_as_qwen_2_does():
    """The build of llama.cpp that the tests run is older than this split."""
    laguna, qwen = (Tokenizer.from_metadata(byte_pairs(split)) for split in ("laguna", "qwen2"))
    text = shuffled_text()
    runs = ("".join(run) for _, run in itertools.groupby(text, lambda c: c == "\n"))
    assert laguna.encode(text) == [token for run in runs for token in qwen.encode(run)]
    assert laguna.encode(text) != qwen.encode(text)


# This llama.cpp gives Pixtral Llama 3's split and leaves out GLM-4's lookup of whole words.
@pytest.mark.parametrize("kind", sorted({*KINDS, *SPLITS} - {"pixtral", "laguna"}))
def test_ids_match_llama_cpp(kind, tmp_path):
    metadata = KINDS[kind]() if kind in KINDS else byte_pairs(kind)
    path = write_vocabulary(metadata, tmp_path / "vocabulary.gguf")
    text = shuffled_text().replace("zebra", "") if kind == "glm4" else shuffled_text()
    if kind in ("gpt-4o", "llama4", "tekken"):  # It sees no marks, nor capitals beyond ASCII.
        text = "".join(c for c in text if c.isascii() or category(c) not in ("Lu", "Mn", "Mc"))
    assert_matches_llama_cpp(Tokenizer.from_metadata(metadata), path, text)


def test_phi_3s_markers_swallow_white_space_as_in_llama_cpp(tmp_path):
    metadata = sentence_pieces() | {"general.name": "Phi-3 Mini"}
    tokens = [token.replace("im_end", "endoftext") for token in metadata["tokenizer.ggml.tokens"]]
    metadata = changed(metadata, tokens=tokens)
    text = "<s> a<|im_start|>\n b </s> <think> c<|endoftext|> d"
    expected = llama_cpp.tokenize(write_vocabulary(metadata, tmp_path / "v.gguf"), text, bos=False)
    assert Tokenizer.from_metadata(metadata).encode(text, special=True) == expected


def test_smollm2_matches_llama_cpp():
    path = real_model("smol-q4_k_m")
    tokenizer = Tokenizer.from_metadata(GgufFile.open(path).metadata)
    assert_matches_llama_cpp(tokenizer, path)
    assert tokenizer.decode(sorted(tokenizer.end_ids)) == "<|endoftext|><|im_end|>"


def test_the_generated_vocabularies_tell_the_splits_apart():
    assert len({tuple(tokenizer_of(kind).encode(shuffled_text())) for kind in KINDS}) == len(KINDS)


# SentencePiece writes a space as U+2581, so that character alone comes back changed.
characters = st.characters(codec="utf-8", exclude_characters="\u2581")
fragments = st.sampled_from([*CONTROL, *USER_DEFINED, " ", "\n", "<0x41>", "🦙"])
texts = st.lists(st.text(characters, max_size=8) | fragments).map("".join)


@each_kind
@settings(derandomize=True, deadline=None, max_examples=60)
@given(text=texts)
def test_any_text_comes_back(kind, text):
    tokenizer = tokenizer_of(kind)
    assert tokenizer.decode(tokenizer.encode(text, special=True)) == text
    assert tokenizer.decode(tokenizer.encode(text), special=False) == text


@each_kind
def test_control_tokens_count_only_when_asked_for(kind):
    tokenizer = tokenizer_of(kind)
    assert tokenizer.encode("<|im_end|><think>", special=True) == [4, 5]
    assert 4 not in tokenizer.encode_prompt("<|im_end|>")
    assert tokenizer.decode([4, 5], special=False) == "<think>"
    assert tokenizer.encode("") == []


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "gemma4"])
@pytest.mark.parametrize(("asks", "start"), [(True, [1]), (False, [])])
def test_a_text_prompt_starts_with_bos_when_the_file_asks(kind, asks, start):
    tokenizer = Tokenizer.from_metadata(changed(KINDS[kind](), add_bos_token=asks))
    assert tokenizer.encode_prompt("Hello") == start + tokenizer.encode("Hello")


@each_kind
def test_a_stream_gives_whole_characters_and_keeps_the_leading_space(kind):
    tokenizer = tokenizer_of(kind)
    text = " 🦙 🦚 𝄞"
    ids = tokenizer.encode(text[1:] if kind == "sentencepiece" else text)
    stream = tokenizer.text_stream()
    assert "".join(map(stream.push, [3, *ids, 4])) + stream.flush() == text
    assert "".join(map(stream.push, ids[:-1])) == text[:-1]
    assert stream.flush() == "\ufffd"


def test_end_ids_are_the_declared_ones_and_those_known_by_name():
    metadata = changed(
        byte_pairs(), eot_token_id=9, token_type=[1] * tokenizer_of("qwen2").vocab_size
    )
    tokenizer = Tokenizer.from_metadata(metadata)
    assert tokenizer.end_ids == {2, 4, 9}
    assert tokenizer.text_stream().push(4) == ""


def with_tokens(metadata: dict, kind: TokenType, *tokens: str) -> dict:
    types = metadata["tokenizer.ggml.token_type"] + [int(kind)] * len(tokens)
    metadata = changed(metadata, tokens=[*metadata["tokenizer.ggml.tokens"], *tokens])
    return changed(metadata, token_type=types, scores=[0.0] * len(types))


@pytest.mark.parametrize("token", ["<|observation|>", "<|eot|>", "<|calls|>", "[EOS]", "[e~["])
def test_a_reply_ends_where_a_tool_s_result_or_another_turn_would_start(token):
    tokenizer = Tokenizer.from_metadata(with_tokens(byte_pairs(), TokenType.CONTROL, token))
    assert tokenizer.token_id(token) in tokenizer.end_ids


def test_gemma_4_gets_its_bos_whatever_the_file_says():
    tokenizer = Tokenizer.from_metadata(changed(gemma4_pieces(), add_bos_token=False))
    assert tokenizer.encode_prompt("Hello") == [tokenizer.bos_id, *tokenizer.encode("Hello")]


def test_gpt_oss_ends_a_turn_at_return_or_call_but_not_at_the_end_of_a_message():
    ends = ("<|end|>", "<|return|>", "<|call|>")
    tokenizer = Tokenizer.from_metadata(with_tokens(byte_pairs(), TokenType.CONTROL, *ends))
    assert [tokenizer.token_id(end) in tokenizer.end_ids for end in ends] == [False, True, True]


@pytest.mark.parametrize("asks", [True, False])
@pytest.mark.parametrize("start", ["", "{{ bos_token }}", "<s>"])
def test_a_chat_starts_with_exactly_one_bos_when_the_file_asks(asks, start):
    template = {"tokenizer.chat_template": start + "{{ messages[0].content }}"}
    tokenizer = Tokenizer.from_metadata(changed(byte_pairs() | template, add_bos_token=asks))
    ids = tokenizer.encode_prompt([{"role": "user", "content": "<s>Hello"}])
    assert ids == [1] * bool(asks or start) + tokenizer.encode("<s>Hello")


@pytest.mark.parametrize("vocabulary", [byte_pairs, sentence_pieces])
@pytest.mark.parametrize("marker", ["<\uff5cUser\uff5c>", "[USER]", "###:"])
@pytest.mark.parametrize("role", ["user", "tool", "assistant", "system"])
def test_a_marker_that_is_not_special_stays_text_in_user_and_tool_messages(
    vocabulary, marker, role
):
    # The halves are there so that merges could put the marker together again.
    metadata = with_tokens(vocabulary(), TokenType.NORMAL, marker[:2], marker[2:])
    metadata = with_tokens(metadata, TokenType.USER_DEFINED, marker, "\n\n\n\n", "<table>")
    template = "{{ '[' + 'USER]' }}###:\n\n\n\n{{ messages[0].content }}"
    tokenizer = Tokenizer.from_metadata(metadata | {"tokenizer.chat_template": template})
    empty, ids = (
        tokenizer.encode_prompt([{"role": role, "content": content}])
        for content in ("", f"a{marker}b\n\n\n\n<table>")
    )
    added = ids[len(empty) :]
    assert (tokenizer.token_id(marker) in added) == (role in ("assistant", "system"))
    assert added[-2:] == [tokenizer.token_id("\n\n\n\n"), tokenizer.token_id("<table>")]
    assert marker in tokenizer.decode(added)


def test_sentencepiece_without_byte_tokens_falls_back_to_the_unknown_token():
    tokens, types = ["<unk>", "<s>", "</s>", "▁", "a", "▁a"], [2, 3, 3, 1, 1, 1]
    metadata = changed({}, model="llama", tokens=tokens, token_type=types)
    assert Tokenizer.from_metadata(metadata).encode_prompt("a🦙a") == [1, 5, 0, 4]


@pytest.mark.parametrize("ids", [[7, 8], (7, 8), range(7, 9), np.array([7, 8], np.uint16)])
def test_a_prompt_may_be_token_ids(ids):
    assert repr(tokenizer_of("llama-bpe").encode_prompt(ids)) == "[7, 8]"


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ([5, -1], "id -1 is out of range"),
        ([10**6], r"id 1000000 is out of range: the vocabulary has \d+"),
        ([1.0], "integer, not 1.0"),
        ([True], "integer, not True"),
        (["Hello"], "integer, not 'Hello'"),
        (np.ones((1, 2), int), r"integer, not \[1, 1\]"),
        (b"Hello", "list.*not b'Hello'"),
        ({"role": "user"}, "list.*not {'role'"),
        (None, "list.*not None"),
    ],
)
@pytest.mark.parametrize("method", ["encode_prompt", "decode"])
def test_bad_ids_are_named(method, bad, message):
    with pytest.raises(TruenoError, match=message):
        getattr(tokenizer_of("qwen2"), method)(bad)


@each_kind
@pytest.mark.parametrize("surrogate", ["\ud83e", "\udfff"])
def test_a_lone_surrogate_is_refused(kind, surrogate):
    with pytest.raises(TruenoError, match=r"surrogate .* at position 2"):
        tokenizer_of(kind).encode("ab" + surrogate)


@pytest.mark.parametrize(
    ("kind", "keys", "message"),
    [
        ("qwen2", {"model": "rwkv"}, "'rwkv' is not supported"),
        ("qwen2", {"pre": "viking"}, "'viking' is not supported.* qwen2"),
        ("gemma4", {"merges": None}, "merges is missing"),
        ("sentencepiece", {"trueno.space_prefix": "last"}, "is 'last', not one of"),
        ("sentencepiece", {"model": "t5", "precompiled_charsmap": [1, 2]}, "damaged"),
        ("qwen2", {"model": None}, "model is missing"),
        ("qwen2", {"tokens": []}, "tokens is empty"),
        ("qwen2", {"tokens": "abc"}, "tokens should be of type list"),
        ("qwen2", {"tokens": ["a", 1]}, "tokens should hold only"),
        ("qwen2", {"tokens": ["\udc80"]}, "not UTF-8"),
        ("qwen2", {"token_type": [1]}, "token_type has 1 entries"),
        ("qwen2", {"merges": None}, "merges is missing"),
        ("qwen2", {"merges": ["ab"]}, "merges has 'ab'"),
        ("qwen2", {"merges": ["a "]}, "merges has 'a '"),
        ("qwen2", {"merges": ["q q"]}, "merges has 'q q'"),
        ("qwen2", {"eos_token_id": 10**6}, "eos_token_id is 1000000"),
        ("qwen2", {"add_bos_token": True, "bos_token_id": -1}, "bos_token_id is missing"),
        ("sentencepiece", {"scores": [0.0]}, "scores has 1 entries"),
        ("sentencepiece", {"add_space_prefix": "no"}, "add_space_prefix should be"),
    ],
)
def test_an_unknown_or_damaged_vocabulary_is_refused_by_name(kind, keys, message):
    with pytest.raises(TruenoError, match=message):
        Tokenizer.from_metadata(changed(KINDS[kind](), **keys))


@pytest.mark.parametrize("kind", ["llama-bpe", "sentencepiece"])
def test_random_damage_works_or_raises_a_trueno_error(kind):
    rng = random.Random(0)
    junk = [
        "",
        " ",
        "a",
        "a b",
        "a b c",
        "🦙",
        "<s>",
        "#version",
        -1,
        0,
        3,
        4,
        99,
        np.nan,
        [],
        None,
    ]
    refused = 0
    for _ in range(200):
        metadata = dict(KINDS[kind]())
        key = rng.choice(list(metadata))
        if isinstance(metadata[key], list):
            metadata[key] = values = metadata[key].copy()
            values[rng.randrange(len(values))] = rng.choice([rng.choice(junk), rng.choice(values)])
        else:
            metadata[key] = rng.choice(junk)
        try:
            tokenizer = Tokenizer.from_metadata(metadata)
            tokenizer.decode(tokenizer.encode_prompt(AWKWARD_TEXT))
        except TruenoError:
            refused += 1
    assert 0 < refused < 200


def large_vocabulary() -> dict:
    metadata = byte_pairs("qwen2")
    words = ["".join(w) for n in (2, 3) for w in itertools.product(string.ascii_letters, repeat=n)]
    words += [word + "s" for word in words[-8000:]]
    tokens = metadata["tokenizer.ggml.tokens"][:263] + words
    merges = [f"{word[:-1]} {word[-1]}" for word in words]
    return changed(metadata, tokens=tokens, merges=merges, token_type=[1] * len(tokens))


def test_a_vocabulary_of_150_000_tokens_loads_quickly():
    metadata = large_vocabulary()
    start = time.thread_time()
    tokenizer = Tokenizer.from_metadata(metadata)
    assert time.thread_time() - start < 5  # It takes under a second.
    assert repr(tokenizer) == "<Tokenizer: qwen2 BPE, 151,575 tokens, no chat template>"


def test_a_missing_package_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    with pytest.raises(MissingPackageError, match="llm extra"):
        Tokenizer.from_metadata(byte_pairs())
