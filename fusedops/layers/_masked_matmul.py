"""A matrix product with a mask."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

_PLAIN = frozenset({Tensor, torch.nn.Parameter, type(None)})


def masked_matmul(a: Tensor, b: Tensor, mask: Tensor | None = None) -> Tensor:
    """`a @ b`, with -inf where a boolean `mask` is false, or with any other `mask` added. The mask broadcasts."""
    if has_torch_function((a, b, mask)) and not _PLAIN.issuperset(map(type, (a, b, mask))):
        return handle_torch_function(masked_matmul, (a, b, mask), a, b, mask)
    product = a @ b
    if mask is None:
        return product
    mask = mask if mask.layout == torch.strided else mask.to_dense()
    try:
        mask = mask.expand(product.shape)
    except RuntimeError:
        raise ValueError(
            f"mask has shape {list(mask.shape)}, which does not broadcast to {list(product.shape)}"
        ) from None
    return product.masked_fill(~mask, -torch.inf) if mask.dtype == torch.bool else (product + mask).to(product.dtype)
