"""Every family's state can be saved, restored and cut back, with the results of a plain run."""

import pytest

from tests.llm.engine.support import tokens_with_guesses
from tests.llm.families import FAMILIES, IDS, exact


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_guesses_and_a_reused_beginning_change_no_token(checkpoint, family):
    path, prompt = checkpoint(family).converted(), IDS + IDS[::-1] + IDS
    with exact(path, context=256) as model:
        for sampling in ({}, {"temperature": 1, "seed": 1}):
            options = {"max_tokens": 14, "ignore_eos": True, **sampling}
            with exact(path, context=256) as cold:
                expected = cold.generate_sync(prompt, **options).tokens
            assert tokens_with_guesses(model, prompt, expected, **options) == expected
        stats = model.stats
        assert 0 < stats.accepted_tokens < stats.guessed_tokens
        assert stats.prompt_tokens < len(prompt) + 16
