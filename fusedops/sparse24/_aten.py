"""The ATen operators that a `Sparse24Tensor` supports. Autograd has done its part above them."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._runtime import torch_private
from . import _validate
from ._format import DTYPES
from ._packed import Packed
from ._tensor import HANDLERS, Sparse24Tensor, parts_of, unsupported

aten = torch.ops.aten
Handler = Callable[..., Any]


def _handles(*operators: Any) -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        HANDLERS.update(dict.fromkeys(operators, handler))
        return handler

    return register


def _view(x: Sparse24Tensor, parts: Packed, batch: Sequence[int]) -> Sparse24Tensor:
    # A view of an ordinary tensor needs a version counter, even in inference mode.
    if torch.is_inference_mode_enabled() != x.is_inference():
        with torch.inference_mode(x.is_inference()):
            return x._of(parts, batch)
    return x._of(parts, batch)


@_handles(aten.detach.default, aten.alias.default)
def _alias(x: Sparse24Tensor) -> Tensor:
    return _view(x, x._parts(), x.shape[:-2])


@_handles(aten.detach_.default, aten.requires_grad_.default)
def _itself(x: Sparse24Tensor, *_: bool) -> Tensor:
    return x


@_handles(aten.is_same_size.default)
def _is_same_size(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape


@_handles(aten.t.default)
def _t(x: Sparse24Tensor) -> Tensor:
    return _view(x, parts_of(x).t(), ())


@_handles(aten.permute.default)
def _permute(x: Sparse24Tensor, dims: Sequence[int]) -> Tensor:
    order, rank = [dim + x.dim() if dim < 0 else dim for dim in dims], x.dim()
    if sorted(order) != list(range(rank)) or order[:-2] != list(range(rank - 2)):
        raise unsupported(f"{aten.permute.default} with dims {list(dims)}")
    return _view(x, x._parts() if order[-1] == rank - 1 else x._parts().t(), x.shape[:-2])


@_handles(aten.transpose.int)
def _transpose(x: Sparse24Tensor, first: int, second: int) -> Tensor:
    order = list(range(x.dim()))
    order[first], order[second] = order[second], order[first]
    return _permute(x, order)


@_handles(aten.expand.default)
def _expand(x: Sparse24Tensor, size: Sequence[int], implicit: bool = False) -> Tensor:
    if len(size) < 2 or any(new not in (-1, old) for new, old in zip(size[-2:], x.shape[-2:], strict=True)):
        raise unsupported(f"{aten.expand.default} from {tuple(x.shape)} to {tuple(size)}")
    return _view(x, x._parts(), size[:-2])


@_handles(aten.view.default, torch_private.unsafe_view)
def _reshape(x: Sparse24Tensor, size: Sequence[int]) -> Tensor:
    known = math.prod(each for each in size if each != -1)
    shape = [x.numel() // max(known, 1) if each == -1 else each for each in size]
    if tuple(shape[-2:]) != x.shape[-2:] or math.prod(shape) != x.numel():
        raise unsupported(f"{aten.view.default} from {tuple(x.shape)} to {tuple(size)}")
    return _view(x, x._parts(), shape[:-2])


@_handles(aten.clone.default)
def _clone(x: Sparse24Tensor, memory_format: Any = None) -> Tensor:
    return x._of(x._parts().map(torch.clone), x.shape[:-2])


@_handles(torch_private.to_copy)
def _to_copy(x: Sparse24Tensor, dtype: torch.dtype | None = None, device: Any = None, **rest: Any) -> Tensor:
    if dtype not in (None, *DTYPES) or rest.get("layout") not in (None, torch.strided):
        raise unsupported(f"{torch_private.to_copy} to {dtype or rest['layout']}")
    move = {"device": device, "non_blocking": rest.get("non_blocking", False)}
    parts = x._parts().map(lambda values: values.to(dtype=dtype, copy=True, **move))
    parts = parts._replace(meta=x.meta.to(**move), meta_t=x.meta_t.to(**move), masks=parts.masks.to(**move))
    return x._of(parts, x.shape[:-2])


def _sparse_operand(a: Tensor, b: Tensor) -> Sparse24Tensor:
    """Checks a product of matrices, or of batches of them."""
    if isinstance(a, Sparse24Tensor) == isinstance(b, Sparse24Tensor):
        raise ValueError("exactly one factor of a product may be a Sparse24Tensor; call .to_dense() on the other")
    if a.shape[-1] != b.shape[-2]:
        raise NotImplementedError(f"cannot multiply shapes {tuple(a.shape)} and {tuple(b.shape)}: inner sizes differ")
    if a.dtype != b.dtype:
        raise NotImplementedError(f"the factors must have the same data type, got {a.dtype} and {b.dtype}")
    if a.device != b.device:
        raise RuntimeError(f"the factors must be on one device, got {a.device} and {b.device}")
    return a if isinstance(a, Sparse24Tensor) else b  # type: ignore[return-value]


@_handles(aten.mm.default)
def _mm(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    if a.dim() != 2 or b.dim() != 2:
        raise RuntimeError(f"mm needs two matrices, got shapes {tuple(a.shape)} and {tuple(b.shape)}")
    sparse = _sparse_operand(a, b)
    return sparse._parts().times(b, bias) if sparse is a else sparse._parts().after(a, bias)


@_handles(aten.mv.default)
def _mv(a: Tensor, vector: Tensor) -> Tensor:
    return _mm(vector[None], _t(a))[0]


@_handles(aten.bmm.default)
def _bmm(a: Tensor, b: Tensor) -> Tensor:
    if a.dim() != 3 or b.dim() != 3 or a.shape[0] != b.shape[0]:
        raise RuntimeError(f"bmm needs two equal batches, got shapes {tuple(a.shape)} and {tuple(b.shape)}")
    sparse = _sparse_operand(a, b)
    if sparse is b:
        return sparse._parts().after(a.flatten(0, 1)).unflatten(0, a.shape[:2])
    return sparse._parts().t().after(b.mT.flatten(0, 1)).unflatten(0, b.mT.shape[:2]).mT.contiguous()


@_handles(aten.addmm.default)
def _addmm(bias: Tensor, a: Tensor, b: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
    if isinstance(bias, Sparse24Tensor):
        raise unsupported(f"{aten.addmm.default} with a sparse first argument")
    if bias.dtype != a.dtype:
        raise NotImplementedError(f"the bias must have the same data type as the factors, got {bias.dtype}")
    if bias.device != a.device:
        raise RuntimeError(f"the bias is on {bias.device}, but the factors are on {a.device}")
    if beta == alpha == 1 and bias.shape == b.shape[1:]:
        return _mm(a, b, bias)
    bias = bias.expand(a.shape[0], b.shape[-1])
    return _mm(a, b).mul_(alpha) if beta == 0 else torch.add(bias * beta, _mm(a, b), alpha=alpha)


@_handles(aten.sum.dim_IntList)
def _sum(x: Sparse24Tensor, dim: list[int] | None, keepdim: bool = False, dtype: Any = None) -> Tensor:
    """The gradient of the bias of a layer whose output was pruned."""
    return parts_of(x).to_dense().sum(dim, keepdim, dtype=dtype)


def _pointwise(function: Handler, *operands: Tensor) -> Tensor:
    """Dense operands are masked first. `function` must map zeros to zero."""
    first = next(x for x in operands if isinstance(x, Sparse24Tensor))
    pattern = parts_of(first)
    for x in operands:
        if isinstance(x, Sparse24Tensor) and not pattern.shares_mask(parts_of(x)):
            raise ValueError("a pointwise operator needs two Sparse24Tensors with the same mask; see sparsify24_like")
        _validate.same_place("one operand", x, "the Sparse24Tensor", first)
        _validate.matrix("each operand", x)
    parts = [parts_of(x) if isinstance(x, Sparse24Tensor) else pattern.like(x) for x in operands]
    return first._of(parts[0].map(function, *parts[1:]))


def _activation(operator: Any, tensors: int, *arguments: Any, **options: Any) -> Tensor:
    return _pointwise(lambda *values: operator(*values, *arguments[tensors:], **options), *arguments[:tensors])


for _operator in (aten.relu.default, aten.gelu.default, aten.silu.default, aten.neg.default):
    HANDLERS[_operator] = functools.partial(_activation, _operator, 1)
for _operator in (aten.threshold_backward.default, aten.gelu_backward.default, aten.silu_backward.default):
    HANDLERS[_operator] = functools.partial(_activation, _operator, 2)


def _moderate(number: Any) -> bool:
    """Whether zero times it is zero."""
    return not isinstance(number, (Tensor, complex)) and abs(number) <= torch.finfo(torch.float32).max


@_handles(aten.mul.Tensor, aten.mul.Scalar)
def _mul(a: Any, b: Any) -> Tensor:
    sparse, other = (a, b) if isinstance(a, Sparse24Tensor) else (b, a)
    if _moderate(other):
        return _pointwise(lambda values: values * other, sparse)
    full = isinstance(other, Tensor) and other.shape == sparse.shape and other.dtype in DTYPES
    if full or isinstance(other, Sparse24Tensor):
        return _pointwise(torch.mul, a, b)
    parts = parts_of(sparse)
    dense = parts.to_dense() * other
    if dense.shape != sparse.shape or dense.dtype not in DTYPES:
        raise unsupported(f"{aten.mul.Tensor} with a result of shape {tuple(dense.shape)} and {dense.dtype}")
    return sparse._of(parts.like(dense))


@_handles(aten.add.Tensor, aten.add.Scalar)
def _add(a: Any, b: Any, alpha: float = 1) -> Tensor:
    if isinstance(a, Sparse24Tensor) and isinstance(b, Sparse24Tensor):
        if _moderate(alpha):
            return _pointwise(functools.partial(torch.add, alpha=alpha), a, b)
        return _pointwise(torch.add, a, _mul(b, alpha))
    if not torch_private.in_backward_pass():
        raise ValueError("a Sparse24Tensor can be added only to one with the same mask; call .to_dense() first")
    # Autograd sums the gradients of a tensor's uses, of which some may be sparse and some dense.
    return torch.add(*(parts_of(x).to_dense() if isinstance(x, Sparse24Tensor) else x for x in (a, b)), alpha=alpha)


# Inference mode has no autograd above these to take them apart.
for _operator in (
    *(aten.linear.default, aten.matmul.default, aten.reshape.default, aten.contiguous.default),
    *(aten.numpy_T.default, aten.mT.default, aten.to.dtype, aten.to.device, aten.to.dtype_layout, aten.to.other),
):
    HANDLERS[_operator] = torch_private.decomposition(_operator)
