"""The host side of `csrc/fmha/check_sequences.cuh`."""

from __future__ import annotations

import ctypes as C

from ...._runtime.arithmetic import ceil_div
from ...._runtime.params import INT, POINTER, fields
from ...check_sequences import MESSAGES
from ...mask import PACKED, PAGED, PAGED_GAPPY, Sequences
from ...problem import Problem
from .operands import BandBounds

HEADER = (
    "generated/sequence_faults.cuh",
    "#pragma once\n" + "".join(f'#define {name} "{message}"\n' for name, message in MESSAGES.items()),
)
_MOST_BLOCKS = 64
_DENSE_BATCH = dict.fromkeys(("q_start", "kv_start", "kv_len", "pages"), 0)


class SequenceCheck(C.Structure):
    _fields_ = fields(
        q_start=POINTER,
        kv_start=POINTER,
        kv_len=POINTER,
        pages=POINTER,
        sequences=INT,
        q_rows=INT,
        kv_rows=INT,
        max_q_len=INT,
        max_kv_len=INT,
        is_packed=INT,
        ends_given=INT,
        may_idle=INT,
        page_size=INT,
        table_width=INT,
        band=BandBounds,
    )
    POINTERS = ("check.q_start", "check.kv_start", "check.kv_len", "check.pages")

    @classmethod
    def of(cls, problem: Problem) -> SequenceCheck:
        """`fit` adds the sizes."""
        if (packing := problem.packing) is None:
            return cls()
        return cls(
            is_packed=packing.layout == PACKED,
            ends_given=packing.layout == PAGED_GAPPY,
            page_size=packing.page_size,
            band=BandBounds.of(problem.band),
        )

    def fit(self, problem: Problem) -> None:
        self.sequences = problem.sequences
        self.q_rows = problem.q_len
        self.kv_rows = problem.kv_len
        self.max_q_len = problem.max_q_len
        self.max_kv_len = problem.max_kv_len
        self.table_width = problem.table_width
        self.may_idle = problem.packing is not None and problem.packing.may_idle


def count_blocks(problem: Problem, threads: int) -> int:
    """A thread checks the lengths of a sequence, and a block checks its pages."""
    return min(problem.sequences if problem.table_width else ceil_div(problem.sequences, threads), _MOST_BLOCKS)


def sequence_addresses(seqs: Sequences | None) -> dict[str, int]:
    if seqs is None:
        return _DENSE_BATCH
    kv_start = seqs.kv_start.data_ptr()
    return {
        "q_start": seqs.q_start.data_ptr(),
        "kv_start": 0 if seqs.packing.layout == PAGED else kv_start,
        # A packed sequence ends where the next starts.
        "kv_len": kv_start + 4 if seqs.kv_len is None else seqs.kv_len.data_ptr(),
        "pages": 0 if seqs.page_table is None else seqs.page_table.data_ptr(),
    }
