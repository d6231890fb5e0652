"""ONNX Runtime's own ops give what they give there."""

import numpy as np
import onnx
import pytest
from onnx import helper

import trueno
from tests.onnx.real import oracle
from tests.onnx.support import assert_matches
from tests.support import targets
from trueno.core.errors import InvalidValueError, UnsupportedError

rng = np.random.default_rng(0)


def x(*shape):
    return rng.standard_normal(shape, np.float32)


def ints(*values):
    return np.array(values, np.int32)


def levels(*shape):
    return rng.integers(256, size=shape, dtype=np.uint8)


def one_node(kind, inputs, outputs="y", constants=(), **attributes):
    """A model, and its inputs. `constants` are the positions of those that are initializers."""
    arrays = {f"in{n}": np.asarray(data) for n, data in enumerate(inputs) if data is not None}
    names = [f"in{n}" if data is not None else "" for n, data in enumerate(inputs)]
    fed = {name: data for name, data in arrays.items() if int(name[2:]) not in constants}
    results = [name.strip("-") for name in outputs.split()]
    domain = "" if kind.startswith("Simplified") else "com.microsoft"
    types = {"q": onnx.TensorProto.UINT8, "n": onnx.TensorProto.INT32}
    graph = helper.make_graph(
        [helper.make_node(kind, names, results, domain=domain, **attributes)],
        kind,
        [
            helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(a.dtype), a.shape)
            for n, a in fed.items()
        ],
        [helper.make_tensor_value_info(n, types.get(n, 1), None) for n in results if n],
        [onnx.numpy_helper.from_array(a, n) for n, a in arrays.items() if n not in fed],
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, ir_version=10, opset_imports=opsets), fed


def case(kind, *inputs, **options):
    return pytest.param(kind, inputs, options, id=kind)


TABLES = np.cos(x(20, 8)), np.sin(x(20, 8))
PROJECTED = x(2, 5, 24), x(24, 96) / 5, x(96)
SEEN = ints([1, 1, 1, 0, 0], [0, 1, 1, 1, 1])
GROUPED = {"num_heads": 4, "kv_num_heads": 2, "outputs": "y k v"}
STEP, ZERO = np.float32(0.03125), np.uint8(120)
LEVELS = levels(2, 3, 4, 4), STEP, ZERO


def decoding(past, last, total):
    """One new token for each of two sequences."""
    new = x(2, 1, 64), x(2, 1, 32), x(2, 1, 32)
    return *new, x(2, 2, past, 16), x(2, 2, past, 16), ints(*last), np.int32(total)


def prompt(tokens, past):
    new = x(1, tokens, 64), x(1, tokens, 32), x(1, tokens, 32)
    total = past + tokens
    return *new, x(1, 2, past, 16), x(1, 2, past, 16), ints(total - 1), np.int32(total)


