"""The PyTorch operations that our kernels can compile, each in terms of the few that a program has."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .symbols import HALVES, NAMES, OPERATIONS, Record, Slice, Symbol, Uncompilable, widened

Operation = Callable[..., Any]


def _common_dtype(operands: list[Any], least: torch.dtype) -> torch.dtype:
    """PyTorch's promotion: a Python number changes the dtype only if it is of a higher kind."""
    dtype = least
    for x in operands:
        if isinstance(x, Symbol) and x.dtype != dtype:
            dtype = torch.promote_types(dtype, x.dtype)
    for x in operands:
        if isinstance(x, (float, torch.SymFloat)) and not dtype.is_floating_point:
            dtype = torch.float32
        elif not isinstance(x, (Symbol, bool)) and dtype == torch.bool:
            dtype = torch.int64
    return dtype


def _promoted(record: Record, given: tuple[Any, ...], least: torch.dtype = torch.bool) -> list[Symbol]:
    operands = [record.operand(x) for x in given]
    dtype = _common_dtype(operands, least)
    return [record.convert(x, dtype) for x in operands]


def _pointwise(name: str, least: torch.dtype = torch.bool, on_booleans: str = "") -> Operation:
    def operation(record: Record, *given: Any) -> Symbol:
        operands = _promoted(record, given, least)
        dtype = operands[0].dtype
        if dtype == torch.bool and not on_booleans:
            raise Uncompilable(f"{name} of booleans")
        return record.write(on_booleans if dtype == torch.bool else name, dtype, *operands)

    return operation


def _bitwise(name: str) -> Operation:
    def operation(record: Record, *given: Any) -> Symbol:
        operands = _promoted(record, given)
        if operands[0].dtype.is_floating_point:
            raise Uncompilable(f"bitwise {name} of floats")
        return record.write(name, operands[0].dtype, *operands)

    return operation


def _comparison(name: str) -> Operation:
    def operation(record: Record, left: Any, right: Any) -> Symbol:
        with_number = isinstance(left, (int, torch.SymInt)) or isinstance(right, (int, torch.SymInt))
        return record.write(
            name, torch.bool, *_promoted(record, (left, right), torch.int64 if with_number else torch.uint8)
        )

    return operation


def _swapped(operation: Operation) -> Operation:
    return lambda record, left, right: operation(record, right, left)


def _on_symbols(formula: Callable[..., Any]) -> Operation:
    return lambda record, x, *rest, **options: formula(_symbol(record, x), *rest, **options)


def _symbol(record: Record, x: Any) -> Symbol:
    return _promoted(record, (x,))[0]


def _rounding(name: str) -> Operation:
    return _on_symbols(lambda x: x.record.write(name, x.dtype, x) if x.dtype.is_floating_point else x)


def _logical(name: str) -> Operation:
    return lambda record, *given: record.write(
        name, torch.bool, *[record.convert(record.operand(x), torch.bool) for x in given]
    )


_add = _pointwise("add", on_booleans="or")
_sub = _pointwise("sub")
_mul = _pointwise("mul", on_booleans="and")
_minimum = _pointwise("minimum", on_booleans="and")
_maximum = _pointwise("maximum", on_booleans="or")
_true_divide = _pointwise("div", torch.float32)
_floor_divide = _pointwise("floordiv")
_remainder = _pointwise("mod")
_real_power = _pointwise("pow", torch.float32)


def _with_alpha(operation: Operation) -> Operation:
    def scaled(record: Record, x: Any, other: Any, alpha: Any = None) -> Symbol:
        return operation(record, x, other if alpha is None else _mul(record, other, alpha))

    return scaled


def _where(record: Record, condition: Any, input: Any, other: Any) -> Symbol:
    chosen = _promoted(record, (input, other))
    return record.write("where", chosen[0].dtype, record.convert(record.operand(condition), torch.bool), *chosen)


def _where_method(record: Record, x: Any, condition: Any, other: Any) -> Symbol:
    return _where(record, condition, x, other)


def _truncated_quotient(record: Record, x: Any, other: Any) -> Symbol:
    x, other = _promoted(record, (x, other))
    if x.dtype.is_floating_point:
        return (x / other).trunc()
    quotient = abs(x) // abs(other)
    return _where(record, (x < 0) ^ (other < 0), -quotient, quotient)


def _divide(record: Record, x: Any, other: Any, rounding_mode: str | None = None) -> Symbol:
    if rounding_mode is None:
        return _true_divide(record, x, other)
    return {"floor": _floor_divide, "trunc": _truncated_quotient}[rounding_mode](record, x, other)


