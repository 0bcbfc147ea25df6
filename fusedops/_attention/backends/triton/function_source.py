"""Prints a score or mask function as Triton, for `kernels/flex.py`. Importing this imports Triton."""

from __future__ import annotations

import functools
import hashlib
import linecache
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...._runtime.triton_launch import opaque
from ...functions.derivative import derivative
from ...functions.lowering import Program
from ...functions.program import Node, inexact_is_harmless, needed_for
from ...functions.records import Function
from ...functions.symbols import NAMES
from .kernels import functions as helpers

_POSITIONS = "captured, batch, head, query, key"

_ON_ANY = {
    "add": "{} + {}",
    "sub": "{} - {}",
    "mul": "{} * {}",
    "neg": "-{}",
    "abs": "tl.abs({})",
    "lt": "{} < {}",
    "le": "{} <= {}",
    "eq": "{} == {}",
    "where": "tl.where({}, {}, {})",
    "ne": "~({} == {})",
    "cast": "{}",
}
_ON_INTEGERS = _ON_ANY | {
    "minimum": "tl.minimum({}, {})",
    "maximum": "tl.maximum({}, {})",
    "floordiv": "floor_divide({}, {})",
    "mod": "modulo({}, {})",
    "pow": "integer_power({}, {})",
    "and": "{} & {}",
    "or": "{} | {}",
    "xor": "{} ^ {}",
    "not": "~{}",
    "lshift": "shift_left({}, {})",
    "rshift": "shift_right({}, {})",
}
_LIBRARY = (
    *("exp", "exp2", "expm1", "log", "log2", "log10", "log1p"),
    *("sin", "cos", "atan", "tanh", "erf", "floor", "ceil", "trunc"),
)
_ON_DOUBLES = (
    _ON_ANY
    | {name: f"libdevice.{name}({{}})" for name in _LIBRARY}
    | {
        "div": "{} / {}",
        "sqrt": "tl.sqrt({})",
        "round": "libdevice.rint({})",
        "minimum": "tl.where(({0} < {1}) | ~({0} == {0}), {0}, {1})",
        "maximum": "tl.where(({0} > {1}) | ~({0} == {0}), {0}, {1})",
        "floordiv": "real_floor_divide({}, {})",
        "mod": "real_modulo({}, {})",
        "pow": "libdevice.pow({}, {})",
        "sigmoid": "1 / (1 + libdevice.exp(-{}))",
        "detach": "{}",
        "to_float16": "{}.to(tl.float16)",
        "to_bfloat16": "{}.to(tl.bfloat16)",
    }
)
_FAST = _ON_DOUBLES | {"exp": "tl.exp({})", "exp2": "tl.exp2({})", "sigmoid": "tl.sigmoid({})"}
_ACCURATE = _ON_DOUBLES | {"div": "tl.div_rn({}, {})", "sqrt": "tl.sqrt_rn({})"}


def _in_parts(value: int) -> tuple[int, ...]:
    """64 bits as three numbers that Triton never takes for another type, or for a special value."""
    low = (1 << 22) - 1
    return opaque((value >> 44, value >> 22 & low, value & low))


def _readable(x: Tensor) -> Tensor:
    return x.view(torch.uint8) if x.dtype == torch.bool else x.detach()


def _double_bits(value: float) -> int:
    return int(torch.tensor(value, dtype=torch.float64, device="cpu").view(torch.int64))


