"""The counts that the products' speed on a GPU rests on."""

import pytest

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
    assert counts.shaders(targets.shared_device("cuda")) <= 21


@pytest.mark.platforms
def test_the_gemm_takes_few_instructions_with_and_without_int8_dot_products():
    assert 0.25 < counts.amd_instructions(int8_dot=1) <= 0.55
    assert 1 < counts.amd_instructions(int8_dot=0) <= 1.4
