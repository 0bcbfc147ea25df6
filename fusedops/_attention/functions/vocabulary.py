"""The PyTorch operations on scalars that our kernels can compile, each in terms of the few that a program has.

Each names the arguments that it understands. Any other is a TypeError, which sends the function to PyTorch itself. An
operation gives a new symbol, unless PyTorch's would give its own argument.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .symbols import NAMES, OPERATIONS, Record, Symbol, Uncompilable

Operation = Callable[..., Any]


def _common_dtype(operands: list[Any], least: torch.dtype) -> torch.dtype:
    """PyTorch's promotion: a Python number changes the dtype only if it is of a higher kind."""
    dtype = least
    for x in operands:
        if isinstance(x, Symbol) and x.dtype != dtype:
            dtype = torch.promote_types(dtype, x.dtype)
    for x in operands:
        if isinstance(x, (float, torch.SymFloat)) and not dtype.is_floating_point:
            dtype = torch.get_default_dtype()
        elif not isinstance(x, (Symbol, bool)) and dtype == torch.bool:
            dtype = torch.int64
    return dtype


def _promoted(record: Record, given: tuple[Any, ...], least: torch.dtype = torch.bool) -> list[Symbol]:
    operands = [record.operand(x) for x in given]
    dtype = _common_dtype(operands, least)
    return [record.convert(x, dtype) for x in operands]


def _of_one(operation: Operation) -> Operation:
    return lambda record, input: operation(record, input)


def _of_two(operation: Operation) -> Operation:
    return lambda record, input, other: operation(record, input, other)


def _pointwise(name: str, on_booleans: str = "") -> Operation:
    def operation(record: Record, *given: Any) -> Symbol:
        operands = _promoted(record, given)
        dtype = operands[0].dtype
        if dtype == torch.bool and not on_booleans:
            raise Uncompilable(f"{name} of booleans")
        return record.write(on_booleans if dtype == torch.bool else name, dtype, *operands)

    return operation


def _on_reals(name: str) -> Operation:
    """Integers become floats first."""

    def operation(record: Record, *given: Any) -> Symbol:
        operands = [record.operand(x) for x in given]
        dtype = _common_dtype(operands, torch.bool)
        dtype = dtype if dtype.is_floating_point else torch.get_default_dtype()
        return record.write(name, dtype, *[record.convert(x, dtype) for x in operands])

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
        left, right = record.operand(left), record.operand(right)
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
    return _on_symbols(lambda x: x.record.write(name, x.dtype, x) if x.dtype.is_floating_point else x.copy())


def _logical(name: str) -> Operation:
    return lambda record, *given: record.write(
        name, torch.bool, *[record.convert(record.operand(x), torch.bool) for x in given]
    )


_add = _pointwise("add", on_booleans="or")
_sub = _pointwise("sub")
_mul = _pointwise("mul", on_booleans="and")
_minimum = _pointwise("minimum", on_booleans="and")
_maximum = _pointwise("maximum", on_booleans="or")
_true_divide = _on_reals("div")
_floor_divide = _pointwise("floordiv")
_remainder = _pointwise("mod")
_real_power = _on_reals("pow")


def _with_alpha(operation: Operation) -> Operation:
    def scaled(record: Record, x: Any, other: Any, *, alpha: Any = None) -> Symbol:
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


def _divide(record: Record, x: Any, other: Any, *, rounding_mode: str | None = None) -> Symbol:
    if rounding_mode is None:
        return _true_divide(record, x, other)
    if rounding_mode not in ("floor", "trunc"):
        raise Uncompilable(f"rounding_mode={rounding_mode!r}")
    return {"floor": _floor_divide, "trunc": _truncated_quotient}[rounding_mode](record, x, other)


def _fmod(record: Record, x: Any, other: Any) -> Symbol:
    x, other = _promoted(record, (x, other))
    size = abs(x) % abs(other)
    return _where(record, x < 0, -size, size)


def _power(record: Record, x: Any, exponent: Any) -> Symbol:
    base, exponent = record.operand(x), record.operand(exponent)
    dtype = _common_dtype([base, exponent], torch.bool)
    if isinstance(exponent, (int, float)) and exponent in (1, 2, 3, 4):
        base = record.convert(base, dtype)
        product = base.copy()
        for _ in range(int(exponent) - 1):
            product = product * base
        return product
    if dtype.is_floating_point:
        return _real_power(record, base, exponent)
    return record.write("pow", dtype, record.convert(base, dtype), record.convert(exponent, dtype))


