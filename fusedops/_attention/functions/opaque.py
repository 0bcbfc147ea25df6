"""Functions that our kernels cannot compile, as PyTorch itself runs them: on scalar tensors, under `vmap`."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .records import Function, Opaque
from .symbols import Row, Symbol
from .tracing import POSITIONS, check_result


def index(source: Any, indices: tuple[Any, ...]) -> Any:
    """`source[indices]`, without the host reading the scalar tensors among them."""
    if any(isinstance(x, (Symbol, Row)) for x in (source, *indices)):
        return source[indices]
    tensors = [
        None if isinstance(x, slice) else x if isinstance(x, Tensor) else torch.full((), x, device=source.device)
        for x in indices
    ]
    return torch.ops.aten.index.Tensor(source, tensors)


class Indexing(TorchFunctionMode):
    """Sends indexing by tensors through `index`."""

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        if function is Tensor.__getitem__ or function is operator.getitem:
            indices = arguments[1] if isinstance(arguments[1], tuple) else (arguments[1],)
            plain = [isinstance(x, (Tensor, int)) or (isinstance(x, slice) and x == slice(None)) for x in indices]
            if all(plain) and any([isinstance(x, Tensor) for x in indices]):  # noqa: C419 (for Dynamo)
                return index(arguments[0], indices)
        return function(*arguments, **(options or {}))


def stand_ins(dtype: torch.dtype, device: torch.device) -> list[Tensor]:
    """Arguments for a function whose result has this dtype."""
    places = [torch.zeros((), dtype=torch.int64, device=device) for _ in POSITIONS]
    return places if dtype == torch.bool else [torch.zeros((), dtype=dtype, device=device), *places]


def call_on_scalars(function: Callable[..., Any], dtype: torch.dtype, *scalars: Tensor) -> Tensor:
    with Indexing():
        result = function(*[x.clone() for x in scalars])
    check_result(result, dtype)
    if not isinstance(result, Tensor):
        return torch.full((), result, dtype=dtype, device=scalars[0].device)
    if result.numel() != 1:
        raise ValueError(f"must return a scalar, got a tensor of shape {list(result.shape)}")
    return result.reshape(())


def unrecorded(function: Callable[..., Any], dtype: torch.dtype) -> Function:
    """For a caller that uses it at once, and leaves the gradients to autograd."""
    return Function(Opaque("", ()), on_scalars=lambda _, *scalars: call_on_scalars(function, dtype, *scalars))


def recorded(function: Callable[..., Any], dtype: torch.dtype, device: torch.device, cause: str) -> Function:
    """Recorded as a graph, which shows its tensors, and is the same when the backward pass runs it again."""
    from torch.fx.experimental.proxy_tensor import make_fx

    module = make_fx(lambda *scalars: call_on_scalars(function, dtype, *scalars))(*stand_ins(dtype, device))
    graph, names = module.graph, []
    first = next(iter(graph.nodes))
    for node in list(graph.nodes):
        if node.op == "get_attr":
            names.append(node.target)
            with graph.inserting_before(first):
                node.replace_all_uses_with(graph.placeholder(f"captured{len(names)}"))
            graph.erase_node(node)
    module.recompile()
    tensors = tuple(getattr(module, name) for name in names)
    learned = tuple(place for place, x in enumerate(tensors) if x.requires_grad and torch.is_grad_enabled())

    def on_scalars(captured: Sequence[Tensor], *scalars: Tensor) -> Tensor:
        return module(*captured, *scalars)

    return Function(Opaque(cause, learned), tensors, on_scalars=on_scalars)
