"""Every family's state can be saved, restored and cut back, with the results of a plain run."""

import pytest

from tests.llm.families import FAMILIES, IDS, exact
from trueno.llm.model import prepare


class PartlyRight:
    """Guesses three tokens of a known text, and spoils every fifth."""

    cost = 0.0

    def __init__(self, text):
        self.drafter = self
        self.guesses = [token if place % 5 else token ^ 1 for place, token in enumerate(text)]

    def odds(self, tokens):
        return [1.0] * 3

    def note(self, guessed, right):
        pass

    def draft(self, wanted):
        return [self.guesses[len(request.tokens) :][:length] for request, length in wanted]


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_guesses_and_a_reused_beginning_change_no_token(checkpoint, family):
    path, prompt = checkpoint(family).converted(), IDS + IDS[::-1] + IDS
    with exact(path, context=256) as model:
        for sampling in ({}, {"temperature": 1, "seed": 1}):
            options = {"max_tokens": 14, "ignore_eos": True, **sampling}
            with exact(path, context=256) as cold:
                expected = cold.generate_sync(prompt, **options).tokens
            job = prepare(model, prompt, options)
            job.request.guess_sources = [PartlyRight(prompt + expected)]
            assert [piece.token for piece in job.stream_sync()] == expected
        stats = model.stats
        assert 0 < stats.accepted_tokens < stats.guessed_tokens
        assert stats.prompt_tokens < len(prompt) + 16
