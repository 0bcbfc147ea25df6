"""Indexing, and the operations that turn a scalar into a short row or a row into a scalar. Rows are unrolled."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .symbols import (
    ROW_OPERATIONS,
    CapturedRow,
    ComputedRow,
    Record,
    Row,
    Symbol,
    Uncompilable,
    apply_to_each,
    as_row,
)


def _shared(x: Symbol) -> Symbol:
    x.is_shared = True
    return x


def _check_dim(name: str, dim: Any) -> None:
    """A scalar and a row both take 0 and -1."""
    (dim,) = dim if isinstance(dim, (tuple, list)) and len(dim) == 1 else (dim,)
    if dim is not None and not (type(dim) is int and dim in (0, -1)):
        raise Uncompilable(f"{name} over dimension {dim}")


def _unsqueeze(record: Record, input: Any, dim: Any) -> Row:
    _check_dim("unsqueeze", dim)
    if not isinstance(input, Symbol):
        raise Uncompilable("unsqueeze of a row")
    return ComputedRow(record, [_shared(input)])


def _squeeze(record: Record, input: Any, dim: Any = None) -> Any:
    _check_dim("squeeze", dim)
    if input.ndim > 1:
        raise Uncompilable("squeeze of several dimensions")
    return _shared(input.elements()[0]) if input.shape == (1,) else input


def _load(row: CapturedRow, record: Record, *given: Any) -> Symbol | Row:
    indices = list(row.indices)
    for index in map(record.operand, given):
        is_integer = isinstance(index, (int, torch.SymInt)) and not isinstance(index, bool)
        if not (is_integer or (isinstance(index, Symbol) and index.dtype in (torch.int32, torch.int64))):
            raise Uncompilable(f"an index of {getattr(index, 'dtype', type(index).__name__)}")
        indices.append(record.convert(index, torch.int64))
    if len(indices) > row.tensor.ndim:
        raise IndexError(f"indexes {len(indices)} dimensions of a tensor of shape {list(row.tensor.shape)}")
    if len(indices) < row.tensor.ndim:
        return CapturedRow(record, row.tensor, tuple(indices))
    return record.load(row.tensor, tuple(indices))


def _is_whole(index: Any) -> bool:
    return isinstance(index, slice) and index.start is index.stop is index.step is None


def _getitem(record: Record, source: Any, index: Any) -> Any:
    given = list(index) if isinstance(index, tuple) else [index]
    if isinstance(source, Symbol):
        if [x is None for x in given if x is not Ellipsis] != [True]:
            raise Uncompilable("indexing a scalar")
        return _unsqueeze(record, source, 0)
    while given and (given[-1] is Ellipsis or _is_whole(given[-1])):
        given.pop()
    if isinstance(source, ComputedRow):
        if len(given) != 1 or type(given[0]) is not int:
            raise Uncompilable("indexing a computed row by anything but a number")
        return _shared(source.elements()[given[0]])

    row = source if isinstance(source, CapturedRow) else CapturedRow(record, source, ())
    has_rows = any(isinstance(x, (Row, Tensor)) and x.ndim for x in given)
    if has_rows and len(given) != row.ndim:
        raise Uncompilable("indexing some dimensions of a tensor by a row")
    result = apply_to_each(record, functools.partial(_load, row), given, {})
    is_view = isinstance(result, Symbol) and all(isinstance(x, int) for x in given)
    return _shared(result) if is_view else result


def _reduction(name: str, combine: Callable[[list[Symbol]], Symbol]) -> Callable[..., Any]:
    def reduce(record: Record, input: Any, dim: Any = None, keepdim: bool = False) -> Any:
        _check_dim(name, dim)
        if isinstance(input, Symbol):
            return combine([input]).copy()
        result = combine(input.elements()).copy()
        return ComputedRow(record, [result]) if keepdim else result

    return reduce


def _widened_integers(elements: list[Symbol]) -> list[Symbol]:
    return [x if x.dtype.is_floating_point else x.long() for x in elements]


def _sum(elements: list[Symbol]) -> Symbol:
    return functools.reduce(operator.add, _widened_integers(elements))


def _mean(elements: list[Symbol]) -> Symbol:
    if not elements[0].dtype.is_floating_point:
        raise Uncompilable("the mean of integers")
    return _sum(elements) / len(elements)


def _logical(operation: Callable[[Any, Any], Any]) -> Callable[[list[Symbol]], Symbol]:
    def combine(elements: list[Symbol]) -> Symbol:
        result = functools.reduce(operation, [x.bool() for x in elements])
        return result.to(torch.uint8) if elements[0].dtype == torch.uint8 else result

    return combine


def _extreme(operation: Callable[[Any, Any], Any]) -> Callable[[list[Symbol]], Symbol]:
    def combine(elements: list[Symbol]) -> Symbol:
        if elements[0].dtype.is_floating_point:  # PyTorch shares the gradient equally among any number of ties
            raise Uncompilable("the largest or smallest float of a row")
        return functools.reduce(operation, elements)

    return combine


def _dot(record: Record, input: Any, other: Any) -> Symbol:
    if not all(isinstance(x, (Row, Tensor)) and x.ndim == 1 for x in (input, other)):
        raise Uncompilable("a product of anything but two rows")
    if input.shape != other.shape or input.dtype != other.dtype:
        raise Uncompilable("a product of rows that differ in length or dtype")
    products = map(operator.mul, as_row(record, input).elements(), as_row(record, other).elements())
    return functools.reduce(operator.add, products)


ROW_OPERATIONS.update(
    {
        "getitem": _getitem,
        "unsqueeze": _unsqueeze,
        "squeeze": _squeeze,
        "sum": _reduction("sum", _sum),
        "mean": _reduction("mean", _mean),
        "any": _reduction("any", _logical(operator.or_)),
        "all": _reduction("all", _logical(operator.and_)),
        "amax": _reduction("amax", _extreme(torch.maximum)),
        "amin": _reduction("amin", _extreme(torch.minimum)),
        "dot": _dot,
        "matmul": _dot,
    }
)
