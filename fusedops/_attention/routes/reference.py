"""Attention in differentiable operations, a few rows at a time. Forward mode and higher derivatives come from this."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._runtime.torch_private import without_autocast
from ..adapters.layout import Layout
from ..backends.pytorch import flex
from ..call import Call, Options
from ..mask import row_keys
from ..problem import default_output_dtype


def row_spans(call: Call, options: Options) -> list[range]:
    """Each has few enough scores to hold several copies of. With dropout, its rows each need a channel of V."""
    q, k, v = call.operands
    seqs = call.mask.seqs
    keys = k.shape[1] if seqs is None or seqs.page_table is None else seqs.size * seqs.packing.max_kv_len
    most_scores = 1 << 20 if q.device.type == "cpu" else 1 << 25
    rows = max(most_scores // max(q.shape[0] * q.shape[2:-1].numel() * keys, 1), 16)
    if options.p:
        rows = min(rows, max(v.shape[-1], 1))
    return [range(start, min(start + rows, q.shape[1])) for start in range(0, max(q.shape[1], 1), rows)]


class _Keys(NamedTuple):
    """The keys that some rows may see."""

    take: Callable[[Tensor, int], Tensor]
    """Picks them from a dimension that runs over the rows of K."""
    visible: Tensor
    ahead: Tensor
    """Both are `[rows, keys]`. This is how far a key lies past the row's bottom-right diagonal."""
    position: Tensor
    """Where each key lies in the row's sequence."""
    sequence: Tensor | None = None


def _dense_keys(call: Call, rows: range) -> _Keys:
    band, device = call.mask.band, call.q.device
    q_len, kv_len = call.q.shape[1], call.k.shape[1]
    keys = band.keys(rows, q_len, kv_len)
    ahead = (
        torch.arange(keys.start, keys.stop, device=device) - torch.arange(rows.start, rows.stop, device=device)[:, None]
    )
    return _Keys(
        lambda x, dim: x.narrow(dim, keys.start, len(keys)),
        ~band.hides(ahead - band.shift(q_len, kv_len)),
        ahead - (kv_len - q_len),
        torch.arange(keys.start, keys.stop, device=device).expand_as(ahead),
    )


def _packed_keys(call: Call, rows: range) -> _Keys:
    """The lengths stay on the device, so these are all the keys that the host cannot rule out."""
    assert call.mask.seqs is not None
    seqs, device, kv_rows = call.mask.seqs, call.q.device, call.k.shape[1]
    packing = seqs.packing
    starts, lengths = seqs.key_spans()
    seen = row_keys(seqs, call.mask.band, torch.arange(rows.start, rows.stop, device=device))
    origin = starts[seen.sequence]
    if seqs.page_table is not None:  # the sequences' logical positions, end to end
        pages = seqs.page_table[: seqs.size, :, None] * packing.page_size
        index = (pages + torch.arange(packing.page_size, device=device)).flatten().clamp(0, kv_rows - 1)
        places = torch.arange(len(index), device=device)
        origin = origin + seen.sequence * packing.max_kv_len
    else:
        margin = packing.max_kv_len if packing.same_lengths else kv_rows + call.q.shape[1]
        places = index = torch.arange(max(rows.start - margin, 0), min(rows.stop + margin, kv_rows), device=device)
    position = places - origin[:, None]
    diagonal = seen.position + (lengths - seqs.q_start.diff())[seen.sequence]
    return _Keys(
        lambda x, dim: x.index_select(dim, index),
        (position >= seen.first[:, None]) & (position < seen.end[:, None]),
        position - diagonal[:, None],
        position,
        seen.sequence,
    )


