"""Selects each query's best keys by an indexer's scores, a chunk of queries at a time."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._runtime import settings, triton_support
from ..._runtime.arithmetic import ceil_div, round_up
from ..._runtime.device import Device
from ..._runtime.device_values import require
from ..._runtime.dispatch import Runner
from ..._runtime.torch_private import ignoring_autocast
from ..backends.hopper.lists import select
from ..backends.pytorch import lists as plain
from ..plans import small_operators
from .rows import chunks

BAD_RANGE = "key_range must hold a first key and an end between 0 and the length of k"
_MOST_KERNEL_DIM = 256


class _Steps(NamedTuple):
    """The `torch` backend defines both."""

    index_scores: Callable[..., None]
    best_keys: Callable[[Tensor, Tensor, Tensor, Tensor], None]
    has_fp8: bool = True


@ignoring_autocast()
def _select(
    steps: _Steps,
    q: Tensor,
    k: Tensor,
    weights: Tensor,
    key_scale: Tensor | None,
    first: Tensor,
    end: Tensor,
    count: int,
    block_size: int,
) -> Tensor:
    if q.dtype.itemsize == 1 and not steps.has_fp8:
        q, k = q.half(), k.half()
    chosen = q.new_empty(*q.shape[:2], count, dtype=torch.int32)
    blocks = ceil_div(k.shape[1], block_size)
    pitch = round_up(k.shape[1], 16) if block_size == 1 else blocks * block_size
    held_scores = pitch * (q.shape[2] if steps.index_scores is plain.index_scores else 1)
    for chunk in chunks(q, held_scores):
        entries, own_first, own_end = chunk[0], first[chunk], end[chunk]
        scores = weights.new_empty(*own_first.shape, pitch)
        if block_size > 1:
            scores.fill_(-torch.inf)
        scale = None if key_scale is None else key_scale[entries]
        steps.index_scores(scores, q[chunk], k[entries], weights[chunk], scale, own_first, own_end)
        if block_size > 1:
            scores = F.pad(scores.unflatten(2, (blocks, block_size)).amax(3), (0, -blocks % 16))
            own_end = torch.where(own_first < own_end, (own_end + block_size - 1) // block_size, 0)
            own_first = own_first // block_size
        steps.best_keys(chosen[chunk], scores, own_first, own_end)
    return chosen


def _planners(dtype: torch.dtype, dim: int) -> small_operators.Planners:
    """`hopper` and `triton` share the kernel for the scores, where that takes the call."""

    def plan(backend: str, device: Device) -> Runner:
        best_keys = select.plan(device) if backend == "hopper" and dtype != torch.float64 else plain.best_keys
        is_interpreted = dtype == torch.bfloat16 and settings.triton_is_interpreted()
        fits = dtype != torch.float64 and 0 < dim <= _MOST_KERNEL_DIM and not is_interpreted
        if backend == "torch" or not fits or triton_support.unavailable(device):
            return functools.partial(_select, _Steps(plain.index_scores, best_keys))
        from ..backends.triton.lists import index_scores

        return functools.partial(_select, _Steps(index_scores, best_keys, has_fp8=device.arch >= 89))

    return {backend: functools.partial(plan, backend) for backend in ("hopper", "triton", "torch")}


@torch.library.custom_op("fusedops::_select_keys", mutates_args=())
def select_keys(
    q: Tensor,
    k: Tensor,
    weights: Tensor,
    key_scale: Tensor | None,
    first: Tensor | None,
    end: Tensor | None,
    count: int,
    causal: bool,
    block_size: int,
    scoped: str,
) -> Tensor:
    """`first` and `end` broadcast to `[batch, queries]`."""
    (batch, q_len, _, dim), kv_len = q.shape, k.shape[1]
    if 0 in (batch, q_len, kv_len, count):
        return q.new_full((batch, q_len, count), -1, dtype=torch.int32)
    firsts = q.new_zeros(batch, q_len, dtype=torch.int32)
    ends = torch.full_like(firsts, kv_len)
    for bounds, given in ((firsts, first), (ends, end)):
        if given is not None:
            require(((given >= 0) & (given <= kv_len)).all(), BAD_RANGE)
            bounds.copy_(given)
    if causal:
        ends = ends.minimum(torch.arange(kv_len - q_len + 1, kv_len + 1, dtype=torch.int32, device=q.device))
    wide = torch.float64 if q.dtype == torch.float64 else torch.float32
    key_scale = None if key_scale is None else key_scale.to(wide).contiguous()
    run = small_operators.choose("select_keys", (q.dtype, dim), q.device, scoped, lambda: _planners(q.dtype, dim))
    return run(q, k, weights.to(wide), key_scale, firsts, ends, count, min(block_size, kv_len))


@select_keys.register_fake
def _(
    q: Tensor, k: Tensor, weights: Tensor, key_scale: Tensor, first: Tensor, end: Tensor, count: int, *_: int
) -> Tensor:
    return q.new_empty(*q.shape[:2], count, dtype=torch.int32)
