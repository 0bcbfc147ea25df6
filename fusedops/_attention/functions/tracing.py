"""Runs a function on symbols. This happens at every call, so whatever it captures is seen as it is now."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from . import rows, vocabulary  # noqa: F401 (they register the operations)
from .program import POSITIONS
from .records import Function
from .symbols import Record, Row, Symbol, Uncompilable


def check_result(result: Any, dtype: torch.dtype) -> None:
    if not isinstance(result, (Symbol, Row, Tensor, bool, int, float)):
        raise ValueError(f"must return a scalar, got {type(result).__name__}")
    found = getattr(result, "dtype", type(result).__name__)
    if dtype == torch.bool and found not in (torch.bool, "bool"):
        raise ValueError(f"must return a boolean, got {found}")


def trace(function: Callable[..., Any], dtype: torch.dtype, device: torch.device) -> Function:
    """`dtype` is the result's. Unless that is boolean, the function takes a score before the positions."""
    record = Record(device, has_gradient=dtype != torch.bool and torch.is_grad_enabled())
    arguments = [record.append(position, torch.int64) for position in POSITIONS]
    if dtype != torch.bool:
        arguments.insert(0, record.append("score", dtype))
    try:
        result = function(*arguments)
    except (TypeError, AttributeError, RuntimeError) as error:  # on real tensors it works, or raises its own error
        raise Uncompilable(f"a call that takes only tensors ({str(error).splitlines()[0]:.200})") from error
    check_result(result, dtype)
    record.append("result", dtype, record.convert(record.operand(result), dtype))
    return Function(";".join(record.lines), tuple(record.tensors), tuple(record.integers), tuple(record.reals))
