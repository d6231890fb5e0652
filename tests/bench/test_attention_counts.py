"""What attention is held to on any hardware."""

import pytest

import trueno
from benchmarks.attention_counts import SHARING, planned, requested
from tests.support import targets

LIMITS = [(4, 1.1), (16, 1.1), (64, 4)]


@pytest.mark.parametrize("model", SHARING)
@pytest.mark.parametrize(("tokens", "most"), LIMITS)
def test_a_prompt_requests_its_keys_and_values_few_times_on_cuda(model, tokens, most):
    if "cuda" not in targets.select("cuda") or not targets.is_simulated(
        device := targets.shared_device("cuda")
    ):
        pytest.skip("only the simulator counts requests")
    assert 1 <= requested(device, SHARING[model], tokens) <= most


@pytest.mark.parametrize("target", targets.select("vulkan", "vulkan-gpu-tiles"))
@pytest.mark.parametrize(("tokens", "most"), LIMITS)
def test_heads_share_a_tile_on_wgpu(device, tokens, most):
    assert planned(device, SHARING["llama-3-8b"], tokens) <= most


def test_a_few_kernels_serve_every_size_window_and_rotation(gpu_target):
    with targets.open_target(gpu_target) as device, targets.tiled(device):
        for window, frequencies, pool in ((None, None, 64), (100, (), 32), (2000, [1, 2], 16)):
            cache = trueno.KvCache(device, pool, kv_heads=8, head_dim=8, frequencies=frequencies)
            g = trueno.ComputeGraph()
            for rows, sequences in ((1, 1), (4, 4), (64, 64), (2, 1), (16, 8), (512, 64)):
                name = f"{rows} of {sequences}"
                places = [(rows,), (sequences, 256), (sequences + 1,)][: 2 + (rows > sequences)]
                view = cache.at(*(g.input(f"{name}: {n}", x, "i32") for n, x in enumerate(places)))
                q, k = (g.input(f"{name}, {width}", (rows, width)) for width in (128, 64))
                g.output(name, g.attention(q, k, k, 16, 8, cache=view, window=window))
            device.compile(g)
        assert device.stats.compilations <= 4 + (gpu_target == "cuda")