def _listed(call: Call, rows: range, position: Tensor) -> Tensor:
    """Says which of the keys at `position` are in each row's list, as `[batch, heads, rows, keys]`."""
    assert call.mask.lists is not None
    (indices, block_size), seqs = call.mask.lists, call.mask.seqs
    blocks = (call.k.shape[1] if seqs is None else seqs.packing.max_kv_len) // block_size + 1
    indices = indices.narrow(1, rows.start, len(rows)).transpose(1, 2).long()
    is_named = indices.new_zeros((*indices.shape[:3], 1 + blocks), dtype=torch.bool)
    is_named = is_named.scatter(3, (indices + 1).clamp(0, blocks), True)
    listed = is_named.gather(3, (position // block_size + 1).clamp(1, blocks).expand(*indices.shape[:2], -1, -1))
    return listed.repeat_interleave(call.q.shape[2] // indices.shape[1], 1)


def attend_with_functions(call: Call, options: Options, rows: range | None = None) -> tuple[Tensor, ...]:
    """The output, the LSE and the softmax's statistics of `rows`, or of all."""
    q, k, functions = call.q, call.k, call.modifiers.functions
    assert functions is not None
    sizes = (int(q.shape[0]), int(q.shape[2]), int(q.shape[1]), int(k.shape[1]))
    call = call.with_functions(functions.lowered(sizes, symbolic=True))
    return flex.attend(call, max(q.shape[3], 1) ** -0.5 if options.scale is None else options.scale, span=rows)


def attend_rows(call: Call, options: Options, rows: range, kept: Tensor | None) -> tuple[Tensor, Tensor]:
    """The whole output and LSE, with zeros outside `rows`. `kept` is dropout's `[batch, heads, rows, keys]`."""
    margins = (rows.start, call.q.shape[1] - rows.stop)
    if call.modifiers.functions is not None:
        out, lse, _ = attend_with_functions(call, options, rows)
        return F.pad(out, (0, 0, 0, 0, *margins)), F.pad(lse, margins)
    layout = Layout(call, narrow_shared_heads=False)
    call = layout.inputs(call)
    q, k, v = call.operands
    dtype = torch.float64 if q.dtype == torch.float64 else torch.float32
    keys = (_dense_keys if call.mask.seqs is None else _packed_keys)(call, rows)

    bias, slopes, visible = call.modifiers.bias, call.modifiers.slopes, keys.visible[None, None]
    if call.mask.lists is not None:
        visible = visible & _listed(call, rows, keys.position)
    if bias is not None:
        bias = bias if bias.shape[2] == 1 else bias.narrow(2, rows.start, len(rows))
        bias = bias if bias.shape[3] == 1 else keys.take(bias, 3)
        visible = visible & (bias if bias.dtype == torch.bool else bias != -torch.inf)
    if slopes is not None and keys.sequence is not None and slopes.numel() > q.shape[2]:
        slopes = slopes[keys.sequence].T[..., None]
    elif slopes is not None:
        slopes = slopes[..., None, None]

    def for_each_head(x: Tensor) -> Tensor:
        """A key that no row sees may hold NaN, which a weight of 0 would let through."""
        x = keys.take(x, 1).to(dtype).transpose(1, 2).repeat_interleave(q.shape[2] // max(x.shape[2], 1), 1)
        return x.where(visible.any(2)[..., None], 0)

    scale = max(q.shape[3], 1) ** -0.5 if options.scale is None else options.scale
    with without_autocast():
        scores = q.narrow(1, rows.start, len(rows)).to(dtype).transpose(1, 2) @ for_each_head(k).mT * scale
        count = scores.shape[3]
        logits = call.modifiers.replacing(bias=bias, slopes=slopes).plain_logits(scores, keys.ahead)
        logits = logits.where(F.pad(visible, (0, logits.shape[3] - count), value=True), -torch.inf)
        empty = (logits == -torch.inf).all(3, keepdim=True)
        logits = logits.masked_fill(empty, 0)
        weights = logits.softmax(3)[..., :count].masked_fill(empty, 0)
        if kept is not None:
            weights = weights * keys.take(kept, 3) * (1 / (1 - options.p) if options.p < 1 else 0)
        out = (weights @ for_each_head(v)).transpose(1, 2)
    lse = logits.logsumexp(3).masked_fill(empty[..., 0], -torch.inf)

    out = F.pad(out.to(options.output_dtype or default_output_dtype(q.dtype)), (0, 0, 0, 0, *margins))
    return layout.outputs(out, F.pad(lse, margins), call)  # type: ignore[return-value]
