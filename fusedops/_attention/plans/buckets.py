"""Calls whose lengths round alike are neighbours. They share one plan's kernels, so a new length is nearly free.

A backend makes its choices from the rounded problem alone. Which neighbour came first then changes no result.
"""

from __future__ import annotations

from collections.abc import Hashable

from ..mask import FULL, Packing
from ..problem import Problem

_FEW, _SHORT = 16, 1024
"""Up to these, lengths stay exact and are rounded finely: decoding and the tiles of short sequences depend on them."""


def _length(rows: int) -> int:
    """Never across a multiple of 64, so that neighbours have as many tiles."""
    return rows if rows <= _FEW else rows + -rows % (16 if rows <= _SHORT else 64)


def _leading_bits(count: int, bits: int) -> int:
    """Rounded up."""
    return count + -count % (1 << max(count.bit_length() - bits, 0))


def _longest(rows: int) -> int:
    return _length(rows) if rows <= _SHORT else _leading_bits(rows, 3)


def _packed_sizes(problem: Problem, packing: Packing) -> tuple[int, int, int, int, int]:
    """The sequences, the rows of q and of k, and the longest of each. These vary together, so they round coarsely."""
    sequences, q_len = problem.sequences, problem.q_len
    if packing.max_q_len > _FEW:
        sequences, q_len = _leading_bits(sequences, 3), _leading_bits(q_len, 5)
    return sequences, q_len, _leading_bits(problem.kv_len, 5), _longest(packing.max_q_len), _longest(packing.max_kv_len)


def has_neighbours(problem: Problem) -> bool:
    """A bias and scales have shapes of their own."""
    return problem.modifiers.bias is None and not problem.is_quantized and not (problem.fp8_pairs or problem.int8)


def rounded(problem: Problem) -> Problem:
    """With bounds for its sizes. Its strides and its band are the problem's own."""
    if not has_neighbours(problem):
        return problem
    if (packing := problem.packing) is None:
        return problem._replace(q_len=_length(problem.q_len), kv_len=_length(problem.kv_len))
    sequences, q_len, kv_len, max_q_len, max_kv_len = _packed_sizes(problem, packing)
    packing = packing._replace(max_q_len=max_q_len, max_kv_len=max_kv_len)
    return problem._replace(sequences=sequences, q_len=q_len, kv_len=kv_len, packing=packing)


def neighbourhood(problem: Problem) -> Hashable:
    """Equal for two problems of one kind if they round alike and need the same adapters."""
    alignment = [
        (aligned, (batch | row | head) & 7, column) for (batch, row, head, column), aligned in problem.operands
    ]
    packing, band = problem.packing, problem.band
    if packing is None:
        # Which keys no query sees, and so are trimmed for the backward pass, follows from the difference.
        surplus = problem.needs_lse and band != FULL and problem.kv_len - problem.q_len
        sizes: Hashable = (_length(problem.q_len), _length(problem.kv_len), surplus)
    else:
        sizes = (_packed_sizes(problem, packing), packing.same_lengths, packing.page_size, packing.filled)
    return problem.batch, band, sizes, problem.modifiers, problem.latent, *alignment
