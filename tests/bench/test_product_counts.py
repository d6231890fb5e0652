"""The counts that the products' speed on a GPU rests on."""

import pytest

from benchmarks import gemm_counts
from benchmarks import product_counts as counts
from tests.support import targets

pytestmark = pytest.mark.skipif(targets.HARDWARE_ONLY, reason="these need no GPU")


@pytest.fixture(scope="module")
def apple():
    with targets.open_profile("apple") as device:
        yield device


@pytest.mark.parametrize("tokens", [9, 33, 64, 65, 200, 512])
def test_each_product_of_a_prompt_has_256_workgroups(apple, tokens):
    assert counts.fewest_workgroups(apple, tokens) >= 256


def test_decoding_requests_a_quarter_as_many_bytes_of_activations_as_of_weights(apple):
    assert [x.kernel.name for x in counts.products(apple, 1)[:4]] == ["gemv"] * 4
    assert counts.activation_share(apple) <= 0.25


def test_a_models_products_take_20_shaders_for_any_number_of_tokens(apple):
    assert counts.shaders(apple) <= 20


def test_on_cuda_they_take_30_since_the_gemms_tile_follows_the_tokens():
    assert counts.shaders(targets.shared_device("cuda")) <= 30


@pytest.mark.parametrize("model", gemm_counts.MODELS)
@pytest.mark.parametrize("card", gemm_counts.CARDS.values(), ids=gemm_counts.CARDS)
def test_the_gemms_waves_are_85_percent_full_from_9_to_512_tokens(card, model):
    for tokens in gemm_counts.TOKENS:
        launches = gemm_counts.gemms(targets.shared_device("cuda"), card, model, tokens)
        assert len(launches) == 7
        assert 0.85 <= gemm_counts.wave_fill(launches, card) <= 1, tokens


@pytest.mark.parametrize("architecture", [80, 86, 90, 120])
def test_the_gemm_has_three_stages_and_for_few_tokens_32_kb_in_flight(architecture):
    device, card = targets.shared_device("cuda"), gemm_counts.Card(architecture, 82)
    for model in gemm_counts.MODELS:
        for tokens in (9, 32, 64, 512):
            for block in map(gemm_counts.block_of, gemm_counts.gemms(device, card, model, tokens)):
                assert block.stages >= 3
                assert tokens > 32 or block.bytes_in_flight >= 32 << 10


@pytest.mark.platforms
def test_the_gemm_takes_few_instructions_with_and_without_int8_dot_products():
    assert 0.25 < counts.amd_instructions(int8_dot=1) <= 0.55
    assert 1 < counts.amd_instructions(int8_dot=0) <= 1.4
