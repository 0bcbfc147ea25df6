"""The indexer of top-k attention: selecting keys by its scores, and training it."""

from __future__ import annotations

import torch
from torch import Tensor

from .._attention import routes, validate
from .._attention.lists import loss, selection
from .._attention.mask import NO_MASK, Mask
from .._attention.modifiers import Modifiers
from .._attention.quantization.scaled_tensor import ScaledTensor
from .._runtime.settings import scoped_names
from .._runtime.tracing import is_transformed
from ._attention import key_lists

_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64, torch.float8_e4m3fn)


def _check_shape(name: str, x: Tensor, shape: tuple[int, ...], like: Tensor) -> None:
    validate.check_types(**{name: x})
    if x.shape != shape:
        raise ValueError(f"{name} must have shape {list(shape)}, got {list(x.shape)}")
    if x.device != like.device:
        raise ValueError(f"{name} is on {x.device}, but the queries are on {like.device}")


def _checked_indexer(q: Tensor, k: Tensor, weights: Tensor, prefix: str = "") -> tuple[Tensor, Tensor]:
    """Returns `q` and `k` after autocast."""
    validate.check_rank(4, **{f"{prefix}q": q})
    validate.check_types(**{f"{prefix}k": k})
    if k.ndim != 3:
        raise ValueError(f"{prefix}k must be [batch, keys, size], got {list(k.shape)}")
    _check_shape(f"{prefix}k", k, (q.shape[0], k.shape[1], q.shape[3]), q)
    _check_shape("weights", weights, q.shape[:3], q)
    if not weights.is_floating_point():
        raise TypeError(f"weights must have a floating-point dtype, got {weights.dtype}")
    if ScaledTensor in (type(q), type(k)):
        raise TypeError(f"{prefix}q and {prefix}k must be plain tensors; scales belong in weights and key_scale")
    q, k, _ = routes.make_call(q, k, k, NO_MASK).operands
    if q.dtype != k.dtype or q.dtype not in _DTYPES:
        raise TypeError(f"{prefix}q and {prefix}k must have one floating-point dtype, got {q.dtype} and {k.dtype}")
    return q, k


def _bound(x: Tensor | None, q: Tensor) -> Tensor | None:
    if x is None:
        return None
    if not isinstance(x, Tensor) or x.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"key_range must hold int32 or int64 tensors, or None, got {x!r:.80}")
    if x.ndim != 2 or any(size not in (1, full) for size, full in zip(x.shape, q.shape, strict=False)):
        raise ValueError(f"a tensor of key_range must be {list(q.shape[:2])}, or 1 in either, got {list(x.shape)}")
    if x.device != q.device:
        raise ValueError(f"key_range is on {x.device}, but q is on {q.device}")
    return x


def select_keys(
    q: Tensor,
    k: Tensor,
    weights: Tensor,
    count: int,
    *,
    causal: bool = False,
    key_range: tuple[Tensor | None, Tensor | None] | None = None,
    block_size: int = 1,
    key_scale: Tensor | None = None,
) -> Tensor:
    """Returns each query's `count` best keys by `sum over heads of weight * relu(q . k)`, for `sparse_attention`.

    The result is int32 `[batch, queries, count]`, in rising order. A query with fewer keys has -1 after them. Ties go
    to the lower index, and NaN counts as infinity.

    Args:
        q: `[batch, queries, heads, size]`, in a floating-point dtype, `float8_e4m3fn` included.
        k: `[batch, keys, size]`, in the same dtype.
        weights: `[batch, queries, heads]`. They may be negative.
        causal: Leaves out the keys after a query. The last query is aligned with the last key.
        key_range: Each query's first key and the end of its keys, as integers `[batch or 1, queries or 1]` or None.
        block_size: Selects blocks of so many keys instead, each by the best score of its keys within the range.
        key_scale: `[batch, keys]`, which multiplies each key's score. A scale of `q` belongs in `weights`.
    """
    q, k = _checked_indexer(q, k, weights)
    validate.check_at_least("count", count, 0)
    validate.check_at_least("block_size", block_size, 1)
    if key_scale is not None:
        _check_shape("key_scale", key_scale, k.shape[:2], q)
        key_scale = key_scale.detach()
    if key_range is not None and not (isinstance(key_range, (tuple, list)) and len(key_range) == 2):
        raise TypeError(f"key_range must be a pair of the first keys and the ends, got {key_range!r:.80}")
    first, end = (_bound(x, q) for x in key_range or (None, None))
    q, k, weights = q.detach(), k.detach(), weights.detach()
    return selection.select_keys(q, k, weights, key_scale, first, end, count, causal, block_size, scoped_names())


def selection_loss(
    index_q: Tensor,
    index_k: Tensor,
    weights: Tensor,
    q: Tensor,
    k: Tensor,
    indices: Tensor,
    *,
    block_size: int = 1,
    causal: bool = False,
    scale: float | None = None,
    sinks: Tensor | None = None,
    reduction: str = "mean",
) -> Tensor:
    """The loss that trains an indexer toward the attention weights. Differentiable in the first three arguments.

    For each query it is `KL(p || softmax(scores))` over the listed keys. The scores are those of `select_keys`, and `p`
    is the attention weights, summed over the heads and normalised. A block has its keys' best score and summed weight.

    Args:
        index_q: The `q` of `select_keys`, in 16 bits or more. `index_k` and `weights` are its other two tensors.
        q: The `q` of `sparse_attention`. `k`, `indices` and the next four keywords are that call's too. All heads
            must share one list.
        reduction: "mean" or "sum" over the queries, or "none" for `[batch, queries]`.
    """
    index_q, index_k = _checked_indexer(index_q, index_k, weights, "index_")
    if index_q.dtype.itemsize == 1:
        raise TypeError(f"index_q and index_k must have 16 bits or more to get gradients, got {index_q.dtype}")
    if is_transformed():
        raise NotImplementedError("selection_loss has only an ordinary backward pass: no forward mode, no torch.func")
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f'reduction must be "mean", "sum" or "none", got {reduction!r}')
    validate.check_rank(4, q=q, k=k)
    lists = key_lists(indices, block_size)
    if lists.indices.shape[2] != 1:
        raise ValueError(f"indices must be [batch, queries, count], got {list(indices.shape)}")
    _check_shape("index_q", index_q, (*q.shape[:2], *index_q.shape[2:]), q)
    _check_shape("index_k", index_k, (*k.shape[:2], index_k.shape[2]), q)
    call = routes.make_call(q, k, k, Mask(lists=lists), Modifiers.from_keywords(sinks=sinks))
    options = routes.make_options(call, scale=scale)
    validate.check_call(call, options)
    losses, _ = loss.selection_loss(
        [index_q, index_k.unsqueeze(2), weights],
        *(lists.indices, lists.block_size, causal, options.scoped),
        *(call.q.detach(), call.k.detach(), None if sinks is None else sinks.detach()),
        max(q.shape[3], 1) ** -0.5 if options.scale is None else options.scale,
    )
    return losses if reduction == "none" else losses.sum() if reduction == "sum" else losses.mean()
