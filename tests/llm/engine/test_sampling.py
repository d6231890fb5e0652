import numpy as np
import pytest
import torch
import transformers

from trueno.core.errors import TruenoError
from trueno.graph.ops.sampling import Sample
from trueno.llm.engine.sampling import Sampler, Sampling

UNFILTERED = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0}
LOGITS = np.random.default_rng(0).normal(0, 4, 700).astype(np.float32)
PROMPT = np.argsort(LOGITS)[[0, -1, -3, -3]].tolist()


def draw(sampling: Sampling, count: int, logits: np.ndarray = LOGITS) -> list[int]:
    sampler = Sampler(sampling, PROMPT)
    rows = b"".join(sampler.settings(position, 0, range(0), -1, -1) for position in range(count))
    settings = np.frombuffer(rows, np.int32).reshape(count, -1)
    edits = sampler.edits.view(np.int32).reshape(-1, 3)
    return (
        Sample()
        .numpy(np.tile(logits, (count, 1)), settings, edits, None, np.arange(0))[0][0]
        .tolist()
    )


def probabilities_by_transformers(sampling: Sampling) -> np.ndarray:
    scores = torch.tensor(LOGITS, dtype=torch.float64)[None]
    for warper in (
        transformers.RepetitionPenaltyLogitsProcessor(sampling.repetition_penalty),
        transformers.TemperatureLogitsWarper(sampling.temperature),
        transformers.TopKLogitsWarper(sampling.top_k or len(LOGITS)),
        transformers.TopPLogitsWarper(sampling.top_p),
        transformers.MinPLogitsWarper(sampling.min_p),
    ):
        scores = warper(torch.tensor([PROMPT]), scores)
    return scores.softmax(-1)[0].numpy()


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05},
        UNFILTERED,
        UNFILTERED | {"temperature": 2.5},
        UNFILTERED | {"top_k": 5},
        UNFILTERED | {"top_k": 60, "temperature": 9},
        UNFILTERED | {"top_k": 10**6},
        UNFILTERED | {"top_p": 0.7},
        UNFILTERED | {"min_p": 0.1},
        UNFILTERED | {"repetition_penalty": 1.2},
        {"temperature": 3, "top_k": 30, "top_p": 0.7, "min_p": 0.2},
    ],
    ids=str,
)
def test_tokens_follow_the_distribution_that_transformers_defines(settings):
    sampling, draws = Sampling(seed=0, **settings), 4000
    expected = draws * probabilities_by_transformers(sampling)
    counts = np.bincount(draw(sampling, draws), minlength=len(LOGITS))
    assert not counts[expected == 0].any()
    assert (abs(counts - expected) < 4 * np.sqrt(expected) + 3).all()


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("temperature", -1),
        ("temperature", np.nan),
        ("temperature", np.inf),
        ("temperature", "0.5"),
        ("top_k", 2.5),
        ("top_k", True),
        ("top_p", 1.5),
        ("min_p", None),
        ("seed", -1),
        ("repetition_penalty", 0),
        ("presence_penalty", np.nan),
        ("frequency_penalty", np.inf),
        ("logprobs", 21),
    ],
)
def test_a_bad_setting_is_named_with_its_value(name, value):
    with pytest.raises(TruenoError, match=f"{name} must be .*, not {value!r}"):
        Sampling(**{name: value})


@pytest.mark.parametrize(
    "bias",
    [
        [1],
        {"1": 2},
        {-1: 2},
        {1: np.nan},
        {1: np.inf},
        {1: -(10**400)},
        dict.fromkeys(range(1025), 1),
    ],
    ids=lambda bias: str(bias)[:12],
)
def test_a_bad_bias_is_refused(bias):
    with pytest.raises(TruenoError, match="logit_bias"):
        Sampling(logit_bias=bias)


@pytest.mark.filterwarnings("error")
def test_numpy_numbers_are_settings_too():
    assert repr(Sampling(np.float32(0.5), np.int64(3))) == repr(Sampling(0.5, 3))
