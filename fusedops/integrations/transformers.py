"""After `register()`, a transformers model takes `attn_implementation="fusedops"`."""

from __future__ import annotations

import functools
import inspect
import sys
from typing import Any

import torch
from torch import Tensor

from .._attention import routes
from .._attention.mask import CAUSAL, FULL, Band, Mask, Sequences
from .._attention.modifiers import Modifiers
from .._runtime.torch_private import assert_async
from . import _transformers_masks, _transformers_models
from ._transformers_masks import StructuredMask, can_read, cut_into_documents, restarts
from ._transformers_models import NAME

__all__ = ["register"]

_REFUSED = ("output_attentions", "indices", "block_indices", "head_mask", "cache")
"""Keywords that other implementations act on."""


def register() -> None:
    """Makes "fusedops" a name for `attn_implementation` and `set_attn_implementation`."""
    from transformers import AttentionInterface, AttentionMaskInterface

    AttentionInterface.register(NAME, _attention)
    AttentionMaskInterface.register(NAME, _transformers_masks.mask)
    _wrap_once()


@functools.cache
def _wrap_once() -> None:
    """None of these changes what a model does under another implementation."""
    from transformers import PreTrainedModel, masking_utils

    for owner, name, wrap in (
        (PreTrainedModel, "get_correct_attn_implementation", _transformers_models.noting_own_attention),
        (PreTrainedModel, "set_attn_implementation", _transformers_models.switching_copies),
        (masking_utils, "_preprocess_mask_arguments", _transformers_masks.separating_documents),
    ):
        setattr(owner, name, wrap(getattr(owner, name)))  # type: ignore[operator]


def _refusal(module: torch.nn.Module, cause: str) -> NotImplementedError:
    return NotImplementedError(f'{type(module).__name__}: attn_implementation="{NAME}" cannot {cause}; use "eager"')


@functools.cache
def _named_by_eager(module_name: str) -> tuple[str, ...]:
    eager = getattr(sys.modules.get(module_name), "eager_attention_forward", None)
    return () if eager is None else tuple(inspect.signature(eager).parameters)


def _band(causal: bool, window: int | tuple[int, int] | None) -> Band:
    left, right = window if isinstance(window, (tuple, list)) else (None, None) if window is None else (window - 1,) * 2
    left, right = (None if bound is None or bound < 0 else bound for bound in (left, right))
    return Band(left, 0 if causal else right, bottom_right=True)


def _by_documents(mask: Mask, position_ids: Any, q: Tensor, k: Tensor) -> Mask:
    """A dense batch cut where its positions restart, for the models that do not tell their mask of those."""
    batch, length = q.shape[:2]
    starts = restarts(position_ids, length)
    if starts is None or k.shape[1] != length or len(starts) not in (1, batch):
        return mask
    if not can_read(q.device):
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
    offsets = offsets.to(q.device, torch.int32)
    return Mask(
        mask.band, Sequences.from_offsets(offsets, offsets, batch * length, batch * length, longest, longest, True)
    )


def _structure_of(given: StructuredMask, position_ids: Any, q: Tensor, k: Tensor) -> Mask | None:
    mask = given.structure
    if mask is None or given.shape != (len(q), 1, q.shape[1], k.shape[1]) or given.device != q.device:
        return None
    if mask.seqs is not None or position_ids is None:
        return mask
    if given.documents is None or given.documents[0] is not position_ids:
        given.documents = position_ids, _by_documents(mask, position_ids, q, k)
    return given.documents[1]


def _packed(band: Band, q: Tensor, k: Tensor, options: dict[str, Any]) -> Mask:
    q_rows, kv_rows = len(q) * q.shape[1], len(k) * k.shape[1]
    q_start, kv_start = (options[f"cu_seq_lens_{side}"].to(q.device, torch.int32).contiguous() for side in "qk")
    max_q_len, max_kv_len = int(options.get("max_length_q") or q_rows), int(options.get("max_length_k") or kv_rows)
    return Mask(band, Sequences.from_offsets(q_start, kv_start, q_rows, kv_rows, max_q_len, max_kv_len))


