"""Prints the IR as WGSL and as CUDA C++. This is the only place that assembles kernel text."""

import math
from abc import ABC, abstractmethod
from collections import ChainMap
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any, ClassVar

import numpy as np

from trueno.core.dtypes import DTYPES, FLOATS, WIDE_TYPES
from trueno.core.expr import Digit, Expr, Index, Opaque, word_of, word_type
from trueno.kernels.ir.kernel import Array, Kernel, Statement
from trueno.kernels.templates import Shader

#: The type of positions, which wraps around, so that a negative step needs no other.
_UNSIGNED = "u32"
_BOTH = {
    "add": "{} + {}",
    "sub": "{} - {}",
    "mul": "{} * {}",
    "div": "{} / {}",
    "neg": "-{}",
    "lt": "{} < {}",
    "le": "{} <= {}",
    "eq": "{} == {}",
    "and": "{} & {}",
    "or": "{} | {}",
    "xor": "{} ^ {}",
    "not": "~{}",
    "xor bool": "{} != {}",
    "not bool": "!{}",
    "fma": "fma({}, {}, {})",
    "min": "min({}, {})",
    "max": "max({}, {})",
    "abs": "abs({})",
}
_FUNCTIONS = ("floor", "trunc", "exp", "exp2", "log2", "sqrt")


@dataclass(frozen=True)
class Printed:
    text: str
    params: dict[str, int | float]


