"""Where a head's stored dS lies: the host side of `csrc/fmha/backward/stored.cuh`, which has the picture."""

from __future__ import annotations

import ctypes as C

from ...._runtime.arithmetic import ceil_div, round_up
from ...._runtime.params import INT, fields
from ...problem import Problem

JOB_ROWS = 128
_BLOCK_KEYS = 64
_QUERY_BYTES = 2 * _BLOCK_KEYS
_MARGIN = 2 * JOB_ROWS
"""A block of keys is stored for all the tiles that its job visits, so it reaches this far beyond a window."""
_NEVER = 1 << 30


class ScoreRoom(C.Structure):
    """Counted in queries on one block of keys."""

    _fields_ = fields(per_head=INT, pitch=INT, whole_blocks=INT, most_queries=INT)

    @classmethod
    def of(cls, bounds: Problem) -> ScoreRoom:
        """For a rounded problem, and all its neighbours."""
        queries, keys = (_in_whole_jobs(bounds, rows) for rows in (bounds.q_len, bounds.kv_len))
        last_block, pitch = keys // _BLOCK_KEYS - 1, round_up(bounds.max_q_len, JOB_ROWS)
        left, right, _ = bounds.band
        whole_blocks, most_queries = _NEVER, pitch
        if left is not None and right is not None and left + right + _MARGIN < pitch:
            pitch, most_queries = round_up(max(left + right, 0) + _MARGIN, 16), _NEVER
        elif right is not None and bounds.packing is None:
            ahead = right + bounds.band.shift(bounds.q_len, bounds.kv_len)
            whole_blocks = min(max(ceil_div(ahead + _MARGIN, _BLOCK_KEYS), 0), last_block)
            last_block = min(last_block, whole_blocks + queries // _BLOCK_KEYS)
        shortened = max(last_block - whole_blocks, 0)
        per_head = last_block * pitch - _BLOCK_KEYS * shortened * (shortened + 1) // 2 + queries
        return cls(min(per_head, _NEVER), pitch, whole_blocks, most_queries)

    @property
    def head_bytes(self) -> int:
        return int(self.per_head) * _QUERY_BYTES


def _in_whole_jobs(bounds: Problem, rows: int) -> int:
    """Each packed sequence starts a job of its own."""
    if bounds.packing is None:
        return round_up(rows, JOB_ROWS)
    return (rows // JOB_ROWS + bounds.sequences) * JOB_ROWS
