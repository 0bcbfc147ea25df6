"""Cuts a sequence into the ranks' shards, and joins them again."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from .._attention import routes, validate
from .._attention.mask import NO_MASK
from .._attention.modifiers import Modifiers
from .._runtime.device_values import send
from ._layout import Layout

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


def rows_of(spans: Sequence[range], device: torch.device) -> Tensor:
    """Returns the numbers in all the spans, one span after the other."""
    lengths = torch.tensor([len(span) for span in spans], device="cpu")
    shifts = torch.tensor([span.start for span in spans], device="cpu") - (lengths.cumsum(0) - lengths)
    return send(torch.arange(int(lengths.sum()), device="cpu") + shifts.repeat_interleave(lengths), device)


def shard_sequence(
    x: Tensor, group: Group = None, *, balanced: bool = False, dim: int = 1, documents: Sequence[int] | None = None
) -> Tensor:
    """This rank's part of a whole tensor: one run or, if `balanced`, runs `r` and `2n - 1 - r` of `2n`.

    With `documents`, which are the lengths of those packed in the sequence, each is balanced on its own.
    """
    rank, ranks = dist.get_rank(group), dist.get_world_size(group)
    runs = 2 * ranks if balanced and documents is None else ranks
    if x.shape[dim] % runs:
        raise ValueError(f"x has length {x.shape[dim]}, which cannot be cut into {runs} equal runs")
    layout = Layout.of(x.shape[dim], documents, ranks, balanced)
    if not balanced:
        return x.tensor_split(ranks, dim)[rank]
    return x.index_select(dim, rows_of(layout.positions(rank), x.device))


def gather_sequence(
    x: Tensor, group: Group = None, *, balanced: bool = False, dim: int = 1, documents: Sequence[int] | None = None
) -> Tensor:
    """The inverse of `shard_sequence`, on every rank. It has no gradient."""
    ranks = dist.get_world_size(group)
    layout = Layout.of(ranks * x.shape[dim], documents, ranks, balanced)
    parts = [x.new_empty(x.shape) for _ in range(ranks)]
    dist.all_gather(parts, x.detach().contiguous(), group)
    whole = torch.cat(parts, dim)
    if not balanced:
        return whole
    positions = rows_of([span for rank in range(ranks) for span in layout.positions(rank)], x.device)
    return whole.index_select(dim, positions.argsort())