class Printer(ABC):
    """Every expression gets a name where it is first needed, which serves the rest of its block."""

    language: ClassVar[str]
    #: By primitive, or by primitive and dtype.
    spellings: ClassVar[Mapping[str, str]]
    constant: ClassVar[str]
    variable: ClassVar[str]
    barrier: ClassVar[str]
    builtins: ClassVar[Mapping[str, str]]
    #: What ends a literal of each float type.
    suffixes: ClassVar[Mapping[str, str]]

    def __init__(self, check: Callable[[str, int | None], int] | None = None) -> None:
        """`check` numbers a kind of fault. Without it there is no launch, and so no parameters."""
        self._check = check
        self._names: ChainMap[object, str] = ChainMap()
        self._counter = count()
        self.lines: list[str] = []
        self.params: dict[str, tuple[str, int | float]] = {}
        self.reports = False

    def kernel(self, kernel: Kernel) -> Printed:
        self._block(kernel.body)
        text = self.wrap(kernel, "\n".join(self.lines))
        return Printed(text, {name: value for name, (_, value) in self.params.items()})

    def function(self, name: str, arguments: Sequence[Expr], result: Expr) -> str:
        """A function of symbols, for a hand-written kernel to call."""
        self._names.update({argument: f"a{n}" for n, argument in enumerate(arguments)})
        self._line(f"return {self._name(result)};")
        declared = [(f"a{n}", self.type(argument.dtype)) for n, argument in enumerate(arguments)]
        return self.wrap_function(name, declared, self.type(result.dtype), "\n".join(self.lines))

    def type(self, dtype: str, width: int = 1) -> str:
        name: str = dtype if dtype == _UNSIGNED else getattr(DTYPES[dtype], self.language)
        return name if width == 1 else self.vector(name, width)

    @abstractmethod
    def vector(self, name: str, width: int) -> str: ...
    @abstractmethod
    def make_vector(self, kind: str, parts: Iterable[str]) -> str: ...
    @abstractmethod
    def parameter(self, name: str) -> str: ...
    @abstractmethod
    def wrap(self, kernel: Kernel, body: str) -> str: ...
    @abstractmethod
    def wrap_function(
        self, name: str, arguments: Sequence[tuple[str, str]], result: str, body: str
    ) -> str: ...

    def _line(self, text: str) -> None:
        self.lines.append("    " * len(self._names.maps) + text)

    def _bind(self, key: object, kind: str, text: str, form: str | None = None) -> str:
        name = self._names[key] = f"v{next(self._counter)}"
        self._line((form or self.constant).format(name=name, type=kind, value=text))
        return name

    def _block(self, statements: Sequence[Statement]) -> None:
        for statement in statements:
            values, target = [self._name(value) for value in statement.values], statement.target
            match statement.kind, target:
                case "fix" | "declare", Expr():
                    form = self.variable if statement.kind == "declare" else None
                    self._bind(target, self.type(target.dtype), values[0], form)
                case "assign", _:
                    self._line(f"{self._names[target]} = {values[0]};")
                case "store", (array, index):
                    kind = self.type(array.stored, array.width)
                    value = values[0] if array.width == 1 else self.make_vector(kind, values)
                    self._line(f"{array.name}[{self._name(index // array.width)}] = {value};")
                case "barrier", _:
                    self._line(self.barrier)
                case "if" | "while", _:
                    counter = f"{self._names[target]} < " if target is not None else ""
                    self._line(f"{statement.kind} ({counter}{values[0]}) {{")
                    self._names = self._names.new_child()
                    self._block(statement.body)
                    self._names = self._names.parents
                    self._line("}")

    def _name(self, root: Expr | Index) -> str:
        """Without recursion, since a long chain of ops is a deep expression."""
        stack: list[Any] = [root]
        while stack:
            item = stack[-1]
            if item in self._names:
                stack.pop()
            elif missing := [part for part in _parts(item) if part not in self._names]:
                stack += reversed(missing)
            else:
                self._names[item] = self._spell(item, [self._names[x] for x in _parts(item)])
        return self._names[root]

    def _spell(
        self, item: Expr | Index | Digit | Opaque | tuple[Array, Index], parts: list[str]
    ) -> str:
        match item:
            case (Array() as array, _):
                kind = self.type(array.stored, array.width)
                return self._bind(item, kind, f"{array.name}[{parts[0]}]")
            case Opaque():
                return f"{_UNSIGNED}({parts[0]})"
            case Digit():
                text = parts[0]
                text += f" / {self._size(item.divisor)}" if item.divisor > 1 else ""
                text += f" % {self._size(item.modulus)}" if item.modulus else ""
                return self._bind(item, _UNSIGNED, text)
            case Index():
                terms = [
                    name if factor == 1 else f"{name} * {self._size(factor)}"
                    for name, (_, factor) in zip(parts, item.terms, strict=True)
                ]
                terms += [self._size(item.offset)] if item.offset or not terms else []
                return self._bind(item, _UNSIGNED, " + ".join(terms))
        assert isinstance(item, Expr)
        return self._primitive(item, parts)

    def _primitive(self, expr: Expr, parts: list[str]) -> str:
        kind = self.type(expr.dtype)
        match expr.op:
            case "literal" if expr.dtype in WIDE_TYPES:
                # Under a name, since wgpu's compiler refuses to fold a conversion of one.
                return self._bind(expr, kind, self._literal(expr.value, expr.dtype))
            case "literal":
                return self._literal(expr.value, expr.dtype)
            case "parameter":
                return self._number(expr.value, expr.dtype)
            case "thread" | "group":
                return f"{kind}({self.builtins[expr.op]})"
            case "load":
                array, index = expr.value
                if array.per_word > 1:
                    (word, lane), bit_count = parts, 32 // array.per_word
                    text = f"({word} >> ({lane} * {bit_count}u)) & {2**bit_count - 1}"
                    return self._bind(expr, kind, text)
                return parts[0] + (f".{'xyzw'[index.offset % 4]}" if array.width > 1 else "")
            case "check":
                assert self._check, "only a generated kernel can report a fault"
                self.reports, code = True, self._number(self._check(*expr.value), "i32")
                # One store, so that the check and the value come from the same thread.
                report = self.make_vector(self.type("i32", 2), (code, parts[1]))
                self._line(f"if (!{parts[0]}) {{ fault[0] = {report}; }}")
                return parts[0]
            case "index" | "convert":
                return self._bind(expr, kind, f"{kind}({parts[0]})")
        return self._bind(expr, kind, self._spelling(expr.op, expr.args[0].dtype).format(*parts))

    def _size(self, value: int) -> str:
        return self._number(value % 2**32, _UNSIGNED)

    def _number(self, value: Any, dtype: str) -> str:
        if dtype == "bool":
            return f"({self._number(int(value), 'i32')} != 0)"
        if self._check is None:
            return self._literal(value, dtype)
        return self.passed(_rounded(value, dtype) if dtype in FLOATS else int(value), dtype)

    def passed(self, value: int | float, dtype: str) -> str:
        """A number that the launch passes."""
        name = f"p{len(self.params)}"
        self.params[name] = dtype, value
        return self.parameter(name)

    def _literal(self, value: Any, dtype: str) -> str:
        if dtype == "bool":
            return "true" if value else "false"
        if dtype == "i64" and value == -(2**63):  # Its magnitude is no literal.
            return f"({self._literal(value + 1, dtype)} - {self._literal(1, dtype)})"
        if dtype not in FLOATS:
            return f"{self.type(dtype)}({int(value)})"
        if math.isfinite(value := _rounded(value, dtype)):
            return f"({value!r}{self.suffixes[dtype]})"
        # Neither language can spell an infinity or a NaN.
        word = self._literal(word_of(value, dtype), word_type(dtype))
        return self._spelling("from_bits", word_type(dtype)).format(word)

    def _spelling(self, primitive: str, dtype: str) -> str:
        return self.spellings.get(f"{primitive} {dtype}") or self.spellings[primitive]


