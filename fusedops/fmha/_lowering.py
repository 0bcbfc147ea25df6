"""Translates xFormers' arguments into the engine's records."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from .._attention import routes, validate
from .._attention.call import Call
from .._attention.mask import CAUSAL, NO_MASK, Band, Mask
from .._attention.modifiers import NO_MODIFIERS, Modifiers
from .attn_bias import AttentionBias
from .attn_bias._base import materialized


def is_causal_bias(x: object) -> bool:
    """Checks by name, because importing `torch.nn.attention.bias` takes seconds."""
    return type(x).__name__ == "CausalBias" and type(x).__module__ == "torch.nn.attention.bias"


def _lower_causal_bias(bias: Any, query: Tensor, key: Tensor) -> Mask:
    if bias.variant.name == "UPPER_LEFT":
        return Mask(CAUSAL)
    if min(query.ndim, key.ndim) > 1 and (bias.seq_len_q, bias.seq_len_kv) != (query.shape[1], key.shape[1]):
        raise ValueError(
            f"the CausalBias is for {bias.seq_len_q} queries and {bias.seq_len_kv} keys, "
            f"but there are {query.shape[1]} and {key.shape[1]}"
        )
    return Mask(Band(right=0, bottom_right=True))


def _lower(attn_bias: Any, query: Tensor, key: Tensor) -> tuple[Mask, Tensor | None]:
    if isinstance(attn_bias, AttentionBias):
        return attn_bias._lower(query, key), attn_bias._lower_bias(query, key)
    if isinstance(attn_bias, Tensor):
        if type(attn_bias) is not Tensor and is_causal_bias(attn_bias):
            return _lower_causal_bias(attn_bias, query, key), None
        return NO_MASK, attn_bias
    if hasattr(attn_bias, "materialize") and not isinstance(attn_bias, type):
        return NO_MASK, materialized(attn_bias, query, key)
    raise TypeError(f"attn_bias must be None, a tensor or an instance of AttentionBias, got {attn_bias!r:.80}")


def lower(query: Tensor, key: Tensor, value: Tensor, attn_bias: Any, modifiers: Modifiers = NO_MODIFIERS) -> Call:
    if not (isinstance(query, Tensor) and isinstance(key, Tensor) and isinstance(value, Tensor)):
        validate.check_types(query=query, key=key, value=value)
    if attn_bias is None:
        return routes.make_call(query, key, value, NO_MASK, modifiers)
    mask, bias = _lower(attn_bias, query, key)
    return routes.make_call(query, key, value, mask, modifiers if bias is None else modifiers.replacing(bias=bias))
