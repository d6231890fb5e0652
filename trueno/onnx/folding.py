"""Folds each batch norm into the weights of the convolution before it."""

from collections import Counter
from dataclasses import replace

import numpy as np

from trueno.onnx.elements import Typed, held_as
from trueno.onnx.model import Body, Node


def fold_batch_norms(body: Body) -> Body:
    readers = Counter([*(name for node in body.nodes for name in node.reads), *body.outputs])
    convolutions = {n.outputs[0]: n for n in body.nodes if n.kind == "Conv" and n.outputs}
    constants, nodes = dict(body.constants), list(body.nodes)
    for place, norm in enumerate(nodes):
        if norm.kind != "BatchNormalization" or readers[norm.inputs[0]] > 1:
            continue
        conv = convolutions.get(norm.inputs[0])
        if conv and (folded := _folded(conv, norm, constants)):
            # No name in a file has this character, since it is no text in UTF-8.
            names = [f"{norm.outputs[0]}\udfff{part}" for part in ("weight", "bias")]
            constants.update(zip(names, folded, strict=True))
            nodes[place] = replace(conv, inputs=[conv.inputs[0], *names], outputs=norm.outputs)
    nodes = [node for node, _ in replace(body, nodes=nodes).steps]
    read = {name for node in nodes for name in node.reads}.union(body.outputs)
    return replace(body, nodes=nodes, constants={n: x for n, x in constants.items() if n in read})


def _folded(conv: Node, norm: Node, constants: dict[str, Typed]) -> list[Typed]:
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
