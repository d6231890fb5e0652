"""What an editor asks: the middle of a file, control tokens in a prompt, and a text's tokens."""

import httpx
import pytest

import trueno
from tests.llm.text.scripted import tokenizer_of
from tests.serve.support import AUTHORIZED
from tests.support import llama_cpp_source
from trueno.llm.files.gguf_file import GgufFile
from trueno.llm.text.tokenizer import Tokenizer

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

BEFORE, AFTER = "def f(x):\n    return ", "\nprint(f(2))"
WRITTEN_OUT = f"<|fim_prefix|>{BEFORE}<|fim_suffix|>{AFTER}<|fim_middle|>"


@pytest.fixture
def post(qwen_server):
    with httpx.Client(base_url=qwen_server.url, headers=AUTHORIZED) as client:
        yield lambda route, **fields: client.post(route, json=fields).json()


@pytest.fixture
def completes_like(qwen_server, qwen):
    def check(ids, prompt, **more):
        expected = qwen.generate_sync(ids, max_tokens=8)
        with qwen_server.client() as client:
            done = client.completions.create(
                model="qwen", prompt=prompt, max_tokens=8, temperature=0, extra_body=more
            )
        return (done.choices[0].text, done.usage.prompt_tokens) == (expected.text, len(ids))

    return check


def test_a_suffix_asks_for_the_middle_as_its_tokens_written_out_do(completes_like, qwen):
    ids = qwen.tokenizer.encode(WRITTEN_OUT, special=True)
    assert qwen.generate_sync(BEFORE, suffix=AFTER, max_tokens=8) == qwen.generate_sync(
        WRITTEN_OUT, special=True, max_tokens=8
    )
    assert completes_like(ids, BEFORE, suffix=AFTER) and completes_like(ids, WRITTEN_OUT)
    assert completes_like(qwen.tokenizer.encode(WRITTEN_OUT), WRITTEN_OUT, special=False)


def test_tokens_that_open_or_end_a_turn_need_special(completes_like, qwen):
    encode, turns = qwen.tokenizer.encode, "a<|im_end|><|im_start|>b"
    assert completes_like(encode("<|file_sep|>", True) + encode(turns), "<|file_sep|>" + turns)
    assert completes_like(encode(turns, True), turns, special=True)


def test_a_files_own_text_stays_text_around_the_gap(qwen):
    ids = qwen.tokenizer.encode_prompt("<|fim_middle|>", suffix="<|im_end|>")
    assert qwen.tokenizer.decode(ids, special=False) == "<|fim_middle|><|im_end|>"


def test_a_model_without_such_tokens_refuses_a_suffix():
    with pytest.raises(trueno.TruenoError, match="tokens to fill in the middle"):
        tokenizer_of("qwen3").encode_prompt(BEFORE, suffix=AFTER)


def test_a_real_vocabularys_tokens_for_the_middle_are_found():
    tokenizer = Tokenizer.from_metadata(
        GgufFile.open(llama_cpp_source.vocabulary("starcoder")).metadata
    )
    ids = tokenizer.encode_prompt("a", suffix="b")
    assert tokenizer.decode(ids) == "<fim_prefix>a<fim_suffix>b<fim_middle>"
    assert tokenizer.encode_editor_prompt(tokenizer.decode(ids), 99) == ids


def test_tokenize_and_detokenize_undo_each_other(post, qwen):
    text = "<|im_start|>naïve 🦙 ʤ"
    found = post("/tokenize", content=text)
    assert found["tokens"] == qwen.tokenizer.encode(text, special=True)
    assert found["count"] == len(found["tokens"]) and found["max_model_len"] == qwen.context
    assert post("/detokenize", tokens=found["tokens"])["content"] == text
    assert post("/tokenize", prompt=text, parse_special=False)["tokens"] == qwen.tokenizer.encode(
        text
    )
    pieces = [one["piece"] for one in post("/tokenize", content=text, with_pieces=True)["tokens"]]
    assert b"".join(p.encode() if isinstance(p, str) else bytes(p) for p in pieces) == text.encode()
    assert post("/tokenize", content="")["tokens"] == []
    assert "out of range" in post("/detokenize", tokens=[10**6])["error"]["message"]