def _rounded(value: float, dtype: str) -> float:
    with np.errstate(over="ignore"):
        return float(np.array(value, DTYPES[dtype].numpy))


def _parts(item: Any) -> Sequence[object]:
    match item:
        case Expr(op="load", value=(array, index)) if array.per_word > 1:
            return [(array, index // array.per_word), index % array.per_word]
        case Expr(op="load", value=(array, index)):
            return [(array, index // array.width)]
        case Expr(op="index"):
            return [item.value]
        case Expr():
            return item.args
        case Index():
            return [atom for atom, _ in item.terms]
        case Digit():
            return [item.base]
        case Opaque():
            return [item.expr]
    return [item[1]]


class WgslPrinter(Printer):
    language = "wgsl"
    spellings: ClassVar = {
        **_BOTH,
        **{name: f"{name}({{}})" for name in (*_FUNCTIONS, "round")},
        "shl": "{} << u32({})",
        "shr": "{} >> u32({})",
        "select": "select({2}, {1}, {0})",
        "bits": "bitcast<i32>(bits_of({}))",
        "from_bits": "from_bits(bitcast<u32>({}))",
        # Only a weight format's decoder has these two, and include/unit has their functions.
        "from_half": "f16_pair(u32({})).x",
        "look_up": "i32(look_up(vec4(u32({})), vec4<u32>(vec4({}, {}, {}, {}))).x)",
        "round f64": "round_double({})",
        "trunc f64": "select(floor({0}), ceil({0}), {0} < 0.0lf)",  # Mesa's own stops at 2^31.
        "bits f64": "bitcast<i64>({})",
        "from_bits i64": "bitcast<f64>({} ^ i64(unknown_zero))",
    }
    constant, variable = "let {name} = {value};", "var {name}: {type} = {value};"
    barrier = "workgroupBarrier();"
    suffixes: ClassVar = {"f32": "f", "f64": "lf"}
    builtins: ClassVar = {"thread": "thread", "group": "group"}

    def vector(self, name: str, width: int) -> str:
        return f"vec{width}<{name}>"

    def make_vector(self, kind: str, parts: Iterable[str]) -> str:
        return f"{kind}({', '.join(parts)})"

    def parameter(self, name: str) -> str:
        return f"params.{name}"

    def passed(self, value: int | float, dtype: str) -> str:
        """Parameters have 32 bits each, so a wide number goes in two."""
        if dtype not in WIDE_TYPES:
            return super().passed(value, dtype)
        high, low = divmod(word_of(value, dtype) if dtype == "f64" else int(value), 2**32)
        upper, lower = self.passed(high, "i32"), self.passed(low, _UNSIGNED)
        # Straight from u32 to i64, wgpu's compiler extends the sign.
        word = f"((i64({upper}) << 32u) | i64(u64({lower})))"
        return f"bitcast<f64>{word}" if dtype == "f64" else word

    def wrap(self, kernel: Kernel, body: str) -> str:
        fields = "".join(f"{name}: {dtype}, " for name, (dtype, _) in self.params.items())
        lines = [f"struct Params {{ {fields}groups: u32 }}", "var<uniform> params: Params;"]
        for array in kernel.arrays:
            kind = self.type(array.stored, array.width)
            if array.space == "shared":
                lines.append(f"var<workgroup> {array.name}: array<{kind}, {array.size}>;")
            else:
                access = "read" if array.space == "read" else "read_write"
                lines.append(f"var<storage, {access}> {array.name}: array<{kind}>;")
        lines += ["var<storage, read_write> fault: array<vec2<i32>>;"] * self.reports
        floats = Shader.of("include/floats", kernel.threads).source(self.language)
        if "round_double(" in body:
            floats += Shader.of("include/doubles", kernel.threads).source(self.language)
        return "\n".join(lines) + _WGSL_ENTRY % (floats, kernel.threads, body)

    def wrap_function(
        self, name: str, arguments: Sequence[tuple[str, str]], result: str, body: str
    ) -> str:
        declared = ", ".join(f"{argument}: {kind}" for argument, kind in arguments)
        return f"fn {name}({declared}) -> {result} {{\n{body}\n}}\n"


_WGSL_ENTRY = """
%s

@compute @workgroup_size(%d)
fn main(
    @builtin(workgroup_id) id: vec3<u32>,
    @builtin(num_workgroups) count: vec3<u32>,
    @builtin(local_invocation_index) thread: u32,
) {
    unknown_zero = count.z - 1u;
    // A folded grid's last row may run past the end. Those workgroups repeat the last one's work.
    let group = min(workgroup_index(id, count), params.groups - 1u);
%s
}
"""


class CudaPrinter(Printer):
    language = "cuda"
    spellings: ClassVar = {
        **_BOTH,
        **{name: f"{name}f({{}})" for name in _FUNCTIONS},
        "round": "rintf({})",
        "min f32": "fminf({}, {})",
        "max f32": "fmaxf({}, {})",
        "abs f32": "fabsf({})",
        "select": "{} ? {} : {}",
        "shr": "{} >> {}",
        "bits": "__float_as_int({})",
        "from_bits": "__int_as_float({})",
        "from_half": "f16_pair({}).x",
        "look_up": "look_up(__byte_perm({0} | {0} >> 4, 0, 0x20), make_uint4({1}, {2}, {3}, {4}))",
        # Signed overflow is undefined in C++, and wraps in NumPy.
        "add i32": "int(u32({}) + u32({}))",
        "sub i32": "int(u32({}) - u32({}))",
        "mul i32": "int(u32({}) * u32({}))",
        "neg i32": "int(0u - u32({}))",
        "shl": "int(u32({}) << {})",
        "abs i32": "{0} < 0 ? int(0u - u32({0})) : {0}",
        "add i64": "int64_t(u64({}) + u64({}))",
        "sub i64": "int64_t(u64({}) - u64({}))",
        "mul i64": "int64_t(u64({}) * u64({}))",
        "neg i64": "int64_t(0ull - u64({}))",
        "shl i64": "int64_t(u64({}) << {})",
        "abs i64": "{0} < 0 ? int64_t(0ull - u64({0})) : {0}",
        **{f"{name} f64": f"{name}({{}})" for name in ("floor", "trunc", "sqrt")},
        "round f64": "rint({})",
        "min f64": "fmin({}, {})",
        "max f64": "fmax({}, {})",
        "abs f64": "fabs({})",
        "bits f64": "__double_as_longlong({})",
        "from_bits i64": "__longlong_as_double({})",
        # Never joined with a sum into one rounding, so that f64 gives NumPy's very bits.
        "mul f64": "__dmul_rn({}, {})",
    }
    constant, variable = "const {type} {name} = {value};", "{type} {name} = {value};"
    barrier = "__syncthreads();"
    suffixes: ClassVar = {"f32": "f", "f64": ""}
    builtins: ClassVar = {"thread": "threadIdx.x", "group": "blockIdx.x"}

    def vector(self, name: str, width: int) -> str:
        return f"{name}{width}"

    def make_vector(self, kind: str, parts: Iterable[str]) -> str:
        return f"make_{kind}({', '.join(parts)})"

    def parameter(self, name: str) -> str:
        return name

    def wrap(self, kernel: Kernel, body: str) -> str:
        arguments, shared = ["int2* fault"] * self.reports, ""
        for array in kernel.arrays:
            kind = self.type(array.stored, array.width)
            if array.space == "shared":
                shared += f"    __shared__ {kind} {array.name}[{array.size}];\n"
            else:
                access = "const " if array.space == "read" else ""
                arguments.append(f"{access}{kind}* __restrict__ {array.name}")
        arguments += [f"{self.type(dtype)} {name}" for name, (dtype, _) in self.params.items()]
        return (
            "using u32 = unsigned;\nusing u64 = unsigned long long;\nusing int64_t = long long;\n"
            f'extern "C" __global__ void __launch_bounds__({kernel.threads}) {kernel.name}(\n'
            f"    {', '.join(arguments)}\n) {{\n{shared}    follow_earlier_kernels();\n{body}\n}}\n"
        )

    def wrap_function(
        self, name: str, arguments: Sequence[tuple[str, str]], result: str, body: str
    ) -> str:
        declared = ", ".join(f"{kind} {argument}" for argument, kind in arguments)
        return f"__device__ {result} {name}({declared}) {{\n{body}\n}}\n"


PRINTERS: dict[str, type[Printer]] = {"wgsl": WgslPrinter, "cuda": CudaPrinter}
