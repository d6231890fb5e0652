"""Small vocabularies as GGUF metadata, made so that a wrong split or merge order changes ids."""

import functools
import itertools
import random
from collections import Counter
from pathlib import Path

import gguf
from gguf import TokenType
from gguf.vocab import bytes_to_unicode

AWKWARD_TEXT = (
    "Hello world! It's 2024; I'LL pay $1234567.89, they've said. WE'RE don't 'tis 'Tis\n"
    "  two  spaces   three \t\ttabs \n\n\n blank\r\nlines \r\n\r\n.\n\n  7  42 x1y22z333\n"
    'def f(x):\n    return x**2  # ...!!! ???\n\n(hello) [world] \\n "quoted" aaaaaaa\n'
    "naïve café e\u0301 Ελληνικά русский 日本語のテキスト 한국어 العربية ١٢٣٤ ½² नमस्ते\n"
    "🦙🦙 👩\u200d🚀 \u00a0nbsp\u3000wide\u2028\u0085 \ufeff\ufffd\x00\x7f\u00ad zebra\n"
    "<|im_start|>user\n<think> hm</think>x<|im_end|> <|im_end|><|im_end <s> </s>end  "
)
CONTROL = ["<unk>", "<s>", "</s>", "<|im_start|>", "<|im_end|>"]
USER_DEFINED = ["<think>", "</think>"]


def shuffled_text() -> str:
    """The awkward text, and then thousands of its fragments side by side."""
    rng = random.Random(0)
    starts = rng.choices(range(len(AWKWARD_TEXT)), k=3000)
    return AWKWARD_TEXT + "".join(AWKWARD_TEXT[at : at + rng.randint(1, 9)] for at in starts)


def learn_merges(symbols: list[str], count: int) -> list[tuple[str, str]]:
    """BPE over the whole text with no split, so that merges cross every kind of boundary."""
    rng = random.Random(0)
    merges = []
    for _ in range(count):
        pairs = Counter(pair for pair in itertools.pairwise(symbols) if len("".join(pair)) <= 6)
        if not pairs:
            break
        left, right = max(pairs, key=lambda pair: pairs[pair] + rng.random())
        merges.append((left, right))
        joined = "\0".join(["", *symbols, ""]).replace(f"\0{left}\0{right}\0", f"\0{left}{right}\0")
        symbols = joined.split("\0")[1:-1]
    return list(dict.fromkeys(merges))


def with_literals(tokens: list[str], **keys: object) -> dict:
    tokens = [token for token in dict.fromkeys(tokens) if token not in CONTROL + USER_DEFINED]
    types = [TokenType.UNKNOWN] + [TokenType.CONTROL] * 4 + [TokenType.USER_DEFINED] * 2
    types += [TokenType.BYTE if token.startswith("<0x") else TokenType.NORMAL for token in tokens]
    keys |= {"tokens": CONTROL + USER_DEFINED + tokens, "token_type": [int(t) for t in types]}
    keys |= {"bos_token_id": 1, "eos_token_id": 2}
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()}


@functools.cache
def byte_pairs(split: str = "smollm") -> dict:
    characters = bytes_to_unicode()
    text = AWKWARD_TEXT.partition("<|im_start|>")[0]
    merges = learn_merges([characters[byte] for byte in text.encode()], 400)
    unreachable = ["Ġzebra"]  # No merge makes it, so only a whole-word lookup finds it.
    tokens = [*characters.values(), *map("".join, merges), *unreachable]
    return with_literals(tokens, model="gpt2", pre=split, merges=[" ".join(m) for m in merges])


@functools.cache
def sentence_pieces(add_space_prefix: bool = True) -> dict:
    known = [c for c in AWKWARD_TEXT.partition("日")[0].replace(" ", "▁") if c != "\n"]
    pieces = ["".join(merge) for merge in learn_merges(known, 300)]
    tokens = [*(f"<0x{byte:02X}>" for byte in range(256)), *pieces, *known, "<", ">", "s", "|"]
    metadata = with_literals(tokens, model="llama", add_space_prefix=add_space_prefix)
    rng = random.Random(0)  # Few distinct scores, so that ties happen.
    scores = [-float(rng.randrange(20)) for _ in metadata["tokenizer.ggml.tokens"]]
    return metadata | {"tokenizer.ggml.scores": scores}


def gemma4_pieces() -> dict:
    """Characters joined by a list of merges, some of which would cross the end of a line."""
    known = list(AWKWARD_TEXT.partition("日")[0].replace(" ", "▁"))
    merges = learn_merges(known, 300)
    tokens = [*(f"<0x{byte:02X}>" for byte in range(256)), *map("".join, merges), *known, "\n" * 3]
    keys = {"add_space_prefix": False, "add_bos_token": True}
    return with_literals(tokens, model="gemma4", merges=[" ".join(m) for m in merges], **keys)


def write_vocabulary(metadata: dict, path: Path) -> Path:
    """A GGUF file with no tensors, which is all that llama-tokenize needs."""
    writer = gguf.GGUFWriter(path, "llama")
    add = {
        list: writer.add_array,
        bytes: writer.add_array,
        str: writer.add_string,
        bool: writer.add_bool,
    }
    for key, value in metadata.items():
        add.get(type(value), writer.add_uint32)(key, value)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return path
