"""The tensor subclass that stands for a pruned matrix."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._runtime import torch_private
from .._runtime.settings import scoped_names
from . import _storage, _validate
from ._packed import Packed

HANDLERS: dict[Any, Callable[..., Any]] = {}
"""Each ATen operator has a handler. `_aten.py` fills it."""

_FIELDS = ["packed", "meta", "packed_t", "meta_t", "_masks"]


def unsupported(what: object) -> NotImplementedError:
    return NotImplementedError(f"Sparse24Tensor does not support {what}; call .to_dense() for an ordinary tensor")


class Sparse24Tensor(Tensor):
    """A matrix that keeps at most two of every four neighbours. It is never changed in place.

    `sparsify24` makes one. The constructor takes the results of `sparse24_sparsify_both_ways`.
    """

    packed: Tensor
    meta: Tensor
    packed_t: Tensor
    meta_t: Tensor
    _masks: Tensor
    _flipped: bool
    _scoped: str

    __torch_function__ = torch_private.no_torch_function

    @staticmethod
    def __new__(
        cls: type[Sparse24Tensor],
        shape: Sequence[int],
        packed: Tensor,
        meta: Tensor,
        packed_t: Tensor,
        meta_t: Tensor,
        threads_masks: Tensor,
        *,
        requires_grad: bool = False,
    ) -> Sparse24Tensor:
        masks, flipped = _validate.fields(shape, packed, meta, packed_t, meta_t, threads_masks)
        parts = Packed(shape[0], shape[1], packed, meta, packed_t, meta_t, masks, flipped, "")
        self = cls._of(parts)
        self.requires_grad = requires_grad
        return self

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__()

    @classmethod
    def _of(cls, parts: Packed, batch: Sequence[int] = ()) -> Sparse24Tensor:
        """`batch` is for `matmul`, which broadcasts a matrix before it calls `bmm`."""
        rows, columns, values, meta, values_t, meta_t, masks, flipped, scoped = parts
        # Autograd gives a gradient the strides of its tensor, so a transpose must look like one.
        strides = (*[0] * len(batch), *((1, rows) if flipped else (columns, 1)))
        self = torch_private.make_wrapper_subclass(
            cls, (*batch, rows, columns), strides, dtype=values.dtype, device=values.device
        )
        self.packed, self.meta, self.packed_t, self.meta_t = values, meta, values_t, meta_t
        self._masks, self._flipped, self._scoped = masks, flipped, scoped
        return self

    def _parts(self) -> Packed:
        """Inside compiled code and backward passes, the block that pruned the matrix stands in for an open one."""
        scoped = scoped_names()
        if not scoped and self._scoped and (torch_private.in_backward_pass() or type(self.packed) is not Tensor):
            scoped = self._scoped
        *_, rows, columns = self.shape
        return Packed(
            rows, columns, self.packed, self.meta, self.packed_t, self.meta_t, self._masks, self._flipped, scoped
        )

    @property
    def threads_masks(self) -> Tensor:
        return self._masks.transpose(0, 1) if self._flipped else self._masks

    def to_dense(self, dtype: torch.dtype | None = None, *, masked_grad: bool | None = None) -> Tensor:
        """The pruned matrix. As in a product, the gradient that comes back is dense and not masked."""
        dense = _ToDense.apply(self)
        return dense if dtype is None else dense.to(dtype)

    def _sp24_to_dense(self) -> Tensor:
        return self.to_dense()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"{type(self).__name__}(shape={self.shape})"

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if (handler := HANDLERS.get(func)) is None:
            raise unsupported(func)
        if torch_private.in_forward_mode():  # autograd has dealt with the tangents by now
            with torch_private.without_forward_gradients():
                return handler(*args, **kwargs or {})
        return handler(*args, **kwargs) if kwargs else handler(*args)

    def __tensor_flatten__(self) -> tuple[list[str], tuple[type[Sparse24Tensor], bool]]:
        return list(_FIELDS), (type(self), self._flipped)

    @staticmethod
    def __tensor_unflatten__(
        inner: dict[str, Tensor], context: tuple[type[Sparse24Tensor], bool], shape: Sequence[int], strides: Any
    ) -> Sparse24Tensor:
        (kind, flipped), (*batch, rows, columns) = context, shape
        values, meta, values_t, meta_t, masks = (inner[name] for name in _FIELDS)
        return kind._of(Packed(rows, columns, values, meta, values_t, meta_t, masks, flipped, ""), batch)

    def __reduce_ex__(self, protocol: Any) -> Any:
        backend = next((name for name, kind in CLASSES.items() if isinstance(self, kind)), "")
        parameter = isinstance(self, torch.nn.Parameter)
        return restore, (_storage.encode(parts_of(self), backend, self.requires_grad, parameter),)

    def __deepcopy__(self, memo: dict[int, Any]) -> Sparse24Tensor:
        """Tensors that share a mask still do when they are copied together."""
        parts = Packed._make(copy.deepcopy(field, memo) for field in parts_of(self))
        return self._of(parts)._with_flags(self.requires_grad, isinstance(self, torch.nn.Parameter))

    def _with_flags(self, requires_grad: bool, parameter: bool) -> Sparse24Tensor:
        self.requires_grad = requires_grad
        torch_private.mark_parameter(self, parameter)
        return self


class Sparse24TensorCutlass(Sparse24Tensor):
    """What `backend="cutlass"` returns. The class has no bearing on which kernels run."""


class Sparse24TensorCuSparseLt(Sparse24Tensor):
    """What `backend="cusparselt"` returns. The class has no bearing on which kernels run."""


CLASSES: dict[str, type[Sparse24Tensor]] = {"cutlass": Sparse24TensorCutlass, "cusparselt": Sparse24TensorCuSparseLt}


def parts_of(x: Sparse24Tensor) -> Packed:
    if x.dim() != 2:
        raise unsupported("this operator after expand()")
    return x._parts()


def restore(state: dict[str, Any]) -> Sparse24Tensor:
    """Rebuilds a saved tensor, on the device that its parts were loaded to."""
    parts = _storage.decode(state)
    x = CLASSES.get(state["backend"], Sparse24Tensor)._of(parts)
    return x._with_flags(state["requires_grad"], state["parameter"])


restore.__module__ = "fusedops.sparse24"
torch.serialization.add_safe_globals([restore])


class _ToDense(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x: Sparse24Tensor) -> Tensor:
        dense = x._parts().to_dense()
        return dense if x.dim() == 2 else dense.expand(x.shape).contiguous()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        """Nothing is saved. `torch.func` needs this form."""

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:  # type: ignore[override]
        return gradient
