"""The op `sample`, on every backend, against float64 and a plain sort."""

import numpy as np
import pytest

from tests.support import targets
from tests.support.guards import assert_close, compute
from trueno.graph.ops.sampling import DRAWN, EDIT, NOT_FINITE, NOTHING_ALLOWED, Sample
from trueno.llm.engine.sampling import Sampler, Sampling

pytestmark = pytest.mark.parametrize(
    "target", targets.select("cpu", "native", "vulkan", "opengl", "cuda")
)

LOGITS = np.random.default_rng(0).normal(0, 3, 301).astype(np.float32)
#: Whole numbers, so that every filter ends within a run of equal logits.
TIED = (LOGITS / 2).round()
MASK = np.random.default_rng(1).random(301) < 0.5
BEST = np.argsort(-LOGITS).tolist()
#: The prompt, the answer as far as the host has counted it, and what only the device has.
HISTORY = BEST[:4] + BEST[-2:], BEST[2:6] + BEST[3:5], [BEST[0], BEST[4], BEST[6], BEST[6]]
PENALTIES = {"repetition_penalty": 1.3, "presence_penalty": 0.7, "frequency_penalty": 0.4}
BIAS = {BEST[1]: -np.inf, BEST[3]: 1.5, BEST[6]: 0.5, BEST[-1]: 19}


