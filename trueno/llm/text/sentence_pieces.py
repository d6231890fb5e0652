"""SentencePiece's BPE (Llama 2, Mistral, Gemma, Phi-3): merges of characters, or else bytes."""

import heapq
import re
from collections.abc import Callable, Mapping

from trueno.llm.text.vocabulary import SPACE, Vocabulary, damaged

# The stretches that merges stay within.
_WORDS = {"text": "(?s).+", "lines": r"[^\n]+|\n+", "words": f"{SPACE}[^{SPACE}]*|[^{SPACE}]+"}
# Which stretches between literal tokens get a space. "each" is SentencePiece's own way. The others
# are transformers' `prepend_scheme`, which adds none where there is one already.
_PREFIXES = ("each", "always", "first", "never")


class SentencePieces:
    """The codec of `tokenizer.ggml.model = "llama"` and `"gemma4"`."""

    name = "SentencePiece"
    adds_bos = True

    def __init__(self, vocabulary: Vocabulary) -> None:
        gemma4 = vocabulary.value("model", str) == "gemma4"
        prefix = "each" if vocabulary.value("add_space_prefix", bool, not gemma4) else "never"
        self._prefix = vocabulary.choice("trueno.space_prefix", _PREFIXES, prefix)
        words = vocabulary.choice("trueno.merge_within", _WORDS, "lines" if gemma4 else "text")
        self._words, self._whole_breaks = re.compile(_WORDS[words]), words == "lines"
        self.default_ids: Mapping[str, int] = {} if gemma4 else {"unknown": 0, "bos": 1, "eos": 2}
        self._tokens = vocabulary.tokens
        self._ids = vocabulary.plain
        self._rank = _ranking(vocabulary, "merges" if gemma4 else "trueno.merges", required=gemma4)
        self._unknown_id = vocabulary.role_id("unknown", self.default_ids)
        self._id_of_byte = {
            byte: self._ids[token]
            for byte in range(256)
            if (token := f"<0x{byte:02X}>") in self._ids
        }
        self._byte_of_id = {i: bytes([byte]) for byte, i in self._id_of_byte.items()}

    def adds_space(self, first: bool) -> bool:
        return self._prefix != "never" and (first or self._prefix != "first")

    def encode(self, text: str, first: bool) -> list[int]:
        spelled = text.replace(" ", SPACE)
        if self.adds_space(first) and (self._prefix == "each" or not spelled.startswith(SPACE)):
            spelled = SPACE + spelled
        pieces = (piece for word in self._words.findall(spelled) for piece in self._merge(word))
        return [token_id for piece in pieces for token_id in self._piece_ids(piece)]

    def token_bytes(self, token_id: int) -> bytes:
        return self._byte_of_id.get(token_id) or self._tokens[token_id].replace(SPACE, " ").encode()

    def _merge(self, text: str) -> list[str]:
        """From single characters, keep joining the best-ranked pair, the leftmost on a tie."""
        if self._whole_breaks and text[0] == "\n" and text in self._ids:
            return [text]
        # A piece is text[start:ends[start]]. One that was merged into its left neighbour ends at 0.
        ends = list(range(1, len(text) + 1))
        previous = list(range(-1, len(text)))
        pairs: list[tuple[float, int, int, int]] = []

        def offer(start: int) -> None:
            if start >= 0 and (middle := ends[start]) < len(text):
                token_id = self._ids.get(text[start : ends[middle]])
                if token_id is not None and token_id not in self._byte_of_id:
                    rank = self._rank(text[start:middle], text[middle : ends[middle]])
                    if rank is not None:
                        heapq.heappush(pairs, (rank, start, middle, ends[middle]))

        for start in range(len(text)):
            offer(start)
        while pairs:
            _, start, middle, end = heapq.heappop(pairs)
            if ends[start] == middle and ends[middle] == end:  # Neither half has changed since.
                ends[start], ends[middle], previous[end] = end, 0, start
                offer(previous[start])
                offer(start)
        return [text[start:end] for start, end in enumerate(ends) if end]

    def _piece_ids(self, piece: str) -> list[int]:
        if piece in self._ids:
            return [self._ids[piece]]
        if all(byte in self._id_of_byte for byte in piece.encode()):
            return [self._id_of_byte[byte] for byte in piece.encode()]
        if self._unknown_id is None:
            raise damaged("tokens", f"cannot spell {piece!r}, and has no unknown token")
        return [self._unknown_id]


def _ranking(
    vocabulary: Vocabulary, key: str, required: bool
) -> Callable[[str, str], float | None]:
    """How early two pieces are joined: by a list of merges, or else by their result's score."""
    if required or vocabulary.has(key):
        ranks = {merge: rank for rank, merge in enumerate(vocabulary.array(key, str))}
        return lambda left, right: ranks.get(f"{left} {right}")
    scores, ids = vocabulary.per_token("scores", float, default=0.0), vocabulary.plain
    return lambda left, right: -scores[ids[left + right]]
