"""After `register()`, a transformers model takes `attn_implementation="fusedops"`."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from .._attention.mask import CAUSAL, PACKED, Band, Mask, Packing, Sequences
from ..fmha import memory_efficient_attention, memory_efficient_attention_partial
from ._structure import Lowered, intervals, recognize

__all__ = ["register"]

_ELEMENTS_AT_ONCE = 1 << 26
_REFUSED = ("output_attentions", "indices", "block_indices", "head_mask", "cache")
"""Keywords that other implementations act on."""


def register() -> None:
    """Makes "fusedops" a name for `attn_implementation` and `set_attn_implementation`."""
    from transformers import AttentionInterface, AttentionMaskInterface

    AttentionInterface.register("fusedops", _attention)
    AttentionMaskInterface.register("fusedops", _mask)


class _StructuredMask(Tensor):
    """A boolean `[batch, 1, queries, keys]` that is only written out if a model computes with it."""

    structure: Mask | None
    dense: Callable[[], Tensor]

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls: Any, shape: tuple[int, ...], device: Any, structure: Mask, dense: Callable[[], Tensor]) -> Any:
        self = Tensor._make_wrapper_subclass(cls, shape, dtype=torch.bool, device=device)
        self.structure, self.dense = structure, functools.cache(dense)
        return self

    def __init__(self, *arguments: Any) -> None:
        super().__init__()

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func._schema.is_mutable and isinstance(args[0], cls):
            args[0].structure = None
        args, kwargs = tree_map_only(cls, lambda mask: mask.dense(), (args, kwargs or {}))
        return func(*args, **kwargs)


def _mask(batch_size: int, q_length: int, kv_length: int, q_offset: Any = 0, **options: Any) -> Tensor | None:
    from transformers.masking_utils import bidirectional_mask_function, causal_mask_function, sdpa_mask

    def dense(first: int = 0, rows: int = q_length) -> Tensor:
        whole = options | {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
        mask = sdpa_mask(batch_size, min(rows, q_length - first), kv_length, q_offset + first, **whole)
        assert mask is not None
        return mask

    # Reading a mask takes a sync. A static cache, whose offset is a tensor, is meant for compiled code.
    device = torch.device(options.get("device", "cpu"))
    captured = device.type == "cuda" and torch.cuda.is_current_stream_capturing()
    if torch.compiler.is_compiling() or captured or isinstance(q_offset, Tensor) or device.type == "meta":
        return sdpa_mask(batch_size, q_length, kv_length, q_offset, **options)

    function, structure = options.get("mask_function", causal_mask_function), None
    if options.get("attention_mask") is None:
        if function is bidirectional_mask_function:
            if options.get("allow_is_bidirectional_skip"):
                return None
            structure = Mask()
        elif function is causal_mask_function and q_offset + q_length == options.get("kv_offset", 0) + kv_length:
            structure = Mask(CAUSAL._replace(bottom_right=True))
    if structure is None and batch_size * q_length * kv_length:
        rows = max(_ELEMENTS_AT_ONCE // (batch_size * kv_length), 1)
        runs = intervals(dense(first, rows)[:, 0] for first in range(0, q_length, rows))
        structure = runs and recognize(*runs, kv_length, device)
    return (
        dense()
        if structure is None
        else _StructuredMask((batch_size, 1, q_length, kv_length), device, structure, dense)
    )


@functools.cache
def _named_by_eager(module_name: str) -> tuple[str, ...]:
    eager = getattr(sys.modules.get(module_name), "eager_attention_forward", None)
    return () if eager is None else tuple(inspect.signature(eager).parameters)


def _band(causal: bool, window: int | tuple[int, int] | None, bottom_right: bool) -> Band:
    left, right = window if isinstance(window, (tuple, list)) else (None, None) if window is None else (window - 1,) * 2
    left, right = (None if bound is None or bound < 0 else bound for bound in (left, right))
    return Band(left, 0 if causal else right, bottom_right)


def _with_bias(mask: Mask, bias: Tensor, q: Tensor, k: Tensor) -> Mask:
    band = mask.band.simplified(q.shape[1], k.shape[1])
    if band not in (Band(), CAUSAL):
        ahead = torch.arange(k.shape[1], device=q.device) - torch.arange(q.shape[1], device=q.device)[:, None]
        band, bias = Band(), bias.where(~band.hides(ahead - band.shift(q.shape[1], k.shape[1])), -torch.inf)
    if mask.bias is not None:
        bias = bias.where(mask.bias, -torch.inf) if mask.bias.dtype == torch.bool else bias + mask.bias
    return Mask(band, None, bias)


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
    position_bias: Tensor | None = None,
    s_aux: Tensor | None = None,
    sinks: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    **rest: Any,
) -> tuple[Tensor, None]:
    named = () if torch.compiler.is_compiling() else _named_by_eager(type(module).__module__)
    for name in (*_REFUSED, *named):
        if rest.get(name) is not None and rest[name] is not False:
            raise NotImplementedError(f'attn_implementation="fusedops" cannot honour {name}; use "eager"')
    batch = max(len(query), len(key))
    q, k, v = (x.expand(batch, -1, -1, -1).transpose(1, 2) for x in (query, key, value))
    causal, mask = getattr(module, "is_causal", True) if is_causal is None else is_causal, None

    if isinstance(attention_mask, _StructuredMask):
        mask = attention_mask.structure
        fits = attention_mask.shape == (batch, 1, q.shape[1], k.shape[1]) and attention_mask.device == q.device
        if mask is None or not fits or (mask.seqs is not None and position_bias is not None):
            mask, attention_mask = None, attention_mask.dense().to(q.device)
    if mask is None and attention_mask is not None:
        if attention_mask.ndim != 4:
            raise ValueError(f"attention_mask must have 4 dimensions here, got shape {list(attention_mask.shape)}")
        mask = Mask(bias=attention_mask[..., : k.shape[1]])
    if cu_seq_lens_q is not None and cu_seq_lens_k is not None and (mask is None or mask.seqs is None):
        if position_bias is not None or (mask is not None and mask.bias is not None):
            raise NotImplementedError('attn_implementation="fusedops" cannot combine cu_seq_lens_q with a dense mask')
        rows = batch * q.shape[1], batch * k.shape[1]
        longest = (
            int(rest.get(name) or count) for name, count in zip(("max_length_q", "max_length_k"), rows, strict=True)
        )
        starts = (x.to(q.device, torch.int32).contiguous() for x in (cu_seq_lens_q, cu_seq_lens_k))
        band = _band(causal, sliding_window, True) if mask is None else mask.band
        mask = Mask(band, Sequences(Packing(PACKED, *rows, *longest), *starts))  # type: ignore[arg-type]
    if mask is None:  # a causal prefill on a static cache is aligned at the top left
        mask = Mask(_band(causal, sliding_window, not causal or q.shape[1] == 1))
    if position_bias is not None:
        mask = _with_bias(mask, position_bias.to(q.dtype), q, k)

    shape = (*q.shape[:3], v.shape[3])
    if mask.seqs is not None:
        q, k, v = (x.flatten(0, 1)[None] for x in (q, k, v))
    options: dict[str, Any] = {"softcap": softcap, "sinks": s_aux}
    if sinks is None:
        return memory_efficient_attention(q, k, v, Lowered(mask), dropout, scaling, **options).view(shape), None
    # A logit for each token and head.
    out, lse = memory_efficient_attention_partial(q, k, v, Lowered(mask), dropout, scaling, **options)
    logits = sinks.reshape(-1, shape[2], shape[1], 1).transpose(1, 2)
    share = torch.sigmoid(lse.transpose(1, 2).reshape(*shape[:3], 1) - logits)
    return (out.view(shape) * share).to(out.dtype), None
