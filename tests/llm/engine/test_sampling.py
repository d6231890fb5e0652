import numpy as np
import pytest
import torch
import transformers

from trueno.core.errors import TruenoError
from trueno.graph.sampling import sample
from trueno.llm.engine.sampling import Sampler, Sampling

UNFILTERED = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0}
LOGITS = np.random.default_rng(0).normal(0, 4, 700).astype(np.float32)


def draw(sampling: Sampling, count: int, logits: np.ndarray = LOGITS) -> list[int]:
    sampler = Sampler(sampling)
    rows = b"".join(sampler.settings(position, 0, range(0), -1, -1) for position in range(count))
    settings, none = np.frombuffer(rows, np.int32).reshape(count, -1), np.zeros((1, 3), np.int32)
    return sample(np.tile(logits, (count, 1)), settings, none, none, none[0])[0][0].tolist()


def probabilities_by_transformers(sampling: Sampling) -> np.ndarray:
    scores = torch.tensor(LOGITS, dtype=torch.float64)[None]
    for warper in (
        transformers.TemperatureLogitsWarper(sampling.temperature),
        transformers.TopKLogitsWarper(sampling.top_k or len(LOGITS)),
        transformers.TopPLogitsWarper(sampling.top_p),
        transformers.MinPLogitsWarper(sampling.min_p),
    ):
        scores = warper(None, scores)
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
    "settings",
    [{"temperature": 0}, {"temperature": 1e-320}, {"top_k": 1}, {"top_p": 0}, {"min_p": 1}],
)
def test_each_setting_at_its_extreme_takes_the_likeliest_token(settings):
    assert set(draw(Sampling(**UNFILTERED | settings), 50)) == {LOGITS.argmax()}


def test_top_k_keeps_exactly_k_of_equal_and_huge_logits():
    logits = np.full(1000, 3e38, np.float32)
    logits[0] = -3e38
    assert set(draw(Sampling(temperature=0.8, top_k=3, seed=0), 100, logits)) == {1, 2, 3}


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
    ],
)
def test_a_bad_setting_is_named_with_its_value(name, value):
    with pytest.raises(TruenoError, match=f"{name} must be .*, not {value!r}"):
        Sampling(**{name: value})


@pytest.mark.filterwarnings("error")
def test_numpy_numbers_are_settings_too():
    assert repr(Sampling(np.float32(0.5), np.int64(3))) == repr(Sampling(0.5, 3))