def _clamp(record: Record, x: Any, min: Any = None, max: Any = None) -> Symbol:
    """A float on a bound keeps its whole gradient, which `maximum` would halve."""
    if min is None and max is None:
        raise Uncompilable("clamp without a bound")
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


_PYTHON_TYPES = {bool: torch.bool, int: torch.int64, float: torch.float64}
_TENSOR_TYPES = {
    "BoolTensor": torch.bool,
    "ByteTensor": torch.uint8,
    "CharTensor": torch.int8,
    "ShortTensor": torch.int16,
    "IntTensor": torch.int32,
    "LongTensor": torch.int64,
    "HalfTensor": torch.float16,
    "BFloat16Tensor": torch.bfloat16,
    "FloatTensor": torch.float32,
    "DoubleTensor": torch.float64,
}


def _is_dtype(x: Any) -> bool:
    return isinstance(x, torch.dtype) or any(x is kind for kind in _PYTHON_TYPES)


def _cast(record: Record, x: Any, dtype: Any) -> Symbol:
    dtype = _PYTHON_TYPES.get(dtype, dtype) if _is_dtype(dtype) else dtype
    if not isinstance(dtype, torch.dtype) or dtype not in NAMES:
        raise Uncompilable(f"a conversion to {dtype}")
    return record.cast(record.operand(x), dtype)


def _cast_to(dtype: torch.dtype) -> Operation:
    return lambda record, x: _cast(record, x, dtype)


def _check_device(record: Record, device: Any) -> None:
    if device is not None and torch.device(device).type != record.device.type:
        raise Uncompilable(f"a move to {device}")


def _to_dtype(record: Record, x: Any, dtype: Any, non_blocking: bool = False, copy: bool = False) -> Symbol:
    result = _symbol(record, x) if dtype is None else _cast(record, x, dtype)
    return result.copy() if copy else result


def _to_device(
    record: Record, x: Any, device: Any = None, dtype: Any = None, non_blocking: bool = False, copy: bool = False
) -> Symbol:
    _check_device(record, device)
    return _to_dtype(record, x, dtype, non_blocking, copy)


def _to(record: Record, x: Any, *arguments: Any, **options: Any) -> Symbol:
    """`Tensor.to` starts with a dtype, with a tensor that has one, or with a device."""
    if arguments and isinstance(arguments[0], (Symbol, Tensor)):
        return _to_dtype(record, x, arguments[0].dtype, *arguments[1:], **options)
    if arguments and _is_dtype(arguments[0]):
        return _to_dtype(record, x, *arguments, **options)
    return _to_device(record, x, *arguments, **options)


def _type(record: Record, x: Any, dtype: Any, non_blocking: bool = False) -> Symbol:
    """It also takes a tensor type, or its name."""
    if not _is_dtype(dtype):
        name = dtype if isinstance(dtype, str) else getattr(dtype, "__name__", "")
        dtype = _TENSOR_TYPES.get(name.rpartition(".")[2], dtype)
    return _cast(record, x, dtype)


def _full_like(record: Record, x: Any, fill_value: Any, *, dtype: Any = None, device: Any = None) -> Symbol:
    _check_device(record, device)
    if isinstance(fill_value, (Symbol, Tensor)):
        raise Uncompilable("a tensor as a fill value")
    return _cast(record, fill_value, x.dtype if dtype is None else dtype)


def _new_full(record: Record, x: Any, size: Any, fill_value: Any, **options: Any) -> Symbol:
    if len(size):
        raise Uncompilable("a new tensor that is not a scalar")
    return _full_like(record, x, fill_value, **options)


def _masked_fill(x: Symbol, mask: Any, value: Any) -> Symbol:
    return _where(x.record, mask, _cast(x.record, value, x.dtype), x)


def _detach(x: Symbol) -> Symbol:
    detached = x.record.write("detach", x.dtype, x) if x.dtype.is_floating_point else x.copy()
    x.is_shared = detached.is_shared = True
    return detached


def _activation(formula: Callable[..., Any]) -> Callable[..., Symbol]:
    """PyTorch's functions pass `inplace` on by name."""

    def activate(x: Symbol, *rest: Any, inplace: bool = False, **options: Any) -> Symbol:
        result = formula(x, *rest, **options)
        return x.assign(result) if inplace else result

    return activate


def _softplus(x: Any, beta: float = 1.0, threshold: float = 20.0) -> Any:
    scaled = x * beta
    return torch.where(scaled > threshold, x, scaled.clamp(max=threshold).exp().log1p() / beta)


