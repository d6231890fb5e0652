"""What is rewritten as a model is read, since its nodes together can run better than one by one."""

from collections import Counter
from dataclasses import replace

import numpy as np

from trueno.onnx.elements import Typed, held_as
from trueno.onnx.model import Body, Node
from trueno.onnx.ops import OPERATORS


def folded(body: Body) -> Body:
    body = _join_int8_products(_fold_batch_norms(body))
    nodes = [node for node, _ in body.steps]
    read = {name for node in nodes for name in node.reads}.union(body.outputs)
    constants = {name: x for name, x in body.constants.items() if name in read}
    return replace(body, nodes=nodes, constants=constants)


def _join_int8_products(body: Body) -> Body:
    """A quantizer writes a product with int8 weights as several nodes, which are one op:

    q, q_scale, q_zero = DynamicQuantizeLinear(x)    # Unless these exist already.
    y = Mul(Cast(MatMulInteger(q, w, q_zero, w_zero)), Mul(q_scale, w_scale))
    """
    makers = {name: node for node in body.nodes for name in node.outputs if name}

    def maker(name: str, kind: str) -> Node | None:
        return makers[name] if name in makers and makers[name].kind == kind else None

    def joined(node: Node) -> Node:
        if node.kind != "Mul" or len(node.inputs) != 2:
            return node
        cast, scales = maker(node.inputs[0], "Cast"), maker(node.inputs[1], "Mul")
        if not (cast and scales and cast.attributes.get("to") == np.float32):
            return node
        product = maker(cast.inputs[0], "MatMulInteger")
        if not product or len(scales.inputs) != 2 or scales.inputs[1] in makers:
            return node
        q, w, q_zero, w_zero = (*product.inputs, "", "")[:4]
        q_scale, w_scale = scales.inputs
        quantizer = maker(q, "DynamicQuantizeLinear")
        if quantizer and quantizer.outputs == [q, q_scale, q_zero]:
            kind, inputs = "DynamicQuantizeMatMul", [*quantizer.inputs, w, w_scale, w_zero]
        else:
            kind, inputs = "MatMulIntegerToFloat", [q, w, q_scale, w_scale, q_zero, w_zero]
        operator = OPERATORS[f"com.microsoft.{kind}"]
        return Node(product.kind, product.name, inputs, node.outputs, operator, elements=[0])

    return replace(body, nodes=list(map(joined, body.nodes)))


def _fold_batch_norms(body: Body) -> Body:
    """Each into the weights of the convolution before it."""
    readers = Counter([*(name for node in body.nodes for name in node.reads), *body.outputs])
    convolutions = {n.outputs[0]: n for n in body.nodes if n.kind == "Conv" and n.outputs}
    constants, nodes = dict(body.constants), list(body.nodes)
    for place, norm in enumerate(nodes):
        if norm.kind != "BatchNormalization" or readers[norm.inputs[0]] > 1:
            continue
        conv = convolutions.get(norm.inputs[0])
        if conv and (parts := _with_norm(conv, norm, constants)):
            # No name in a file has this character, since it is no text in UTF-8.
            names = [f"{norm.outputs[0]}\udfff{part}" for part in ("weight", "bias")]
            constants.update(zip(names, parts, strict=True))
            nodes[place] = replace(conv, inputs=[conv.inputs[0], *names], outputs=norm.outputs)
    return replace(body, nodes=nodes, constants=constants)


def _with_norm(conv: Node, norm: Node, constants: dict[str, Typed]) -> list[Typed]:
    names = [*norm.inputs[1:], *filter(None, conv.inputs[1:])]
    is_training = norm.attributes.get("training_mode") or len(norm.outputs) != 1
    if is_training or not constants.keys() >= set(names):
        return []
    gamma, beta, mean, variance, weight, *bias = (constants[name].data for name in names)
    if any(x.shape != weight.shape[:1] for x in (gamma, beta, mean, variance, *bias)):
        return []
    with np.errstate(all="ignore"):
        gain = gamma / np.sqrt(variance.astype(np.float64) + norm.attributes["epsilon"])
        parts = (weight.T * gain).T, (sum(bias) - mean) * gain + beta
    element = constants[conv.inputs[1]].element
    return [Typed(held_as(x, element), element, is_constant=True) for x in parts]
