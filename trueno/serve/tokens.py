"""`/tokenize` and `/detokenize`, with the fields of llama.cpp's server and of vLLM's."""

from trueno.llm.encoder import Encoder
from trueno.llm.model import Model
from trueno.llm.text.lengths import TooLongError
from trueno.llm.text.tokenizer import Tokenizer
from trueno.serve.fields import Fields, Json
from trueno.serve.models import Served

#: A client counts a text to learn whether it fits, so a longer one than the context is counted too.
_COUNTED_TOKENS = 2**18


def most_counted(model: Model | Encoder) -> int:
    return max(model.context, _COUNTED_TOKENS)


def tokenize(served: Served[Model | Encoder], fields: Fields) -> Json:
    tokenizer, limit = served.model.tokenizer, most_counted(served.model)
    text = fields.take("prompt", str)
    text = fields.need("content", str) if text is None else text
    special = fields.take("special", bool, fields.take("parse_special", bool, True))
    adds_start = fields.take("add_special", bool, fields.take("add_special_tokens", bool, False))
    with_pieces = fields.take("with_pieces", bool, False)
    fields.finish()
    try:
        if adds_start:
            ids = tokenizer.encode_prompt(text, special=special, limit=limit)
        else:
            ids = tokenizer.encode_within(text, special, limit)
    except TooLongError:
        fields.refuse("content", f"has more than the limit of {limit:,} tokens")
    tokens = [_with_piece(tokenizer, token) for token in ids] if with_pieces else ids
    return {"tokens": tokens, "count": len(ids), "max_model_len": served.model.context}


def detokenize(served: Served[Model | Encoder], fields: Fields) -> Json:
    ids, limit = fields.need("tokens", list), most_counted(served.model)
    fields.finish()
    if len(ids) > limit:
        fields.refuse("tokens", f"has {len(ids):,} items, and the limit is {limit:,}")
    text = served.model.tokenizer.decode(ids)
    return {"content": text, "prompt": text}


def _with_piece(tokenizer: Tokenizer, token: int) -> Json:
    """A part of a character is given as a list of bytes."""
    spelling = tokenizer.token_bytes(token)
    try:
        return {"id": token, "piece": spelling.decode()}
    except UnicodeDecodeError:
        return {"id": token, "piece": list(spelling)}
