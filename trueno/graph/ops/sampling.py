"""The op `sample`: from each row of logits to one token, as that row's settings say.

It keeps no state. A token's noise is a hash of the row's key, its position and the token, and the
draw is the largest noisy score that passes the filters (the Gumbel-max trick). So a draw depends
neither on the other rows nor on the step that it is made in.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from trueno.core.numbers import ceil_div
from trueno.graph.op import Array, Op
from trueno.graph.rules import common_dtype, floats, require
from trueno.graph.value import Result, Spec

#: A row of the operand `settings`, which holds it as 32-bit words.
SETTINGS = np.dtype(
    [
        ("used", "i4"),  # 0 for a row of padding.
        ("forced", "i4"),  # The token to take whatever the logits are, or -1.
        ("mask", "i4"),  # The row of `masks` whose set bits are the tokens allowed, or -1.
        ("temperature", "f4"),  # 0 takes the largest score.
        ("top_k", "i4"),
        ("top_p", "f4"),
        ("min_p", "f4"),
        ("repetition", "f4"),
        ("presence", "f4"),
        ("frequency", "f4"),
        ("logprobs", "i4"),  # How many of the likeliest to rank, or -1 for no logprobs at all.
        ("key_low", "u4"),
        ("key_high", "u4"),
        ("position", "u4"),
        ("first_edit", "i4"),  # Its rows of `edits`.
        ("end_edit", "i4"),
        ("first_fed", "i4"),  # Tokens in `fed` that are in the answer, but not counted in `edits`.
        ("end_fed", "i4"),
    ]
)
#: A row of `edits`. `count` is the times that the token is in the answer: 0 if only in the prompt.
EDIT = np.dtype([("token", "i4"), ("count", "i4"), ("bias", "f4")])
UNSEEN = -1

#: A row's status.
DRAWN, NOT_FINITE, NOTHING_ALLOWED = range(3)
MOST_LOGPROBS = 20
#: Scores are clamped to this size, and a token whose score reaches its negative is banned. With
#: no temperature below `COLDEST`, nothing overflows.
LARGEST, COLDEST = 1e30, 1e-7
#: Noise spans less than this, so a token that is further below the best one is never drawn.
NOISE_SPAN = 27.0
#: The kernels pad each row of scores to a multiple of this.
TILE = 2048

Words = NDArray[np.int32]


class Sample(Op):
    """Its results are (2, rows) of tokens and statuses; then for each row its token followed by
    the likeliest, and the logprobs of those.

    Only the engine writes its operands, so no kernel checks the places that `settings` names.
    """

    arity = (5, 5)

    def rule(self, logits: Spec, settings: Spec, edits: Spec, masks: Spec, fed: Spec) -> Any:
        floats(logits)
        common_dtype((settings, edits, masks, fed), ("i32",))
        require(len(logits.shape) == 2 and logits.size, f"logits has shape {logits.shape}")
        rows, columns = logits.shape
        found = [settings.shape, edits.shape[1:], masks.shape[1:], fed.shape[1:]]
        wanted = [(rows, words_in(SETTINGS)), (words_in(EDIT),), (ceil_div(columns, 32),), ()]
        require(found == wanted, f"the operands' shapes end in {found}, not {wanted}")
        ranked = (rows, 1 + MOST_LOGPROBS)
        return [Result((2, rows), "i32"), Result(ranked, "i32"), Result(ranked)]

    def numpy(self, logits: Array, settings: Words, edits: Words, masks: Words, fed: Words) -> Any:
        picks = np.zeros((2, len(logits)), np.int32)
        ranked = np.zeros((len(logits), 1 + MOST_LOGPROBS), np.int32)
        logprobs = np.zeros(ranked.shape, logits.dtype)
        for number, row in enumerate(settings.view(SETTINGS)[:, 0]):
            if not row["used"]:
                continue
            if not np.isfinite(logits[number]).all():
                picks[1, number] = NOT_FINITE
                continue
            raw = logits[number].clip(-LARGEST, LARGEST)
            scores = _scores(raw, row, edits.view(EDIT)[:, 0], masks, fed)
            if row["forced"] < 0 and scores.max() <= -LARGEST:
                picks[1, number] = NOTHING_ALLOWED
                continue
            picks[0, number] = token = row["forced"] if row["forced"] >= 0 else _draw(scores, row)
            if row["logprobs"] >= 0:
                ids = np.append(token, _in_order(raw, row["logprobs"]))
                shifted = raw.astype(np.float64) - raw.max()
                ranked[number, : len(ids)] = ids
                logprobs[number, : len(ids)] = shifted[ids] - np.log(np.exp(shifted).sum())
        return picks, ranked, logprobs


def words_in(row: np.dtype[Any]) -> int:
    return row.itemsize // 4


def _scores(logits: Array, row: Any, edits: Array, masks: Words, fed: Words) -> Array:
    scores = logits.copy()
    edits, fed = edits[row["first_edit"] : row["end_edit"]], fed[row["first_fed"] : row["end_fed"]]
    if len(edits) or len(fed):
        counts, bias = np.full(len(logits), UNSEEN), np.zeros_like(logits)
        counts[edits["token"]], bias[edits["token"]] = edits["count"], edits["bias"]
        counts[fed] = counts[fed].clip(0)
        np.add.at(counts, fed, 1)
        repeated = np.where(logits > 0, logits / row["repetition"], logits * row["repetition"])
        penalty = row["presence"] + row["frequency"] * counts.astype(np.float32)
        scores = np.where(counts > UNSEEN, repeated, logits) - np.where(counts > 0, penalty, 0)
        scores = (scores + bias).clip(-LARGEST, LARGEST)
    if row["mask"] >= 0:
        allowed = np.unpackbits(masks[row["mask"]].view(np.uint8), bitorder="little")
        scores[allowed[: len(scores)] == 0] = -LARGEST
    return scores


def _in_order(scores: Array, count: int) -> NDArray[np.intp]:
    """The ids of the `count` largest. The lower id wins a tie."""
    return np.argsort(-scores, kind="stable")[:count] if count else np.arange(0)


def _draw(scores: Array, row: Any) -> int:
    if not row["temperature"]:
        return int(scores.argmax())
    scaled = (scores.astype(np.float64) - scores.max()) / row["temperature"]
    ids = np.flatnonzero((scaled >= -NOISE_SPAN) & (scores > -LARGEST))
    ids = ids[_in_order(scores[ids], row["top_k"] or len(ids))]
    weights = np.exp(scaled[ids])
    kept = weights >= row["min_p"]
    if row["top_p"] < 1:
        kept[1:] &= weights.cumsum()[:-1] < row["top_p"] * weights.sum()
    ids = ids[kept]
    return int(ids[(scaled[ids] + _noise(ids.astype(np.uint32), row)).argmax()])


def _noise(tokens: NDArray[np.uint32], row: Any) -> NDArray[np.float64]:
    low, high, position = (np.array([row[name]]) for name in ("key_low", "key_high", "position"))
    first, second = _mix(_mix(position + low) ^ high), _mix(_mix(position + high) + low)
    uniform = (_mix(_mix(tokens + first) ^ second) + 0.5) / 2**32
    noise: NDArray[np.float64] = -np.log(-np.log1p(-np.minimum(uniform, 1 - 2.0**-24)))
    return noise


def _mix(x: Array) -> Array:
    """MurmurHash3's finalizer: each bit of the input flips about half of the output's."""
    x = (x ^ x >> 16) * np.uint32(0x85EBCA6B)
    x = (x ^ x >> 13) * np.uint32(0xC2B2AE35)
    return np.asarray(x ^ x >> 16)
