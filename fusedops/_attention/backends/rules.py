"""Limits that several backends share."""

from __future__ import annotations

import torch

from ..functions.records import Opaque
from ..problem import Problem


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


def bias_sum_is_ordered(problem: Problem) -> str | None:
    if problem.deterministic and problem.bias_is_broadcast and problem.bias and problem.bias.needs_gradient:
        return "adds up the gradient of a broadcast bias in no fixed order"
    return None


def functions_compile(problem: Problem) -> str | None:
    if problem.functions is None:
        return None
    for name, program in (("score_mod", problem.functions.score), ("mask_mod", problem.functions.mask)):
        if isinstance(program, Opaque):
            return f"cannot compile {name}, which uses {program.cause}"
    return None


def captured_sums_are_ordered(problem: Problem) -> str | None:
    if problem.deterministic and problem.functions is not None and problem.functions.learns:
        return "adds up the gradient of a tensor that score_mod captures in no fixed order"
    return None


def key_sums_are_ordered(problem: Problem) -> str | None:
    if problem.deterministic and problem.keys_may_overlap:
        return "adds up the gradients of overlapping keys in no fixed order"
    return None


def accumulator_fits(problem: Problem) -> str | None:
    rows = problem.batch * (problem.q_len + 128 * max(problem.sequences, 1))
    if rows * problem.heads * (problem.head_dim + -problem.head_dim % 32) >= 1 << 31:
        return "indexes its gradient of query with 32 bits, and this one is too large"
    return None
