"""Attention with a KV cache, against attention over whole sequences in float64."""

import dataclasses
from functools import partial
from itertools import pairwise

import numpy as np
import pytest
from gguf import GGMLQuantizationType, quants
from hypothesis import given, settings
from hypothesis import strategies as st

import trueno
from tests.support import oracles, targets
from tests.support.guards import assert_close, compute
from trueno.kernels import tiles
from trueno.runtime.executor import executor_of

# A value on the edge between two levels of q8_0 may fall to either side.
TOLERANCES = {"f32": 1e-5, "f16": 1e-3, "q8_0": 1e-2}


def as_stored(x, dtype):
    if dtype == "q8_0":
        kind = GGMLQuantizationType.Q8_0
        return quants.dequantize(quants.quantize(x.astype(np.float32), kind), kind)
    return x.astype(np.float16 if dtype == "f16" else float)


@pytest.fixture(params=targets.select("cpu", "native", "vulkan", "vulkan-gpu-tiles", "cuda"))
def target(request):
    """OpenGL would compile the same kernels again, so only one test runs on it."""
    return request.param


class Layer:
    """A cache, and sequences of random q, k and v to feed it."""

    def __init__(self, device, rng, shape, lengths, dtype="f32", rotary=None, pool=None, **options):
        self.device, self.dtype, self.options = device, dtype, options
        self.heads, self.kv_heads, self.head_dim = shape
        self.value_dim = options.pop("value_dim", self.head_dim)
        self.latent = options.pop("latent", False)
        self.rotary = {"style": "normal", "magnitude": 1.0, **(rotary or {})}
        self.rotary.setdefault("frequencies", 1e4 ** -np.linspace(0, 1, shape[2] // 2, False))
        widths = [count * self.head_dim for count in (self.heads, self.kv_heads)]
        widths.append(self.kv_heads * self.value_dim)
        self.inputs = [[rng.standard_normal((n, w), np.float32) for w in widths] for n in lengths]
        each = -(-max(lengths) // 16)
        self.tables = rng.permutation(each * len(lengths)).reshape(-1, each)
        self.cache = trueno.KvCache(
            device,
            pool or 16 * self.tables.size,
            kv_heads=self.kv_heads,
            head_dim=self.head_dim,
            dtype=dtype,
            value_dim=self.value_dim,
            latent=self.latent,
            **self.rotary,
        )

    def rotated(self, x, angles=None):
        """As complex numbers, unlike the library."""
        pairs = len(self.rotary["frequencies"])
        order = np.arange(2 * pairs)
        order = order.reshape(2, -1) if self.rotary["style"] == "neox" else order.reshape(-1, 2).T
        heads = x.astype(float).reshape(len(x), -1, self.head_dim)
        angles = np.arange(len(x))[:, None] if angles is None else angles
        turns = np.exp(1j * angles * self.rotary["frequencies"])[:, None]
        turned = (heads[..., order[0]] + 1j * heads[..., order[1]]) * turns
        turned *= self.rotary["magnitude"]
        heads[..., order[0]], heads[..., order[1]] = turned.real, turned.imag
        return heads.reshape(x.shape)

    def expected(self, sequence, start, stop):
        q, k, v = (x[:stop] for x in self.inputs[sequence])
        k, v = as_stored(self.rotated(k), self.dtype), as_stored(v, self.dtype)
        if self.latent:
            v = k.reshape(stop, self.kv_heads, -1)[..., -self.value_dim :].reshape(stop, -1)
        q = self.rotated(q)[start:]
        return oracles.attention(q, k, v, self.heads, self.kv_heads, **self.options)

    def attend(self, b, rows, view):
        options = dict(self.options)
        if "sinks" in options:
            options["sinks"] = b.upload(options["sinks"])
        q, k, v = rows
        return b.attention(
            q, k, None if self.latent else v, self.heads, self.kv_heads, cache=view, **options
        )

    def poison(self, b):
        """Fills the cache with NaNs."""
        tokens = 16 * self.tables.size
        rows = [b.upload(np.full((tokens, x.shape[1]), np.nan)) for x in self.inputs[0]]
        return self.attend(b, rows, self.cache.at(b.upload(range(tokens), "i32")))

    def check(self, *runs, padding=0, form="starts"):
        """One step of runs (sequence, start, stop). Tables list only the pages that may be read."""
        runs = [run or (0, 0, 0) for run in runs]
        tables = np.full((len(runs), self.tables.shape[1]), -7)
        for table, (sequence, start, stop) in zip(tables, runs, strict=True):
            oldest = max(start + 1 - self.options.get("window", stop), 0)
            needed = slice(oldest // 16, -(-stop // 16))
            table[needed] = self.tables[sequence, needed]
        rows = [
            np.pad(
                np.concatenate([self.inputs[s][i][a:b] for s, a, b in runs]), [(0, padding), (0, 0)]
            )
            for i in range(3)
        ]
        # Rows after the last sequence are padding, whatever their positions say.
        filler = 9999 if form == "starts" else -1
        positions = [*(p for _, a, b in runs for p in range(a, b)), *[filler] * padding]
        places = {
            "starts": (tables, np.cumsum([0, *(b - a for _, a, b in runs)])),
            "one": (tables[0],),
            "rows": (np.pad(tables, [(0, padding), (0, 0)]),),
        }[form]

        def build(b):
            view = self.cache.at(*(b.upload(x, "i32") for x in (positions, *places)))
            return self.attend(b, [b.upload(x) for x in rows], view)

        result = compute(self.device, build, fused=True)
        expected = np.concatenate([self.expected(*run) for run in runs if run[2] > run[1]])
        assert_close(result, np.pad(expected, [(0, padding), (0, 0)]), TOLERANCES[self.dtype])

    def check_every_form(self):
        """For three sequences of 150 tokens."""
        self.check((0, 0, 1), form="one")
        self.check((0, 1, 19), form="one", padding=2)
        self.check((1, 0, 70), None, (0, 19, 20), (2, 0, 15), None, padding=3)
        self.check((0, 20, 21), (2, 15, 16), (1, 70, 71), form="rows", padding=1)
        self.check((2, 16, 17), (1, 71, 148), (0, 21, 24))
        self.check((1, 148, 149), (2, 17, 18), form="rows")


@pytest.mark.parametrize(
    ("shape", "dtype", "rotary"),
    [
        ((6, 2, 64), "f32", {}),
        ((2, 1, 128), "f16", {"style": "neox"}),
        ((3, 3, 8), "f16", {"style": "neox"}),
        ((2, 2, 80), "f16", {}),
        ((6, 2, 64), "q8_0", {}),
        ((6, 2, 64), "f32", {"style": "neox", "frequencies": [1, 0.3, 0], "magnitude": 1.2}),
        ((6, 2, 64), "f32", {"frequencies": [1, 0.3, 0.1, 0.01, 4], "magnitude": 0.7}),
        ((6, 2, 64), "f32", {"frequencies": []}),
        *(
            pytest.param(shape, dtype, {}, marks=pytest.mark.slow)
            for shape, dtype in (((16, 1, 96), "q8_0"), ((7, 1, 256), "f16"), ((4, 2, 512), "f16"))
        ),
    ],
    ids=str,
)
def test_prompts_and_decoding_rows_share_steps(device, rng, shape, dtype, rotary):
    Layer(device, rng, shape, [150] * 3, dtype, rotary).check_every_form()


@pytest.mark.parametrize(
    ("shape", "value_dim", "latent", "dtype"),
    [
        ((4, 2, 24), 16, True, "f32"),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in (
                ((4, 2, 24), 8, False, "f32"),
                ((4, 2, 96), 64, False, "f16"),
                ((4, 2, 96), 32, False, "q8_0"),
                ((5, 1, 96), 64, True, "f16"),
                ((5, 1, 96), 64, True, "q8_0"),
                ((4, 1, 576), 512, True, "f16"),
            )
        ),
    ],
    ids=str,
)
def test_values_may_be_shorter_than_keys_or_their_end(device, rng, shape, value_dim, latent, dtype):
    layer = Layer(
        device, rng, shape, [150] * 3, dtype, value_dim=value_dim, latent=latent, window=90
    )
    with np.errstate(invalid="ignore"):
        compute(device, layer.poison)
    layer.check_every_form()


@pytest.mark.parametrize("sees_span", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_a_place_sets_a_rows_angles_and_what_it_sees_apart_from_its_slot(device, rng, sees_span):
    layer, window = Layer(device, rng, (6, 2, 64), [41]), 9
    positions, axes = np.arange(41), rng.integers(0, 3, 32)
    places = np.column_stack([positions, positions, positions, rng.integers(0, 999, (41, 3))])
    places[5:30, 1:3] = 5, 29
    q, k, v = layer.inputs[0]

    def step(b, rows):
        view = layer.cache.at(b.upload(positions[rows], "i32"))
        view = view.placed(b.upload(places[rows].ravel(), "i32"), tuple(axes.tolist()), sees_span)
        return b.attention(*(b.upload(x[rows]) for x in (q, k, v)), 6, 2, cache=view, window=window)

    results = [compute(device, partial(step, rows=rows)) for rows in (slice(40), slice(40, 41))]
    is_seen = np.tri(41, dtype=bool) & ~np.tri(41, k=-window, dtype=bool)
    is_seen[5:30, 5:30] |= sees_span
    q, k = (layer.rotated(x, places[:, 3 + axes]) for x in (q, k))
    expected = oracles.attention(q, k, v, 6, 2, causal=False, bias=np.where(is_seen, 0, -np.inf))
    assert_close(np.concatenate(results), expected, TOLERANCES["f32"])


def test_a_latent_cache_stores_only_the_keys(device):
    before = device.stats.bytes_in_use
    cache = trueno.KvCache(device, 1024, kv_heads=1, head_dim=576, value_dim=512, latent=True)
    assert device.stats.bytes_in_use - before <= 1.1 * 1024 * 576 * 2
    batch = trueno.GpuCommandBatch(device)
    x = batch.upload(np.ones((1, 576)))
    with pytest.raises(ValueError, match="pass v=None"):
        batch.attention(x, x, x, cache=cache.at(batch.upload([0], "i32")))


@pytest.mark.parametrize("window", [1, 16, 37])
def test_a_window_reads_nothing_older(device, rng, window):
    Layer(device, rng, (6, 2, 64), [150] * 3, window=window).check_every_form()


@pytest.mark.parametrize("dtype", ["f32", "f16"])
def test_a_scale_a_soft_cap_and_sinks(device, rng, dtype):
    options = {"scale": 0.2, "soft_cap": 1.5, "sinks": np.float32([0, 3, -2, 200]), "window": 50}
    Layer(device, rng, (4, 2, 16), [150] * 3, dtype, **options).check_every_form()


def test_a_window_needs_only_a_ring_of_pages(device, rng):
    layer = Layer(device, rng, (6, 2, 64), [200], pool=48, window=20)
    layer.tables = np.arange(13)[None] % 3
    for start in range(0, 200, 20):
        layer.check((0, start, start + 9), form="one")
        layer.check((0, start + 9, start + 19), form="one")
        layer.check((0, start + 19, start + 20), form="one")


@pytest.mark.parametrize("target", targets.select(*targets.TARGETS))
@pytest.mark.parametrize("dtype", ["f32", "q8_0"])
def test_what_a_recycled_page_holds_reaches_no_sum(device, rng, dtype):
    layer = Layer(device, rng, (6, 2, 64), [150] * 3, dtype, window=37)
    with np.errstate(invalid="ignore"):
        compute(device, layer.poison)
    layer.check_every_form()


@settings(max_examples=8)
@given(
    steps=st.lists(
        st.lists(st.sampled_from([0, 1, 2, 21, 22]), min_size=4, max_size=4), max_size=3
    ),
    window=st.integers(1, 70),
    padding=st.integers(0, 30),
)
def test_any_mix_of_runs(gpu, steps, window, padding):
    layer = Layer(gpu, np.random.default_rng(1), (6, 2, 64), [66] * 4, window=window)
    ends = np.cumsum([[0] * 4, *steps], 0)
    for before, after in pairwise(ends):
        if (after > before).any():
            layer.check(*zip(range(4), before, after, strict=True), padding=padding)


def test_a_sequence_reads_pages_that_a_later_one_writes_in_the_same_step(device, rng):
    layer = Layer(device, rng, (6, 2, 64), [40, 40])
    layer.tables[0, :2] = layer.tables[1, :2]
    for mine, theirs in zip(*layer.inputs, strict=True):
        mine[:32] = theirs[:32]
    layer.check((0, 32, 40), (1, 0, 40))


def test_a_layer_reads_the_keys_and_values_of_another(device, rng):
    layer = Layer(device, rng, (4, 2, 16), [40], window=9)
    _, k, v = layer.inputs[0]
    owners_q = np.ones((40, 64))
    for start, stop in ((0, 1), (1, 39), (39, 40)):

        def build(b, rows=slice(start, stop)):
            view = layer.cache.at(b.upload(range(40)[rows], "i32"))
            layer.attend(b, [b.upload(x[rows]) for x in (owners_q, k, v)], view)
            return layer.attend(b, [b.upload(layer.inputs[0][0][rows]), None, None], view)

        assert_close(compute(device, build, fused=True), layer.expected(0, start, stop))


@pytest.mark.parametrize("normed", ["q", "qkv"])
def test_head_norms_are_part_of_attention(gpu, rng, normed):
    layer = Layer(gpu, rng, (4, 2, 16), [20])
    q, k, _ = layer.inputs[0]
    raw, gammas = {"q": q, "k": k, "v": k}, {name: rng.uniform(0.5, 2, 16) for name in normed}
    for name, gamma in gammas.items():
        heads = raw[name].reshape(-1, 16).astype(float)
        heads *= gamma / np.sqrt(np.square(heads).mean(-1, keepdims=True) + 1e-6)
        layer.inputs[0]["qkv".index(name)] = heads.reshape(20, -1)
    if "v" not in normed:
        layer.inputs[0][2] = k

    for start, stop, launches in ((0, 19, 2), (19, 20, 1)):

        def build(b, rows=slice(start, stop)):
            def head_norm(name, x):
                if name not in gammas:
                    return x
                return b.reshape(
                    b.rms_norm(b.reshape(x, (-1, 16)), b.upload(gammas[name])), x.shape
                )

            queries, keys = b.upload(q[rows]), b.upload(k[rows])
            view = layer.cache.at(b.upload(range(20)[rows], "i32"))
            return layer.attend(b, list(map(head_norm, "qkv", (queries, keys, keys))), view)

        before = gpu.stats.launches
        assert_close(compute(gpu, build, fused=True), layer.expected(0, start, stop))
        assert gpu.stats.launches - before == launches


def test_what_f16_cannot_hold_becomes_its_largest_value(device):
    cache = trueno.KvCache(device, 16, kv_heads=2, head_dim=80)
    for positions in ([0], [0, 1]):

        def build(b, positions=positions):
            q, v = (b.upload(np.full((len(positions), 160), x)) for x in (0.0, -1e6))
            return b.attention(q, v, v, 2, cache=cache.at(b.upload(positions, "i32")))

        assert_close(compute(device, build), np.full((len(positions), 160), -65504))


@pytest.mark.parametrize(("shape", "dtype"), [((2, 2, 80), "f16"), ((6, 2, 64), "q8_0")])
@pytest.mark.parametrize("which", [1, 2], ids=["k", "v"])
def test_a_nan_is_not_lost_in_the_cache(device, rng, shape, dtype, which):
    layer = Layer(device, rng, shape, [3], dtype)
    layer.inputs[0][which][0, 5] = np.nan
    for rows in (slice(1), slice(2), slice(2, 3)):

        def build(b, rows=rows):
            view = layer.cache.at(b.upload(range(3)[rows], "i32"))
            return layer.attend(b, [b.upload(x[rows]) for x in layer.inputs[0]], view)

        result = compute(device, build)
        assert np.isnan(result[:, 5]).all() and np.isfinite(result[:, -1]).all()


def test_a_pool_may_be_larger_than_one_binding(gpu, rng, monkeypatch):
    driver = executor_of(gpu).driver
    monkeypatch.setattr(driver, "limits", dataclasses.replace(driver.limits, binding_bytes=2**20))
    assert trueno.KvCache.most_tokens(gpu, 64, "f32") == 2048
    before = gpu.stats.bytes_in_use
    layer = Layer(gpu, rng, (9, 3, 64), [150] * 3, pool=1024)
    assert gpu.stats.bytes_in_use - before > 2**20
    layer.tables += 34
    layer.check_every_form()
    with pytest.raises(trueno.TruenoError, match=r"2,064 tokens .* at most 2,048"):
        trueno.KvCache(gpu, 2064, kv_heads=3, head_dim=64, dtype="f32")


def test_positions_may_be_computed_in_the_memory_of_a_large_temporary(device, rng):
    layer = Layer(device, rng, (3, 3, 8), [2])
    layer.check((0, 0, 1), form="one")

    def build(b):
        one_hot = b.upload(np.eye(1, 40_000, 1))
        large = b.add(b.copy(one_hot), b.copy(one_hot))
        position = b.argmax(b.slice(large, 0, 2, axis=-1), -1)
        return layer.attend(b, [b.upload(x[1:]) for x in layer.inputs[0]], layer.cache.at(position))

    assert_close(compute(device, build, fused=True), layer.expected(0, 1, 2))


@pytest.mark.parametrize(
    "choice",
    [{name: v} for name, values in tiles.CHOICES.items() for v in values if "attention" in name],
    ids=str,
)
def test_a_long_context_is_split_and_merged(gpu, rng, choice):
    layer = Layer(gpu, rng, (2, 1, 16), [1300], "f16")
    with targets.tiled(gpu, **choice):
        for start, stop in ((0, 1), (1, 32), (32, 33), (33, 1290), (1290, 1299), (1299, 1300)):
            before = gpu.stats.launches
            layer.check((0, start, stop), form="one")
            launches = 1 + (stop > start + 1) + (choice.get("attention_splits") != 1)
            # A long run may fill the device with no split.
            assert gpu.stats.launches - before == launches or stop - start > 1000
        layer.check((0, 1299, 1300), form="rows", padding=1)
        layer.options = {"window": 1100}
        layer.check((0, 1280, 1299), padding=1)
        layer.check((0, 1299, 1300), form="one")


@pytest.mark.parametrize(
    ("places", "message"),
    [
        *(([[0, p][-rows:], [0, 1]], f"position {p} is out") for p in (32, -2) for rows in (1, 2)),
        *(([[0, 16][-rows:], [0, 2]], "page 2 is out of range") for rows in (1, 2)),
        *(
            ([[0, 0], [[0], [1]], starts], f"starts must rise .* one is {wrong}")
            for starts, wrong in (([1, 1, 2], 1), ([0, 2, 1], 1), ([0, 1, 3], 3), ([0, 1, -1], -1))
        ),
    ],
)
def test_a_place_outside_the_cache_is_an_error(device, normal, places, message):
    cache = trueno.KvCache(device, 32, kv_heads=1, head_dim=8, dtype="f32")

    def build(b):
        view = cache.at(*(b.upload(x, "i32") for x in places))
        return b.attention(*map(b.upload, normal(3, len(places[0]), 8)), cache=view)

    with pytest.raises(trueno.TruenoError, match=f"attention: {message}"):
        compute(device, build)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"head_dim": 48, "dtype": "q8_0"}, "multiple of 32, not 48"),
        ({"head_dim": 8, "value_dim": 16}, "value_dim, 16, cannot be above"),
        ({"head_dim": 16, "value_dim": 12}, "multiple of 8, not 12"),
        ({"head_dim": 8, "dtype": "q4_0"}, "not 'q4_0'"),
        ({"head_dim": 8, "frequencies": [1] * 5}, "at most 4 frequencies, not 5"),
        ({"head_dim": 8, "frequencies": [np.nan]}, "must be finite"),
    ],
)
def test_a_cache_that_cannot_be_is_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        trueno.KvCache(targets.shared_device("cpu"), 16, kv_heads=1, **settings)