def _gelu(x: Symbol, *, approximate: str = "none") -> Symbol:
    if approximate not in ("none", "tanh"):
        raise Uncompilable(f"gelu with approximate={approximate!r}")
    if approximate == "tanh":
        return 0.5 * x * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)).tanh())
    return 0.5 * x * (1 + (x * math.sqrt(0.5)).erf())


_FORMULAS: dict[str, Callable[..., Any]] = {
    "positive": lambda x: x,
    "clone": Symbol.copy,
    "square": lambda x: x * x,
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / x.sqrt(),
    "tan": lambda x: x.sin() / x.cos(),
    "sinh": lambda x: (x.expm1() - (-x).expm1()) * 0.5,
    "cosh": lambda x: (x.exp() + (-x).exp()) * 0.5,
    "silu": _activation(lambda x: x * x.sigmoid()),
    "relu": _activation(lambda x: torch.where(x <= 0, 0, x)),
    "leaky_relu": _activation(lambda x, negative_slope=0.01: torch.where(x > 0, x, x * negative_slope)),
    "softplus": _softplus,
    "log_sigmoid": lambda x: -_softplus(-x),
    "gelu": _gelu,
    "sign": lambda x: (x > 0).to(x.dtype) - (x < 0).to(x.dtype),
    "isnan": lambda x: x != x,
    "isinf": lambda x: abs(x) == math.inf,
    "isneginf": lambda x: x == -math.inf,
    "isfinite": lambda x: abs(x) < math.inf,
    "masked_fill": _masked_fill,
    "detach": _detach,
}
_TRANSCENDENTAL = (
    *("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sqrt"),
    *("sin", "cos", "atan", "tanh", "sigmoid", "erf"),
)
_BINARY = {
    "add": _with_alpha(_add),
    "sub": _with_alpha(_sub),
    "mul": _of_two(_mul),
    "truediv": _of_two(_true_divide),
    "floordiv": _of_two(_floor_divide),
    "mod": _of_two(_remainder),
    "pow": _power,
    **{name: _of_two(_bitwise(name)) for name in ("and", "or", "xor", "lshift", "rshift")},
}
"""Python's operators, which also have reflected forms."""
_CASTS = {
    "bool": torch.bool,
    "byte": torch.uint8,
    "char": torch.int8,
    "short": torch.int16,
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
}

OPERATIONS.update(
    {
        **_BINARY,
        **{f"r{name}": _swapped(operation) for name, operation in _BINARY.items()},
        **{name: _comparison(name) for name in ("lt", "le", "eq", "ne")},
        "gt": _swapped(_comparison("lt")),
        "ge": _swapped(_comparison("le")),
        **{f"logical_{name}": _of_two(_logical(name)) for name in ("and", "or", "xor")},
        "logical_not": _of_one(_logical("not")),
        **{name: _of_one(_on_reals(name)) for name in _TRANSCENDENTAL},
        **{name: _rounding(name) for name in ("floor", "ceil", "round", "trunc")},
        **{name: _on_symbols(formula) for name, formula in _FORMULAS.items()},
        **{name: _cast_to(dtype) for name, dtype in _CASTS.items()},
        "neg": _of_one(_pointwise("neg")),
        "abs": _of_one(_pointwise("abs")),
        "invert": _of_one(_bitwise("not")),
        "div": _divide,
        "fmod": _fmod,
        "minimum": _of_two(_minimum),
        "maximum": _of_two(_maximum),
        "min": _extreme(_minimum, "min"),
        "max": _extreme(_maximum, "max"),
        "clamp": _clamp,
        "clamp_min": lambda record, x, min: _clamp(record, x, min),
        "clamp_max": lambda record, x, max: _clamp(record, x, None, max),
        "torch.where": _where,
        "where": _where_method,
        "to": _to,
        "type": _type,
        "type_as": lambda record, x, other: _cast(record, x, other.dtype),
        "full_like": _full_like,
        "zeros_like": lambda record, x, **options: _full_like(record, x, 0, **options),
        "ones_like": lambda record, x, **options: _full_like(record, x, 1, **options),
        "new_full": _new_full,
        "new_zeros": lambda record, x, size, **options: _new_full(record, x, size, 0, **options),
        "new_ones": lambda record, x, size, **options: _new_full(record, x, size, 1, **options),
    }
)
OPERATIONS.update({name: OPERATIONS[meaning] for name, meaning in _OTHER_NAMES.items()})
