"""Context parallelism that passes K and V round a ring, while each rank computes on the part that it has."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from .._attention import routes, validate
from .._attention.call import Call, Options, Saved
from .._attention.mask import FULL, Band, Mask, Sequences
from .._attention.modifiers import Modifiers
from .._runtime.derivatives import without_derivative
from .._runtime.device_values import index_tensors
from ..fmha import merge_attentions
from ._layout import Blocks, Layout, blocks_between
from ._sharding import Group, checked_shards, rows_of

Rows = slice | Tensor


class _Part(NamedTuple):
    """One call of attention in a step of the ring."""

    queries: Rows
    keys: Rows
    mask: Mask

    @classmethod
    def of(cls, blocks: Blocks, device: torch.device) -> _Part:
        band, queries, keys = blocks
        if len(queries) == 1:
            return cls(slice(queries[0].start, queries[0].stop), slice(keys[0].start, keys[0].stop), Mask(band))
        lengths = [[len(span) for span in spans] for spans in (queries, keys)]
        q_start, kv_start = index_tensors([list(itertools.accumulate(each, initial=0)) for each in lengths], device)
        q_rows, kv_rows = map(sum, lengths)
        max_q_len, max_kv_len = map(max, lengths)
        seqs = Sequences.from_offsets(q_start, kv_start, q_rows, kv_rows, max_q_len, max_kv_len, filled=True)
        return cls(rows_of(queries, device), rows_of(keys, device), Mask(band, seqs))


_EVERYTHING = (_Part(slice(None), slice(None), Mask()),)


@functools.lru_cache(maxsize=16)  # all layers of a step have the same documents
def _parts_by_step(layout: Layout, band: Band, rank: int, device: torch.device) -> list[Sequence[_Part]]:
    if band == FULL and len(layout.documents) == 1:
        return [_EVERYTHING] * layout.ranks
    key_ranks = [(rank - step) % layout.ranks for step in range(layout.ranks)]
    with torch.inference_mode(False):
        return [[_Part.of(each, device) for each in blocks_between(layout, band, rank, other)] for other in key_ranks]


class _Settings(NamedTuple):
    parts_by_step: list[Sequence[_Part]]
    modifiers: Modifiers
    """The sinks are not among them, since they join each row only once."""
    options: Options
    group: Group

    def call(self, part: _Part, q: Tensor, k: Tensor, v: Tensor) -> Call:
        return Call(q[:, part.queries], k[:, part.keys], v[:, part.keys], part.mask, self.modifiers)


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


def _steps(k: Tensor, v: Tensor, settings: _Settings) -> Iterator[tuple[Sequence[_Part], Tensor, Tensor]]:
    """Yields each rank's keys and values, with the calls on them, while the next rank's arrive."""
    for step, parts in enumerate(settings.parts_by_step, 1):
        following = _pass_on((k, v), settings.group, 0) if step < len(settings.parts_by_step) else None
        yield parts, k, v
        if following is not None:
            k, v = following()


class _Ring(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, settings: _Settings) -> Tensor:
        dtype = torch.promote_types(q.dtype, torch.float32)
        out = q.new_zeros(*q.shape[:3], v.shape[3], dtype=dtype)
        lse = q.new_full((len(q), q.shape[2], q.shape[1]), -torch.inf, dtype=dtype)
        if sinks is not None:  # a sink is a key whose value is zero
            lse[:] = sinks[:, None]
        for parts, keys, values in _steps(k, v, settings):
            for part in parts:
                rows = part.queries
                own, own_lse, *_ = routes.forward_alone(settings.call(part, q, keys, values), settings.options)
                assert own_lse is not None
                merged, merged_lse = merge_attentions([out[:, rows], own], [lse[..., rows], own_lse])
                assert merged_lse is not None
                out[:, rows], lse[..., rows] = merged, merged_lse
        out, ctx.settings = out.to(q.dtype), settings
        ctx.save_for_backward(q, k, v, sinks, out, lse)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        q, k, v, sinks, out, lse = ctx.saved_tensors
        grads = _gradients(d_out, q, k, v, out, lse, ctx.settings)
        if sinks is not None:
            grads.append(_sink_gradient(d_out, sinks, out, lse))
        message = "ring_attention has no second derivative"
        grads = [without_derivative(message, x, d_out, q, k, v, sinks) for x in grads]
        return *grads, *[None] * (5 - len(grads))


@torch.no_grad()
def _gradients(
    d_out: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, settings: _Settings
) -> list[Tensor]:
    dq, *sums = (x.new_zeros(x.shape, dtype=lse.dtype) for x in (q, k, v))
    arriving = None
    # The sums of dK and dV follow their keys one step behind, and so end where they started.
    for parts, keys, values in _steps(k, v, settings):
        of_keys = []
        for part in parts:
            rows = part.queries
            saved = Saved(settings.call(part, q, keys, values), out[:, rows], lse[..., rows], d_out[:, rows])
            grads = routes.backward_alone(saved, settings.options)
            dq[:, rows] += grads.q
            of_keys.append((part.keys, grads.k, grads.v))
        sums = sums if arriving is None else arriving()
        for seen, dk, dv in of_keys:
            sums[0][:, seen] += dk
            sums[1][:, seen] += dv
        arriving = _pass_on(sums, settings.group, 2)
    assert arriving is not None
    return [x.to(q.dtype) for x in (dq, *arriving())]


@torch.no_grad()
def _sink_gradient(d_out: Tensor, sinks: Tensor, out: Tensor, lse: Tensor) -> Tensor:
    deltas = (d_out.to(lse.dtype) * out).sum(3).transpose(1, 2)
    shares = (sinks[:, None] - lse).exp()
    return -(shares * deltas).sum((0, 2)).to(sinks.dtype)


def _band(causal: bool, window: Any) -> Band:
    if window is None:
        return Band(right=0 if causal else None)
    validate.check_at_least("window", window, 1)
    return Band(window - 1, 0 if causal else window - 1)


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
    documents: Sequence[int] | None = None,
    window: int | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """This rank's rows of attention over the keys of all ranks, whose tensors must have the same shapes.

    Args:
        balanced: How `shard_sequence` laid the tokens out, which any mask needs to know. The balanced layout gives
            every rank the same work, and is up to twice as fast.
        documents: The lengths of those packed in the whole sequence, as `shard_sequence` was given. The batch is 1.
        window: A query sees only keys that are fewer than this many tokens away.
        sinks: `[heads]`. A rank's gradient covers its own rows.
    """
    q, k, v = checked_shards(query, key, value, scale, Modifiers.from_keywords(softcap, None, sinks))
    band, ranks = _band(causal, window), dist.get_world_size(group)
    if band != FULL or documents is not None:
        cause = "causal" if causal else "documents" if window is None else "window"
        if balanced is None:
            raise ValueError(
                f"{cause} needs balanced=True or balanced=False, as shard_sequence was given for these tokens"
            )
        needs_halves = balanced and documents is None
        if q.shape[1] != k.shape[1] or (needs_halves and q.shape[1] % 2):
            wanted = "same even length" if needs_halves else "same length"
            raise ValueError(f"{cause} needs the {wanted} for query and key, got {q.shape[1]} and {k.shape[1]}")
    if documents is not None and len(q) != 1:
        raise ValueError(f"documents needs a batch of 1, but query has {len(q)} entries")
    layout = Layout.of(ranks * q.shape[1], documents, ranks, bool(balanced))
    parts_by_step = _parts_by_step(layout, band, dist.get_rank(group), q.device)
    options = routes.make_options(Call(q, k, v), scale=scale)
    return _Ring.apply(q, k, v, sinks, _Settings(parts_by_step, Modifiers.from_keywords(softcap), options, group))
