"""A step's operands of the `sample` op, and what comes back from it."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trueno.core.errors import InvalidValueError
from trueno.core.numbers import ceil_div
from trueno.graph.builder import ComputeGraph
from trueno.graph.handle import NodeId
from trueno.graph.ops.sampling import (
    DRAWN,
    EDIT,
    NOT_FINITE,
    NOTHING_ALLOWED,
    SETTINGS,
    Sample,
    words_in,
)
from trueno.llm.engine.requests import Chunk, Mask, Pick, Request
from trueno.llm.engine.scheduler import ScheduledStep

_PROBLEMS = {
    NOT_FINITE: "the logits are not finite: the model's weights are damaged, or a value overflowed",
    NOTHING_ALLOWED: "no token can come next: the grammar and logit_bias rule out all of them",
}
#: In a row of settings: no mask, or no forced token.
_ABSENT = -1
#: The settings of a row that draws nothing.
_IDLE = bytes(SETTINGS.itemsize)
_MASK_BITS = 32


def draw_inputs(
    g: ComputeGraph, rows: int, vocab_size: int, edits_per_row: int
) -> tuple[NodeId, NodeId]:
    """The edits and the masks, which all draws of a graph share. `DrawOperands` fills them."""
    edits = g.input("edits", (rows * min(edits_per_row, vocab_size), words_in(EDIT)), "i32")
    return edits, g.input("masks", (rows, ceil_div(vocab_size, _MASK_BITS)), "i32")


def draw_tokens(
    g: ComputeGraph, logits: NodeId, name: str, inputs: tuple[NodeId, NodeId], fed: NodeId
) -> Sequence[NodeId]:
    """The results of the op `sample`, whose settings are a new input with this `name`."""
    settings = g.input(name, (logits.shape[0], words_in(SETTINGS)), "i32")
    results: Sequence[NodeId] = Sample()(logits, settings, *inputs, fed)
    return results


def add_draws(g: ComputeGraph, logits: NodeId, tokens: NodeId, edits_per_row: int) -> None:
    """Give a step's graph the inputs of `sampling_feeds`, and the outputs that `Draws` reads."""
    rows, vocab_size = logits.shape
    inputs = draw_inputs(g, rows, vocab_size, edits_per_row)
    results = draw_tokens(g, logits, "settings", inputs, tokens)
    for name, result in zip(("picks", "ranked", "logprobs"), results, strict=True):
        g.output(name, result)


class DrawOperands:
    """Gathers the edits and the masks that rows of settings point to."""

    def __init__(self, vocab_size: int) -> None:
        self._mask_words = ceil_div(vocab_size, _MASK_BITS)
        self._edits: list[bytes] = []
        self._masks: list[Mask] = []
        self._first_edits: dict[Request, int] = {}
        self._edit_count = 0

    def settings(self, request: Request, position: int, uncounted: range = range(0)) -> bytes:
        """For the draw after `position`. `uncounted` are the rows whose tokens the host lacks."""
        sampler = request.sampler
        assert sampler
        if request not in self._first_edits:
            self._first_edits[request] = self._edit_count
            if count := len(sampler.edits):
                self._edits.append(sampler.edits.tobytes())
                self._edit_count += count
        mask_row = _ABSENT
        if (mask := request.mask_after(position)) is not None:
            mask_row = len(self._masks)
            self._masks.append(mask[: self._mask_words])
        if (forced := request.forced_after(position)) is None:
            forced = _ABSENT
        return sampler.settings(position, self._first_edits[request], uncounted, mask_row, forced)

    def settings_feed(self, settings: Sequence[bytes], rows: int) -> NDArray[np.int32]:
        return _as_words([*settings, *[_IDLE] * (rows - len(settings))], SETTINGS)

    def feeds(self) -> dict[str, NDArray[np.int32]]:
        """They hold only the rows that are used, and are left out if there are none."""
        feeds = {}
        if self._edits:
            feeds["edits"] = _as_words(self._edits, EDIT)
        if self._masks:
            feeds["masks"] = np.stack(self._masks).view(np.int32)
        return feeds


def sampling_feeds(step: ScheduledStep, rows: int, vocab_size: int) -> dict[str, NDArray[np.int32]]:
    operands, settings = DrawOperands(vocab_size), []
    for chunk in step.chunks:
        if not chunk.draws:
            settings.append(_IDLE)
        # Penalties count the tokens that the host has seen. Later ones are among the step's rows.
        first_uncounted = chunk.row_of(len(chunk.request.tokens))
        for position in range(chunk.first_drawn, chunk.end):
            uncounted = range(first_uncounted, chunk.row_of(position) + 1)
            settings.append(operands.settings(chunk.request, position, uncounted))
    return {"settings": operands.settings_feed(settings, rows), **operands.feeds()}


def _as_words(rows: Sequence[bytes], row: np.dtype[Any]) -> NDArray[np.int32]:
    return np.frombuffer(bytearray().join(rows), np.int32).reshape(-1, words_in(row))


def wanted_outputs(step: ScheduledStep) -> list[str]:
    names = ["picks"]
    samplers = (chunk.request.sampler for chunk in step.chunks if chunk.draws)
    if any(sampler and sampler.sampling.logprobs is not None for sampler in samplers):
        names += ["ranked", "logprobs"]
    if step.reads_logits:
        names.append("logits")
    return names


class Draws:
    """The `Outcome` of a step."""

    def __init__(self, outputs: Mapping[str, NDArray[Any]]) -> None:
        self._outputs = outputs
        self._tokens, self._statuses = outputs["picks"].tolist()

    def pick(self, chunk: Chunk, index: int) -> Pick:
        row, sampler = chunk.draw_row + index, chunk.request.sampler
        if self._statuses[row] != DRAWN:
            raise InvalidValueError(_PROBLEMS[self._statuses[row]])
        if sampler is None or (count := sampler.sampling.logprobs) is None:
            return Pick(self._tokens[row], None, {})
        # The token that was drawn comes first, and then the likeliest.
        own, *others = self._outputs["logprobs"][row, : 1 + count].tolist()
        likeliest = self._outputs["ranked"][row, 1 : 1 + count].tolist()
        return Pick(self._tokens[row], own, dict(zip(likeliest, others, strict=True)))

    def logits(self, chunk: Chunk) -> NDArray[np.float32]:
        return self._outputs["logits"][chunk.row : chunk.row + len(chunk.tokens)]
