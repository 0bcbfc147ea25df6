"""After `register()`, a transformers model takes `attn_implementation="fusedops"`."""

from __future__ import annotations

import functools
import inspect
import sys
from typing import Any

import torch
from torch import Tensor

from ..._attention import routes
from ..._attention.mask import Mask
from ..._attention.modifiers import Modifiers
from ..._attention.routes import END_TO_END, HEADS_FIRST
from ..._runtime.tracing import needs_operator
from ...fmha._sdpa import refuse_context_parallel
from . import _batching, _block_masks, _compiled_masks, _lists, _masks, _models, _packed_lists
from ._compiled_masks import MaskSizes
from ._lowering import block_mask_of, lower, refusal, with_documents
from ._masks import StructuredMask
from ._names import FLASH_NAME, NAME

__all__ = ["register"]

_REFUSED = ("output_attentions", "head_mask", "cache")
"""Keywords that other implementations act on."""


def register() -> None:
    """Makes "fusedops" a name for `attn_implementation` and `set_attn_implementation`."""
    from transformers import AttentionInterface, AttentionMaskInterface

    AttentionInterface.register(NAME, _attention)
    AttentionInterface.register(FLASH_NAME, _attention_while_batching)
    AttentionMaskInterface.register(NAME, _masks.mask)
    AttentionMaskInterface.register(FLASH_NAME, AttentionMaskInterface()["flash_attention_2"])
    _wrap_once()


@functools.cache
def _wrap_once() -> None:
    """None of these changes what a model does under another implementation."""
    from transformers import PreTrainedModel, masking_utils, modeling_flash_attention_utils
    from transformers.generation.continuous_batching import ContinuousBatchingManager, initialization

    for owner, name, wrap in (
        (PreTrainedModel, "get_correct_attn_implementation", _models.preparing_models),
        (PreTrainedModel, "set_attn_implementation", _models.switching_copies),
        (masking_utils, "_preprocess_mask_arguments", _masks.noting_static_caches),
        (ContinuousBatchingManager, "switch_to_cb_friendly_attn", _batching.switching_names),
        (modeling_flash_attention_utils, "lazy_import_flash_attention", _batching.finding_our_functions),
        *(
            (initialization, name, _batching.finding_our_functions)
            for name in _batching.IMPORTERS.keys() & vars(initialization)
        ),
    ):
        setattr(owner, name, wrap(getattr(owner, name)))  # type: ignore[operator]


@functools.cache
def _refused_in(module_name: str) -> frozenset[str]:
    """Returns the refused keywords, with those that the model's own eager function names."""
    eager = getattr(sys.modules.get(module_name), "eager_attention_forward", None)
    named = () if eager is None else inspect.signature(eager).parameters
    return frozenset({*_REFUSED, *named} - {"position_bias"})


def _decoding(given: Tensor | None, mask: Mask, bias: Tensor | None, key: Tensor) -> Mask | None:
    """Laying the entries of a cache end to end would copy it, but its heads already lie so."""
    if (mask.seqs is None and bias is None) or not key.is_contiguous():
        return None
    if not isinstance(given, StructuredMask):
        return _compiled_masks.by_key_head(given, key)
    return given.by_key_head(key.shape[1]) if given.by_key_head is not None and mask is given.structure else None


def _lies_end_to_end(x: Tensor) -> bool:
    """Whether each entry of `[batch, heads, length, size]` starts where the one before it ends."""
    batch_stride, _, row_stride, _ = x.stride()
    batch, _, length, _ = x.shape
    return batch == 1 or batch_stride == length * row_stride


def _end_to_end(x: Tensor) -> Tensor:
    batch, heads, length, size = x.shape
    return x.transpose(1, 2).reshape(1, batch * length, heads, size)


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
    refused = _REFUSED if torch.compiler.is_compiling() else _refused_in(type(module).__module__)
    for name, given in options.items():
        if name in refused and given is not None and given is not False:
            raise refusal(module, f"honour {name}")
    refuse_context_parallel('attn_implementation="fusedops"')
    (batch, heads, q_len, head_size), key_shape, value_shape = query.shape, key.shape, value.shape
    if not batch == key_shape[0] == value_shape[0]:
        batch = max(batch, key_shape[0])
        query, key, value = (x.expand(batch, -1, -1, -1) for x in (query, key, value))
    if options.get("indices") is not None or options.get("block_indices") is not None:
        if dropout or softcap or sinks is not None or options.get("position_bias") is not None:
            raise refusal(module, "combine an indexer's lists with dropout, softcap or a bias")
        return _lists.attend(module, query, key, value, attention_mask, scaling, s_aux, options), None
    if q_len > 1:
        if type(attention_mask) is Tensor and getattr(module, "indexer", None) is not None:
            _packed_lists.check_own_mask(attention_mask, options)
        attention_mask = with_documents(attention_mask, options)
    if q_len > 1 and not dropout and s_aux is None and sinks is None:
        block_mask = block_mask_of(attention_mask, options)
        if block_mask is not None and _block_masks.takes(block_mask, query, key, value):
            return _block_masks.attend(query, key, value, block_mask, scaling, softcap), None
    shape = (batch, q_len, heads, value_shape[3])
    sizes = MaskSizes(batch, q_len, key_shape[2], query.dtype, query.device, head_size)
    causal = getattr(module, "is_causal", False) if is_causal is None else is_causal
    mask, bias = lower(module, attention_mask, causal, sliding_window, sizes, options)

    per_head = s_aux is not None or sinks is not None or options.get("position_bias") is not None
    q, k, v, view = query, key, value, None
    if q_len == 1 and not per_head and (by_key_head := _decoding(attention_mask, mask, bias, key)):
        mask, bias, kv_heads = by_key_head, None, key.shape[1]
        q = query.reshape(1, batch * kv_heads, -1, query.shape[3])
        k, v = key.reshape(1, -1, 1, key.shape[3]), value.reshape(1, -1, 1, value.shape[3])
    elif mask.seqs is None:
        view = HEADS_FIRST
    elif not needs_operator(q, k, v) and _lies_end_to_end(q) and _lies_end_to_end(k) and _lies_end_to_end(v):
        view = END_TO_END
    else:
        q, k, v = _end_to_end(query), _end_to_end(key), _end_to_end(value)
    modifiers = Modifiers.from_keywords(softcap, None, s_aux)
    call = routes.make_call(q, k, v, mask, modifiers if bias is None else modifiers.replacing(bias=bias))
    out, lse, _ = routes.attend(call, routes.make_options(call, dropout, scaling, needs_lse=sinks is not None), view)
    if sinks is None:
        return out if mask.seqs is None else out.view(*shape), None
    logits = sinks.reshape(-1, shape[2], shape[1], 1).transpose(1, 2)
    share = torch.sigmoid(lse.transpose(1, 2).reshape(*shape[:3], 1) - logits)
    return (out.view(*shape) * share).to(out.dtype), None


def _attention_while_batching(
    module: torch.nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    """The manager also makes an ordinary call, to learn the shapes of the cache."""
    if attention_mask is not None:
        raise refusal(module, "take a padded batch while a batching manager runs")
    if options.get("indices") is not None or options.get("block_indices") is not None:
        raise refusal(module, "take an indexer's lists while a batching manager runs")
    if "write_index" in options:
        return _batching.attention(module, query, key, value, **options)
    return _attention(module, query, key, value, None, **options)
