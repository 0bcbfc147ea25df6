"""One softmax over a cache and over the speculated keys: two partial results, merged."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._attention.validate import check_types
from ..fmha import AttentionBias, AttentionFwOpBase, memory_efficient_attention_partial, merge_attentions
from ..fmha.attn_bias._seqinfo import InvalidLengths
from ..fmha.triton_splitk import FwOp, InputsFp8

ForwardOp = type[AttentionFwOpBase] | None


def _check_shapes(q: Tensor, spec_k: Tensor, cache_k: Tensor, cache_v: Tensor, bias: Tensor, paged: bool) -> None:
    """What the two calls cannot see for themselves."""
    if q.ndim not in (4, 5) or not q.ndim == spec_k.ndim == cache_k.ndim:
        raise InvalidLengths("q, spec_k and cache_k must all be [batch, length, heads, dim], or all have groups too")
    if cache_k.shape[0] != (1 if paged else q.shape[0]) or cache_k.shape[:2] != cache_v.shape[:2]:
        raise InvalidLengths(
            f"cache_k and cache_v must have a batch of {1 if paged else q.shape[0]} and one length, "
            f"got {list(cache_k.shape)} and {list(cache_v.shape)}"
        )
    if bias.shape != (q.shape[1], spec_k.shape[1]) or q.shape[1] > spec_k.shape[1]:
        raise InvalidLengths(
            f"spec_attn_bias must have a row for each of {q.shape[1]} queries, and a column for each of "
            f"{spec_k.shape[1]} keys, which must be no fewer; got {list(bias.shape)}"
        )


def _end_to_end(x: Tensor) -> Tensor:
    """Lays the sequences end to end in a batch of one.

    Expanded heads stay expanded, even if the rest must be copied.
    """
    own = x[(slice(None),) * 2 + tuple(slice(None if stride else 1) for stride in x.stride()[2:])]
    return own.flatten(0, 1)[None].expand(1, -1, *x.shape[2:])


def _over_fp8_cache(q: Tensor, k: Tensor, v: Tensor, mask: AttentionBias, scales: Any) -> tuple[Tensor, Tensor]:
    if scales is None:
        raise ValueError("quantized_kv_scales is needed, since cache_k holds FP8 as uint8")
    of_k, of_v = (x.reshape(k.shape[:-1]) for x in scales)
    words = k.view(torch.int32), v.view(torch.int32)
    inputs = InputsFp8(q, *words, mask, is_partial=True, k_fp8_scale_shift=of_k, v_fp8_scale_shift=of_v)
    out, context = FwOp.apply(inputs, False)
    assert context is not None
    return out, context.lse


def tree_attention(
    q: Tensor,
    spec_k: Tensor,
    spec_v: Tensor,
    cache_k: Tensor,
    cache_v: Tensor,
    spec_attn_bias: Tensor,
    prefix_attn_bias: AttentionBias,
    prefix_op: ForwardOp = None,
    suffix_op: ForwardOp = None,
    autotune: bool = False,
    quantized_kv_scales: tuple[Tensor, Tensor] | None = None,
) -> Tensor:
    """Attention of `q`, `[batch, nodes, heads, dim]`, to a cache and to the tree's own keys together.

    Args:
        cache_k: `[batch, length, heads, dim]`, or a batch of one under a paged mask.
        spec_attn_bias: `[queries, speculated keys]`, such as `TreeAttnMetadata.attention_bias`.
        prefix_attn_bias: A mask over all sequences' queries and caches, laid end to end.
        autotune: A hint, which is not needed.
        quantized_kv_scales: For a uint8 cache of FP8, the words of `triton_splitk.InputsFp8` for K and for V.
    """
    check_types(q=q, spec_k=spec_k, spec_v=spec_v, cache_k=cache_k, cache_v=cache_v, spec_attn_bias=spec_attn_bias)
    if not hasattr(prefix_attn_bias, "q_seqinfo"):
        raise TypeError(f"prefix_attn_bias must be a mask over several sequences, got {prefix_attn_bias!r:.80}")
    _check_shapes(q, spec_k, cache_k, cache_v, spec_attn_bias, hasattr(prefix_attn_bias, "block_tables"))
    rows, keys, values = map(_end_to_end, (q, cache_k, cache_v))
    if cache_k.dtype == torch.uint8:
        if q.requires_grad and torch.is_grad_enabled():
            raise NotImplementedError("q requires a gradient, but attention on a quantised cache has no backward")
        out, lse = _over_fp8_cache(rows, keys, values, prefix_attn_bias, quantized_kv_scales)
    else:
        out, lse = memory_efficient_attention_partial(rows, keys, values, prefix_attn_bias, op=prefix_op)
    out = out[0].unflatten(0, q.shape[:2])
    lse = lse[0].unflatten(-1, q.shape[:2]).movedim(-2, 0)
    own_out, own_lse = memory_efficient_attention_partial(q, spec_k, spec_v, spec_attn_bias, op=suffix_op)
    return merge_attentions([out, own_out.to(out.dtype)], [lse, own_lse], output_dtype=q.dtype)[0]
