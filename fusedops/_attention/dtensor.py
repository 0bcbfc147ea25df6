"""Attention on `DTensor`s: each rank computes its own batch entries or heads. Importing this is slow."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from . import validate
from .mask import Mask

Local = Callable[[Tensor, Tensor, Tensor, Mask], tuple[Tensor, Any]]


def attend(q: Tensor, k: Tensor, v: Tensor, mask: Mask, local: Local) -> tuple[Tensor, Any]:
    """The query's placements decide. Everything else is moved to match, and a plain tensor counts as replicated."""
    if not (isinstance(q, DTensor) and isinstance(k, DTensor) and isinstance(v, DTensor)):
        raise TypeError("if one of query, key and value is a DTensor, all must be")
    validate.check_call(q, k, v, mask, 0.0, None, None)
    mesh, cuts = q.device_mesh, dict.fromkeys((0, 2) if q.ndim > 3 else (0,), 1)
    dims = [each.dim % q.ndim if type(each) is Shard else None for each in q.placements]
    for axis, (placement, dim) in enumerate(zip(q.placements, dims, strict=True)):
        if dim is not None and dim in cuts:
            cuts[dim] *= mesh.size(axis)
        elif not placement.is_replicate():
            raise ValueError(
                f"query is placed as {placement}; shard it over the batch or the heads, or see fusedops.distributed"
            )
    for dim, count in cuts.items():
        if q.shape[dim] % count or k.shape[dim] % count:
            raise ValueError(
                f"dimension {dim} of query {list(q.shape)} and key {list(k.shape)} must divide among {count} ranks"
            )

    def own(x: Tensor | None, batch: int | None, heads: int | None) -> Any:
        """`batch` and `heads` are where `x` has those dimensions. A broadcast gets a partial gradient."""
        if x is None:
            return None
        where = [{0: batch, 2: heads, None: None}[dim] for dim in dims]
        placements = [Replicate() if dim is None or dim < 0 or x.shape[dim] == 1 else Shard(dim) for dim in where]
        gradients = [
            Partial() if dim is not None and each.is_replicate() else each
            for dim, each in zip(dims, placements, strict=True)
        ]
        whole = x if isinstance(x, DTensor) else DTensor.from_local(x, mesh, [Replicate()] * mesh.ndim)
        return whole.redistribute(mesh, placements).to_local(grad_placements=gradients)

    bias, slopes = (0 if x is None else x.ndim for x in (mask.bias, mask.slopes))
    mask = mask._replace(
        bias=own(mask.bias, bias - q.ndim, bias - q.ndim + 1),
        slopes=own(mask.slopes, slopes - 2, slopes - 1),
        sinks=own(mask.sinks, None, 0),
    )
    out, lse = local(own(q, 0, 2), own(k, 0, 2), own(v, 0, 2), mask)
    lse_placements = [Replicate() if dim is None else Shard(dim // 2) for dim in dims]
    return DTensor.from_local(out, mesh, q.placements), None if lse is None else DTensor.from_local(
        lse, mesh, lse_placements
    )
