"""Prints a score or mask function as CUDA, on the helpers of `csrc/fmha/functions.cuh`."""

from __future__ import annotations

import ctypes as C
import functools
import math
from collections.abc import Callable, Iterable, Sequence

import torch

from ...._runtime.params import UINT64, fields
from ...functions.derivative import derivative
from ...functions.lowering import Program
from ...functions.program import Node, inexact_is_harmless, needed_for
from ...functions.records import Function

Getter = Callable[[Function], int]
_WORD = (1 << 64) - 1


def _magic(divisor: int) -> int:
    """A multiplier below 2^32, and above it a shift, that together divide any number below 2^31."""
    shift = 31 + (divisor - 1).bit_length()
    return shift << 32 | -(-(1 << shift) // divisor)


class Captured:
    """Printing a function declares the words that it reads. Each method gives the expression for one."""

    def __init__(self, program: Program | None) -> None:
        self._program = program
        self._getters: dict[str, Getter] = {}

    def _word(self, name: str, getter: Getter) -> str:
        self._getters[name] = getter
        return f"captured.{name}"

    def address(self, tensor: int) -> str:
        return self._word(f"tensor{tensor}", lambda function: function.tensors[tensor].data_ptr())

    def gradient(self, tensor: int) -> str:
        assert self._program is not None
        place = self._program.learned.index(tensor)
        return self._word(f"gradient_of{tensor}", lambda function: function.gradients[place].data_ptr())

    def size(self, tensor: int, dim: int) -> str:
        return self._word(f"size{tensor}_{dim}", lambda function: function.tensors[tensor].shape[dim])

    def stride(self, tensor: int, dim: int) -> str:
        """Returns the stride in bytes."""
        assert self._program is not None
        itemsize = self._program.dtypes[tensor].itemsize
        return self._word(f"stride{tensor}_{dim}", lambda function: function.tensors[tensor].stride(dim) * itemsize)

    def integer(self, place: int) -> str:
        return self._word(f"integer{place}", lambda function: function.integers[place] & _WORD)

    def magic(self, place: int) -> str:
        return self._word(f"magic{place}", lambda function: _magic(function.integers[place]))

    def real(self, place: int, dtype: torch.dtype) -> str:
        kind = C.c_double if dtype == torch.float64 else C.c_float
        word = self._word(f"real{place}", lambda function: int.from_bytes(bytes(kind(function.reals[place])), "little"))
        return f"__longlong_as_double({word})" if dtype == torch.float64 else f"__uint_as_float((u32){word})"

    @property
    def _names(self) -> list[str]:
        return list(self._getters) or ["nothing"]

    def declaration(self) -> str:
        return f"struct Captured {{ u64 {', '.join(self._names)}; }};"

    @functools.cached_property
    def structure(self) -> type[C.Structure]:
        return type("Captured", (C.Structure,), {"_fields_": fields(**dict.fromkeys(self._names, UINT64))})

    @property
    def paths(self) -> tuple[str, ...]:
        """For a launch, which takes every word as it takes an address."""
        return tuple(f"captured.{name}" for name in self._getters)

    def words(self, function: Function | None) -> dict[str, int]:
        return {} if function is None else {name: getter(function) for name, getter in self._getters.items()}


@functools.lru_cache(1024)
def with_captured(leading: tuple[tuple[str, type], ...], captured: Captured) -> type[C.Structure]:
    """A kernel's arguments, which end with `captured`."""
    return type("Params", (C.Structure,), {"_fields_": (*leading, *fields(captured=captured.structure))})


HEADER = "generated/function.cuh"

_TYPES = {
    torch.bool: "bool",
    torch.uint8: "unsigned char",
    torch.int8: "signed char",
    torch.int16: "short",
    torch.int32: "int",
    torch.int64: "i64",
    torch.float32: "float",
    torch.float64: "double",
}
_LOADS = {
    **{dtype: f"load_captured<{name}>({{}})" for dtype, name in _TYPES.items()},
    torch.bool: "load_captured<unsigned char>({}) != 0",
    torch.float16: "widen_float16(load_captured<u16>({}))",
    torch.bfloat16: "widen_bfloat16(load_captured<u16>({}))",
}
_INPUTS = ("batch", "head", "query", "key", "score", "gradient")
_POSITIONS = "const Captured& captured, int batch, int head, int query, int key"

_ON_ANY = {
    "add": "{} + {}",
    "sub": "{} - {}",
    "mul": "{} * {}",
    "neg": "-{}",
    "lt": "{} < {}",
    "le": "{} <= {}",
    "eq": "{} == {}",
    "ne": "{} != {}",
    "where": "{} ? {} : {}",
    "cast": "{}",
}
_ON_INTEGERS = _ON_ANY | {
    "abs": "{0} < 0 ? -{0} : {0}",
    "minimum": "min({}, {})",
    "maximum": "max({}, {})",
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
_ON_BOOLEANS = _ON_INTEGERS | {"not": "!{}"}
_LIBRARY = (
    *("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sqrt"),
    *("sin", "cos", "atan", "tanh", "erf", "floor", "ceil", "trunc"),
)
_ON_DOUBLES = (
    _ON_ANY
    | {name: f"{name}({{}})" for name in _LIBRARY}
    | {
        "div": "{} / {}",
        "abs": "fabs({})",
        "round": "rint({})",
        "minimum": "real_minimum({}, {})",
        "maximum": "real_maximum({}, {})",
        "floordiv": "real_floor_divide({}, {})",
        "mod": "real_modulo({}, {})",
        "pow": "pow({}, {})",
        "sigmoid": "1 / (1 + exp(-{}))",
        "detach": "{}",
        "to_float16": "to_float16({})",
        "to_bfloat16": "to_bfloat16({})",
    }
)
_FAST = (
    _ON_DOUBLES
    | {name: f"{name}f({{}})" for name in _LIBRARY}
    | {
        "pow": "__nv_powf({}, {})",
        "sin": "__sinf(reduced_angle({}))",
        "cos": "__cosf(reduced_angle({}))",
        "tanh": "fast_tanh({})",
        "sigmoid": "1 / (1 + expf(-{}))",
    }
)
_ACCURATE = (
    _FAST
    | {name: f"__f{name}_rn({{}}, {{}})" for name in ("add", "sub", "mul", "div")}
    | {name: f"__nv_{name}f({{}})" for name in ("exp", "exp2", "log", "log2", "log10", "sin", "cos", "tanh")}
    | {"sqrt": "__fsqrt_rn({})", "sigmoid": "__fdiv_rn(1, 1 + __nv_expf(-{}))"}
)

_INSTRUCTIONS = dict.fromkeys(_LIBRARY, 10) | {"pow": 80, "mod": 10, "floordiv": 10}
"""These are rough counts, for the operations that take more than one."""
_MOST_UNROLLED = 200


def _literal(value: float, dtype: torch.dtype) -> str:
    if not dtype.is_floating_point:
        return str(int(value))
    return "NAN" if math.isnan(value) else f"{float(value)!r}{'f' * (dtype == torch.float32)}"


class _Printer:
    def __init__(self, program: Program, nodes: Sequence[Node], captured: Captured) -> None:
        self._program = program
        self._nodes = nodes
        self._captured = captured
        self._fast = inexact_is_harmless(nodes)
        self.offset_type = "i64" if program.far else "int"

    def _type(self, place: int) -> str:
        dtype = self._nodes[place].dtype
        return "int" if dtype == torch.int64 and place not in self._program.wide else _TYPES[dtype]

    def _load(self, node: Node) -> str:
        tensor = int(node.source)
        address = self._captured.address(tensor)
        for dim, index in enumerate(node.operands):
            address += (
                f" + (i64)({self.offset_type})n{index} * ({self.offset_type}){self._captured.stride(tensor, dim)}"
            )
        return _LOADS[self._program.dtypes[tensor]].format(address)

    def element(self, load: Node) -> str:
        """Its place in a contiguous tensor."""
        element = "0"
        for dim, index in enumerate(load.operands):
            element = f"({element}) * ({self.offset_type}){self._captured.size(int(load.source), dim)} + n{index}"
        return element

    def _on_integers(self, place: int, node: Node) -> str:
        wide = self._program.wide.intersection((place, *node.operands))
        operands = [f"({'i64' if wide else 'int'})n{operand}" for operand in node.operands]
        divisor = self._nodes[node.operands[-1]]
        by_positive = divisor.operation == "integer" and divisor.source in self._program.positive
        if node.operation in ("floordiv", "mod") and by_positive and node.dtype == torch.int64 and not wide:
            quotient = f"floor_divide_by({operands[0]}, {self._captured.magic(int(divisor.source))})"
            return quotient if node.operation == "floordiv" else f"{operands[0]} - {quotient} * {operands[1]}"
        return _ON_INTEGERS[node.operation].format(*operands)

    def _expression(self, place: int) -> str:
        node = self._nodes[place]
        match node.operation:
            case name if name in _INPUTS:
                return name
            case "constant":
                return _literal(node.source, node.dtype)
            case "integer":
                return self._captured.integer(int(node.source))
            case "real":
                return self._captured.real(int(node.source), node.dtype)
            case "size":
                return self._captured.size(int(node.source), node.dim)
            case "load":
                return self._load(node)
        dtype = self._nodes[node.operands[-1]].dtype
        if dtype == torch.float32:
            table = _FAST if place in self._fast else _ACCURATE
        elif dtype in (torch.float64, torch.bool):
            table = _ON_BOOLEANS if dtype == torch.bool else _ON_DOUBLES
        else:
            return self._on_integers(place, node)
        return table[node.operation].format(*(f"n{operand}" for operand in node.operands))

    def statements(self, results: Iterable[int]) -> list[str]:
        places = needed_for(self._nodes, results)
        return [f"const auto n{place} = ({self._type(place)})({self._expression(place)});" for place in places]


def _function(signature: str, body: Iterable[str]) -> str:
    return "\n".join([f"DEVICE {signature} {{", *(f"  {line}" for line in body), "}"])


def _header(captured: Captured, *parts: str) -> tuple[str, str]:
    return HEADER, "\n".join(["#pragma once", '#include "fmha/functions.cuh"', captured.declaration(), *parts, ""])


def _derivative(program: Program | None, captured: Captured) -> list[str]:
    body, runs, flushes = ["return gradient;"], [], []
    if program is not None:
        nodes, of_score, of_loads = derivative(program)
        printer = _Printer(program, nodes, captured)
        indices = [index for load in of_loads for index in nodes[load].operands]
        body = printer.statements([of_score, *of_loads.values(), *indices])
        for load, gradient in of_loads.items():
            to = captured.gradient(int(nodes[load].source))
            runs.append(f"  Run<{printer.offset_type}> run{load};")
            flushes.append(f"run{load}.flush({to});")
            body.append(f"if (Learns) gradients.run{load}.add({to}, {printer.element(nodes[load])}, n{gradient});")
        body.append(f"return n{of_score};")
    arguments = f"{_POSITIONS}, float score, float gradient, CapturedGradients& gradients"
    return [
        "struct CapturedGradients {",
        *runs,
        _function("void flush(const Captured& captured)", flushes),
        "};",
        "template <bool Learns>",
        _function(f"float differentiate_score({arguments})", body),
    ]


@functools.lru_cache(1024)
def score_header(program: Program | None, backward: bool) -> tuple[Captured, tuple[str, str]]:
    """The arguments that it needs, and its name and text. Without a program, a score stays as it is."""
    captured = Captured(program)
    body = ["return score;"]
    if program is not None:
        body = [*_Printer(program, program.nodes, captured).statements([program.result]), f"return n{program.result};"]
    modify = _function(f"float modify_score({_POSITIONS}, float score)", body)
    differentiate = _derivative(program, captured) if backward else []
    length = 0 if program is None else sum(_INSTRUCTIONS.get(node.operation, 1) for node in program.nodes)
    is_long = f"constexpr bool LONG_FUNCTION = {int(length > _MOST_UNROLLED)};"
    return captured, _header(captured, is_long, modify, *differentiate)


@functools.lru_cache(1024)
def mask_header(program: Program | None) -> tuple[Captured, tuple[str, str]]:
    captured = Captured(program)
    body = ["return true;"]
    if program is not None:
        checked = [] if program.in_range is None else [program.in_range]
        body = _Printer(program, program.nodes, captured).statements([program.result, *checked])
        body += [*(f"in_range &= n{place};" for place in checked), f"return n{program.result};"]
    return captured, _header(captured, _function(f"bool is_visible({_POSITIONS}, bool& in_range)", body))