class _Printer:
    def __init__(self, program: Program) -> None:
        self._program = program
        self._getters: dict[str, Callable[[Function], Any]] = {}
        self._offset_type = "tl.int64" if program.far else "tl.int32"

    @property
    def getters(self) -> tuple[Callable[[Function], Any], ...]:
        return tuple(self._getters.values())

    def _argument(self, name: str, getter: Callable[[Function], Any]) -> str:
        self._getters.setdefault(name, getter)
        return f"captured[{list(self._getters).index(name)}]"

    def _integer(self, name: str, getter: Callable[[Function], int]) -> str:
        return f"whole({self._argument(name, lambda function: _in_parts(getter(function)))})"

    def _size(self, tensor: int, dim: int) -> str:
        return self._integer(f"size {tensor} {dim}", lambda function: function.tensors[tensor].shape[dim])

    def _stride(self, tensor: int, dim: int) -> str:
        return self._integer(f"stride {tensor} {dim}", lambda function: function.tensors[tensor].stride(dim))

    def _real(self, place: int, dtype: torch.dtype) -> str:
        if dtype == torch.float32:
            return self._argument(f"real {place}", lambda function: float(function.reals[place]))
        bits = self._integer(f"real {place}", lambda function: _double_bits(function.reals[place]))
        return f"{bits}.to(tl.float64, bitcast=True)"

    def _load(self, node: Node) -> str:
        tensor = int(node.source)
        start = self._argument(f"tensor {tensor}", lambda function: _readable(function.tensors[tensor]))
        terms = [
            f"n{index}.to({self._offset_type}) * {self._stride(tensor, dim)}.to({self._offset_type})"
            for dim, index in enumerate(node.operands)
        ]
        return f"tl.load({' + '.join([start, *(terms or ['number(0, tl.int32)'])])})"

    def add_gradient(self, nodes: Sequence[Node], load: int, gradient: int) -> str:
        tensor, element = int(nodes[load].source), f"number(0, {self._offset_type})"
        place = self._program.learned.index(tensor)
        start = self._argument(f"gradient {tensor}", lambda function: function.gradients[place])
        for dim, index in enumerate(nodes[load].operands):
            element = f"({element}) * {self._size(tensor, dim)}.to({self._offset_type}) + n{index}"
        reads = {nodes[each].operation for each in needed_for(nodes, [load])}
        axes = [side in reads or "score" in reads for side in ("query", "key")]
        return f"add_gradient({start}, {element}, n{gradient}, {axes[0]}, {axes[1]})"

    def _type(self, node: Node, place: int) -> str:
        narrow = node.dtype == torch.int64 and place not in self._program.wide
        return "tl.int1" if node.dtype == torch.bool else f"tl.{'int32' if narrow else NAMES[node.dtype]}"

    def _operation(self, nodes: Sequence[Node], place: int, fast: set[int]) -> str:
        node, dtype = nodes[place], nodes[nodes[place].operands[-1]].dtype
        operands = [f"n{operand}" for operand in node.operands]
        if dtype.is_floating_point:
            table = _ON_DOUBLES if dtype == torch.float64 else _FAST if place in fast else _ACCURATE
            if node.operation in ("pow", "mod", "floordiv", "div"):
                operands = [f"tl.broadcast({', '.join(operands)})[{side}]" for side in (0, 1)]
            return table[node.operation].format(*operands)
        if dtype != torch.bool:
            wide = "tl.int64" if self._program.wide.intersection((place, *node.operands)) else "tl.int32"
            operands = [f"n{each}" + f".to({wide})" * (nodes[each].dtype != torch.bool) for each in node.operands]
        return _ON_INTEGERS[node.operation].format(*operands)

    def _expression(self, nodes: Sequence[Node], place: int, fast: set[int]) -> str:
        node = nodes[place]
        source, own_type = int(node.source) if node.operation != "constant" else 0, self._type(node, place)
        match node.operation:
            case "query" | "key" | "score" | "gradient":
                return node.operation
            case "batch" | "head":
                return f"number({node.operation}, {own_type})"
            case "constant":
                value = f"float('{node.source}')" if node.dtype.is_floating_point else int(node.source)
                return f"number({value}, {own_type})"
            case "integer":
                value = self._integer(f"integer {source}", lambda function: function.integers[source])
                return f"number({value}, tl.int64)"
            case "real":
                return f"number({self._real(source, node.dtype)}, {own_type})"
            case "size":
                return f"number({self._size(source, node.dim)}, tl.int64)"
            case "load":
                return self._load(node)
        return self._operation(nodes, place, fast)

    def statements(self, nodes: Sequence[Node], results: Iterable[int]) -> list[str]:
        fast = inexact_is_harmless(nodes)
        return [
            f"n{place} = ({self._expression(nodes, place, fast)}).to({self._type(nodes[place], place)})"
            for place in needed_for(nodes, results)
        ]


def _jit(name: str, arguments: str, body: Iterable[str]) -> Any:
    """Triton reads a function's source, so the text is registered as a file's would be."""
    text = "".join(["@triton.jit\n", f"def {name}({arguments}):\n", *(f"    {line}\n" for line in body)])
    digest = hashlib.sha256(text.encode()).hexdigest()[:16]
    text = text.replace(f"def {name}", f"def {name}_{digest}")
    path = f"<fusedops {digest}>"
    linecache.cache[path] = (len(text), None, text.splitlines(keepends=True), path)
    scope = dict(vars(helpers))
    exec(compile(text, path, "exec"), scope)
    return scope[f"{name}_{digest}"]


class Source(NamedTuple):
    function: Any = None
    derivative: Any = None
    getters: tuple[Callable[[Function], Any], ...] = ()
    has_steps: bool = False
    """Whether a float decides a step, so that products and sums must not be fused."""

    def arguments(self, function: Function | None) -> tuple[Any, ...] | None:
        return None if function is None or not self.getters else tuple(getter(function) for getter in self.getters)


def _has_steps(program: Program) -> bool:
    fast = inexact_is_harmless(program.nodes)
    return any(
        node.dtype.is_floating_point and node.operation == "mul" and place not in fast
        for place, node in enumerate(program.nodes)
    )


@functools.lru_cache(1024)
def of_score(program: Program | None, backward: bool) -> Source:
    if program is None:
        return Source()
    printer = _Printer(program)
    body = [*printer.statements(program.nodes, [program.result]), f"return n{program.result}"]
    function, differentiate = _jit("score", f"{_POSITIONS}, score", body), None
    if backward:
        nodes, of_score, of_loads = derivative(program)
        indices = [index for load in of_loads for index in nodes[load].operands]
        body = printer.statements(nodes, [of_score, *of_loads.values(), *indices])
        for load, gradient in of_loads.items():
            body += ["if LEARNS:", f"    {printer.add_gradient(nodes, load, gradient)}"]
        arguments = f"{_POSITIONS}, score, gradient, LEARNS: tl.constexpr"
        differentiate = _jit("differentiate", arguments, [*body, f"return n{of_score}"])
    return Source(function, differentiate, printer.getters, _has_steps(program))


@functools.lru_cache(1024)
def of_mask(program: Program | None) -> Source:
    if program is None:
        return Source()
    printer = _Printer(program)
    checked = [] if program.in_range is None else [program.in_range]
    in_range = f"n{program.in_range}" if checked else "number(1, tl.int1)"
    body = [*printer.statements(program.nodes, [program.result, *checked]), f"return n{program.result}, {in_range}"]
    return Source(_jit("mask", _POSITIONS, body), None, printer.getters, _has_steps(program))
