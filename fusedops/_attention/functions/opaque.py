"""Functions that our kernels cannot compile, as PyTorch itself runs them: on scalar tensors, under `vmap`."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .program import POSITIONS
from .records import Function, Opaque
from .symbols import Row, Symbol
from .tracing import check_result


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


def unrecorded(function: Callable[..., Any], dtype: torch.dtype, cause: str) -> Function:
    """For a caller that uses it at once, and leaves the gradients to autograd."""

    def on_scalars(_: Sequence[Tensor], *scalars: Tensor) -> Tensor:
        return call_on_scalars(function, dtype, *scalars)

    return Function("", program=Opaque(cause, is_recorded=False), on_scalars=on_scalars)


class _NoticeNoGrad(TorchFunctionMode):
    """Notices an operation under `no_grad`, which includes the `forward` of an autograd.Function."""

    noticed = False

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        self.noticed = self.noticed or not torch.is_grad_enabled()
        return function(*arguments, **(options or {}))


def recorded(function: Callable[..., Any], dtype: torch.dtype, device: torch.device, cause: str) -> Function:
    """Recorded as a graph, which shows its tensors, and is the same when the backward pass runs it again.

    A graph would lose what a function tells autograd, so such a function stays unrecorded.
    """
    from torch.fx.experimental.proxy_tensor import make_fx

    no_grad = _NoticeNoGrad()

    def noticing(*scalars: Tensor) -> Tensor:
        with no_grad:
            return call_on_scalars(function, dtype, *scalars)

    keeps_detach = {torch.ops.aten.detach.default: lambda _: NotImplemented}  # by default it becomes a plain alias
    module = make_fx(noticing, keeps_detach)(*stand_ins(dtype, device))
    if no_grad.noticed and torch.is_grad_enabled() and dtype != torch.bool:
        return unrecorded(function, dtype, cause)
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

    def on_scalars(captured: Sequence[Tensor], *scalars: Tensor) -> Tensor:
        return module(*captured, *scalars)

    return Function("", tensors, program=Opaque(cause), on_scalars=on_scalars)