def _fmod(record: Record, x: Any, other: Any) -> Symbol:
    x, other = _promoted(record, (x, other))
    size = abs(x) % abs(other)
    return _where(record, x < 0, -size, size)


def _power(record: Record, x: Any, exponent: Any) -> Symbol:
    base, exponent = record.operand(x), record.operand(exponent)
    dtype = _common_dtype([base, exponent], torch.bool)
    if isinstance(exponent, (int, float)) and exponent in (1, 2, 3, 4):
        product = base = record.convert(base, dtype)
        for _ in range(int(exponent) - 1):
            product = product * base
        return product
    if dtype.is_floating_point:
        return _real_power(record, base, exponent)
    return record.write("pow", dtype, record.convert(base, dtype), record.convert(exponent, dtype))


def _clamp(record: Record, x: Any, min: Any = None, max: Any = None) -> Symbol:
    """A float on a bound keeps its whole gradient, which `maximum` would halve."""
    x = _symbol(record, x)
    if min is not None:
        x, bound = _promoted(record, (x, min))
        x = _where(record, x < bound, bound, x) if x.dtype.is_floating_point else _maximum(record, x, bound)
    if max is not None:
        x, bound = _promoted(record, (x, max))
        x = _where(record, x > bound, bound, x) if x.dtype.is_floating_point else _minimum(record, x, bound)
    return x


def _extreme(operation: Operation, name: str) -> Operation:
    def extreme(record: Record, x: Any, other: Any = None) -> Symbol:
        if not isinstance(other, (Symbol, Tensor)):
            raise Uncompilable(f"{name} over a dimension")
        return operation(record, x, other)

    return extreme


def _cast(record: Record, x: Any, dtype: torch.dtype) -> Symbol:
    if dtype not in NAMES:
        raise Uncompilable(f"a conversion to {dtype}")
    x = record.convert(record.operand(x), widened(dtype))
    return record.write(f"to_{NAMES[dtype]}", x.dtype, x) if dtype in HALVES else x


def _cast_to(dtype: torch.dtype) -> Operation:
    return lambda record, x: _cast(record, x, dtype)


def _to(record: Record, x: Any, *arguments: Any, dtype: torch.dtype | None = None, **placement: Any) -> Symbol:
    for argument in arguments:
        if isinstance(argument, torch.dtype):
            dtype = argument
        elif isinstance(argument, (Symbol, Tensor)):
            dtype = argument.dtype
    return _symbol(record, x) if dtype is None else _cast(record, x, dtype)


def _full_like(record: Record, x: Any, fill_value: Any, dtype: torch.dtype | None = None, device: Any = None) -> Symbol:
    return _cast(record, fill_value, dtype or x.dtype)


def _new_full(record: Record, x: Any, size: Any, fill_value: Any, **options: Any) -> Symbol:
    if len(size):
        raise Uncompilable("a new tensor that is not a scalar")
    return _full_like(record, x, fill_value, **options)


def _getitem(record: Record, source: Any, index: Any) -> Symbol | Slice:
    if not isinstance(source, (Slice, Tensor)):
        raise Uncompilable("indexing a scalar")
    tensor, indices = (source.tensor, source.indices) if isinstance(source, Slice) else (source, ())
    for given in index if isinstance(index, tuple) else (index,):
        place = _symbol(record, given)
        if place.dtype not in (torch.int32, torch.int64):
            raise Uncompilable(f"an index of {place.dtype}")
        indices = (*indices, record.convert(place, torch.int64))
    if len(indices) > tensor.ndim:
        raise IndexError(f"indexes {len(indices)} dimensions of a tensor of shape {list(tensor.shape)}")
    return record.load(tensor, indices) if len(indices) == tensor.ndim else Slice(record, tensor, indices)


def _softplus(x: Any, beta: float = 1.0, threshold: float = 20.0) -> Any:
    scaled = x * beta
    return torch.where(scaled > threshold, x, scaled.clamp(max=threshold).exp().log1p() / beta)


def _gelu(x: Symbol, approximate: str = "none") -> Symbol:
    if approximate == "tanh":
        return 0.5 * x * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)).tanh())
    return 0.5 * x * (1 + (x * math.sqrt(0.5)).erf())


