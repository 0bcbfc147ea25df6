"""The loss that trains an indexer: for each query, the divergence of its scores from the attention weights.

Both passes work on a chunk of queries at a time. Between them only the gradient of the listed scores is kept.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._runtime import settings
from ..._runtime.device import Device
from ..._runtime.dispatch import Runner
from ..._runtime.torch_private import deterministic, ignoring_autocast
from ..backends.pytorch import lists as plain
from ..mask import FULL, Band, KeyLists, Mask
from ..plans import small_operators
from .passes import Products
from .rows import NO_ROW, chunks, listed_rows


def _runner(function: Callable[..., Any], scoped: str, *tensors: Tensor) -> Runner:
    """Returns `function` with the products of the backend that takes these tensors."""
    dtypes = {x.dtype for x in tensors}
    is_interpreted = torch.bfloat16 in dtypes and settings.triton_is_interpreted()
    fits = not (torch.float64 in dtypes or is_interpreted or (function is _backward and deterministic()))

    def plan_plain(_: Device) -> Runner:
        return functools.partial(function, plain)

    def plan_kernels(_: Device) -> Runner:
        from ..backends.triton import lists

        return functools.partial(function, lists)

    planners = {"triton": plan_kernels if fits else plan_plain, "torch": plan_plain}
    return small_operators.choose("selection_loss", (function, fits), tensors[0].device, scoped, lambda: planners)


def _mask(indices: Tensor, block_size: int, causal: bool) -> Mask:
    return Mask(Band(right=0, bottom_right=True) if causal else FULL, None, KeyLists(indices, block_size))


def _wide(x: Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32)


def _attention_weights(scores: Tensor, is_hidden: Tensor, sinks: Tensor | None) -> Tensor:
    """Summed over the heads."""
    lse = scores.masked_fill_(is_hidden, -torch.inf).logsumexp(3)
    lse = lse if sinks is None else lse.logaddexp(sinks.to(lse.dtype))
    return scores.sub_(lse[..., None]).exp_().masked_fill_(is_hidden, 0).sum(2)


@ignoring_autocast()
def _forward(
    products: Products, indexer: list[Tensor], q: Tensor, k: Tensor, sinks: Tensor | None, mask: Mask, scale: float
) -> tuple[Tensor, Tensor]:
    assert mask.lists is not None
    (index_q, index_k, weights), lists = indexer, mask.lists.signature
    losses = q.new_empty(q.shape[:2], dtype=_wide(index_q))
    d_scores = losses.new_empty(*q.shape[:2], lists.keys)
    held = max(q.shape[2], index_q.shape[2], products.copied(k), products.copied(index_k))

    def by_block(x: Tensor) -> Tensor:
        return x[..., : lists.keys].unflatten(2, (lists.places, lists.block_size))

    for chunk in chunks(q, lists.keys * held):
        rows = listed_rows(mask, chunk, k.shape[1])
        is_hidden = rows == NO_ROW
        target = _attention_weights(products.scores(q[chunk], k[chunk[0]], rows).mul_(scale), is_hidden, sinks)
        target = by_block(target).sum(3).to(losses.dtype)
        target /= target.sum(2, keepdim=True).clamp_min(torch.finfo(target.dtype).tiny)

        scores = products.scores(index_q[chunk], index_k[chunk[0]], rows).relu_()
        scores = scores.mul_(weights[chunk][..., None]).sum(2).masked_fill_(is_hidden[:, :, 0], -torch.inf)
        scores, best = by_block(scores).max(3)
        is_empty = by_block(is_hidden[:, :, 0]).all(3)
        log_shares = scores.log_softmax(2).masked_fill_(is_empty, 0)
        losses[chunk] = (torch.xlogy(target, target) - target * log_shares).sum(2)
        d_blocks = (log_shares.exp() * target.sum(2, keepdim=True) - target).masked_fill_(is_empty, 0)
        is_best = best[..., None] == torch.arange(lists.block_size, device=q.device)
        d_scores[chunk] = (d_blocks[..., None] * is_best).flatten(2)
    return losses, d_scores


@ignoring_autocast()
def _backward(
    products: Products, indexer: list[Tensor], d_losses: Tensor, d_scores: Tensor, mask: Mask
) -> list[Tensor]:
    index_q, index_k, weights = indexer
    dq, dk, d_weights = (d_scores.new_zeros(x.shape) for x in indexer)
    # The products may round their weights to float16, in which the gradient of a mean would vanish.
    largest = d_losses.abs().amax().clamp_min(torch.finfo(d_losses.dtype).tiny)
    for chunk in chunks(index_q, d_scores.shape[2] * max(index_q.shape[2], products.copied(index_k))):
        rows, keys = listed_rows(mask, chunk, index_k.shape[1]), index_k[chunk[0]]
        d_sums = d_scores[chunk] * (d_losses[chunk] / largest)[..., None]
        d_sums = F.pad(d_sums, (0, rows.shape[3] - d_sums.shape[2]))[:, :, None]
        scores = products.scores(index_q[chunk], keys, rows).relu_()
        d_weights[chunk] = (scores * d_sums).sum(3)
        d_products = scores.sign_().mul_(d_sums).mul_(weights[chunk][..., None])
        products.sum_keys(dq[chunk], d_products, keys, rows)
        products.add_to_keys(dk[chunk[0]], rows, d_products, index_q[chunk])
    return [grad.mul_(largest).to(x.dtype) for grad, x in zip((dq, dk, d_weights), indexer, strict=True)]


@torch.library.custom_op("fusedops::_selection_loss", mutates_args=())
def selection_loss(
    indexer: list[Tensor],
    indices: Tensor,
    block_size: int,
    causal: bool,
    scoped: str,
    q: Tensor,
    k: Tensor,
    sinks: Tensor | None,
    scale: float,
) -> tuple[Tensor, Tensor]:
    """`indexer` holds its queries, its keys with one head, and its weights."""
    if not indices.numel() or not k.shape[1]:
        losses, d_scores = _forward_shapes(indexer, indices, block_size)
        return losses.zero_(), d_scores.zero_()
    return _runner(_forward, scoped, q, indexer[0])(indexer, q, k, sinks, _mask(indices, block_size, causal), scale)


@torch.library.custom_op("fusedops::_selection_loss_backward", mutates_args=())
def _selection_loss_backward(
    indexer: list[Tensor],
    indices: Tensor,
    block_size: int,
    causal: bool,
    scoped: str,
    d_losses: Tensor,
    d_scores: Tensor,
) -> list[Tensor]:
    if not indices.numel() or not indexer[1].shape[1]:
        return [x.new_zeros(x.shape) for x in indexer]
    return _runner(_backward, scoped, indexer[0])(indexer, d_losses, d_scores, _mask(indices, block_size, causal))


def _forward_shapes(indexer: list[Tensor], indices: Tensor, block_size: int, *_: Any) -> tuple[Tensor, Tensor]:
    losses = indices.new_empty(indices.shape[:2], dtype=_wide(indexer[0]))
    return losses, losses.new_empty(*losses.shape, indices.shape[3] * block_size)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    indexer, indices, *ctx.options = inputs[:5]
    ctx.mark_non_differentiable(output[1])
    ctx.save_for_backward(*indexer, indices, output[1])


def _differentiate(ctx: Any, d_losses: Tensor, _: Tensor) -> tuple[Any, ...]:
    *indexer, indices, d_scores = ctx.saved_tensors
    return _selection_loss_backward(indexer, indices, *ctx.options, d_losses, d_scores), *[None] * 8


selection_loss.register_fake(_forward_shapes)
selection_loss.register_autograd(_differentiate, setup_context=_remember)
_selection_loss_backward.register_fake(lambda indexer, *_: [x.new_empty(x.shape) for x in indexer])
