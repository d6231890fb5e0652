"""Every family meets the limits of Numerics when its layers lie on two devices."""

import os

import numpy as np
import pytest

from tests.llm.families import FAMILIES, IDS, exact
from tests.llm.placement.support import split_model
from tests.support import targets
from tests.support.reference import mean_kl

#: Each pair of devices, and the family that stands for all on it, since they compile many kernels.
PAIRS = {
    ("vulkan", "native"): "qwen3_5_moe_text",
    ("cuda", "native"): "gpt_oss",
    ("cuda", "cuda"): "mistral",
    ("cuda", "vulkan"): "gemma4_text, shared KV",
}


def _cases():
    """With TRUENO_TEST_EVERY_PAIR=1, every family meets every pair."""
    usable = [pair for pair in PAIRS if all(x == "native" or targets.select(x) for x in pair)]
    for family in FAMILIES:
        # NumPy fuses nothing, so the gathers of sparse attention outgrow any estimate there.
        host = "native" if family == "qwen4_exp_text" else "cpu"
        yield pytest.param(family, (host, host), [0.5, 0.85], id=f"{family}-{host}-{host}")
        for pair in usable:
            if family == PAIRS[pair] or os.environ.get("TRUENO_TEST_EVERY_PAIR") == "1":
                name = "-".join([family, *pair])
                yield pytest.param(family, pair, [0.7], marks=pytest.mark.slow, id=name)


@pytest.mark.parametrize(("family", "pair", "shares"), list(_cases()))
def test_logits_match_transformers_across_the_cut(checkpoint, family, pair, shares):
    saved = checkpoint(family)
    expected = saved.logits(IDS[:20])
    for share in shares:
        with split_model(saved.converted(), pair, share) as model:
            np.testing.assert_allclose(model.logits_sync(IDS[:3]), expected[:3], atol=2e-3)
            np.testing.assert_allclose(model.logits_sync(IDS[:20], chunk=16), expected, atol=2e-3)


@pytest.mark.parametrize(
    "pair", [("native", "native"), pytest.param(("cuda", "vulkan"), marks=pytest.mark.slow)]
)
def test_the_default_settings_meet_the_limit_of_divergence_across_the_cut(checkpoint, pair):
    if not all(name == "native" or targets.select(name) for name in pair):
        pytest.skip("this run does not cover that GPU")
    path = checkpoint("smollm3").converted("q4_k_m")
    with exact(path) as model:
        expected = model.logits_sync(IDS, chunk=len(IDS))
    with split_model(path, pair, activations="int8", kv_dtype="f16") as model:
        for chunk in (1, 27):
            assert 0 < mean_kl(expected, model.logits_sync(IDS, chunk)) <= 6e-3
