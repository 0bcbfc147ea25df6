"""Which tokens each rank holds."""

from __future__ import annotations

import torch
import torch.distributed as dist
from torch import Tensor

from .._attention import routes, validate
from .._attention.mask import NO_MASK
from .._attention.modifiers import Modifiers

Group = dist.ProcessGroup | None


def checked_shards(
    query: Tensor, key: Tensor, value: Tensor, scale: float | None, modifiers: Modifiers
) -> tuple[Tensor, ...]:
    """Returns the operands after autocast. A bad argument must raise before anything is sent."""
    validate.check_types(query=query, key=key, value=value)
    call = routes.make_call(query, key, value, NO_MASK, modifiers)
    if call.quantization is not None:
        raise TypeError("query, key and value must not be ScaledTensors, whose scales do not travel between ranks")
    validate.check_call(call, routes.make_options(call, scale=scale))
    q, k, v = call.operands
    if q.ndim != 4:
        raise ValueError(f"query, key and value must be [batch, length, heads, dim], got {list(q.shape)}")
    return q, k, v


def shard_sequence(x: Tensor, group: Group = None, *, balanced: bool = False, dim: int = 1) -> Tensor:
    """This rank's part of a whole tensor: one run or, if `balanced`, runs `r` and `2n - 1 - r` of `2n`."""
    rank, runs = dist.get_rank(group), dist.get_world_size(group) * (1 + balanced)
    if x.shape[dim] % runs:
        raise ValueError(f"x has length {x.shape[dim]}, which cannot be cut into {runs} equal runs")
    parts = x.tensor_split(runs, dim)
    return torch.cat([parts[rank], parts[-1 - rank]], dim) if balanced else parts[rank]


def gather_sequence(x: Tensor, group: Group = None, *, balanced: bool = False, dim: int = 1) -> Tensor:
    """The inverse of `shard_sequence`, on every rank. It has no gradient."""
    parts = [x.new_empty(x.shape) for _ in range(dist.get_world_size(group))]
    dist.all_gather(parts, x.detach().contiguous(), group)
    if balanced:
        early, late = zip(*(part.tensor_split(2, dim) for part in parts), strict=True)
        parts = [*early, *reversed(late)]
    return torch.cat(parts, dim)
