"""Context parallelism that trades each rank's part of the sequence for a part of the heads."""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._attention.modifiers import Modifiers
from ..fmha import AttentionBias, memory_efficient_attention
from ._sharding import Group, checked_shards


class _Exchange(torch.autograd.Function):
    """Cuts one dimension among the ranks and joins their parts along another."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, cut: int, joined: int, group: Group) -> Tensor:
        ctx.inverse = (joined, cut, group)
        sent = x.unflatten(cut, (dist.get_world_size(group), -1)).movedim(cut, 0).contiguous()
        received = torch.empty_like(sent)
        dist.all_to_all_single(received, sent, group=group)
        return received.movedim(0, joined).flatten(joined, joined + 1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        return _Exchange.apply(gradient, *ctx.inverse), None, None, None


def all_to_all_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: AttentionBias | None = None,
    scale: float | None = None,
    *,
    group: Group = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """This rank's rows of attention over the whole sequence, which the ranks hold in equal runs, in order.

    `attn_bias` describes the whole sequence, and `alibi_slopes` and `sinks` all heads; a rank's gradient of
    `sinks` covers its own. The query's heads must divide among the ranks. Too few key heads are repeated.
    """
    query, key, value = checked_shards(query, key, value, scale, Modifiers.from_keywords(softcap, None, sinks))
    ranks, rank, heads = dist.get_world_size(group), dist.get_rank(group), query.shape[2]
    if heads % ranks:
        raise ValueError(f"query has {heads} heads, which do not divide among {ranks} ranks")
    if isinstance(attn_bias, Tensor) or hasattr(attn_bias, "_bias"):
        raise TypeError("attn_bias must be a mask without a tensor bias")
    if alibi_slopes is not None and getattr(alibi_slopes, "shape", ())[-1:] != (heads,):
        raise ValueError(f"alibi_slopes must be a tensor that ends in all {heads} heads")
    if (repeats := math.lcm(key.shape[2], ranks) // key.shape[2]) > 1:
        key, value = (x.repeat_interleave(repeats, 2) for x in (key, value))
    q, k, v = (_Exchange.apply(x, 2, 1, group) for x in (query, key, value))
    slopes, sinks = (None if x is None else x.chunk(ranks, -1)[rank] for x in (alibi_slopes, sinks))
    out = memory_efficient_attention(q, k, v, attn_bias, 0.0, scale, softcap=softcap, alibi_slopes=slopes, sinks=sinks)
    return _Exchange.apply(out, 1, 2, group).contiguous()
