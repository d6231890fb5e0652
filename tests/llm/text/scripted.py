"""Replies with no model: real chat templates on a small vocabulary, and tokens that we pick."""

import functools
import re

import numpy as np
from gguf import TokenType

from tests.llm.vocabularies import byte_pairs
from tests.support import llama_cpp_source
from trueno.llm.engine.requests import Pick
from trueno.llm.text.grammars import Grammars
from trueno.llm.text.prompts import frame, reply_rules
from trueno.llm.text.reader import Reader
from trueno.llm.text.results import Completion
from trueno.llm.text.tokenizer import Tokenizer

ASK = [{"role": "user", "content": "Weather?"}]
TYPES = {"city": "string", "zip": "string", "days": "integer", "metric": "boolean"}

#: What real vocabularies have as control tokens.
_CONTROL = re.compile(
    r'<[|\uff5c][\w:\u2581"]+[|\uff5c]?>|<\w+\|>|\[/?[A-Z_]{4,}\]|\uff5cDSML\uff5c|<\w+_of_turn>'
)
#: The short names of families, for those that trueno runs.
_FILES = {
    "qwen3": "Qwen-Qwen3-0.6B",
    "qwen3.5": "Qwen3.5-4B",
    "granite3": "ibm-granite-granite-3.3-2B-Instruct",
    "granite4": "ibm-granite-granite-4.0",
    "llama3": "meta-llama-Llama-3.1-8B-Instruct",
    "mistral": "mistralai-Mistral-Nemo-Instruct-2407",
    "ministral3": "mistralai-Ministral-3-14B-Reasoning-2512",
    "gpt-oss": "openai-gpt-oss-120b",
    "gemma2": "google-gemma-2-2b-it",
    "gemma4": "google-gemma-4-31B-it",
    "python": "LFM2.5-8B-A1B",
    "deepseek": "deepseek-ai-DeepSeek-V4",
}


def source_of(name):
    return llama_cpp_source.chat_template(_FILES.get(name, name))


def metadata_for(source, more_controls=()):
    metadata = dict(byte_pairs())
    tokens = metadata["tokenizer.ggml.tokens"]
    added = sorted({*_CONTROL.findall(source), *more_controls} - set(tokens))
    metadata["tokenizer.ggml.tokens"] = tokens + added
    kinds = [int(TokenType.CONTROL)] * len(added)
    metadata["tokenizer.ggml.token_type"] = metadata["tokenizer.ggml.token_type"] + kinds
    return metadata | {"tokenizer.chat_template": source}


@functools.cache
def tokenizer_of(name):
    """For a family, the file name of a real template, or a template's source."""
    source = name if "{" in name else source_of(name)
    more = {"granite4": ["<tool_call>", "</tool_call>"], "gpt-oss": ["<|constrain|>"]}
    more["llama3"] = ["<|python_tag|>"]
    return Tokenizer.from_metadata(metadata_for(source, more.get(name, ())))


grammars_of = functools.cache(Grammars)


def tool(name="weather", parameters=None, **more):
    fields = {key: {"type": kind, "description": key} for key, kind in TYPES.items()}
    function = {"name": name, "parameters": parameters or {"properties": fields}, **more}
    return {"type": "function", "function": function}


def reader_of(tokenizer, options, chat=ASK):
    framed = frame(tokenizer, chat, options)
    return Reader(tokenizer, reply_rules(tokenizer, grammars_of(tokenizer), framed, options))


def allowed_by(mask, size):
    if mask is None:
        return np.arange(size)
    return np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little")[:size])


def pieces_of(tokenizer, choose, options, limit=600):
    """`choose` picks each token, given the ids that the mask allows."""
    reader, pieces = reader_of(tokenizer, options), []
    while not (pieces and pieces[-1].finish_reason):
        allowed = allowed_by(reader.masks([])[0], tokenizer.vocab_size)
        pieces.append(reader.push(Pick(int(choose(allowed)), None, {}), len(pieces) + 1 == limit))
    return pieces


class Forbidden(AssertionError):
    pass


def dictated(name, text, limit=600, **options):
    """The pieces of a model that writes `text`, and ends its turn when nothing else is allowed."""
    tokenizer = tokenizer_of(name)
    script = [*tokenizer.encode(text, special=True), tokenizer.eos_id]

    def choose(allowed):
        token = script.pop(0)
        if token in allowed:
            return token
        if tokenizer.eos_id in allowed:
            return tokenizer.eos_id
        raise Forbidden(tokenizer.decode([token, *script]))

    return pieces_of(tokenizer, choose, options, limit)


def said(name, text, **options):
    return Completion.of(dictated(name, text, **options), 0, False)


def calls(done):
    return [(call.name, call.arguments) for call in done.tool_calls]