def _with_position_bias(mask: Mask, bias: Tensor | None, term: Tensor, q: Tensor, k: Tensor) -> tuple[Mask, Tensor]:
    """Only the causal band can go with a bias, so any other joins it."""
    band = mask.band.simplified(q.shape[1], k.shape[1])
    if band not in (FULL, CAUSAL):
        ahead = torch.arange(k.shape[1], device=q.device) - torch.arange(q.shape[1], device=q.device)[:, None]
        band, term = FULL, term.where(~band.hides(ahead - band.shift(q.shape[1], k.shape[1])), -torch.inf)
    if bias is not None:
        term = term.where(bias, -torch.inf) if bias.dtype == torch.bool else term + bias
    return Mask(band), term


def _lower(
    module: torch.nn.Module, given: Tensor | None, band: Band, q: Tensor, k: Tensor, options: dict[str, Any]
) -> tuple[Mask, Tensor | None]:
    """The mask and the bias. `band` is what the module itself declares."""
    position_bias = options.get("position_bias")
    has_offsets = options.get("cu_seq_lens_q") is not None and options.get("cu_seq_lens_k") is not None
    position_ids = None if has_offsets or position_bias is not None else options.get("position_ids")
    mask = bias = None
    if given is None:
        mask = _by_documents(Mask(band), position_ids, q, k)
    elif isinstance(given, StructuredMask):
        mask = _structure_of(given, position_ids, q, k)
        if mask is None or (mask.seqs is not None and position_bias is not None):
            mask, given = None, given.dense().to(q.device)
    if mask is None:
        assert given is not None
        if given.ndim > 4:
            raise _refusal(module, f"take an attention_mask of shape {list(given.shape)}")
        mask, bias = Mask(), cut_into_documents(given, position_ids)[..., : k.shape[1]]
        bias = bias if bias.dtype in (torch.bool, q.dtype) else bias.to(q.dtype)
    if has_offsets and mask.seqs is None:
        if position_bias is not None or bias is not None:
            raise _refusal(module, "combine cu_seq_lens_q with a dense mask")
        mask = _packed(mask.band, q, k, options)
    return (mask, bias) if position_bias is None else _with_position_bias(mask, bias, position_bias.to(q.dtype), q, k)


def _attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    sliding_window: int | tuple[int, int] | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    sinks: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    named = () if torch.compiler.is_compiling() else _named_by_eager(type(module).__module__)
    for name in (*_REFUSED, *named):
        if name != "position_bias" and options.get(name) is not None and options[name] is not False:
            raise _refusal(module, f"honour {name}")
    batch = max(len(query), len(key))
    q, k, v = (x.expand(batch, -1, -1, -1).transpose(1, 2) for x in (query, key, value))
    causal = getattr(module, "is_causal", False) if is_causal is None else is_causal
    mask, bias = _lower(module, attention_mask, _band(causal, sliding_window), q, k, options)

    shape = (*q.shape[:3], v.shape[3])
    if mask.seqs is not None:
        q, k, v = (x.flatten(0, 1)[None] for x in (q, k, v))
    modifiers = Modifiers.from_keywords(softcap, None, s_aux)
    call = routes.make_call(q, k, v, mask, modifiers if bias is None else modifiers.replacing(bias=bias))
    out, lse = routes.attend(call, routes.make_options(call, dropout, scaling, needs_lse=sinks is not None))
    if sinks is None:
        return out.view(shape), None
    logits = sinks.reshape(-1, shape[2], shape[1], 1).transpose(1, 2)
    share = torch.sigmoid(lse.transpose(1, 2).reshape(*shape[:3], 1) - logits)
    return (out.view(shape) * share).to(out.dtype), None
