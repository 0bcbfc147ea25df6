"""Turns all that a transformers model says about visibility in one attention call into a mask and a bias."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..._attention.mask import CAUSAL, FULL, NO_MASK, Band, Mask, Sequences
from ..._attention.offsets import packed_sequences
from ..._runtime.device_values import require
from ..._runtime.tracing import can_read
from . import _compiled_masks, _documents
from ._compiled_masks import MaskSizes
from ._masks import StructuredMask, as_structured
from ._names import NAME

_CAUSAL = Mask(Band(right=0, bottom_right=True))


def refusal(module: torch.nn.Module, cause: str) -> NotImplementedError:
    return NotImplementedError(f'{type(module).__name__}: attn_implementation="{NAME}" cannot {cause}; use "eager"')


def _declared(causal: bool, window: int | tuple[int, int] | None) -> Mask:
    if window is None:
        return _CAUSAL if causal else NO_MASK
    bounds = window if isinstance(window, (tuple, list)) else (window - 1, window - 1)
    left, right = (None if bound is None or bound < 0 else bound for bound in bounds)
    return Mask(Band(left, 0 if causal else right, bottom_right=True))


def _by_documents(mask: Mask, position_ids: Any, sizes: MaskSizes) -> Mask:
    """A dense batch cut into its documents, for a call without a mask tensor."""
    batch, length = sizes.batch, sizes.q_len
    if sizes.kv_len != length or not _documents.fits(position_ids, batch, length):
        return mask
    if can_read(sizes.device):
        starts = _documents.read_starts(position_ids)
        if starts is None:
            return mask
        starts = starts.expand(batch, -1).clone()
        starts[:, 0] = True
        offsets = torch.cat([starts.flatten().nonzero()[:, 0], torch.tensor([batch * length], device="cpu")])
        longest = int(offsets.diff().max())
        offsets = offsets.to(sizes.device, torch.int32)
        rows = batch * length
        return Mask(mask.band, Sequences.from_offsets(offsets, offsets, rows, rows, longest, longest, True))
    message = "position_ids restart; compiled code needs cu_seq_lens_q for this model's documents"
    require(~_documents.document_starts(position_ids).any(), message)
    return mask


def _positions(options: dict[str, Any]) -> Any:
    """The `position_ids` that say where documents begin, unless the call has offsets for that."""
    if options.get("cu_seq_lens_q") is not None and options.get("cu_seq_lens_k") is not None:
        return None
    return _documents.positions_in(options)


def with_documents(given: Tensor | None, options: dict[str, Any]) -> Tensor | None:
    """The model's mask in its most structured form. If that is no dense tensor, it also separates packed documents."""
    given, position_ids = as_structured(given), _positions(options)
    if position_ids is None or not isinstance(given, StructuredMask) or given.separated is None:
        return given
    separated = given.separated(position_ids)
    return given if separated is None else separated


def block_mask_of(given: Tensor | None, options: dict[str, Any]) -> Any:
    """The mask's form for `flex_attention`, if it has one and the call adds nothing to it."""
    if options.get("position_bias") is not None or options.get("cu_seq_lens_q") is not None:
        return None
    return given.block_mask if isinstance(given, StructuredMask) else None


def _structure_of(given: StructuredMask, sizes: MaskSizes) -> Mask | None:
    fits = given.shape == (sizes.batch, 1, sizes.q_len, sizes.kv_len) and given.device == sizes.device
    return given.structure if fits else None


def _packed(band: Band, sizes: MaskSizes, options: dict[str, Any]) -> Mask:
    q_rows, kv_rows = sizes.batch * sizes.q_len, sizes.batch * sizes.kv_len
    q_offsets, kv_offsets = options["cu_seq_lens_q"], options["cu_seq_lens_k"]
    max_q_len, max_kv_len = options.get("max_length_q"), options.get("max_length_k")
    return Mask(band, packed_sequences(q_offsets, kv_offsets, q_rows, kv_rows, max_q_len, max_kv_len, sizes.device))


def _with_position_bias(mask: Mask, bias: Tensor | None, term: Tensor, sizes: MaskSizes) -> tuple[Mask, Tensor]:
    """Only the causal band can go with a bias, so any other joins it."""
    band = mask.band.simplified(sizes.q_len, sizes.kv_len)
    if band not in (FULL, CAUSAL):
        ahead = (
            torch.arange(sizes.kv_len, device=sizes.device) - torch.arange(sizes.q_len, device=sizes.device)[:, None]
        )
        band, term = FULL, term.where(~band.hides(ahead - band.shift(sizes.q_len, sizes.kv_len)), -torch.inf)
    if bias is not None:
        term = term.where(bias, -torch.inf) if bias.dtype == torch.bool else term + bias
    return Mask(band), term


def lower(
    module: torch.nn.Module, given: Tensor | None, causal: bool, window: Any, sizes: MaskSizes, options: dict[str, Any]
) -> tuple[Mask, Tensor | None]:
    """The mask and the bias. `given` is from `with_documents`. `causal` and `window` are the module's own."""
    position_bias = options.get("position_bias")
    has_offsets = options.get("cu_seq_lens_q") is not None and options.get("cu_seq_lens_k") is not None
    position_ids, mask, bias = _positions(options), None, None
    if given is None:
        mask = _declared(causal, window)
        if position_ids is not None and position_bias is None:
            mask = _by_documents(mask, position_ids, sizes)
    elif isinstance(given, StructuredMask):
        mask = _structure_of(given, sizes)
        if mask is None or (mask.seqs is not None and position_bias is not None):
            mask, given = None, given.dense().to(sizes.device)
    elif position_bias is None and _compiled_masks.suits(given, sizes):
        mask = _compiled_masks.structure(_documents.cut_dense_mask(given, position_ids))
    if mask is None:
        assert given is not None
        if given.ndim > 4:
            raise refusal(module, f"take an attention_mask of shape {list(given.shape)}")
        mask, bias = Mask(), _documents.cut_dense_mask(given, position_ids)[..., : sizes.kv_len]
        if position_bias is None and _compiled_masks.suits_tiles(given, sizes):
            bias = _compiled_masks.visible(bias)
        bias = bias if bias.dtype in (torch.bool, sizes.dtype) else bias.to(sizes.dtype)
    if has_offsets and mask.seqs is None:
        if position_bias is not None or bias is not None:
            raise refusal(module, "combine cu_seq_lens_q with a dense mask")
        mask = _packed(mask.band, sizes, options)
    return (
        (mask, bias) if position_bias is None else _with_position_bias(mask, bias, position_bias.to(sizes.dtype), sizes)
    )
