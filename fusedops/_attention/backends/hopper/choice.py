"""Picks the kernel of a forward pass.

The ragged kernel takes any batch, and plans its work on the device. Two others are faster where the host can tell that
all jobs are alike: the forward kernel on many queries, and the decoding kernel on steps alone.
"""

from __future__ import annotations

import torch

from ...functions.records import TILE
from ...mask import MOST_DECODED_QUERIES
from ...plans.buckets import bucket_bounds
from ...problem import Problem
from . import decode, tuning
from .forward import fp8

FORWARD, DECODING, RAGGED = "forward", "decoding", "ragged"


def _ragged_takes(problem: Problem) -> bool:
    if problem.dropout or problem.dtype == torch.int8:
        return False
    if problem.has_fp8_keys and (not problem.has_fp8_keys_by_head or problem.head_dim % 16 or problem.value_dim % 16):
        return False
    if problem.bias is None and problem.functions is None:
        return True
    rows = problem.q_len * (problem.heads // problem.kv_heads)
    return problem.q_len <= MOST_DECODED_QUERIES or rows <= TILE


def reads_fp8(problem: Problem) -> bool:
    """Whether a kernel takes these FP8 keys as they are. Others are dequantised first."""
    return problem.has_fp8_keys and (_ragged_takes(problem) or (fp8.takes(problem) and not problem.uses_cache))


def _ragged_is_faster(problem: Problem) -> bool:
    if problem.packing is not None:
        return problem.kv_len > 1.25 * problem.q_len and problem.kv_len >= 256 * problem.sequences
    if problem.kv_len < tuning.LEAST_RAGGED_KEYS:
        return False
    jobs = problem.batch * problem.heads * -(-problem.q_len // 128)
    return problem.q_len < 128 or jobs < problem.device.multiprocessors * 3 // 4


def kernel_for(problem: Problem) -> str:
    problem = bucket_bounds(problem)
    if not _ragged_takes(problem):
        return FORWARD
    if problem.deterministic or (problem.has_fp8_keys and (problem.uses_cache or not fp8.takes(problem))):
        return RAGGED
    if decode.suits(problem):
        return DECODING
    return RAGGED if problem.uses_cache or _ragged_is_faster(problem) else FORWARD
