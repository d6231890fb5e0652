"""From ONNX's messages to `Body` records. It checks all that can be checked without inputs."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto, FunctionProto, GraphProto, NodeProto, TensorProto, defs, helper

from trueno.core.errors import InvalidValueError, UnsupportedError
from trueno.onnx.budget import Budget
from trueno.onnx.elements import Element, Typed, is_supported, shape_of
from trueno.onnx.files import ModelFile, plain_domain
from trueno.onnx.folding import folded
from trueno.onnx.model import Body, Node
from trueno.onnx.network import TensorInfo
from trueno.onnx.ops import OPERATORS
from trueno.onnx.ops.table import Operator

#: Before it, ops broadcast by other rules.
OLDEST_OPSET = 7
_MOST_NESTING = 32
#: ONNX Runtime had these before ONNX did, and its optimizer writes them into files of any opset.
_FIRST_OPSETS = {"LayerNormalization": 17}
#: How the names of ONNX Runtime's own ops start. The onnx package has no schemas for them.
_RUNTIME_OPS = ("com.microsoft.", "SimplifiedLayerNormalization")
_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype", "precision")
# Hints and sizes that follow from the inputs. Every sum is in float32 anyway.
_IGNORED_ATTRIBUTES = ("stash_type", "hidden_size")
#: The most inputs of a schema that takes a list.
_ANY_NUMBER = 2**31 - 1
#: The meaning of a node that is never run, since the model is refused.
_LACKING = Operator(lambda: None)


def has_function(schema: Any) -> bool:
    return bool(schema.has_function or schema.has_context_dependent_function)


@dataclass(frozen=True)
class ModelReader:
    file: ModelFile
    opsets: Mapping[str, int]
    #: All that the model needs and trueno lacks, in the order found.
    lacking: dict[str, None] = field(default_factory=dict)
    #: Inside a function, the attributes that it was called with.
    arguments: Mapping[str, AttributeProto] = field(default_factory=dict)
    depth: int = 0
    budget: Budget = field(default_factory=Budget)

    def foresee_functions(self) -> None:
        """Counts the nodes that reading will meet, which is quick even where reading is not."""
        counts: dict[int, int] = {}

        def count(nodes: Iterable[NodeProto], depth: int) -> int:
            total = 0
            for node in nodes:
                total += 1 + sum(count(attribute.g.node, depth) for attribute in node.attribute)
                if (function := self._called_function(node)) and depth < _MOST_NESTING:
                    if id(function) not in counts:
                        counts[id(function)] = 0  # Reading refuses one that calls itself.
                        counts[id(function)] = count(function.node, depth + 1)
                    total += counts[id(function)]
            return total

        self.budget.foresee(count(self.file.model.graph.node, 0))

    def refuse_what_lacks(self) -> None:
        if lacking := sorted(self.lacking):
            self.lacking.clear()
            raise UnsupportedError(
                f"{self.file.name} needs what trueno lacks: {'; '.join(lacking)}"
            )

    def declared(self, value: onnx.ValueInfoProto) -> TensorInfo:
        kind, tensor = value.type.WhichOneof("value"), value.type.tensor_type
        if not (kind and value.name):
            raise self.file.damaged(f"its input or output {value.name!r} has no name or no type")
        if kind != "tensor_type":
            self.lacking[f"{value.name!r} of the kind {kind.removesuffix('_type')}"] = None
            return TensorInfo(value.name, None, np.dtype(object))
        sizes = (
            n.dim_value if n.HasField("dim_value") and n.dim_value >= 0 else n.dim_param or None
            for n in tensor.shape.dim
        )
        shape = tuple(sizes) if tensor.HasField("shape") else None
        return TensorInfo(value.name, shape, self._element(tensor.elem_type))

    def graph(self, proto: GraphProto) -> Body:
        tensors = {x.name: x for x in proto.initializer}
        sparse = {x.values.name: x for x in proto.sparse_initializer}
        constants = {name: self._tensor(x) for name, x in (tensors | sparse).items()}
        codes = [x.type.tensor_type.elem_type for x in proto.output]
        body = Body(
            [x.name for x in proto.input if x.name not in constants],
            [x.name for x in proto.output],
            constants,
            list(map(self._node, proto.node)),
            [self.file.element(code) if code else None for code in codes],
        )
        return body if self.lacking else folded(body)

    def _element(self, code: int) -> Element:
        if not is_supported(element := self.file.element(code)):
            self.lacking[f"tensors of {TensorProto.DataType.Name(code)}"] = None
        return element

    def _tensor(self, proto: TensorProto | onnx.SparseTensorProto) -> Typed:
        try:
            return self.file.tensor(proto)
        except UnsupportedError as error:
            self.lacking[str(error)] = None
            return Typed(np.zeros(()), np.dtype(float))

    def _node(self, proto: NodeProto) -> Node:
        self.budget.spend(1)
        domain, given = plain_domain(proto.domain), self._given_attributes(proto)
        kind = f"{domain}.{proto.op_type}".removeprefix(".")
        node = Node(kind, proto.name, list(proto.input), list(proto.output), _LACKING)
        if function := self._called_function(proto):
            body = self._function(function, given)
            return replace(node, meaning=lambda inputs: body)

        if kind.startswith(_RUNTIME_OPS) and kind in OPERATORS:
            return self._without_schema(node, given)
        first_opset = _FIRST_OPSETS.get(kind, 0)
        schema = self._schema(domain, proto.op_type, first_opset)
        if schema is None or not (kind in OPERATORS or has_function(schema)):
            self.lacking[kind] = None
            return node
        oldest_known = self._schema(domain, proto.op_type, max(first_opset, OLDEST_OPSET))
        if schema.since_version != oldest_known.since_version:
            self.lacking[f"{kind} of opset {self.opsets[domain]}"] = None
            return node
        self._check(node, schema, given)
        defaults = {
            name: x.default_value for name, x in schema.attributes.items() if x.default_value.type
        }
        if kind not in OPERATORS:
            return replace(node, meaning=_Expansion(self, schema, node, defaults | given))
        if schema.max_input < _ANY_NUMBER and not OPERATORS[kind].accepts(len(node.inputs)):
            self.lacking[f"{kind} with {len(node.inputs)} inputs"] = None
        return replace(
            node,
            meaning=OPERATORS[kind],
            version=schema.since_version,
            attributes=self._attributes(kind, defaults, given),
            elements=[_output_element(schema, n) for n in range(len(node.outputs))],
        )

    def _without_schema(self, node: Node, given: dict[str, AttributeProto]) -> Node:
        """Its function's parameters say what it takes. Its results have the type of its first
        input, unless the function gives another."""
        operator = OPERATORS[node.kind]
        attributes = self._attributes(node.kind, {}, given)
        inputs = list(node.inputs)
        while inputs and not inputs[-1]:
            inputs.pop()
        if not operator.accepts(len(inputs)):
            self.lacking[f"{node.kind} with {len(inputs)} inputs"] = None
        elif missing := operator.missing(len(inputs), attributes):
            raise self.file.damaged(f"its {node} lacks its {missing[0]}")
        elements = [0] * len(node.outputs)
        return replace(node, meaning=operator, attributes=attributes, elements=elements)

    def _given_attributes(self, proto: NodeProto) -> dict[str, AttributeProto]:
        """Inside a function, an attribute may refer to one of the call's."""
        given = {}
        for attribute in proto.attribute:
            if not attribute.ref_attr_name:
                given[attribute.name] = attribute
            elif attribute.ref_attr_name in self.arguments:
                given[attribute.name] = self.arguments[attribute.ref_attr_name]
        return given

    def _called_function(self, proto: NodeProto) -> FunctionProto | None:
        return self.file.functions.get((plain_domain(proto.domain), proto.op_type, proto.overload))

    def _attributes(
        self, kind: str, defaults: dict[str, AttributeProto], given: dict[str, AttributeProto]
    ) -> dict[str, Any]:
        """Those that the op's function takes. Any other must have its default."""
        attributes = {}
        for name, attribute in (defaults | given).items():
            value = self._attribute(name, attribute)
            is_default = name in defaults and value == self._attribute(name, defaults[name])
            if parameter := OPERATORS[kind].parameters.get(name):
                attributes[name] = parameter.convert(value) if parameter.convert else value
            elif not is_default and name not in _IGNORED_ATTRIBUTES:
                self.lacking[f"{kind} with the attribute {name}"] = None
        return attributes

    def _schema(self, domain: str, name: str, at_least: int = 0) -> Any:
        try:
            version = self.opsets[domain] if domain else max(self.opsets[domain], at_least)
            return defs.get_schema(name, version, domain)
        except (KeyError, TypeError, defs.SchemaError):
            return None

    def _check(self, node: Node, schema: Any, given: Mapping[str, AttributeProto]) -> None:
        needed = node.inputs[: schema.min_input]
        single = [x.option == x.option.Single for x in schema.inputs]
        if not (
            schema.min_input <= len(node.inputs) <= schema.max_input
            and len(node.outputs) <= schema.max_output
            and all(name or not must for name, must in zip(needed, single, strict=False))
        ):
            raise self.file.damaged(
                f"its {node} has the inputs {node.inputs} and the outputs {node.outputs}"
            )
        for name, attribute in schema.attributes.items():
            if (
                int(given[name].type) != int(attribute.type)
                if name in given
                else attribute.required
            ):
                raise self.file.damaged(f"its {node} needs {name} as {attribute.type.name}")

    def _attribute(self, name: str, proto: AttributeProto) -> Any:
        value = helper.get_attribute_value(proto)
        if isinstance(value, TensorProto | onnx.SparseTensorProto):
            return self._tensor(value)
        if isinstance(value, GraphProto):
            return self.graph(value)
        if isinstance(value, bytes):
            return value.decode(errors="replace")
        if proto.type == AttributeProto.STRINGS:
            return [text.decode(errors="replace") for text in value]
        if name in _TYPE_ATTRIBUTES and isinstance(value, int):
            return self._element(value) if value or name == "to" else None
        return value

    def _function(self, proto: FunctionProto, given: Mapping[str, AttributeProto]) -> Body:
        if self.depth == _MOST_NESTING:
            raise self.file.damaged(f"its function {proto.name} is nested {self.depth} deep")
        arguments = {x.name: x for x in proto.attribute_proto} | dict(given)
        opsets = {**self.opsets, **opsets_of(proto.opset_import)}
        inner = replace(self, opsets=opsets, arguments=arguments, depth=self.depth + 1)
        nodes = list(map(inner._node, proto.node))
        # It makes only the outputs that its caller names.
        made = {name for node in nodes for name in node.outputs}.union(proto.input)
        return Body(list(proto.input), [x if x in made else "" for x in proto.output], {}, nodes)


