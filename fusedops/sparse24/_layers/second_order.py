"""Prunes a matrix so that its outputs change least, given the second moments of its inputs.

This is SparseGPT (arXiv 2301.00774), with each group of four columns solved at once. Columns are settled from left to
right. With `U` the upper Cholesky factor of the inverse moments, the inverse over the columns still open is `U.T @ U`
from the group's first row on. Pruning the set `P` of a row's group then costs `w[P] @ inverse(B[P, P]) @ w[P]`, where
`B` is the group's block of that inverse. The open weights, the group's kept ones included, make up for what they can.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._runtime.settings import scoped_names
from .. import _dense
from .pruned import BY_MAGNITUDE

_DAMPING = 0.01
"""This share of the mean second moment joins each channel's own, so that few tokens still give an inverse."""
_PANEL = 128
"""The columns after a panel are updated once, in a large product."""
_PAIRS = (0b1100, 0b1010, 0b0110, 0b1001, 0b0101, 0b0011)
"""A set of a group's columns has a bit for each. Of pairs that cost the same, the first is pruned."""


def _inverse_factor(moments: Tensor, padding: int) -> Tensor:
    """Reversing the order of the columns turns one factorisation into that of the inverse."""
    moments = F.pad(
        moments / moments.diagonal().mean().clamp_min(torch.finfo(moments.dtype).tiny), (0, padding, 0, padding)
    )
    for damping in (_DAMPING, 10 * _DAMPING, 100 * _DAMPING):  # rounding can spoil very uneven moments
        damped = moments.flip(0, 1)
        damped.diagonal().add_(damping)
        lower, failure = torch.linalg.cholesky_ex(damped)
        if not failure:
            identity = torch.eye(len(lower), device=lower.device, dtype=lower.dtype)
            return torch.linalg.solve_triangular(lower.flip(0, 1), identity, upper=True)
    raise ValueError("the second moments of a layer's inputs have no inverse")


def _solvers(blocks: Tensor, sets: Tensor) -> Tensor:
    """Returns `[groups, sets, 4, 4]`: each block's inverse within each set, with zeros outside it."""
    within = (sets[:, :, None] & sets[:, None, :]).double()
    inverse = blocks.double().mT @ blocks.double()
    return (torch.linalg.inv(inverse[:, None] * within + torch.diag_embed(~sets)) * within).to(blocks.dtype)


def prune(matrix: Tensor, moments: Tensor, transposable: bool) -> tuple[Tensor, Tensor]:
    """Returns the new `[out, in]` matrix and its mask. `moments` is the sum of `x.T @ x`."""
    (rows, columns), device = matrix.shape, matrix.device
    dtype = torch.promote_types(matrix.dtype, torch.float32)
    weights = F.pad(matrix.to(dtype, copy=True), (0, -columns % 4)).contiguous()
    factor = _inverse_factor(moments.to(device, dtype), -columns % 4)
    groups = len(factor) // 4
    blocks = factor.reshape(groups, 4, groups, 4).diagonal(dim1=0, dim2=2).permute(2, 0, 1)

    # A tile of a transposable mask may prune three of a row, so then any set can occur.
    bits = 1 << torch.arange(4, device=device)
    sets = (torch.tensor(range(16) if transposable else _PAIRS, device=device)[:, None] & bits) != 0
    solvers = _solvers(blocks, sets).transpose(1, 2).flatten(2)
    each_row = torch.arange(rows, device=device)
    pruned = torch.empty_like(weights, dtype=torch.bool)

    for start in range(0, len(factor), _PANEL):
        end = min(start + _PANEL, len(factor))
        if transposable:
            scores = weights[:, start:end].abs() / factor.diagonal()[start:end]
            pruned[:, start:end] = ~_dense.kept(scores, BY_MAGNITUDE, scoped_names())
        errors = []
        for first in range(start, end, 4):
            group, own = weights[:, first : first + 4], slice(first, first + 4)
            solutions = (group @ solvers[first // 4]).view(rows, len(sets), 4)
            if transposable:
                choice = (pruned[:, own] * bits).sum(1)
            else:
                choice = (solutions * group[:, None]).sum(2).argmin(1)
                pruned[:, own] = sets[choice]
            errors.append(solutions[each_row, choice] @ blocks[first // 4].t())
            weights[:, first:end].addmm_(errors[-1], factor[own, first:end], alpha=-1)
        weights[:, end:].addmm_(torch.cat(errors, 1), factor[start:end, end:], alpha=-1)

    largest = torch.finfo(matrix.dtype).max
    result = weights.masked_fill_(pruned, 0)[:, :columns].clamp(-largest, largest)
    return result.to(matrix.dtype), ~pruned[:, :columns]
