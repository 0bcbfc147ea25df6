"""`flex_attention` and its `explain`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .._attention import routes
from .._attention.mask import NO_MASK
from .._attention.modifiers import as_number
from .._attention.routes import inquiries
from .._runtime.dispatch import Explanation
from .._runtime.settings import scoped_names
from . import _functions
from ._arguments import Mod, Request, blocks_of, check_operands

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import AuxRequest, BlockMask


def _same_score(score: Tensor, batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
    return score


def _request(
    query: Tensor, key: Tensor, value: Tensor, score_mod: Mod | None, block_mask: Any, scale: Any, enable_gqa: bool
) -> Request:
    check_operands(query, key, value, enable_gqa)
    if score_mod is not None and not callable(score_mod):
        raise TypeError(f"score_mod must be a function, got {type(score_mod).__name__}")
    query, key, value = routes.make_call(query, key, value, NO_MASK).operands
    if key.shape[0] != query.shape[0]:
        key, value = key.expand(query.shape[0], -1, -1, -1), value.expand(query.shape[0], -1, -1, -1)
    blocks = None if block_mask is None else blocks_of(block_mask, query, key)
    mask_mod = None if block_mask is None else block_mask.mask_mod
    scale = None if scale is None else as_number("scale", scale)
    return Request(query, key, value, score_mod, mask_mod, blocks, scale, scoped_names())


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Mod | None = None,
    block_mask: BlockMask | None = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Any = None,
    *,
    return_aux: AuxRequest | None = None,
) -> Any:
    """PyTorch's `flex_attention`, fused with or without `torch.compile`.

    Args:
        query: `[batch, heads, queries, dim]`. The result has its layout.
        key: `[batch or 1, key heads, keys, dim]`.
        value: Likewise, with a head size of its own.
        score_mod: `score_mod(score, batch, head, query, key)` gives the new value of a scaled score. What it captures
            is read at every call, and captured tensors get gradients.
        block_mask: From `create_block_mask`, ours or PyTorch's. A query that sees no key gives zeros.
        scale: Defaults to `dim ** -0.5`.
        enable_gqa: Lets groups of query heads share a key head.
        return_lse: Also returns each row's log-sum-exp, as `[batch, heads, queries]`.
        kernel_options: Ignored, since they tune PyTorch's kernels.
        return_aux: An `AuxRequest`. The result is then the output and an `AuxOutput`.
    """
    if return_lse and return_aux is not None:
        raise ValueError("give return_lse or return_aux, not both")
    wants_max = return_aux is not None and return_aux.max_scores
    if wants_max and score_mod is None:  # only that path finds every row's maximum
        score_mod = _same_score
    request = _request(query, key, value, score_mod, block_mask, scale, enable_gqa)
    if torch.compiler.is_dynamo_compiling():
        from . import _dynamo

        out, lse, softmax_stats = _dynamo.attend(request)
    else:
        out, lse, softmax_stats = _functions.attend(request)
    if return_aux is None:
        return (out, lse) if return_lse else out

    from torch.nn.attention.flex_attention import AuxOutput

    max_scores = softmax_stats[0].masked_fill(lse == -torch.inf, -torch.inf) if wants_max else None
    return out, AuxOutput(lse if return_aux.lse else None, max_scores)


def explain(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Mod | None = None,
    block_mask: BlockMask | None = None,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Explanation:
    """Which backends `flex_attention` would use for these arguments, and why not the others."""
    call, options = _functions.call_of(_request(query, key, value, score_mod, block_mask, scale, enable_gqa))
    return inquiries.explain(routes.HEADS_FIRST.inputs(call), options)