class _Expansion:
    """One of ONNX's function ops. Its body may depend on the types and shapes of the inputs."""

    def __init__(
        self, reader: ModelReader, schema: Any, node: Node, given: Mapping[str, AttributeProto]
    ) -> None:
        self._reader, self._schema, self._node, self._given = reader, schema, node, given
        self._bodies: dict[bytes, Body] = {}

    def __call__(self, inputs: Sequence[Typed | None]) -> Body:
        content = self._content(inputs)
        if content not in self._bodies:
            reader = replace(self._reader, budget=Budget())
            body = reader._function(FunctionProto.FromString(content), self._given)
            self._reader.refuse_what_lacks()
            self._bodies[content] = body
        return self._bodies[content]

    def _content(self, inputs: Sequence[Typed | None]) -> bytes:
        schema, node = self._schema, self._node
        if schema.has_function:
            return bytes(
                schema.get_function_with_opset_version(max(schema.function_opset_versions))
            )
        call = helper.make_node(schema.name, node.inputs, node.outputs, domain=schema.domain)
        for name, attribute in self._given.items():
            call.attribute.add().CopyFrom(attribute)
            call.attribute[-1].name = name
        content = schema.get_context_dependent_function_with_opset_version(
            max(schema.context_dependent_function_opset_versions),
            call.SerializeToString(),
            [_described(x).SerializeToString() for x in inputs],
        )
        if not content:
            raise InvalidValueError("ONNX defines no meaning for these attributes and inputs")
        return bytes(content)


def _described(value: Typed | None) -> onnx.TypeProto:
    if value is None:
        return onnx.TypeProto()
    code = helper.np_dtype_to_tensor_dtype(value.element)
    if not value.is_constant and isinstance(value.data, tuple):
        return helper.make_sequence_type_proto(helper.make_tensor_type_proto(code, None))
    return helper.make_tensor_type_proto(code, list(map(int, shape_of(value))))


def opsets_of(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    return {plain_domain(x.domain): x.version for x in imports}


def _output_element(schema: Any, position: int) -> Element | int | None:
    label = schema.outputs[min(position, len(schema.outputs) - 1)].type_str
    choices = {x.type_param_str: x.allowed_type_strs for x in schema.type_constraints}
    fixed = {"tensor(bool)": np.bool_, "tensor(int64)": np.int64, "tensor(int32)": np.int32}
    only, *others = choices.get(label, [label])
    if only in fixed and not others:
        return np.dtype(fixed[only])
    labels = [x.type_str for x in schema.inputs]
    return labels.index(label) if label in labels else None
