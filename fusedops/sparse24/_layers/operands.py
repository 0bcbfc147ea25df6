"""What a layer does with its input, weight and bias before the product."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ..._runtime.torch_private import is_legacy_batched, version
from ..._runtime.tracing import is_transformed
from .._tensor import Sparse24Tensor


def oriented(layer: nn.Module, x: Tensor) -> Tensor:
    """Converts a linear layer's weight to `[out, in]`, and back. A `Conv1D` has `[in, out]`."""
    return x if isinstance(layer, nn.Linear) else x.t()


def oriented_shape(layer: nn.Module, shape: Sequence[int]) -> tuple[int, int]:
    """What `oriented` does to a shape."""
    rows, columns = shape
    return (rows, columns) if isinstance(layer, nn.Linear) else (columns, rows)


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    kind = x.device.type
    if kind != "meta" and torch.is_autocast_enabled(kind) and x.dtype != torch.float64:
        return torch.get_autocast_dtype(kind)
    return None


def checked(x: Tensor, bias: Tensor | None, weight: Tensor, shape: Sequence[int]) -> tuple[Tensor, Tensor | None]:
    """Both in the dtype to compute in. `weight` gives the layer's dtype and device, and `shape` is `[out, in]`."""
    out_features, in_features = shape
    dtype = autocast_dtype(x)
    if x.dim() == 0 or x.size(-1) != in_features:
        found = f"{x.size(-1)} in a nested tensor" if x.is_nested else f"shape {tuple(x.shape)}"
        raise RuntimeError(f"input must end in {in_features} features, got {found}")
    for name, each in (("input", x), ("bias", bias)):
        if each is not None and each.device != weight.device:
            raise RuntimeError(f"{name} is on {each.device}, but the weight is on {weight.device}")
        if each is not None and each.dtype != weight.dtype and not (dtype and each.is_floating_point()):
            raise RuntimeError(f"{name} is {each.dtype}, but the weight is {weight.dtype}")
    if bias is not None and bias.shape != (out_features,):
        raise RuntimeError(f"bias must have shape ({out_features},), got {tuple(bias.shape)}")
    if dtype:
        return x.to(dtype), None if bias is None else bias.to(dtype)
    return x, bias


def as_rows(x: Tensor) -> Tensor:
    """A dense matrix with a row for each token."""
    if isinstance(x, Sparse24Tensor):
        return x.to_dense()
    return x if x.dim() == 2 else x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def shaped_like(out: Tensor, x: Tensor) -> Tensor:
    """Undoes `as_rows(x)` on its product."""
    return out if x.dim() == 2 else out.view(*x.shape[:-1], out.shape[1])


def needs_plain_gradients(d_out: Tensor) -> bool:
    """Whether this backward pass is itself differentiated or batched, which the packed steps cannot be."""
    return torch.is_grad_enabled() or is_transformed() or (type(d_out) is Tensor and is_legacy_batched(d_out))


def version_of(x: Tensor) -> int:
    """PyTorch counts no writes to a tensor that was made in inference mode."""
    return 0 if x.is_inference() else version(x)


def as_constant(x: Tensor) -> Tensor:
    """Hides writes to a buffer from autograd. `DistributedDataParallel` writes the same values again at every call."""
    return x if torch.compiler.is_compiling() else x.data