CASES = [
    case("SimplifiedLayerNormalization", x(2, 3, 8), x(8), epsilon=0.1),
    case("SkipLayerNormalization", x(2, 3, 8), x(2, 3, 8), x(8)),
    case("SkipLayerNormalization", x(2, 3, 8), x(3, 8), x(8), x(8), x(8), outputs="y - - total"),
    case("SkipSimplifiedLayerNormalization", *x(2, 2, 3, 8), x(8), x(8), outputs="y - - total"),
    case(
        "EmbedLayerNormalization",
        *(SEEN * 7, 1 - SEEN, x(9, 8), x(6, 8), x(2, 8), x(8), x(8), np.sort(SEEN)[:, ::-1].copy()),
        outputs="y n total",
    ),
    case("Gelu", x(3, 8)),
    case("BiasGelu", x(3, 8), x(8)),
    case("FastGelu", x(3, 8), x(8)),
    case("QuickGelu", x(3, 8)),
    case("QuickGelu", x(3, 8), alpha=1.0),
    case("FusedMatMul", x(2, 4, 3), x(2, 5, 4), alpha=0.5, transA=1, transB=1),
    case("FusedMatMul", x(3, 2, 4), x(4, 2, 5), transBatchA=1, transBatchB=1),
    case("FusedGemm", x(3, 4), x(5, 4), x(5), transB=1, activation="Relu"),
    case("FusedGemm", x(3, 4), x(4, 5), activation="LeakyRelu", activation_alpha=0.2),
    case("FusedConv", x(1, 2, 5, 5), x(3, 2, 3, 3), x(3), x(1, 3, 3, 3), activation="Tanh"),
    case(
        "FusedConv",
        *(x(1, 2, 5, 5), x(3, 2, 3, 3)),
        pads=[1] * 4,
        activation="Clip",
        activation_params=[0.0, 2.0],
    ),
    case("RotaryEmbedding", x(2, 3, 32), np.int64([[4, 5, 9], [0, 1, 2]]), *TABLES),
    case("RotaryEmbedding", x(2, 2, 3, 16), np.int64([7]), *TABLES, interleaved=1),
    case(
        "RotaryEmbedding", x(1, 3, 48), np.int64([2]), *TABLES, num_heads=2, rotary_embedding_dim=16
    ),
    case("Attention", *PROJECTED, num_heads=2),
    case("Attention", *PROJECTED, ints(3, 5), num_heads=2, scale=0.1),
    case("Attention", *PROJECTED, ints(4, 5, 0, 2), None, x(1, 2, 5, 5), num_heads=2),
    case("Attention", *PROJECTED, SEEN, num_heads=4, qkv_hidden_sizes=[24, 24, 48]),
    case(
        "Attention",
        *PROJECTED,
        None,
        x(2, 2, 2, 3, 16),
        num_heads=2,
        unidirectional=1,
        outputs="y kv",
    ),
    case("MultiHeadAttention", x(2, 3, 32), x(2, 5, 32), x(2, 5, 32), x(96), SEEN, num_heads=2),
    case("MultiHeadAttention", x(2, 3, 32), x(2, 2, 5, 16), x(2, 2, 5, 16), num_heads=2),
    case(
        "MultiHeadAttention",
        *(*x(3, 2, 3, 32), None, None, x(2, 1, 3, 7), *x(2, 2, 2, 4, 16)),
        num_heads=2,
        unidirectional=1,
        outputs="y k v",
    ),
    case("GroupQueryAttention", *prompt(5, 0), **GROUPED),
    case("GroupQueryAttention", *prompt(3, 4), *TABLES, do_rotary=1, softcap=2.0, **GROUPED),
    case("GroupQueryAttention", *prompt(6, 0), local_window_size=3, smooth_softmax=1, **GROUPED),
    case("GroupQueryAttention", x(1, 5, 128), None, None, *prompt(5, 0)[3:], **GROUPED),
    case(
        "GroupQueryAttention",
        *(*decoding(6, [6, 3], 7), *TABLES, None, x(2, 1, 1, 7), x(4)),
        do_rotary=1,
        rotary_interleaved=1,
        **GROUPED,
    ),
    case("GroupQueryAttention", *decoding(12, [4, 4], 5), **GROUPED),
    case("QLinearAdd", *LEVELS, levels(4), STEP * 1.1, ZERO, STEP * 1.7, ZERO, outputs="q"),
    case("QLinearMul", *LEVELS, levels(4), STEP * 1.1, ZERO, STEP * 1.7, ZERO, outputs="q"),
    case("QLinearSigmoid", *LEVELS, STEP / 8, np.uint8(0), outputs="q"),
    case("QLinearLeakyRelu", *LEVELS, STEP * 0.93, ZERO, alpha=0.17, outputs="q"),
    case("QLinearGlobalAveragePool", *LEVELS, STEP * 0.77, ZERO, outputs="q"),
    case("QLinearConcat", STEP * 1.3, ZERO, *LEVELS, *LEVELS, axis=1, outputs="q"),
    case("QGemm", levels(3, 8), STEP, ZERO, levels(5, 8), STEP, ZERO, ints(*range(5)), transB=1),
    case(
        "MatMulIntegerToFloat", levels(3, 8), levels(8, 5), STEP, abs(x(5)), ZERO, levels(5), x(5)
    ),
    case("DynamicQuantizeMatMul", x(3, 8), levels(8, 5), STEP, ZERO, x(5)),
    case(
        "QAttention",
        *(levels(2, 5, 8), levels(8, 96), x(96), STEP / 4, STEP / 8, SEEN, ZERO, ZERO),
        num_heads=2,
    ),
]


def check(device, kind, inputs, options):
    made, fed = one_node(kind, inputs, **options)
    assert_matches(trueno.onnx.load(made, device).run_sync(fed), oracle(made)(fed), 1e-4)


@pytest.mark.parametrize(("kind", "inputs", "options"), CASES)
def test_on_numpy(host, kind, inputs, options):
    check(host, kind, inputs, options)


@pytest.mark.slow
@pytest.mark.parametrize("target", targets.select("native", "vulkan", "cuda"))
@pytest.mark.parametrize(("kind", "inputs", "options"), CASES[2::4])
def test_on_each_backend(device, kind, inputs, options):
    check(device, kind, inputs, options)


def test_what_is_not_implemented_or_is_missing_is_named(host):
    made, _ = one_node("GroupQueryAttention", prompt(2, 0), kv_cache_bit_width=4, **GROUPED)
    with pytest.raises(UnsupportedError, match="with the attribute kv_cache_bit_width"):
        trueno.onnx.load(made, host)
    with pytest.raises(InvalidValueError, match="lacks its num_heads"):
        trueno.onnx.load(one_node("Attention", PROJECTED)[0], host)
