"""From all that a transformers model says about visibility in one attention call, to a mask and a bias."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._attention.mask import CAUSAL, FULL, NO_MASK, Band, Mask, Sequences
from .._runtime.torch_private import assert_async
from . import _traced_masks
from ._sizes import Sizes
from ._transformers_masks import StructuredMask, as_structured, can_read, cut_into_documents, restarts
from ._transformers_models import NAME

_CAUSAL = Mask(Band(right=0, bottom_right=True))


def refusal(module: torch.nn.Module, cause: str) -> NotImplementedError:
    return NotImplementedError(f'{type(module).__name__}: attn_implementation="{NAME}" cannot {cause}; use "eager"')


def _declared(causal: bool, window: int | tuple[int, int] | None) -> Mask:
    if window is None:
        return _CAUSAL if causal else NO_MASK
    bounds = window if isinstance(window, (tuple, list)) else (window - 1, window - 1)
    left, right = (None if bound is None or bound < 0 else bound for bound in bounds)
    return Mask(Band(left, 0 if causal else right, bottom_right=True))


def _by_documents(mask: Mask, position_ids: Any, sizes: Sizes) -> Mask:
    """A dense batch cut where its positions restart, for the models that do not tell their mask of those."""
    batch, length = sizes.batch, sizes.q_len
    starts = restarts(position_ids, length)
    if starts is None or sizes.kv_len != length or len(starts) not in (1, batch):
        return mask
    if not can_read(sizes.device):
        assert_async(
            ~starts.any(), "position_ids restart; compiled code needs cu_seq_lens_q for this model's documents"
        )
        return mask
    starts = starts.cpu().expand(batch, -1).clone()
    if not starts.any():
        return mask
    starts[:, 0] = True
    offsets = torch.cat([starts.flatten().nonzero()[:, 0], torch.tensor([batch * length], device="cpu")])
    longest = int(offsets.diff().max())
    offsets = offsets.to(sizes.device, torch.int32)
    return Mask(
        mask.band, Sequences.from_offsets(offsets, offsets, batch * length, batch * length, longest, longest, True)
    )


def _structure_of(given: StructuredMask, position_ids: Any, sizes: Sizes) -> Mask | None:
    mask = given.structure
    if mask is None or given.shape != (sizes.batch, 1, sizes.q_len, sizes.kv_len) or given.device != sizes.device:
        return None
    if mask.seqs is not None or position_ids is None:
        return mask
    if given.documents is None or given.documents[0] is not position_ids:
        given.documents = position_ids, _by_documents(mask, position_ids, sizes)
    return given.documents[1]


def block_mask_of(given: Tensor | None, options: dict[str, Any]) -> Any:
    """The mask's form for `flex_attention`, if it has one and the call adds nothing to it."""
    given = as_structured(given)
    if not isinstance(given, StructuredMask) or given.block_mask is None:
        return None
    if options.get("position_bias") is not None or options.get("cu_seq_lens_q") is not None:
        return None
    position_ids = options.get("position_ids")
    if given.restarting is None or given.restarting[0] is not position_ids:
        starts = restarts(position_ids, given.shape[2])
        given.restarting = position_ids, starts is not None and (not can_read(given.device) or bool(starts.any()))
    return None if given.restarting[1] else given.block_mask


def _packed(band: Band, sizes: Sizes, options: dict[str, Any]) -> Mask:
    q_rows, kv_rows = sizes.batch * sizes.q_len, sizes.batch * sizes.kv_len
    q_start, kv_start = (options[f"cu_seq_lens_{side}"].to(sizes.device, torch.int32).contiguous() for side in "qk")
    max_q_len, max_kv_len = int(options.get("max_length_q") or q_rows), int(options.get("max_length_k") or kv_rows)
    return Mask(band, Sequences.from_offsets(q_start, kv_start, q_rows, kv_rows, max_q_len, max_kv_len))


def _with_position_bias(mask: Mask, bias: Tensor | None, term: Tensor, sizes: Sizes) -> tuple[Mask, Tensor]:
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
    module: torch.nn.Module, given: Tensor | None, causal: bool, window: Any, sizes: Sizes, options: dict[str, Any]
) -> tuple[Mask, Tensor | None]:
    """The mask and the bias. `causal` and `window` are what the module itself declares."""
    position_bias = options.get("position_bias")
    has_offsets = options.get("cu_seq_lens_q") is not None and options.get("cu_seq_lens_k") is not None
    position_ids = None if has_offsets or position_bias is not None else options.get("position_ids")
    given, mask, bias = as_structured(given), None, None
    if given is None:
        mask = _declared(causal, window)
        if position_ids is not None:
            mask = _by_documents(mask, position_ids, sizes)
    elif isinstance(given, StructuredMask):
        mask = _structure_of(given, position_ids, sizes)
        if mask is None or (mask.seqs is not None and position_bias is not None):
            mask, given = None, given.dense().to(sizes.device)
    elif position_bias is None and _traced_masks.suits(given, sizes):
        mask = _traced_masks.structure(cut_into_documents(given, position_ids))
    if mask is None:
        assert given is not None
        if given.ndim > 4:
            raise refusal(module, f"take an attention_mask of shape {list(given.shape)}")
        mask, bias = Mask(), cut_into_documents(given, position_ids)[..., : sizes.kv_len]
        if position_bias is None and _traced_masks.suits_tiles(given, sizes):
            bias = _traced_masks.visible(bias)
        bias = bias if bias.dtype in (torch.bool, sizes.dtype) else bias.to(sizes.dtype)
    if has_offsets and mask.seqs is None:
        if position_bias is not None or bias is not None:
            raise refusal(module, "combine cu_seq_lens_q with a dense mask")
        mask = _packed(mask.band, sizes, options)
    return (
        (mask, bias) if position_bias is None else _with_position_bias(mask, bias, position_bias.to(sizes.dtype), sizes)
    )
