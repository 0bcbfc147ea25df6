"""The public indexing functions."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from .._runtime import triton_support
from .._runtime.device import describe
from .._runtime.dispatch import Explanation
from .._runtime.settings import scoped_names
from .._runtime.torch_private import increment_versions
from .._runtime.tracing import is_transformed, needs_operator, share_storage
from . import _calls, _validate
from ._backends import pytorch
from ._plans import INDEXING


def scaled_index_add(
    input: Tensor, index: Tensor, source: Tensor, scaling: Tensor | None = None, alpha: float = 1.0
) -> Tensor:
    """Computes `input[index] += alpha * scaling * source` in place, and returns `input`.

    The arithmetic is float32 (float64 if any tensor is), rounded once. Repeated indices add up.

    Args:
        input: `[B, M, D]`, with any strides.
        index: `[N]`, int64 or int32, with values from 0 to `B - 1`.
        source: `[N, M, D]`.
        scaling: `[D]`, or None for ones.
        alpha: Gets no gradient.
    """
    _validate.check_alpha(alpha)
    if needs_operator(input, index, source, input if scaling is None else scaling):
        _validate.check_add(input, index, source, scaling)
        if is_transformed():
            return input.copy_(pytorch.added(input, index, source, scaling, alpha))
        return input.copy_(_calls.added_op(input, index, source, scaling, float(alpha), scoped_names()))
    tracked = torch.is_grad_enabled() and (
        input.requires_grad or source.requires_grad or (scaling is not None and scaling.requires_grad)
    )
    _validate.check_writable(input, tracked)
    if share_storage(input, source):
        source = source.clone()
    if scaling is not None and share_storage(input, scaling):
        scaling = scaling.clone()
    arguments = (input, index, source, scaling, float(alpha), scoped_names())
    if tracked:
        return _calls.Add.apply(*arguments)
    _calls.add_(*arguments)
    increment_versions((input,))
    return input


def index_select_cat(sources: Sequence[Tensor], indices: Sequence[Tensor]) -> Tensor:
    """Computes `torch.cat([source[index].flatten() for source, index in zip(sources, indices)])`.

    Args:
        sources: Matrices of any sizes and strides. The result has the dtype of the first.
        indices: For each, a vector of row numbers, int64 or int32. They may repeat.
    """
    _validate.check_lists(sources, indices)
    if needs_operator(*sources, *indices):
        _validate.check_select(sources, indices)
        if is_transformed():
            return pytorch.select(sources, indices)
        return _calls.select_op(list(sources), list(indices), scoped_names())
    if torch.is_grad_enabled() and any(source.requires_grad for source in sources):
        return _calls.Select.apply(indices, scoped_names(), *sources)
    return _calls.select(sources, indices, scoped_names())


def explain(*tensors: Tensor) -> Explanation:
    """Which backend would serve a call on these tensors (all but the indices), and why not the other."""
    if not tensors or not all(isinstance(x, Tensor) for x in tensors):
        raise TypeError("explain takes one or more tensors")
    dtypes = tuple(x.dtype for x in tensors)
    selection = triton_support.select(INDEXING, describe(tensors[0].device), dtypes, scoped_names())
    return Explanation(selection.subject(), {"backend": selection})


class _Operator:
    """xFormers lists its operators by these classes. Here they run on every device."""

    OPERATOR_CATEGORY = "indexing"

    @classmethod
    def is_available(cls) -> bool:
        return True


class ScaledIndexAddFw(_Operator):
    NAME = "scaled_index_addF"


class ScaledIndexAddBw(_Operator):
    NAME = "scaled_index_addB"


class IndexSelect(_Operator):
    NAME = "index_select"