_FORMULAS: dict[str, Callable[..., Any]] = {
    "positive": lambda x: x,
    "clone": lambda x: Symbol(x.record, x.line, x.dtype),
    "square": lambda x: x * x,
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / x.sqrt(),
    "tan": lambda x: x.sin() / x.cos(),
    "sinh": lambda x: (x.expm1() - (-x).expm1()) * 0.5,
    "cosh": lambda x: (x.exp() + (-x).exp()) * 0.5,
    "silu": lambda x, inplace=False: x * x.sigmoid(),
    "relu": lambda x, inplace=False: torch.where(x <= 0, 0, x),
    "leaky_relu": lambda x, negative_slope=0.01, inplace=False: torch.where(x > 0, x, x * negative_slope),
    "softplus": _softplus,
    "log_sigmoid": lambda x: -_softplus(-x),
    "gelu": _gelu,
    "sign": lambda x: (x > 0).to(x.dtype) - (x < 0).to(x.dtype),
    "isnan": lambda x: x != x,
    "isinf": lambda x: abs(x) == math.inf,
    "isneginf": lambda x: x == -math.inf,
    "isfinite": lambda x: abs(x) < math.inf,
    "masked_fill": lambda x, mask, value: torch.where(mask, value, x).to(x.dtype),
    "detach": lambda x: x.record.write("detach", x.dtype, x),
}
_TRANSCENDENTAL = (
    *("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sqrt"),
    *("sin", "cos", "atan", "tanh", "sigmoid", "erf"),
)
_BINARY = {
    "add": _with_alpha(_add),
    "sub": _with_alpha(_sub),
    "mul": _mul,
    "truediv": _true_divide,
    "floordiv": _floor_divide,
    "mod": _remainder,
    "pow": _power,
    **{name: _bitwise(name) for name in ("and", "or", "xor", "lshift", "rshift")},
}
"""Python's operators, which also have reflected forms."""
_CASTS = {
    "bool": torch.bool,
    "int": torch.int32,
    "long": torch.int64,
    "half": torch.float16,
    "bfloat16": torch.bfloat16,
    "float": torch.float32,
    "double": torch.float64,
}
_OTHER_NAMES = {
    "subtract": "sub",
    "multiply": "mul",
    "divide": "div",
    "true_divide": "truediv",
    "floor_divide": "floordiv",
    "remainder": "mod",
    "negative": "neg",
    "absolute": "abs",
    "clip": "clamp",
    "clamp_min": "clamp",
    "less": "lt",
    "less_equal": "le",
    "greater": "gt",
    "greater_equal": "ge",
    "not_equal": "ne",
    "bitwise_and": "and",
    "bitwise_or": "or",
    "bitwise_xor": "xor",
    "bitwise_not": "invert",
    "bitwise_left_shift": "lshift",
    "bitwise_right_shift": "rshift",
    "arctan": "atan",
    "type": "to",
    "type_as": "to",
}

OPERATIONS.update(
    {
        **_BINARY,
        **{f"r{name}": _swapped(operation) for name, operation in _BINARY.items()},
        **{name: _comparison(name) for name in ("lt", "le", "eq", "ne")},
        "gt": _swapped(_comparison("lt")),
        "ge": _swapped(_comparison("le")),
        **{f"logical_{name}": _logical(name) for name in ("and", "or", "xor", "not")},
        **{name: _pointwise(name, torch.float32) for name in _TRANSCENDENTAL},
        **{name: _rounding(name) for name in ("floor", "ceil", "round", "trunc")},
        **{name: _on_symbols(formula) for name, formula in _FORMULAS.items()},
        **{name: _cast_to(dtype) for name, dtype in _CASTS.items()},
        "neg": _pointwise("neg"),
        "abs": _pointwise("abs"),
        "invert": _bitwise("not"),
        "div": _divide,
        "fmod": _fmod,
        "minimum": _minimum,
        "maximum": _maximum,
        "min": _extreme(_minimum, "min"),
        "max": _extreme(_maximum, "max"),
        "clamp": _clamp,
        "clamp_max": lambda record, x, max: _clamp(record, x, None, max),
        "torch.where": _where,
        "where": _where_method,
        "getitem": _getitem,
        "to": _to,
        "full_like": _full_like,
        "zeros_like": lambda record, x, **options: _full_like(record, x, 0, **options),
        "ones_like": lambda record, x, **options: _full_like(record, x, 1, **options),
        "new_full": _new_full,
        "new_zeros": lambda record, x, size, **options: _new_full(record, x, size, 0, **options),
        "new_ones": lambda record, x, size, **options: _new_full(record, x, size, 1, **options),
    }
)
OPERATIONS.update({name: OPERATIONS[meaning] for name, meaning in _OTHER_NAMES.items()})
