"""SentencePiece's BPE (Llama 2, Mistral, TinyLlama), which ranks merges by their result's score."""

import heapq
from collections.abc import Mapping

from trueno.llm.text.vocabulary import Vocabulary, damaged

_SPACE = "\u2581"


class SentencePieces:
    """The codec of `tokenizer.ggml.model = "llama"`."""

    name = "SentencePiece"
    adds_bos = True

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.adds_space = vocabulary.value("add_space_prefix", bool, True)
        self.default_ids: Mapping[str, int] = {"unknown": 0, "bos": 1, "eos": 2}
        self._tokens = vocabulary.tokens
        self._ids = vocabulary.plain
        self._scores = vocabulary.per_token("scores", float, default=0.0)
        self._unknown_id = vocabulary.role_id("unknown", self.default_ids)
        self._id_of_byte = {
            byte: self._ids[token]
            for byte in range(256)
            if (token := f"<0x{byte:02X}>") in self._ids
        }
        self._byte_of_id = {i: bytes([byte]) for byte, i in self._id_of_byte.items()}

    def encode(self, text: str) -> list[int]:
        spelled = (" " + text if self.adds_space else text).replace(" ", _SPACE)
        return [token_id for piece in self._merge(spelled) for token_id in self._piece_ids(piece)]

    def token_bytes(self, token_id: int) -> bytes:
        return (
            self._byte_of_id.get(token_id) or self._tokens[token_id].replace(_SPACE, " ").encode()
        )

    def _merge(self, text: str) -> list[str]:
        """From single characters, keep joining the best-scoring pair, the leftmost on a tie."""
        # A piece is text[start:ends[start]]. One that was merged into its left neighbour ends at 0.
        ends = list(range(1, len(text) + 1))
        previous = list(range(-1, len(text)))
        pairs: list[tuple[float, int, int, int]] = []

        def offer(start: int) -> None:
            if start >= 0 and (middle := ends[start]) < len(text):
                token_id = self._ids.get(text[start : ends[middle]])
                if token_id is not None and token_id not in self._byte_of_id:
                    heapq.heappush(pairs, (-self._scores[token_id], start, middle, ends[middle]))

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
