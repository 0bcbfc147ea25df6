"""The four computations as plain functions and as registered operators, and their gradients."""

# No `from __future__ import annotations`: PyTorch reads the schemas from the annotations.
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._runtime.torch_private import is_legacy_batched
from .._runtime.tracing import is_transformed, refuse_forward_mode
from . import _plans, _validate
from ._backends import pytorch


def add_(input: Tensor, index: Tensor, source: Tensor, scaling: Tensor | None, alpha: float, scoped: str) -> None:
    plan = _plans.add(input, index, source, scaling, scoped)
    if index.is_cpu:
        _validate.check_range("index", index, input.shape[0])
    plan.run(input, index, source, scaling, alpha)


def _added(input: Tensor, index: Tensor, source: Tensor, scaling: Tensor | None, alpha: float, scoped: str) -> Tensor:
    refuse_forward_mode("scaled_index_add")
    result = input.clone()
    add_(result, index, source, scaling, alpha, scoped)
    return result


def add_backward(
    grad: Tensor,
    index: Tensor,
    source: Tensor | None,
    scaling: Tensor | None,
    alpha: float,
    dtype: torch.dtype,
    scoped: str,
) -> tuple[Tensor, Tensor]:
    """The gradient of the source in `dtype`, and that of `scaling` if `source` is given."""
    if not (index.numel() and grad.numel()):
        d_source, d_scaling = _add_backward_shapes(grad, index, source, scaling, alpha, dtype, scoped)
        return d_source, d_scaling.zero_()
    plan = _plans.add_backward(grad, index, source, scaling, dtype, scoped)
    d_source, d_scaling = plan.run(grad, index, source, scaling, alpha, dtype)
    return d_source, grad.new_empty(0) if d_scaling is None else d_scaling


def select(sources: Sequence[Tensor], indices: Sequence[Tensor], scoped: str) -> Tensor:
    plan = _plans.select(sources, indices, scoped)
    if sources[0].is_cpu:
        for t, (source, index) in enumerate(zip(sources, indices, strict=True)):
            _validate.check_range(f"indices[{t}]", index, source.shape[0])
    return plan.run(sources, indices)


def _selected(sources: Sequence[Tensor], indices: Sequence[Tensor], scoped: str) -> Tensor:
    refuse_forward_mode("index_select_cat")
    return select(sources, indices, scoped)


def select_backward(
    grad: Tensor, indices: Sequence[Tensor], rows: Sequence[int], widths: Sequence[int], scoped: str
) -> list[Tensor]:
    return _plans.select_backward(grad, indices, rows, widths, scoped).run(grad, indices, rows, widths)


def _add_backward_shapes(
    grad: Tensor,
    index: Tensor,
    source: Tensor | None,
    scaling: Tensor | None,
    alpha: float,
    dtype: torch.dtype,
    scoped: str,
) -> tuple[Tensor, Tensor]:
    d_scaling = grad.new_empty(0) if source is None or scaling is None else scaling.new_empty(scaling.shape)
    return grad.new_empty((index.shape[0], *grad.shape[1:]), dtype=dtype), d_scaling


added_op = torch.library.custom_op("fusedops::_scaled_index_add", _added, mutates_args=())
add_backward_op = torch.library.custom_op("fusedops::_scaled_index_add_backward", add_backward, mutates_args=())
select_op = torch.library.custom_op("fusedops::_index_select_cat", _selected, mutates_args=())
select_backward_op = torch.library.custom_op("fusedops::_index_select_cat_backward", select_backward, mutates_args=())

added_op.register_fake(lambda input, *_: torch.empty_like(input))
add_backward_op.register_fake(_add_backward_shapes)
select_op.register_fake(
    lambda sources, indices, _: sources[0].new_empty(
        sum(x.shape[1] * i.shape[0] for x, i in zip(sources, indices, strict=True))
    )
)
select_backward_op.register_fake(
    lambda grad, _, rows, widths, __: [grad.new_empty(shape) for shape in zip(rows, widths, strict=True)]
)


def _must_be_plain(grad: Tensor) -> bool:
    """Plain operations can be differentiated again, and batched."""
    return torch.is_grad_enabled() or is_transformed() or (type(grad) is Tensor and is_legacy_batched(grad))


def _save_add(ctx: Any, inputs: Sequence[Any], output: object = None) -> None:
    _, index, source, scaling, ctx.alpha, ctx.scoped = inputs
    ctx.dtype = source.dtype
    ctx.save_for_backward(index, source if scaling is not None and scaling.requires_grad else None, scaling)


def _add_gradients(compute: Any, ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    index, source, scaling = ctx.saved_tensors
    if source is None and not ctx.needs_input_grad[2]:
        return grad, None, None, None, None, None
    if _must_be_plain(grad):
        d_source, d_scaling = pytorch.add_backward(grad, index, source, scaling, ctx.alpha, ctx.dtype)
    else:
        d_source, d_scaling = compute(grad, index, source, scaling, ctx.alpha, ctx.dtype, ctx.scoped)
    return grad, None, d_source, None if source is None else d_scaling, None, None


def _save_select(ctx: Any, inputs: Sequence[Any], output: object = None) -> None:
    sources, indices, ctx.scoped = inputs
    ctx.rows, ctx.widths = [x.shape[0] for x in sources], [x.shape[1] for x in sources]
    ctx.save_for_backward(*indices)


def _select_gradients(compute: Any, ctx: Any, grad: Tensor) -> list[Tensor]:
    if _must_be_plain(grad):
        return pytorch.select_backward(grad, ctx.saved_tensors, ctx.rows, ctx.widths)
    return compute(grad, ctx.saved_tensors, ctx.rows, ctx.widths, ctx.scoped)


def _select_op_gradients(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    return _select_gradients(select_backward_op, ctx, grad), [None] * len(ctx.rows), None


added_op.register_autograd(lambda ctx, grad: _add_gradients(add_backward_op, ctx, grad), setup_context=_save_add)
select_op.register_autograd(_select_op_gradients, setup_context=_save_select)


class Add(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        add_(*inputs)
        _save_add(ctx, inputs)
        ctx.mark_dirty(inputs[0])
        return inputs[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        return _add_gradients(add_backward, ctx, grad)


class Select(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, indices: Sequence[Tensor], scoped: str, *sources: Tensor) -> Tensor:
        out = select(sources, indices, scoped)
        _save_select(ctx, (sources, indices, scoped))
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        return None, None, *_select_gradients(select_backward, ctx, grad)
