"""Length buckets: calls whose lengths round alike share one plan's kernels, so a new length costs almost nothing.

A backend makes its choices from the bucket's bounds alone, so no result depends on which length came first.
"""

from __future__ import annotations

from collections.abc import Hashable

from ..mask import FULL, MOST_DECODED_QUERIES, Packing
from ..problem import Problem

_SHORT = 1024
"""Lengths up to this are rounded finely, because the tiles of short sequences depend on them."""


def _length(rows: int) -> int:
    """Rounds up, but never across a multiple of 64, so that all lengths of a bucket have as many tiles."""
    return rows if rows <= MOST_DECODED_QUERIES else rows + -rows % (16 if rows <= _SHORT else 64)


def _leading_bits(count: int, bits: int) -> int:
    """Rounds `count` up to a number with so many significant bits."""
    return count + -count % (1 << max(count.bit_length() - bits, 0))


def _longest(rows: int) -> int:
    return _length(rows) if rows <= _SHORT else _leading_bits(rows, 3)


def _packed_sizes(problem: Problem, packing: Packing) -> tuple[int, int, int, int, int]:
    """The sequences, the rows of q and of k, and the longest of each. These vary together, so they round coarsely."""
    sequences, q_len = problem.sequences, problem.q_len
    if packing.max_q_len > MOST_DECODED_QUERIES:
        sequences, q_len = _leading_bits(sequences, 3), _leading_bits(q_len, 5)
    return sequences, q_len, _leading_bits(problem.kv_len, 5), _longest(packing.max_q_len), _longest(packing.max_kv_len)


def has_buckets(problem: Problem) -> bool:
    """A bias and lists have shapes of their own, and so no bucket. Nor has a quantised call, but on a cache."""
    if problem.modifiers.bias is not None or problem.lists is not None or problem.fp8_pairs or problem.int8:
        return False
    return not problem.is_quantized or problem.reads_fp8_cache


def bucket_bounds(problem: Problem) -> Problem:
    """Returns the largest problem of its bucket. The strides and the band stay the problem's own."""
    if not has_buckets(problem):
        return problem
    if (packing := problem.packing) is None:
        return problem._replace(q_len=_length(problem.q_len), kv_len=_length(problem.kv_len))
    sequences, q_len, kv_len, max_q_len, max_kv_len = _packed_sizes(problem, packing)
    packing = packing._replace(max_q_len=max_q_len, max_kv_len=max_kv_len)
    return problem._replace(sequences=sequences, q_len=q_len, kv_len=kv_len, packing=packing)


def bucket_of(problem: Problem) -> Hashable:
    """The key is equal for two problems of one kind if they round alike and need the same adapters."""
    alignment = [
        (aligned, (batch | row | head) & (15 if problem.has_fp8_keys else 7), column)
        for (batch, row, head, column), aligned in problem.operands
    ]
    packing, band = problem.packing, problem.band
    if packing is None:
        # Which keys no query sees, and so are trimmed for the backward pass, follows from the difference.
        surplus = problem.needs_lse and band != FULL and problem.kv_len - problem.q_len
        sizes: Hashable = (_length(problem.q_len), _length(problem.kv_len), surplus)
    else:
        sizes = (_packed_sizes(problem, packing), packing.same_lengths, packing.page_size, packing.filled)
    return problem.batch, band, sizes, problem.modifiers, problem.latent, problem.scales is None, *alignment