def run(device, logits, samplings, mask=None, history=([], [], []), forced=-1):
    """Row i is drawn at position i."""
    prompt, answer, uncounted = history
    settings, edits, samplers = [], [np.zeros(1, EDIT)], {}
    for position, sampling in enumerate(samplings):
        if id(sampling) not in samplers:
            sampler = Sampler(sampling, prompt)
            for token in answer:
                sampler.count(token)
            samplers[id(sampling)] = sampler, sum(map(len, edits))
            edits.append(sampler.edits)
        sampler, first = samplers[id(sampling)]
        fed = range(1, 1 + len(uncounted))
        settings.append(sampler.settings(position, first, fed, -1 if mask is None else 1, forced))
    logits = np.broadcast_to(logits, (len(samplings), logits.shape[-1]))
    bits = np.zeros((2, -(-logits.shape[1] // 32) * 32), bool)
    bits[1, : logits.shape[1]] = mask
    operands = (
        np.frombuffer(b"".join(settings), np.int32).reshape(len(settings), -1),
        np.concatenate(edits).view(np.int32).reshape(-1, 3),
        np.packbits(bits, axis=1, bitorder="little").view(np.int32),
        [0, *uncounted],
    )
    picks, ranked, logprobs = compute(
        device, lambda b: [*Sample()(b.upload(logits), *(b.upload(x, "i32") for x in operands))]
    )
    return *picks, ranked, logprobs


def log_softmax(x):
    return x.astype(np.float64) - np.logaddexp.reduce(x.astype(np.float64))


def probabilities(logits, sampling, mask=None, history=([], [], [])):
    prompt, answer = history[0], history[1] + history[2]
    scores = logits.astype(np.float64)
    for token in {*prompt, *answer}:
        scores[token] *= sampling.repetition_penalty ** -np.sign(scores[token])
    for token in {*answer}:
        scores[token] -= sampling.presence_penalty + sampling.frequency_penalty * answer.count(
            token
        )
    for token, bias in sampling.logit_bias.items():
        scores[token] += bias
    scores = np.where(True if mask is None else mask, scores, -np.inf)
    order = np.argsort(-scores, kind="stable")[: sampling.top_k or None]
    odds = np.exp(log_softmax(scores[order] / sampling.temperature))
    odds *= (odds.cumsum() - odds < sampling.top_p) & (odds >= sampling.min_p * odds[0])
    return np.bincount(order, odds / odds.sum(), len(logits))


FILTERS = {"top_k": 40, "top_p": 0.9, "min_p": 0.02}
CASES = {
    "temperature": (LOGITS, {"temperature": 1.5}),
    "top_k": (LOGITS, {"temperature": 4, "top_k": 12}),
    "top_p": (LOGITS, {"temperature": 2, "top_p": 0.6}),
    "min_p": (LOGITS, {"temperature": 2, "min_p": 0.2}),
    "top_k, then top_p": (LOGITS, {"temperature": 5, "top_k": 20, "top_p": 0.5}),
    "top_p, then min_p": (LOGITS, {"temperature": 3, "top_p": 0.4, "min_p": 0.3}),
    "tied top_k": (TIED, {"temperature": 3, "top_k": 10}),
    "tied top_p": (TIED, {"temperature": 1, "top_p": 0.4}),
    "all equal": (0 * LOGITS, {"temperature": 1, "top_k": 30, "top_p": 0.35}),
    "penalties": (LOGITS, {"temperature": 1, **PENALTIES}),
    "bias and mask": (LOGITS, {"temperature": 1, "logit_bias": BIAS}, MASK),
    "all": (TIED, {"temperature": 1.2, **FILTERS, **PENALTIES, "logit_bias": BIAS}, MASK),
}


@pytest.mark.parametrize("case", CASES)
def test_draws_pass_a_chi_square_test(device, case):
    logits, settings, mask = (*CASES[case], None)[:3]
    sampling, draws = Sampling(seed=7, **settings), 600
    tokens, statuses, _, _ = run(device, logits, [sampling] * draws, mask, HISTORY)
    counts = np.bincount(tokens, minlength=len(logits))
    expected = draws * probabilities(logits, sampling, mask, HISTORY)
    assert (statuses == DRAWN).all() and not counts[expected == 0].any()
    assert counts[expected > 12].all()
    # Rare tokens share a class with their neighbours in likelihood.
    order = np.argsort(expected)
    classes = (expected[order].cumsum() // 8).astype(int)
    found, wanted = (np.bincount(classes, x[order]) for x in (counts, expected))
    found, wanted = found[wanted > 0], wanted[wanted > 0]
    # The 99.9th percentile of chi-square, after Wilson and Hilferty.
    freedom = len(wanted) - 1
    limit = freedom * (1 - 2 / (9 * freedom) + 3.09 * (2 / (9 * freedom)) ** 0.5) ** 3
    assert ((found - wanted) ** 2 / wanted).sum() < limit


@pytest.mark.parametrize("columns", [1, 3, 65, 2049, 151_937])
def test_any_vocabulary_gives_the_tokens_of_numpy_and_the_right_logprobs(device, rng, columns):
    samplings = [
        Sampling(logprobs=20),
        Sampling(1, seed=1, logprobs=0),
        Sampling(2, top_k=50, top_p=0.3, seed=2, logit_bias={columns - 1: 9}, **PENALTIES),
        Sampling(9, top_k=columns // 2, min_p=0.01, seed=3, logprobs=3),
    ]
    logits = (rng.normal(0, 3, (4, columns)) * 8).round().astype(np.float32) / 8
    mask = rng.random(columns) < 0.7
    mask[-1] = True
    history = [rng.integers(columns, size=size).tolist() for size in (200, 100, 3)]
    tokens, _, ranked, logprobs = run(device, logits, samplings, mask, history)
    plain = targets.shared_device("cpu")
    assert tokens.tolist() == run(plain, logits, samplings, mask, history)[0].tolist()
    assert tokens[0] == np.where(mask, logits[0], -np.inf).argmax()
    for row in (0, 1, 3):
        ids = [tokens[row], *np.argsort(-logits[row], kind="stable")[: samplings[row].logprobs]]
        assert ranked[row, : len(ids)].tolist() == ids
        assert_close(logprobs[row, : len(ids)], log_softmax(logits[row])[ids])


def test_each_setting_at_its_extreme_takes_the_likeliest_token(device):
    extremes = [{"top_k": 1}, {"top_p": 0}, {"top_p": 1e-44}, {"min_p": 1}]
    samplings = [Sampling(5, **extreme) for extreme in extremes]
    samplings += [Sampling(temperature) for temperature in (0, 1e-320, 2e-7)]
    assert set(run(device, LOGITS, samplings * 5)[0]) == {BEST[0]}


@pytest.mark.parametrize("temperature", [1e-6, 0.8, 1e300])
def test_top_k_keeps_exactly_k_of_equal_and_huge_logits(device, temperature):
    logits = np.full(100, 3e38, np.float32)
    logits[0] = -3e38
    assert set(run(device, logits, [Sampling(temperature, 3, seed=0)] * 30)[0]) == {1, 2, 3}


def test_a_row_that_cannot_be_drawn_says_why_and_leaves_the_others_alone(device):
    logits = np.tile(LOGITS, (8, 1))
    logits[[0, 1, 2, 3], [300, 0, 5, BEST[0]]] = np.nan, np.inf, -np.inf, np.nan
    only_one, banned = np.arange(301) == 77, {"logit_bias": {77: -np.inf}}
    samplings = [Sampling(0), Sampling(1)] * 3 + [Sampling(0, **banned), Sampling(1, 5, **banned)]
    tokens, statuses, _, _ = run(device, logits, samplings, only_one)
    assert statuses.tolist() == [NOT_FINITE] * 4 + [DRAWN] * 2 + [NOTHING_ALLOWED] * 2
    assert tokens.tolist() == [0, 0, 0, 0, 77, 77, 0, 0]


def test_a_forced_token_gets_its_logprob(device):
    tokens, _, _, logprobs = run(device, LOGITS, [Sampling(logprobs=0)], forced=BEST[-1])
    assert tokens.tolist() == [BEST[-1]]
    assert_close(logprobs[0, 0], log_softmax(LOGITS).min())
