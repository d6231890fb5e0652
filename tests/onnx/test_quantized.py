"""Networks from ONNX Runtime's quantizers stay packed on the device, and agree with it."""

import ml_dtypes
import numpy as np
import onnx
import pytest

import trueno
from tests.onnx.real import onnx_runtime, oracle
from tests.onnx.support import assert_matches, model
from tests.onnx.test_runtime_ops import one_node
from tests.support import targets
from trueno.onnx.network import programs_of

#: Of the largest value. Block scales are rounded to float16, and by default activations to int8.
EXACT, ROUNDED = 1e-3, 3e-2
ON_EACH_BACKEND = pytest.mark.parametrize(
    "target",
    [
        pytest.param(name, marks=() if name == "native" else pytest.mark.slow)
        for name in targets.select("native", "vulkan", "cuda")
    ],
)


def formats_of(network):
    launches = [launch for plan in programs_of(network).latest for launch in plan.launches]
    return {buffer.dtype for launch in launches for buffer in launch.buffers.values()}


@pytest.mark.parametrize(
    ("bits", "block_size", "depth", "has_zeros"),
    [
        (4, 32, 64, False),
        (4, 128, 200, True),
        (4, 16, 48, True),
        (8, 32, 96, True),
        (2, 32, 64, True),
    ],
)
def test_blocks_of_any_size_and_width(host, rng, normal, bits, block_size, depth, has_zeros):
    rows, blocks = 5, -(-depth // block_size)
    weights = rng.integers(256, size=(rows, blocks, block_size * bits // 8), dtype=np.uint8)
    zeros = rng.integers(256, size=(rows, -(-blocks * bits // 8)), dtype=np.uint8)
    scales = normal(rows, blocks) * np.float32(1e-6)  # Below what a float16 holds well.
    inputs = normal(2, 3, depth), weights, scales, zeros if has_zeros else None
    sizes = {"K": depth, "N": rows, "bits": bits, "block_size": block_size}
    made, fed = one_node("MatMulNBits", inputs, constants=(1, 2, 3), **sizes)
    assert_matches(trueno.onnx.load(made, host).run_sync(fed), oracle(made)(fed), EXACT)


@pytest.mark.parametrize("has_zeros", [False, True])
@pytest.mark.parametrize("dtype", [np.uint8, ml_dtypes.uint4, ml_dtypes.int4])
def test_rows_of_a_table_in_blocks(host, rng, normal, dtype, has_zeros):
    in_a_byte = 2 if dtype is np.uint8 else 1
    table, zeros = (rng.integers(256, size=(7, n // in_a_byte)).astype(dtype) for n in (64, 2))
    inputs = table, np.int64([[3, 0], [-1, 3]]), normal(7, 2), zeros if has_zeros else None
    made, fed = one_node("GatherBlockQuantized", inputs, constants=(0, 2, 3), block_size=32)
    assert_matches(trueno.onnx.load(made, host).run_sync(fed), oracle(made)(fed), EXACT)


@pytest.fixture
def network_file(tmp_path, normal):
    made = model(
        """(int64[n] ids) => (float[n,64] y) {
            e = Gather(table, ids)
            p = MatMul(e, w)
            q = Add(p, b)
            r = Relu(q)
            y = Gemm <transB = 1> (r, v, c)
        }""",
        table=normal(100, 128),
        w=normal(128, 256) / 11,
        b=normal(256),
        v=normal(64, 256) / 16,
        c=normal(64),
    )
    onnx.save(made, tmp_path / "float.onnx")
    return tmp_path / "float.onnx"


def quantized(source, how):
    onnx_runtime()
    from onnxruntime import quantization

    class Samples(quantization.CalibrationDataReader):
        batches = iter([{"ids": np.arange(100)}])

        def get_next(self):
            return next(self.batches, None)

    target, by_channel = source.with_name("quantized.onnx"), how.endswith("by channel")
    if how.startswith("dynamic"):
        kind = quantization.QuantType.QInt8 if by_channel else quantization.QuantType.QUInt8
        quantization.quantize_dynamic(source, target, per_channel=by_channel, weight_type=kind)
    else:
        form = quantization.QuantFormat[how.split()[0]]
        types = {"activation_type": quantization.QuantType.QUInt8}
        quantization.quantize_static(
            source, target, Samples(), form, per_channel=by_channel, **types
        )
    return str(target)


@pytest.mark.filterwarnings("ignore")
@ON_EACH_BACKEND
@pytest.mark.parametrize("how", ["dynamic", "dynamic by channel", "QDQ by channel", "QOperator"])
def test_int8_networks_take_about_their_file(target, network_file, how):
    path, inputs = quantized(network_file, how), {"ids": np.array([3, 99, 0])}
    with targets.open_target(target) as device:
        network = trueno.onnx.load(path, device)
        # The peer's products of bytes saturate on AVX2, so the float network is the oracle.
        assert_matches(network.run_sync(inputs), oracle(str(network_file))(inputs), 2 * ROUNDED)
        assert "q8_0" in formats_of(network)
        assert device.stats.bytes_in_use < 0.4 * network_file.stat().st_size


@pytest.mark.filterwarnings("ignore")
def test_with_float_activations_onnxs_own_rounding_is_kept(network_file):
    path, inputs = quantized(network_file, "dynamic"), {"ids": np.array([3, 99, 0])}
    network = trueno.onnx.load(path, targets.shared_device("cpu", activations="f32"))
    assert_matches(network.run_sync(inputs), oracle(path)(inputs), EXACT)


@ON_EACH_BACKEND
def test_float16_weights_stay_float16(device, normal):
    text = "(int64[n] ids) => (float16[n,64] y) { e = Gather(table, ids) y = MatMul(e, w) }"
    table, w = (normal(*shape).astype(np.float16) for shape in ((50, 96), (96, 64)))
    network = trueno.onnx.load(model(text, table=table, w=w), device)
    expected = (table[[4, -1]].astype(np.float64) @ w).astype(np.float16)
    assert_matches(network.run_sync({"ids": [4, -1]}), {"y": expected}, EXACT)
    assert "f16" in formats_of(network)


def four_bit_decoder(normal):
    """One layer as ONNX Runtime's model builder writes it, after its 4-bit quantizer."""
    onnx_runtime()
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    cache = "float[1,2,past,16] past_k, float[1,2,past,16] past_v"
    made = model(
        f"""(int64[1,n] ids, int64[1,total] mask, {cache})
            => (float[1,n,96] logits, float[1,2,total,16] k, float[1,2,total,16] v) {{
            x = Gather(table, ids)
            normed = SimplifiedLayerNormalization(x, gamma)
            qkv = MatMul(normed, w)
            count = ReduceSum(mask, ones)
            last64 = Sub(count, ones)
            last = Cast <to = 6> (last64)
            shape = Shape(mask)
            total64 = Gather(shape, one)
            total = Cast <to = 6> (total64)
            a, k, v = com.microsoft.GroupQueryAttention
                <num_heads = 4, kv_num_heads = 2, do_rotary = 1>
                (qkv, "", "", past_k, past_v, last, total, cos, sin)
            o = MatMul(a, out)
            h = com.microsoft.SkipSimplifiedLayerNormalization(o, x, gamma)
            logits = MatMul(h, head)
        }}""",
        opset=21,
        table=normal(96, 64),
        gamma=1 + normal(64) / 8,
        w=normal(64, 128) / 8,
        out=normal(64, 64) / 8,
        head=normal(64, 96) / 8,
        cos=np.cos(angles := normal(32, 8)),
        sin=np.sin(angles),
        ones=[1],
        one=1,
    )
    quantizer = MatMulNBitsQuantizer(made, block_size=32, op_types_to_quantize=("MatMul", "Gather"))
    quantizer.process()
    return quantizer.model.model


@pytest.mark.filterwarnings("ignore")
@ON_EACH_BACKEND
def test_a_four_bit_decoder_keeps_its_cache_on_the_device(device, normal):
    made = four_bit_decoder(normal)
    network, expected = trueno.onnx.load(made, device), oracle(made)
    own = theirs = dict.fromkeys("kv", np.zeros((1, 2, 0, 16), np.float32))
    for ids in ([5, 9, 70], [1], [33], [95], [2], [8]):
        step = {
            "ids": np.array([ids]),
            "mask": np.ones((1, len(ids) + own["k"].shape[2]), np.int64),
        }
        before, walks = device.stats.bytes_read, programs_of(network).walks
        own = network.run_sync(
            {**step, "past_k": own["k"], "past_v": own["v"]}, on_device=["k", "v"]
        )
        assert device.stats.bytes_read - before <= own["logits"].nbytes + 8
        theirs = expected({**step, "past_k": theirs["k"], "past_v": theirs["v"]})
        found = {**own, "k": own["k"].read_sync(), "v": own["v"].read_sync()}
        assert_matches(found, theirs, ROUNDED)
    assert programs_of(network).walks == walks
    assert formats_of(network) & {"q4_0", "q4_1"}
