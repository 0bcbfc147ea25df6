"""Limits that several borrowed kernels share."""

from __future__ import annotations

import torch

from ..._problem import Problem


def grid_fits(problem: Problem) -> str | None:
    if max(problem.batch, problem.sequences, problem.heads) > 65535:
        return "takes at most 65535 heads, and as many sequences"
    return None


def hides_no_packed_keys(problem: Problem) -> str | None:
    if problem.hides_packed_keys:
        return "would read keys of a packed sequence that the band hides from all its queries"
    return None


def bias_dtype_matches(problem: Problem) -> str | None:
    if problem.bias is not None and problem.bias.dtype not in (problem.dtype, torch.bool):
        return f"takes a bias that is boolean or {problem.dtype} like the inputs, not {problem.bias.dtype}"
    return None
