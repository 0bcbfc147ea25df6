"""Runs a function on whole tensors of scores and positions, in differentiable PyTorch operations."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .lowering import Program
from .program import POSITIONS, Node
from .records import Function

OUT_OF_RANGE = "mask_mod indexes a captured tensor out of range"


def _rounded_to(dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
    """The gradient is not rounded."""
    return lambda x: x + (x.to(dtype).to(x.dtype) - x).nan_to_num(0, torch.inf, -torch.inf).detach()


def _nonzero(divisor: Tensor) -> Tensor:
    """The function is also evaluated where its result is not used."""
    return divisor if divisor.is_floating_point() else divisor + (divisor == 0)


_OPERATIONS: dict[str, Callable[..., Tensor]] = {
    "floordiv": lambda x, y: torch.div(x.detach(), _nonzero(y.detach()), rounding_mode="floor"),
    "mod": lambda x, y: torch.remainder(x, _nonzero(y)),
    "and": torch.bitwise_and,
    "or": torch.bitwise_or,
    "xor": torch.bitwise_xor,
    "not": torch.bitwise_not,
    "lshift": torch.bitwise_left_shift,
    "rshift": torch.bitwise_right_shift,
    "to_float16": _rounded_to(torch.float16),
    "to_bfloat16": _rounded_to(torch.bfloat16),
}
"""The others have PyTorch's names."""


def positions(counts: Sequence[Any], device: torch.device) -> list[Tensor]:
    """Each broadcasts to `[batch, heads, queries, keys]`. A count may also be a range or a tensor of positions."""
    found = []
    for dim, count in enumerate(counts):
        if isinstance(count, range):
            count = torch.arange(count.start, count.stop, device=device)
        own = count if isinstance(count, Tensor) else torch.arange(count, device=device)
        found.append(own.view([-1 if each == dim else 1 for each in range(len(POSITIONS))]))
    return found


def _run(program: Program, function: Function, inputs: dict[str, Tensor], seen: Tensor | None) -> list[Tensor]:
    values: list[Tensor] = []
    device = inputs["key"].device

    def value_of(node: Node) -> Any:
        operands = [values[operand] for operand in node.operands]
        match node.operation:
            case "constant":
                return node.source
            case "integer":
                return function.integers[int(node.source)]
            case "real":
                return function.reals[int(node.source)]
            case "size":
                return function.tensors[int(node.source)].shape[node.dim]
            case "load":
                loaded = function.tensors[int(node.source)][tuple(operands)].to(node.dtype)
                loaded = loaded if operands else loaded.view(1, 1, 1, 1)
                return _guarded(loaded, seen) if loaded.requires_grad else loaded
            case "cast":
                return operands[0].to(node.dtype)
            case name if name in inputs:
                return inputs[name]
            case name:
                return (_OPERATIONS.get(name) or getattr(torch, name))(*operands)

    for node in program.nodes:
        value = value_of(node)
        values.append(value if isinstance(value, Tensor) else _number(value, node.dtype, device))
    return values


def _number(value: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    """`torch.full` refuses a number that overflows, and the host would read an index without dimensions."""
    if dtype == torch.float32 and abs(value) > torch.finfo(dtype).max:
        value *= torch.inf
    return torch.full((1, 1, 1, 1), value, dtype=dtype if dtype.is_floating_point else torch.int64, device=device).to(
        dtype
    )


def _guarded(x: Tensor, seen: Tensor | None) -> Tensor:
    """The same values. No gradient returns from a hidden score, where a slope may be NaN."""
    return x if seen is None else torch.where(seen, x, x.detach())


def _opaque(function: Function, arguments: list[Tensor]) -> Tensor:
    assert function.on_scalars is not None
    on_scalars, expanded = function.on_scalars, torch.broadcast_tensors(*arguments)
    results = torch.vmap(lambda *scalars: on_scalars(function.tensors, *scalars))(*(x.flatten() for x in expanded))
    return results.reshape(expanded[0].shape)


def scores(function: Function, score: Tensor, places: Sequence[Tensor], seen: Tensor | None) -> Tensor:
    """`seen` is false where the result will be hidden."""
    score = _guarded(score, seen)
    if not isinstance(function.program, Program):
        return _opaque(function, [score, *places]).to(score.dtype)
    inputs = dict(zip(POSITIONS, places, strict=True)) | {"score": score}
    return _run(function.program, function, inputs, seen)[function.program.result].expand(score.shape)


def visible(function: Function, places: Sequence[Tensor]) -> tuple[Tensor, Tensor | None]:
    """The mask, and where its indices are in range. Both broadcast as the positions do."""
    program = function.program
    if not isinstance(program, Program):
        return _opaque(function, list(places)), None
    values = _run(program, function, dict(zip(POSITIONS, places, strict=True)), None)
    return values[program.result], None if program.in_range is None else values[program.in_range]
