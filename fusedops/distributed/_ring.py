"""Context parallelism that passes K and V round a ring, while each rank computes on the part that it has."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._attention.modifiers import Modifiers
from .._runtime.derivatives import without_derivative
from ..fmha import (
    LowerTriangularMask,
    memory_efficient_attention_backward,
    memory_efficient_attention_partial,
    merge_attentions,
)
from ._sharding import Group, checked_shards

_ALL, _NONE = slice(None), slice(0)


def _pass_on(tensors: Sequence[Tensor], group: Group, tag: int) -> Callable[[], list[Tensor]]:
    """Starts sending to the next rank. Calling the result waits for what the previous one sent."""
    rank, ranks = dist.get_rank(group), dist.get_world_size(group)
    if ranks == 1:
        return lambda: list(tensors)
    sent = [x.contiguous() for x in tensors]
    received = [torch.empty_like(x) for x in sent]
    pending = dist.batch_isend_irecv(
        [
            dist.P2POp(function, x, group=group, tag=tag + i, group_peer=(rank + step) % ranks)
            for i, pair in enumerate(zip(sent, received, strict=True))
            for function, x, step in zip((dist.isend, dist.irecv), pair, (1, -1), strict=True)
        ]
    )

    def wait() -> list[Tensor]:
        for work in pending:
            work.wait()
        sent.clear()
        return received

    return wait


def _steps(
    k: Tensor, v: Tensor, causal: bool, balanced: bool, group: Group
) -> Iterator[tuple[slice, slice, Any, Tensor, Tensor]]:
    """Yields a step for each rank's keys: the rows that see them, which of them, under what mask, and those keys.

    Under a causal mask and the balanced layout, each step but the first is half the work. All rows see an earlier
    rank's first run and none its second; a later rank's two runs are seen by this rank's second. With one run to a
    rank, all rows see an earlier rank's keys, and none a later rank's.
    """
    rank, ranks, half = dist.get_rank(group), dist.get_world_size(group), k.shape[1] // 2
    for step in range(ranks):
        following = _pass_on((k, v), group, 0) if step + 1 < ranks else None
        if not (causal and step):
            rows, keys = _ALL, _ALL
        elif step <= rank:
            rows, keys = _ALL, slice(half) if balanced else _ALL
        else:
            rows, keys = (slice(half, None), _ALL) if balanced else (_NONE, _NONE)
        yield rows, keys, LowerTriangularMask() if causal and not step else None, k[:, keys], v[:, keys]
        if following is not None:
            k, v = following()


class _Ring(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, causal: bool, balanced: bool, group: Group, options: dict[str, Any]
    ) -> Tensor:
        dtype = torch.promote_types(q.dtype, torch.float32)
        out = q.new_zeros(*q.shape[:3], v.shape[3], dtype=dtype)
        lse = q.new_full((len(q), q.shape[2], q.shape[1]), -torch.inf, dtype=dtype)
        for rows, _, mask, keys, values in _steps(k, v, causal, balanced, group):
            part, part_lse = memory_efficient_attention_partial(q[:, rows], keys, values, mask, **options)
            merged, merged_lse = merge_attentions([out[:, rows], part], [lse[..., rows], part_lse])
            assert merged_lse is not None
            out[:, rows], lse[..., rows] = merged, merged_lse
        out, ctx.settings = out.to(q.dtype), (causal, balanced, group, options)
        ctx.save_for_backward(q, k, v, out, lse)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        q, k, v, out, lse = ctx.saved_tensors
        grads = _Ring._gradients(d_out, q, k, v, out, lse, ctx.settings)
        message = "ring_attention has no second derivative"
        return *(without_derivative(message, x, d_out, q, k, v) for x in grads), None, None, None, None

    @staticmethod
    @torch.no_grad()
    def _gradients(
        d_out: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, settings: Any
    ) -> list[Tensor]:
        causal, balanced, group, options = settings
        dq, *sums = (x.new_zeros(x.shape, dtype=lse.dtype) for x in (q, k, v))
        arriving = None
        # The sums of dK and dV follow their keys one step behind, and so end where they started.
        for rows, seen, mask, keys, values in _steps(k, v, causal, balanced, group):
            saved = (d_out[:, rows], out[:, rows], lse[..., rows], q[:, rows], keys, values)
            part, *parts = memory_efficient_attention_backward(*saved, mask, **options)
            dq[:, rows] += part
            sums = sums if arriving is None else arriving()
            for total, part in zip(sums, parts, strict=True):
                total[:, seen] += part
            arriving = _pass_on(sums, group, 2)
        assert arriving is not None
        return [x.to(q.dtype) for x in (dq, *arriving())]


def ring_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    causal: bool = False,
    balanced: bool | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    group: Group = None,
) -> Tensor:
    """This rank's rows of attention over the keys of all ranks, whose tensors must have the same shapes.

    With `causal`, `balanced` must say how `shard_sequence` laid the tokens out. The balanced layout gives every rank
    the same work, and is up to twice as fast.
    """
    q, k, v = checked_shards(query, key, value, scale, Modifiers.from_keywords(softcap))
    if causal and balanced is None:
        raise ValueError("causal needs balanced=True or balanced=False, as shard_sequence was given for these tokens")
    if causal and (q.shape[1] != k.shape[1] or (balanced and q.shape[1] % 2)):
        wanted = "same even length" if balanced else "same length"
        raise ValueError(f"causal needs the {wanted} for query and key, got {q.shape[1]} and {k.shape[1]}")
    return _Ring.apply(q, k, v, causal, bool(balanced), group, {"scale": scale, "softcap": softcap})
