"""A whole model on each GPU backend, with no download: what scripts/gpu-check tries first."""

import numpy as np
import pytest

import trueno
from tests.support import targets
from tests.support.reference import reference_logits
from trueno.llm.synthetic import write_random_model


@pytest.mark.parametrize(
    "target", targets.select("vulkan", "cuda"), ids=lambda name: targets.TARGETS[name]["backend"]
)
def test_greedy_decoding_picks_the_references_best_tokens(device, tmp_path):
    path, prompt = write_random_model(tmp_path / "m.gguf"), list(range(5, 25))
    with trueno.llm.load(path, device) as model:
        tokens = model.generate_sync(prompt, max_tokens=12, temperature=0, ignore_eos=True).tokens
    logits = reference_logits(path, [*prompt, *tokens])[len(prompt) - 1 : -1]
    # Int8 activations may swap two tokens that are this close. A random one is 3 or more behind.
    assert len(tokens) == 12 and (logits.max(1) - logits[np.arange(12), tokens]).max() < 0.2
