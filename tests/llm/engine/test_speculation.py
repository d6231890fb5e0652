"""Speculation changes the number of passes, and nothing else."""

from dataclasses import replace

import pytest

import trueno
from tests.llm.engine.support import KINDS, load
from trueno.llm.engine.requests import DraftRequest, Request
from trueno.llm.engine.speculation import Lookup
from trueno.llm.synthetic import SHAPES, write_random_model

#: Only these few tokens come, so the text soon repeats itself.
FEW = dict.fromkeys((5, 6, 7), 30)


def same(a, b):
    logprobs = [[entry.logprob for entry in done.logprobs or ()] for done in (a, b)]
    return a.tokens == b.tokens and logprobs[0] == pytest.approx(logprobs[1], abs=1e-4)


WAYS = {
    "greedy": {"logit_bias": FEW},
    "sampled": {"temperature": 1.5, "top_p": 0.9, "seed": 1, "logit_bias": FEW, "logprobs": 2},
    "penalties": {"frequency_penalty": 0.3, "repetition_penalty": 1.1, "logit_bias": FEW},
    "grammar": {"regex": "(0123[4-6]){40}", "temperature": 1, "seed": 2, "logprobs": 0},
}


def check_every_way(model, speculate):
    for way, options in WAYS.items():
        options = {"max_tokens": 60, "ignore_eos": True, **options}
        plain, before = model.generate_sync([5, 6, 7, 5, 6], **options), model.stats
        assert same(model.generate_sync([5, 6, 7, 5, 6], speculate=speculate, **options), plain)
        assert model.stats.accepted_tokens > before.accepted_tokens, way
    assert model.stats.accepted_tokens < model.stats.guessed_tokens


@pytest.mark.parametrize("kind", KINDS)
def test_lookup_gives_the_tokens_that_come_without_it(path_of, kind):
    with load(path_of(kind), "native") as model:
        check_every_way(model, "lookup")


@pytest.mark.parametrize("kind", KINDS)
def test_auto_makes_almost_no_guesses_on_a_text_that_cannot_be_guessed(path_of, kind):
    options = {"max_tokens": 400, "ignore_eos": True, "temperature": 1e6, "seed": 0}
    with load(path_of(kind), "native", context=512) as model:
        model.generate_sync(
            range(50), speculate="auto", logit_bias=dict.fromkeys(range(40), 1e8), **options
        )
        assert model.stats.guessed_tokens <= 12 and model.stats.steps_ahead >= 370


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize("kind", ["full", "recurrent"])
def test_a_draft_that_agrees_gives_eight_tokens_a_pass(path_of, kind, temperature):
    path = path_of(kind)
    options = {"max_tokens": 45, "ignore_eos": True, "temperature": temperature, "seed": 3}
    with load(path) as model, load(path) as draft:
        done = model.generate_sync([1, 2], speculate=draft, **options)
        assert model.stats.steps <= 8 and model.stats.accepted_tokens == model.stats.guessed_tokens
        assert done == model.generate_sync([1, 2], **options)
        assert draft.stats.free_pages == draft.stats.pages


@pytest.mark.parametrize("trouble", ["disagrees", "is too short", "closes"])
def test_a_draft_in_trouble_costs_only_time(path, tmp_path, trouble):
    other = write_random_model(tmp_path / "draft.gguf", replace(SHAPES["tiny"], layers=1), seed=9)
    options = {"max_tokens": 80, "ignore_eos": True}
    with load(path) as model, load(other, context=8 if trouble == "is too short" else 128) as draft:
        pieces = model.stream_sync([1, 2], speculate=draft, **options)
        if trouble == "closes":
            draft.close()
        assert [piece.token for piece in pieces] == model.generate_sync([1, 2], **options).tokens
        assert model.stats.guessed_tokens <= 24


def test_an_unfit_draft_is_refused(path):
    with load(path) as model, trueno.llm.load(path, trueno.open_device("cpu")) as far:
        for draft, problem in ((model, "itself"), (far, "another device"), ("ngram", "'ngram'")):
            with pytest.raises(trueno.TruenoError, match=f"speculate.*{problem}"):
                model.stream_sync([1], speculate=draft)


@pytest.mark.parametrize(
    ("tokens", "guess"),
    [
        ([1, 2, 3, 4, 5, 6, 9, 1, 2], [3, 4, 5]),
        ([1, 2, 3, 7, 7, 7, 8, 2, 3, 9, 1, 2, 3], [7, 7, 7]),
        ([4, 5, 4, 5], [4, 5, 4]),
        ([1, 2, 3, 2], []),
        ([1], []),
    ],
)
def test_lookup_follows_the_longest_match(tokens, guess):
    assert Lookup().draft([DraftRequest(Request(tokens, 99, 0), 3)]) == [guess]
